"""Writing zarr stores and h5ad files, atomically and in bounded memory."""
