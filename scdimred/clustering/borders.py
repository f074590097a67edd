"""Reassigning cells on the borders between pieces, since the embedding places a cell better than its few edges."""

import numpy as np

from ..engine.jit import kernel
from ..engine.threads import spans, thread_map
from ..stats.moments import Groups
from .leiden import Level
from .profiles import embedding_profiles

EDGE_POWER = 2.0  # a piece's prior is the share of the cell's edges that lead to it, to this power
LEAST_SHARE = 0.1  # a cell can only join a piece that has this share of its edge weight
TASK_CELLS = 2**14


def redraw_borders(graph: Level, embedding: np.ndarray, pieces: Groups) -> np.ndarray:
    """Return each cell's most likely piece among those of its neighbours, by a linear discriminant; −1 if none."""
    places = embedding_profiles(embedding, pieces)
    precision = np.linalg.pinv(np.average(places.spreads, axis=0, weights=places.sizes), hermitian=True)
    slopes = places.means @ precision
    offsets = np.log(places.sizes) - (slopes * places.means).sum(axis=1) / 2
    chosen = np.empty(len(pieces.codes), np.int32)

    def choose(cells: slice) -> None:
        edges = graph.starts[cells], graph.stops[cells], graph.neighbors, graph.weights
        _choose(
            *edges, pieces.codes, embedding[cells], slopes, offsets, LEAST_SHARE * graph.strengths[cells], chosen[cells]
        )

    thread_map(choose, spans(len(chosen), TASK_CELLS))
    return chosen


@kernel(fast=True)
def _choose(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    codes: np.ndarray,
    points: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    least: np.ndarray,
    chosen: np.ndarray,
) -> None:
    votes = np.zeros(len(offsets))
    for cell in range(len(points)):
        best = -np.inf
        chosen[cell] = -1
        for edge in range(starts[cell], stops[cell]):
            piece = codes[neighbors[edge]]
            if piece >= 0:
                votes[piece] += weights[edge]
        for edge in range(starts[cell], stops[cell]):
            piece = codes[neighbors[edge]]
            if piece >= 0 and votes[piece] > 0:
                score = offsets[piece] + EDGE_POWER * np.log(votes[piece]) if votes[piece] >= least[cell] else -np.inf
                votes[piece] = 0
                for dim in range(points.shape[1]):
                    score += slopes[piece, dim] * points[cell, dim]
                if score > best:
                    best = score
                    chosen[cell] = piece
