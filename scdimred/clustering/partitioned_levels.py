"""The Leiden algorithm's steps on a graph in partitions, each a task for every partition.

A task runs Leiden's first levels on its own nodes. One fixed node stands in for the rest of each community, as it was
before the pass. The parts that the tasks leave are the nodes of a coarser graph with fewer partitions, and so on until
one partition is left.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..engine import budget
from ..partitions.adjacency import Adjacency, Partition, Rows, look_up
from ..partitions.storage import Parts, SharedArray
from .leiden_kernels import merge_rows, sort_by_label, with_stand_ins
from .levels import FAVOR, Level, aggregate, move_nodes, refine, shuffled, without_gaps

SWEEPS = 2  # passes that only move nodes, so that the borders have settled before parts grow
SHRINKAGE = 16  # parts grow until a partition has this many times fewer of them than nodes
LEVEL_EDGES = 2**21  # in a partition of a coarser level, unless that would join fewer than FEWEST_JOINED
FEWEST_JOINED = 2
TASK_BYTES_PER_EDGE = 32
# A node joins no part if its edges to its community in this partition weigh less than this share of its other edges.
# Otherwise the pieces of a rare type that a border cuts would join the cells around them, and could never leave.
LEAST_SHARE = 0.3


def coarsened(
    graph: Adjacency, communities: np.ndarray | None, penalty: float, rng: np.random.Generator
) -> tuple[Adjacency, np.ndarray, np.ndarray]:
    """Run Leiden's levels until one partition is left. Return it, its nodes' communities, and its node for each node.

    Without `communities`, nodes only merge, and each node of the result is a community.
    """
    node_of = None
    while graph.is_partitioned:
        budget.require(graph.task_bytes(TASK_BYTES_PER_EDGE), "Leiden clustering")
        for _ in range(0 if communities is None else SWEEPS):
            communities = _pass(graph, communities, penalty, 1, rng)[1]
        parts, inherited = _pass(graph, communities, penalty, SHRINKAGE, rng)
        bounds = np.r_[0, np.cumsum([int(labels.max()) + 1 for labels in parts])]
        for first, labels in zip(bounds.tolist(), parts, strict=False):
            labels += first
        part_of, communities = np.concatenate(parts), None if communities is None else inherited
        del parts
        graph, node_of = _aggregated(graph, part_of, bounds), part_of if node_of is None else look_up(part_of, node_of)
    own = np.arange(graph.n_nodes, dtype=np.uint32)
    return graph, own if communities is None else without_gaps(communities), own if node_of is None else node_of


def label_strengths(graph: Adjacency, labels: SharedArray, n_labels: int) -> np.ndarray:
    """Return the total weight of the edges of each label's nodes."""
    return graph.sum(partial(_strengths, labels, n_labels), np.add)


def _strengths(labels: SharedArray, n_labels: int, part: Partition) -> np.ndarray:
    return np.bincount(labels[part.nodes], Level.of(part.edges).strengths, n_labels)


def _pass(
    graph: Adjacency, communities: np.ndarray | None, penalty: float, shrinkage: int, rng: np.random.Generator
) -> tuple[Sequence[np.ndarray], np.ndarray]:
    """Run `_local_levels` on each partition. Return the parts of each one's nodes, and the communities of all parts."""
    shared, totals = None, np.zeros(1)
    if communities is not None:
        shared = SharedArray.of(communities, np.uint32)
        totals = label_strengths(graph, shared, int(communities.max()) + 1)
    task = partial(_local_levels, shared, totals, penalty, shrinkage, int(rng.integers(2**63)))
    parts, inherited = zip(*graph.map(task, label="Leiden", per_edge=TASK_BYTES_PER_EDGE), strict=True)
    count = len(totals)
    for labels in inherited:  # each task numbered its new communities from the same start
        labels[labels >= len(totals)] += count - len(totals)
        count = max(count, int(labels.max()) + 1)
    return parts, np.concatenate(inherited)


