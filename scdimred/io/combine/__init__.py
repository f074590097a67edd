"""Joining samples into one data set, and a table of annotations onto its cells."""
