"""How well batches mix in an embedding, from a sample of fixed size."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..graph.knn import nearest_neighbors
from ..graph.points import Points
from .labels import encode_labels


def batch_mixing(
    embedding: Any, batches: Any, *, n_neighbors: int = 30, n_cells: int = 10_000, random_state: int = 0
) -> float:
    """The share of a cell's neighbours that are of other batches, over the share if batches were shuffled.

    0 means that batches lie apart, and 1 that they are mixed as by chance. Batches that hold different cell types
    cannot reach 1, and erasing the biology does, so read it beside a score of the labels.

    Parameters
    ----------
    embedding
        Cells × dimensions, such as `adata.obsm["X_pca_harmony"]`.
    batches
        Each cell's batch, such as `adata.obs["donor"]`.
    n_neighbors, n_cells
        Neighbours are found within a random sample of `n_cells`, so that atlases of any size are judged alike.
    random_state
        Seed of the sample.

    Returns
    -------
    The mean over the sample; NaN if it holds only one batch.
    """
    codes, _ = encode_labels(batches, ignore_labels=None, role="batches")
    points = Points(embedding.to_numpy() if hasattr(embedding, "to_numpy") else embedding, "euclidean")
    if len(codes) != len(points):
        raise InputError(f"The embedding has {len(points)} cells and batches has {len(codes)}. Give the same cells.")
    if missing := int((codes < 0).sum()):
        raise InputError(f"The batch is missing for {missing} cells. Give them a batch, or leave them out.")
    rows = points.draw(n_cells, np.random.default_rng(random_state))
    codes, n = codes[rows], len(rows)
    sizes = np.bincount(codes)
    if np.count_nonzero(sizes) < 2:
        return float("nan")
    neighbors = nearest_neighbors(points.take(rows), min(n_neighbors, n - 1), seed=random_state).indices
    by_chance = 1 - (sizes * (sizes - 1)).sum() / (n * (n - 1))
    return float((codes[neighbors] != codes[:, None]).mean() / by_chance)
