"""Labelling and placing new points from their nearest reference points."""

import numpy as np

from ..engine.jit import kernel
from ..engine.scratch import allocate, read_rows
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import Embedding, RowArray

TASK_ROWS = 2**16


def vote_labels(labels: np.ndarray, neighbors: RowArray) -> np.ndarray:
    """Give each point the label with the most votes among its `neighbors`. The r-th nearest weighs 1 / (r + 3).

    Each row of `neighbors` holds positions in `labels`, nearest first.
    """
    voted = np.empty(neighbors.shape[0], np.int32)
    labels, weights = labels.astype(np.int32, copy=False), _rank_weights(neighbors)

    def task(rows: slice) -> None:
        _vote(labels[read_rows(neighbors, rows, np.int32)], weights, voted[rows])

    thread_map(task, spans(len(voted), TASK_ROWS), label="Labelling cells")
    return voted


def place_points(layout: np.ndarray, neighbors: RowArray) -> Embedding:
    """Place each point in a layout, within the largest group of its `neighbors`, which are as for `vote_labels`.

    A plain mean would put a point with neighbours in two clusters in the empty space between them. The result is
    float32, in a scratch array if it is too large for the budget.
    """
    layout, weights = np.asarray(layout, np.float32), _rank_weights(neighbors)
    placed = allocate((neighbors.shape[0], layout.shape[1]), np.float32)

    def task(rows: slice) -> None:
        placed[rows] = _place(layout.take(read_rows(neighbors, rows, np.int32), axis=0), weights)

    thread_map(task, spans(len(placed), TASK_ROWS), label="Placing cells")
    return placed


def _rank_weights(neighbors: RowArray) -> np.ndarray:
    weights = 1 / np.arange(4, neighbors.shape[1] + 4, dtype=np.float32)
    return weights / weights.sum()


@kernel
def _vote(labels: np.ndarray, weights: np.ndarray, voted: np.ndarray) -> None:
    for row in range(len(labels)):
        most = np.float32(0)
        for candidate in range(len(weights)):
            support = np.float32(0)
            for other in range(len(weights)):
                support += weights[other] * np.float32(labels[row, other] == labels[row, candidate])
            if support > most:
                most, voted[row] = support, labels[row, candidate]
            if most > 0.5:
                break


@kernel
def _place(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average the neighbours' positions, weighting down those that are unusually far from their medoid."""
    n_rows, k, n_dims = places.shape
    placed, squares = np.zeros((n_rows, n_dims), np.float32), np.empty((k, k), np.float32)
    for row in range(n_rows):
        medoid, spread = 0, np.float32(np.inf)
        for candidate in range(k):
            total = np.float32(0)
            for other in range(k):
                square = np.float32(0)
                for dim in range(n_dims):
                    square += (places[row, candidate, dim] - places[row, other, dim]) ** 2
                squares[candidate, other] = square
                total += weights[other] * np.sqrt(square)
            if total < spread:
                medoid, spread = candidate, total
        total = np.float32(0)
        for other in range(k):
            weight = weights[other] / (np.float32(1) + squares[medoid, other] / max(spread**2, np.float32(1e-30))) ** 2
            total += weight
            for dim in range(n_dims):
                placed[row, dim] += weight * places[row, other, dim]
        for dim in range(n_dims):
            placed[row, dim] /= total
    return placed
