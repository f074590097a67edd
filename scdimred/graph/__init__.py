"""Nearest neighbours, the graph they make, its layout, and sketches of data too large for one graph."""
