"""Choosing genes, with labels and without."""
