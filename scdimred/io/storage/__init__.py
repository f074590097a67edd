"""Bytes on disk or behind a URL, as arrays and sources: HDF5, zarr and scratch files."""
