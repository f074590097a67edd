"""Runs tasks on threads or on a dask cluster, within the memory budget. It knows nothing of matrices."""
