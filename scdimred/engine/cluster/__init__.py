"""Reductions on dask.distributed, and the clusters that a run starts for itself."""
