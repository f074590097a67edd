"""Scores of genes and of selections on held-out cells."""
