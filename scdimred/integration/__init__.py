"""Bringing samples together: doublets, batch correction, and new cells on a finished reference."""