def _local_levels(
    communities: SharedArray | None, totals: np.ndarray, penalty: float, shrinkage: int, seed: int, part: Partition
) -> tuple[np.ndarray, np.ndarray]:
    """Move and merge a partition's nodes. Return each node's part, if any have merged, and each part's community."""
    level, labels = _with_stand_ins(part, communities, totals)
    n_fixed, rng = len(totals), np.random.default_rng([seed, part.number])
    n_nodes = n_parts = len(labels) - n_fixed
    part_of = np.arange(n_nodes if shrinkage > 1 else 0, dtype=np.uint32)
    while True:
        order = shuffled(n_parts, rng)
        if communities is not None:
            move_nodes(level, labels, order, penalty)
            labels = without_gaps(labels)
        if n_parts * shrinkage <= n_nodes:
            break
        apart = np.r_[labels[:n_parts], np.full(n_fixed, labels.max() + 1, np.uint32)]  # so they stay alone, and last
        order = np.r_[order, np.arange(n_parts, len(labels), dtype=np.uint32)]
        parts = refine(level, apart, order, penalty, FAVOR, 0.0 if communities is None else LEAST_SHARE)
        if parts[-1] + 1 == len(labels):
            break
        inherited = np.empty(parts[-1] + 1, np.uint32)
        inherited[parts] = labels
        labels, part_of, n_parts = inherited, parts[part_of], len(inherited) - n_fixed
        if n_parts * shrinkage <= n_nodes:
            break
        level = aggregate(level, parts)
    return part_of, labels[:n_parts]


def _with_stand_ins(part: Partition, communities: SharedArray | None, totals: np.ndarray) -> tuple[Level, np.ndarray]:
    """Return a partition's nodes, then a node without edges for the rest of each community, and their labels."""
    own, no_edges = Level.of(part.edges), np.zeros(len(totals), np.uint64)
    everyone = np.empty(0, np.uint32) if communities is None else communities.whole()
    labels = np.zeros(len(own.starts), np.uint32) if communities is None else everyone[part.nodes]
    elsewhere = np.maximum(totals - np.bincount(labels, own.strengths, len(totals)), 0)
    neighbors = with_stand_ins(own.neighbors, part.nodes.start, len(labels), everyone)
    rows = np.r_[own.starts, no_edges], np.r_[own.stops, no_edges], neighbors, own.weights
    return Level(*rows, np.r_[own.strengths, elsewhere]), np.r_[labels, np.arange(len(totals), dtype=np.uint32)]


def _aggregated(graph: Adjacency, parts: np.ndarray, bounds: np.ndarray) -> Adjacency:
    """Return the graph of the parts, with the weight inside each as a loop. `bounds` are each partition's parts."""
    merged = Parts(len(graph.parts), 8 * min(graph.n_edges, int(bounds[-1]) ** 2), graph.n_nodes)
    merge = partial(_merge_rows, SharedArray.of(parts, np.uint32), bounds, merged)
    edges = np.r_[0, np.cumsum(graph.map(merge, label="Leiden", per_edge=TASK_BYTES_PER_EDGE))]
    cuts = [0]
    while cuts[-1] < len(merged):
        fitting = int(np.searchsorted(edges, edges[cuts[-1]] + LEVEL_EDGES, "right")) - 1
        cuts.append(min(max(fitting, cuts[-1] + FEWEST_JOINED), len(merged)))
    return Adjacency(bounds[cuts], _Joined(merged, cuts), np.diff(edges[cuts]))


class _Joined(Sequence[Rows]):
    """Runs of consecutive partitions, each stacked into one as it is read."""

    def __init__(self, parts: Parts, cuts: list[int]) -> None:
        self._parts, self._cuts = parts, cuts

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, number: int) -> Rows:  # type: ignore[override]
        return Rows.stacked([self._parts[each] for each in range(self._cuts[number], self._cuts[number + 1])])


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
