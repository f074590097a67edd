"""UMAP's fuzzy graph, built from lists of neighbours directly in CSR form."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..engine.jit import empty, kernel, zeros
from ..engine.threads import spans, thread_map
from ..partitions.adjacency import Adjacency, Partition, Rows
from ..partitions.shuffle import collect, deal
from ..partitions.storage import Parts

TOLERANCE = 1e-5  # of the sum of a row's memberships
SMALLEST_SCALE = 1e-3  # of the mean distance
MOST_STEPS = 64
TASK_ROWS = 2**13


def connectivities(distances: Adjacency) -> Adjacency:
    """Return the fuzzy union `w + wᵀ − w wᵀ` of the memberships `w`, with each row's edges sorted.

    Each row of `distances` lists the same number of neighbours, nearest first, without the node itself.
    """
    count, n_nodes, n_edges = len(distances.parts), distances.n_nodes, distances.n_edges
    if not distances.is_partitioned:
        indices, own = _outgoing(Rows(*distances.parts[0]))
        sources = np.arange(n_nodes, dtype=np.int32).repeat(indices.shape[1])
        return Adjacency.of(_united(indices, own, 0, indices.ravel(), sources, own.ravel()).to_csr(n_nodes))
    weights, reversed_edges = Parts(count, 4 * n_edges, n_nodes), Parts(count, 12 * n_edges, n_nodes)
    deal_edges = partial(_deal_edges, int(distances.bounds[1]), weights, reversed_edges)
    distances.map(deal_edges, label="Weighing edges", per_edge=48)
    united = Parts(count, 13 * n_edges, n_nodes)  # about four in ten edges are mutual
    sizes = distances.map(partial(_unite_partition, weights, reversed_edges, united), label="Linking", per_edge=96)
    return replace(distances, parts=united, sizes=np.array(sizes))


def _outgoing(distances: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's neighbours and its memberships of them, as tables."""
    shape = len(distances.indptr) - 1, -1
    return distances.indices.reshape(shape), memberships(distances.data.reshape(shape))


def _deal_edges(partition_nodes: int, weights: Parts, reversed_edges: Parts, part: Partition) -> None:
    """Send each edge to the partition of the node that it leads to."""
    indices, own = _outgoing(part.edges)
    sources, targets = np.arange(part.nodes.start, part.nodes.stop, dtype=np.int32), indices.ravel()
    edges = targets, sources.repeat(indices.shape[1]), own.ravel()
    weights[part.number], reversed_edges[part.number] = (own,), deal(targets // partition_nodes, len(weights), *edges)


def _unite_partition(weights: Parts, reversed_edges: Parts, united: Parts, part: Partition) -> int:
    (own,), incoming = weights[part.number], collect(reversed_edges, part.number)
    united[part.number] = rows = _united(part.edges.indices.reshape(own.shape), own, part.nodes.start, *incoming)
    return len(rows.data)


def _united(indices: np.ndarray, weights: np.ndarray, first: int, *incoming: np.ndarray) -> Rows:
    """Return the union for the nodes from `first` on, given their incoming edges' targets, sources and weights."""
    n_nodes, most_edges = len(indices), indices.size + len(incoming[0])
    index_type = np.int32 if most_edges < 2**31 else np.int64
    by_target = _by_target(*incoming, first, np.zeros(n_nodes + 2, index_type))

    def unite(nodes: slice) -> Rows:
        room = indices[nodes].size + by_target[0][nodes.stop] - by_target[0][nodes.start] + 1
        rows = Rows(np.zeros(nodes.stop - nodes.start + 1, index_type), np.empty(room, "i4"), np.empty(room, "f4"))
        _unite(indices[nodes], weights[nodes], by_target[0][nodes.start :], by_target[1], *rows)
        return Rows(rows.indptr, rows.indices[: rows.indptr[-1]], rows.data[: rows.indptr[-1]])

    return Rows.stacked(thread_map(unite, spans(n_nodes, TASK_ROWS)))


def connectivities_bytes(n_points: int, k: int) -> int:
    """Return the peak memory of `connectivities` and its input, assuming that no neighbour is mutual."""
    return n_points * (56 * k + 8)


def memberships(distances: np.ndarray) -> np.ndarray:
    """Return `exp(−(d − ρ) / σ)`, where ρ is a row's least positive distance and σ makes it sum to log₂(k + 1)."""
    weights = np.empty(distances.shape, np.float32)
    thread_map(lambda rows: _memberships(distances[rows], weights[rows]), spans(len(weights), TASK_ROWS))
    return weights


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
    gaps = zeros((k, tile), np.float32)
    low, high, scale = empty(tile, np.float32), empty(tile, np.float32), empty(tile, np.float32)
    total, floor = empty(tile, np.float32), zeros(tile, np.float32)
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
def _by_target(
    targets: np.ndarray, sources: np.ndarray, weights: np.ndarray, first: int, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort edges by target, keeping ties in place, as pairs of the source and the bits of the weight."""
    for target in targets:
        ends[np.uint32(target - first + 2)] += 1
    for row in range(len(ends) - 2):
        ends[row + 2] += ends[row + 1]
    edges = empty((len(targets) + 1, 2), np.int32)  # side by side: one cache miss an edge
    edges[-1] = 0
    for edge in range(len(targets)):
        target = np.uint32(targets[edge] - first + 1)
        at = np.uint64(ends[target])
        edges[at, 0], edges[at, 1] = sources[edge], np.float32(weights[edge]).view(np.int32)
        ends[target] += 1
    return ends, edges


@kernel
def _unite(
    indices: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    incoming: np.ndarray,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Merge each row's outgoing edges with its incoming ones, which are sorted by source."""
    k, filled = indices.shape[1], 0
    own, own_weights = empty(k + 1, np.int32), zeros(k + 1, np.float32)
    own[k] = 2**31 - 1
    for row in range(len(indices)):
        for column in range(k):
            point, rank = indices[row, column], 0
            for other in range(k):
                rank += indices[row, other] < point
            own[rank], own_weights[rank] = point, weights[row, column]
        mine, theirs, end = 0, starts[row], starts[row + 1]
        while mine < k or theirs < end:
            at = np.uint64(theirs)
            left, right = own[np.uint64(mine)], incoming[at, 0] if theirs < end else own[k]
            out = own_weights[np.uint64(mine)] * np.float32(left <= right)
            back = np.int32(incoming[at, 1]).view(np.float32) * np.float32(right <= left)
            weight = out + back - out * back
            columns[np.uint64(filled)], values[np.uint64(filled)] = min(left, right), weight
            filled += weight > 0
            mine += left <= right
            theirs += right <= left
        indptr[row + 1] = filled
