"""Checkpoints between steps, and the fingerprints that say when one is still valid."""
