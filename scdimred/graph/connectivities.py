"""UMAP's fuzzy graph, built from lists of neighbours directly in CSR form."""

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.threads import spans, thread_map

TOLERANCE = 1e-5  # of the sum of a row's memberships
SMALLEST_SCALE = 1e-3  # of the mean distance
MOST_STEPS = 64
TASK_ROWS = 2**13


def connectivities(indices: np.ndarray, distances: np.ndarray) -> sp.csr_matrix:
    """Return the fuzzy union `w + wᵀ − w wᵀ` of the memberships `w`, as float32 CSR with sorted indices.

    Each input row lists a point's neighbours, nearest first, without the point itself.
    """
    n_points = len(indices)
    weights = memberships(distances)
    index_type = np.int32 if 2 * indices.size < 2**31 else np.int64
    incoming = _transpose(indices, weights, np.zeros(n_points + 2, index_type))
    indptr, tasks = np.zeros(n_points + 1, index_type), spans(n_points, TASK_ROWS)

    def unite(columns: np.ndarray, values: np.ndarray) -> None:
        thread_map(
            lambda rows: _unite(indices, weights, *incoming, rows.start, rows.stop, indptr, columns, values), tasks
        )

    unite(np.empty(0, np.int32), np.empty(0, np.float32))
    np.cumsum(indptr, out=indptr)
    columns, values = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    unite(columns, values)
    return _square(values, columns, indptr)


def distance_matrix(indices: np.ndarray, distances: np.ndarray) -> sp.csr_matrix:
    """Return the neighbour lists as CSR, without copying. As in scanpy, each row stays nearest first."""
    indptr = np.arange(0, indices.size + 1, indices.shape[1], dtype=np.int32 if indices.size < 2**31 else np.int64)
    return _square(distances.reshape(-1), indices.reshape(-1), indptr)


def connectivities_bytes(n_points: int, k: int) -> int:
    """Return the peak memory of `connectivities` and its input, assuming that no neighbour is mutual."""
    return n_points * (36 * k + 8)


def memberships(distances: np.ndarray) -> np.ndarray:
    """Return `exp(−(d − ρ) / σ)`, where ρ is a row's least positive distance and σ makes it sum to log₂(k + 1)."""
    weights = np.empty(distances.shape, np.float32)
    thread_map(lambda rows: _memberships(distances[rows], weights[rows]), spans(len(weights), TASK_ROWS))
    return weights


def _square(values: np.ndarray, columns: np.ndarray, indptr: np.ndarray) -> sp.csr_matrix:
    return sp.csr_matrix((values, columns, indptr), shape=(len(indptr) - 1,) * 2)


@kernel(inline=True)
def _decay(x: np.float32) -> np.float32:
    """exp(−x) for x ≥ 0, to float32 precision. Unlike libm's, it vectorises."""
    one, clipped = np.float32(1), min(x, np.float32(87))
    halvings = np.floor(clipped * np.float32(1 / np.log(2)) + np.float32(0.5))
    r = halvings * np.float32(0.693359375) - clipped - halvings * np.float32(0.693359375 - np.log(2))
    tail = np.float32(1 / 24) + r * (np.float32(1 / 120) + r * (np.float32(1 / 720) + r * np.float32(1 / 5040)))
    series = one + r * (one + r * (np.float32(1 / 2) + r * (np.float32(1 / 6) + r * tail)))
    power = np.int32((127 - np.int32(halvings)) << 23).view(np.float32)
    return series * power if x < np.float32(87) else np.float32(0)


@kernel
def _memberships(distances: np.ndarray, weights: np.ndarray) -> None:
    """Find σ by bisection, a tile of rows at a time. It takes UMAP's steps, so that it stops where UMAP does."""
    n_rows, k = distances.shape
    tile, target = 64, np.log2(k + 1)
    gaps = np.zeros((k, tile), np.float32)
    low, high, scale = np.empty(tile, np.float32), np.empty(tile, np.float32), np.empty(tile, np.float32)
    total, floor = np.empty(tile, np.float32), np.zeros(tile, np.float32)
    for first in range(0, n_rows, tile):
        size = min(tile, n_rows - first)
        for row in range(size):
            nearest, length = np.float32(0), 0.0
            for column in range(k):
                distance = distances[first + row, column]
                nearest = nearest if nearest > 0 else distance
                gaps[column, row] = distance - nearest
                length += distance
            low[row], high[row], scale[row], floor[row] = 0, np.inf, 1, SMALLEST_SCALE * length / (k + 1)
        for _ in range(MOST_STEPS):
            for row in range(size):
                total[row] = 0
            for column in range(k):
                for row in range(size):
                    total[row] += _decay(gaps[column, row] / scale[row])
            n_open = 0
            for row in range(size):
                over, now = total[row] > target, scale[row]
                high[row], low[row] = now if over else high[row], low[row] if over else now
                is_open = (abs(total[row] - target) >= TOLERANCE) & (high[row] >= floor[row])
                following = now + now if high[row] == np.inf else (low[row] + high[row]) * np.float32(0.5)
                scale[row] = following if is_open else now
                n_open += is_open
            if not n_open:
                break
        for column in range(k):
            for row in range(size):
                total[row] = _decay(gaps[column, row] / max(scale[row], floor[row]))
            for row in range(size):
                weights[first + row, column] = total[row]


@kernel
def _transpose(indices: np.ndarray, weights: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List each point's incoming edges, by ascending row, as pairs of the row and the bits of the weight."""
    n_rows, k = indices.shape
    for row in range(n_rows):
        for column in range(k):
            ends[np.uint32(indices[row, column] + 2)] += 1
    for row in range(n_rows):
        ends[row + 2] += ends[row + 1]
    edges = np.empty((indices.size, 2), np.int32)  # side by side: one cache miss an edge
    for row in range(n_rows):
        for column in range(k):
            point = np.uint32(indices[row, column] + 1)
            at = np.uint64(ends[point])
            edges[at, 0], edges[at, 1] = row, np.float32(weights[row, column]).view(np.int32)
            ends[point] += 1
    return ends, edges


@kernel
def _unite(
    indices: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    incoming: np.ndarray,
    first: int,
    last: int,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Merge each row's outgoing and incoming edges. If `columns` is empty, only count them into `indptr`."""
    k = indices.shape[1]
    own, own_weights = np.full(k + 1, 2**31 - 1, np.int32), np.zeros(k + 1, np.float32)
    for row in range(first, last):
        for column in range(k):
            point, rank = indices[row, column], 0
            for other in range(k):
                rank += indices[row, other] < point
            own[rank], own_weights[rank] = point, weights[row, column]
        mine, theirs, end, count = 0, starts[row], starts[row + 1], 0
        while mine < k or theirs < end:
            at = np.uint64(min(theirs, len(incoming) - 1))
            left, right = own[np.uint64(mine)], incoming[at, 0] if theirs < end else own[k]
            out = own_weights[np.uint64(mine)] * np.float32(left <= right)
            back = np.int32(incoming[at, 1]).view(np.float32) * np.float32(right <= left)
            weight = out + back - out * back
            if len(columns) and weight > 0:
                columns[indptr[row] + count], values[indptr[row] + count] = min(left, right), weight
            count += weight > 0
            mine += left <= right
            theirs += right <= left
        if not len(columns):
            indptr[row + 1] = count
