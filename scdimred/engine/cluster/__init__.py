"""dask.distributed: folds on a client's workers, and the clusters that a run starts for itself."""
