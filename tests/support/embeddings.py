"""Embeddings with known groups, for the tests of the graph."""

import anndata as ad
import numpy as np
import scipy.sparse as sp


def blobs(n_points, n_groups=8, separation=3, n_dims=20):
    """Normal clouds of unit variance around centres whose coordinates have deviation `separation`, and the groups."""
    rng = np.random.default_rng(0)
    groups = rng.integers(n_groups, size=n_points)
    points = separation * rng.normal(size=(n_groups, n_dims))[groups] + rng.normal(size=(n_points, n_dims))
    return points.astype("f4"), groups


def as_cells(points):
    return ad.AnnData(sp.csr_matrix((points.shape[0], 100), dtype="f4"), obsm={"X_pca": points})
