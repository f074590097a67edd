"""How well batches mix in an embedding, from a sample of fixed size."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..errors import InputError, counted
from ..graph.knn import nearest_neighbors
from ..graph.points import Points
from ..matrix.row_arrays import Embedding
from .labels import Labels, encode_labels

N_NEIGHBORS, N_CELLS = 30, 10_000
FEWEST_CELLS = 10  # of a cluster, in the sample
POORLY_MIXED = 0.5
SPLIT_BY_BATCH = 0.25  # a cluster that mixes less than this gets a notice


def batch_mixing(
    embedding: Embedding,
    batches: Labels,
    *,
    n_neighbors: int = N_NEIGHBORS,
    n_cells: int = N_CELLS,
    random_state: int = 0,
) -> float:
    """Score how well the batches mix in an embedding: 0 if they lie apart, and 1 if they mix as by chance.

    It is the share of a cell's neighbours that come from other batches, divided by that share if batches were shuffled.
    Batches that hold different cell types should not reach 1. Overcorrection also scores high, so read it beside a
    score of the labels.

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
    float
        The score of the sampled cells; NaN if they are all of one batch.
    """
    _, observed, expected = _mixing_by_cell(embedding, batches, n_neighbors, n_cells, random_state)
    return float(observed.sum() / expected.sum()) if expected.any() else float("nan")


def mixing_by_cluster(
    embedding: Embedding, batches: Labels, clusterings: Mapping[str, pd.Categorical]
) -> dict[str, dict[str, float]]:
    """Return `batch_mixing` within each cluster of each categorical. NaN where the sample has too few cells."""
    rows, observed, expected = _mixing_by_cell(embedding, batches, N_NEIGHBORS, N_CELLS, 0)
    found = {}
    for key, clusters in clusterings.items():
        by_cluster = pd.DataFrame({"observed": observed, "expected": expected}).groupby(clusters[rows], observed=False)
        sums = by_cluster.sum(min_count=FEWEST_CELLS)
        found[key] = (sums["observed"] / sums["expected"]).rename(str).to_dict()
    return found


def _mixing_by_cell(
    embedding: Embedding, batches: Labels, n_neighbors: int, n_cells: int, seed: int
) -> tuple[np.ndarray, ...]:
    """Sample cells. Return their rows, and their observed and expected shares of neighbours from other batches."""
    codes, _ = encode_labels(batches, ignore_labels=None, role="batches")
    points = Points(embedding.to_numpy() if hasattr(embedding, "to_numpy") else embedding, "euclidean")
    if len(codes) != len(points):
        raise InputError(f"The embedding has {len(points)} cells and batches has {len(codes)}. Give the same cells.")
    if missing := int((codes < 0).sum()):
        raise InputError(
            f"The batch is missing for {counted(missing, 'cell')}. Give every cell a batch, or drop those without."
        )
    rows = points.draw(n_cells, np.random.default_rng(seed))
    codes, n = codes[rows], len(rows)
    sizes = np.bincount(codes)
    if np.count_nonzero(sizes) < 2:
        return rows, np.zeros(n), np.zeros(n)
    neighbors = nearest_neighbors(points.take(rows), min(n_neighbors, n - 1), seed=seed).indices
    return rows, (codes[neighbors] != codes[:, None]).mean(axis=1), (n - sizes[codes]) / (n - 1)
