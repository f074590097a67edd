"""The Leiden algorithm's steps on a graph in partitions, each a task for every partition.

Nodes move one by one within a partition, and see the others' communities as they were before the pass. Parts grow
within a partition only. The next level joins several partitions into one, so the last level is in memory.
"""

from functools import partial

import numpy as np

from ..engine import budget
from ..partitions.adjacency import Adjacency, Partition, Rows, look_up, slices_of
from ..partitions.storage import Parts, SharedArray
from ..partitions.tasks import task_map
from .leiden_kernels import inner_edges, merge_rows, row_sums, sort_by_label, with_stand_ins
from .levels import FAVOR, Level, aggregate, move_nodes, refine, shuffled, without_gaps

SWEEPS = 2
SHRINKAGE = 64  # parts grow until a partition has this many times fewer of them than nodes
COHESIVE = 0.9  # a part with this share of its weight inside joins no other, until a later level has judged it
LEVEL_EDGES = 2**21  # in a partition of a coarser level, unless that would join fewer than FEWEST_JOINED
FEWEST_JOINED = 4
TASK_BYTES_PER_EDGE = 32


def coarsened(
    graph: Adjacency, communities: np.ndarray | None, penalty: float, rng: np.random.Generator
) -> tuple[Adjacency, np.ndarray, np.ndarray]:
    """Run Leiden's levels until one partition is left. Return it, its nodes' communities, and its node for each node.

    Without `communities`, nodes only merge, and each node of the result is a community.
    """
    node_of = None
    while graph.is_partitioned:
        budget.require(graph.task_bytes(TASK_BYTES_PER_EDGE), "Leiden clustering")
        if communities is not None:
            communities = _moved(graph, communities, penalty, rng)
        shared = None if communities is None else SharedArray.of(communities, np.uint32)
        grow = partial(_grow_parts, shared, penalty, int(rng.integers(2**63)))
        parts, inherited = zip(*graph.map(grow, label="Leiden", per_edge=TASK_BYTES_PER_EDGE), strict=True)
        bounds = np.r_[0, np.cumsum(list(map(len, inherited)))]
        for first, labels in zip(bounds.tolist(), parts, strict=False):
            labels += first
        parts, communities = np.concatenate(parts), None if communities is None else np.concatenate(inherited)
        graph, node_of = _aggregated(graph, parts, bounds), parts if node_of is None else look_up(parts, node_of)
    own = np.arange(graph.n_nodes, dtype=np.uint32)
    return graph, own if communities is None else without_gaps(communities), own if node_of is None else node_of


def label_strengths(graph: Adjacency, labels: SharedArray, n_labels: int) -> np.ndarray:
    """Return the total weight of the edges of each label's nodes."""
    return graph.sum(partial(_strengths, labels, n_labels), np.add)


def _strengths(labels: SharedArray, n_labels: int, part: Partition) -> np.ndarray:
    return np.bincount(labels[part.nodes], Level.of(part.edges).strengths, n_labels)


def _moved(graph: Adjacency, communities: np.ndarray, penalty: float, rng: np.random.Generator) -> np.ndarray:
    for _ in range(SWEEPS):
        shared, count = SharedArray.of(communities, np.uint32), int(communities.max()) + 1
        move = partial(_move_nodes, shared, label_strengths(graph, shared, count), penalty, int(rng.integers(2**63)))
        moved, n_known = graph.map(move, label="Leiden", per_edge=TASK_BYTES_PER_EDGE), count
        for labels in moved:  # each task numbered its new communities from the same start
            labels[labels >= n_known] += count - n_known
            count = max(count, int(labels.max()) + 1)
        communities = np.concatenate(moved)
    return communities


def _move_nodes(communities: SharedArray, totals: np.ndarray, penalty: float, seed: int, part: Partition) -> np.ndarray:
    """Return the new communities of a partition's nodes. One fixed node stands in for each community outside it."""
    level, n_own, count = Level.of(part.edges), len(part.edges.indptr) - 1, len(totals)
    level = level._replace(neighbors=with_stand_ins(level.neighbors, part.nodes.start, n_own, communities.whole()))
    labels = np.concatenate([communities[part.nodes], np.arange(count, dtype=np.uint32)])
    move_nodes(level, labels, totals, shuffled(n_own, np.random.default_rng([seed, part.number])), penalty)
    new = labels >= count
    labels[new] = count + np.unique(labels[new], return_inverse=True)[1]
    return labels[:n_own]


