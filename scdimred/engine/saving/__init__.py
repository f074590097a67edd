"""Checkpoints inside a step: their file format, what is saved of a pass or a loop, and how often."""
