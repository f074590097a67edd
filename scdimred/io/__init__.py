"""Reads every supported format as lazy sources, and writes zarr stores and h5ad files."""
