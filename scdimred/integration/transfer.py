"""Mapping new cells onto a reference: correcting their batches, and finding their neighbours in it."""

import numpy as np

from ..engine import budget
from ..engine.scratch import allocate, read_rows
from ..engine.threads import spans, thread_map
from ..graph.knn import TASK_BYTES, Index
from ..graph.placement import TASK_ROWS, vote_labels
from ..graph.points import Points
from ..graph.sketch import choose_sketch
from ..matrix.row_arrays import Embedding, RowArray
from ..partitions.storage import SharedArray
from ..stats.moments import Groups
from .soft_clusters import SoftClusters, first_centers

MOST_LANDMARKS = 2**19
RIDGE = 5.0  # cells: a cluster in which a batch has this many is corrected by half
SEARCH_ROWS = 2**14


def landmarks(embedding: Embedding, seed: int) -> np.ndarray:
    """Return the sorted rows of the reference to search: all, or a sketch that keeps its rare populations."""
    points = Points(embedding, "euclidean")
    return np.arange(len(points)) if len(points) <= MOST_LANDMARKS else choose_sketch(points, MOST_LANDMARKS, seed)


def aligned(points: Embedding, batches: Groups, reference: np.ndarray, sigma: float, seed: int) -> Embedding:
    """Correct batches by one round of Harmony towards the reference's fixed clusters (Symphony, Kang et al. 2021)."""
    centers = first_centers(reference, None, seed)
    budget.require(40 * batches.count * centers.size, f"Aligning {batches.count} batches")
    whole, known, query = Groups(np.zeros(len(reference), np.int8), 1), SharedArray(reference), SharedArray.of(points)
    fixed = SoftClusters(centers, sigma, np.ones((1, len(centers)))).tally(known, whole, known)
    clusters = SoftClusters(centers, sigma, np.ones((batches.count, len(centers))))
    new = clusters.tally(query, batches, query)
    assert fixed.sums is not None and new.sums is not None
    means, sizes = fixed.sums / np.maximum(fixed.sizes, 1e-30)[..., None], new.sizes[..., None]
    return clusters.shift(query, batches, query, (new.sums - sizes * means) / (sizes + RIDGE)).result()


def neighbors_in(
    reference: np.ndarray, points: Embedding, k: int, seed: int, metric: str = "cosine"
) -> tuple[RowArray, float]:
    """Find each point's nearest rows of `reference`, and the recall of the search.

    The default is cosine, since cells that a PCA was not fitted to get shorter scores in the same directions.
    """
    budget.require(3 * reference.nbytes, "Searching the reference")
    budget.give_back(collect=False)
    index, found = Index(reference, metric=metric, seed=seed), allocate((points.shape[0], k), np.int32)
    effort = index.tune(points, k)

    def task(rows: slice) -> None:
        found[rows] = index.search(read_rows(points, rows), effort).indices

    thread_map(task, spans(len(found), SEARCH_ROWS), label="Searching the reference", task_bytes=TASK_BYTES)
    return found, effort.accuracy.recall


def transferred(labels: np.ndarray, neighbors: RowArray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's label by a vote of its neighbours, and the share of them that have that label."""
    voted, shares = vote_labels(labels, neighbors), np.empty(neighbors.shape[0], np.float32)
    for rows in spans(len(voted), TASK_ROWS):
        shares[rows] = (labels[read_rows(neighbors, rows, np.int32)] == voted[rows, None]).mean(axis=1)
    return voted, shares