def _grow_parts(
    communities: SharedArray | None, penalty: float, seed: int, part: Partition
) -> tuple[np.ndarray, np.ndarray]:
    """Merge a partition's nodes into connected parts of communities. Return each node's part, and their communities."""
    whole, n_own = Level.of(part.edges), len(part.edges.indptr) - 1
    labels = np.zeros(n_own, np.uint32) if communities is None else communities[part.nodes]
    indptr, neighbors, weights, inside = inner_edges(*whole[:4], part.nodes.start, labels)
    level, rng = (
        Level(indptr[:-1], indptr[1:], neighbors, weights, whole.strengths),
        np.random.default_rng([seed, part.number]),
    )
    part_of = np.arange(n_own, dtype=np.uint32)
    while len(inside) * SHRINKAGE > n_own:
        free = level._replace(stops=np.where(inside > COHESIVE * level.strengths, level.starts, level.stops))
        parts = refine(free, np.zeros(len(inside), np.uint32), shuffled(len(inside), rng), penalty, FAVOR)
        if parts.max() + 1 == len(inside):
            break
        inside = np.bincount(parts, inside + row_sums(level.starts, level.stops, level.weights))
        level, part_of = aggregate(level, parts), parts[part_of]
        inside -= row_sums(level.starts, level.stops, level.weights)
    inherited = np.empty(len(inside), np.uint32)
    inherited[part_of] = labels
    return part_of, inherited


def _aggregated(graph: Adjacency, parts: np.ndarray, bounds: np.ndarray) -> Adjacency:
    """Return the graph of the parts, with the weight inside each as a loop. `bounds` are each partition's parts."""
    n_edges = min(graph.n_edges, int(bounds[-1]) ** 2)
    merged = Parts(len(graph.parts), 8 * n_edges, graph.n_nodes)
    merge = partial(_merge_rows, SharedArray.of(parts, np.uint32), bounds, merged)
    edges = np.r_[0, np.cumsum(graph.map(merge, label="Leiden", per_edge=TASK_BYTES_PER_EDGE))]
    cuts = [0]
    while cuts[-1] < len(merged):
        fitting = int(np.searchsorted(edges, edges[cuts[-1]] + LEVEL_EDGES, "right")) - 1
        cuts.append(min(max(fitting, cuts[-1] + FEWEST_JOINED), len(merged)))
    sizes, groups = np.diff(edges[cuts]), slices_of(np.array(cuts))
    budget.require(16 * sizes.max(), "Leiden clustering")
    joined = Parts(len(groups), 8 * edges[-1], graph.n_nodes)
    task_map(partial(_join, merged, groups, joined), range(len(groups)), task_bytes=16 * sizes.max())
    return Adjacency(bounds[cuts], joined, sizes)


def _merge_rows(parts: SharedArray, bounds: np.ndarray, merged: Parts, part: Partition) -> int:
    level, first = Level.of(part.edges), int(bounds[part.number])
    count, nodes = int(bounds[part.number + 1]) - first, np.arange(len(level.starts), dtype=np.uint32)
    members, member_bounds, _ = sort_by_label(level.starts, level.stops, parts[part.nodes] - first, nodes, count)
    indptr, neighbors, weights = np.zeros(count + 1, np.uint64), *map(np.empty_like, level[2:4])
    rows = indptr[:-1], indptr[1:], neighbors, weights
    merge_rows(*level[:4], parts.whole(), int(bounds[-1]), members, member_bounds, 0, count, 0, True, *rows)
    n_edges = int(indptr[-1])
    merged[part.number] = Rows(indptr.astype(np.int64), neighbors[:n_edges].astype(np.int32), weights[:n_edges].copy())
    return n_edges


def _join(merged: Parts, groups: list[slice], joined: Parts, number: int) -> None:
    joined[number] = Rows.stacked([merged[each] for each in range(groups[number].start, groups[number].stop)])
