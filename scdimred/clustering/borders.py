"""Reassigning cells on the borders between pieces, since the embedding places a cell better than its few edges."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..engine.jit import kernel, zeros
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import Embedding
from ..matrix.scan import add
from ..partitions.adjacency import Adjacency, Partition
from ..partitions.reordering import points_by_partition
from ..partitions.storage import SharedArray
from ..stats.moments import Groups
from .levels import Level
from .profiles import embedding_profiles

EDGE_POWER = 2.0  # a piece's prior is the share of the cell's edges that lead to it, to this power
LEAST_SHARE = 0.1  # a cell can only join a piece that has this share of its edge weight
TASK_CELLS = 2**14


def redraw_borders(graph: Adjacency, embedding: Embedding, pieces: Groups) -> np.ndarray:
    """Return each cell's most likely piece among those of its neighbours, by a linear discriminant; −1 if none."""
    places = embedding_profiles(embedding, pieces)
    precision = np.linalg.pinv(np.average(places.spreads, axis=0, weights=places.sizes), hermitian=True)
    slopes = places.means @ precision
    offsets = np.log(places.sizes) - (slopes * places.means).sum(axis=1) / 2
    codes, points = SharedArray.of(graph.to_nodes(pieces.codes), np.int32), points_by_partition(graph, embedding)
    per_edge = 8 + 12 * embedding.shape[1] * graph.n_nodes / max(graph.n_edges, 1)
    chosen = graph.map(partial(_redraw, codes, points, slopes, offsets), label="Borders", per_edge=per_edge)
    return graph.to_cells(np.concatenate(chosen))


def _redraw(
    codes: SharedArray, points: Callable[[int], np.ndarray], slopes: np.ndarray, offsets: np.ndarray, part: Partition
) -> np.ndarray:
    level, own_points, all_codes = Level.of(part.edges), points(part.number), codes.whole()
    chosen, least = np.empty(len(own_points), np.int32), LEAST_SHARE * level.strengths

    def choose(nodes: slice) -> None:
        edges = level.starts[nodes], level.stops[nodes], level.neighbors, level.weights
        _choose(*edges, all_codes, own_points[nodes], slopes, offsets, least[nodes], chosen[nodes])

    thread_map(choose, spans(len(chosen), TASK_CELLS))
    return chosen


def border_weights(graph: Adjacency, pieces: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of the edges between each pair of pieces, and that of all the edges of each piece."""
    codes = SharedArray.of(graph.to_nodes(pieces.codes), np.int32)
    table = graph.sum(partial(_weights_between, codes, pieces.count + 1), add)[1:]  # the first is for the code −1
    strengths = table.sum(axis=1)
    np.fill_diagonal(table[:, 1:], 0)
    return table[:, 1:], strengths


def _weights_between(codes: SharedArray, size: int, part: Partition) -> np.ndarray:
    pairs = (codes[part.nodes] + 1).repeat(np.diff(part.edges.indptr)) * size + codes.whole()[part.edges.indices] + 1
    return np.bincount(pairs, part.edges.data, size**2).reshape(size, size)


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
    votes = zeros(len(offsets), np.float64)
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
