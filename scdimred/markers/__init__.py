"""Marker genes of groups of cells, and scores of gene sets."""
