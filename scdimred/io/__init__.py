"""Formats in, as sources; stores out."""
