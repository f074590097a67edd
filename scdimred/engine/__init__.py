"""Runs tasks on dask within the memory budget. Knows nothing of matrices."""
