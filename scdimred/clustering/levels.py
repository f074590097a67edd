"""One iteration of the Leiden algorithm on a graph in memory: moving nodes, refining and aggregating."""

import threading
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..engine.threads import spans, thread_map
from ..partitions.adjacency import Rows, offsets_of
from .leiden_kernels import accept_moves, grow_parts, merge_rows, propose_moves, row_sums, sort_by_label

VISITS_PER_NODE = 3  # in a large level; what is left to gain is found more cheaply a level up
MIN_VISITS = 2**16
ROUGH_NODES = 2**14  # above this, the first iteration only merges nodes, and the next one corrects them
FAVOR = 2.0  # in a level that large, favours parts that have already grown, which leaves fewer levels
ORDER_RUNS = 2**12  # nodes are shuffled in this many runs, so that a large graph is still read in sequence
BATCHES = 8  # per level; the nodes of one batch choose their moves in parallel
BATCHED_NODES, BATCHED_EDGES = 2**13, 2**19  # with fewer, nodes move one by one
TASK_EDGES = 2**16
MAX_TASKS = 32
BYTES_PER_EDGE, BYTES_PER_NODE = 14, 80  # beside the graph: two coarser levels, and the labels


class Level(NamedTuple):
    """One level's graph, in CSR form with gaps allowed between rows, so that tasks can write it in parallel."""

    starts: np.ndarray
    stops: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    strengths: np.ndarray  # weighted degrees, including the edges inside a node, which its row leaves out

    @classmethod
    def of(cls, edges: Rows) -> "Level":
        """Wrap rows with positive weights, without copying the edges."""
        offsets = edges.indptr.astype(np.uint64)
        rows = offsets[:-1], offsets[1:]
        return cls(*rows, edges.indices.view(np.uint32), edges.data, row_sums(*rows, edges.data))

    def to_csr(self) -> sp.csr_matrix:
        lengths = (self.stops - self.starts).astype(np.int64)
        indptr = offsets_of(lengths)
        edges = np.arange(indptr[-1]) + np.repeat(self.starts.astype(np.int64) - indptr[:-1], lengths)
        return Rows(indptr, self.neighbors[edges].view(np.int32), self.weights[edges]).to_csr(len(lengths))


def aggregate(graph: Level, labels: np.ndarray) -> Level:
    """Return the graph in which the nodes of each label are merged into one."""
    labels = labels.astype(np.uint32, copy=False)
    members, bounds, room, tasks = _groups(graph, labels, np.arange(len(labels), dtype=np.uint32))
    n_groups = len(bounds) - 1
    merged = Level(
        np.empty(n_groups, np.uint64),
        np.empty(n_groups, np.uint64),
        np.empty(room[-1], np.uint32),
        np.empty(room[-1], np.float32),
        np.bincount(labels, graph.strengths),
    )

    def merge(task: tuple[int, int]) -> None:
        merge_rows(*graph[:4], labels, n_groups, members, bounds, *task, room[task[0]], False, *merged[:4])

    thread_map(merge, tasks)
    return merged


def iterate(graph: Level, communities: np.ndarray, penalty: float, rng: np.random.Generator, rough: bool) -> np.ndarray:
    """Improve `communities` level by level. Large levels of a `rough` iteration only merge nodes."""
    node_of = np.arange(len(communities), dtype=np.uint32)
    while True:
        n_nodes = len(communities)
        rough &= n_nodes > ROUGH_NODES
        order = shuffled(n_nodes, rng)
        if rough:
            communities = parts = refine(graph, np.zeros_like(communities), order, penalty, FAVOR)
        else:
            move_nodes(graph, communities, order, penalty)
            communities = without_gaps(communities)
            parts = refine(graph, communities, order, penalty, FAVOR if n_nodes > ROUGH_NODES else 1.0)
        n_parts = int(parts.max()) + 1
        if n_parts == n_nodes:
            return node_of
        inherited = np.empty(n_parts, np.uint32)
        inherited[parts] = communities
        graph, communities, node_of = aggregate(graph, parts), inherited, parts[node_of]


def move_nodes(graph: Level, communities: np.ndarray, order: np.ndarray, penalty: float) -> None:
    """Move each node in `order` to the community with the best gain, then revisit those whose neighbours left."""
    n_nodes, degree = len(communities), max((graph.stops - graph.starts).mean(), 1)
    totals = np.bincount(communities, graph.strengths, 2 * n_nodes)  # each node has a vacant community of its own
    nodes, visits_left = order, max(VISITS_PER_NODE * n_nodes, MIN_VISITS)
    targets, leads, thread = np.empty(n_nodes, np.uint32), np.empty(n_nodes, np.float32), threading.local()

    def propose(span: slice, at_once: bool = False) -> None:
        if not hasattr(thread, "tally"):
            thread.tally = np.zeros(2 * n_nodes, np.float32), np.empty(n_nodes + 2, np.uint32)
        moves = nodes[span], targets[span], leads[span]
        propose_moves(*graph, communities, totals, penalty, *moves, at_once, again, *thread.tally)

    while len(nodes) and visits_left > 0:
        visits_left -= len(nodes)
        again = np.zeros(n_nodes + 1 if visits_left > 0 else 0, bool)
        if len(order) < n_nodes or n_nodes < BATCHED_NODES or len(nodes) * degree < BATCHED_EDGES:
            propose(slice(len(nodes)), at_once=True)
        else:
            tasks = spans(len(nodes), min(int(TASK_EDGES / degree) + 1, n_nodes // BATCHES))
            for some in spans(len(tasks), round(n_nodes / BATCHES / tasks[0].stop)):
                thread_map(propose, tasks[some], task_bytes=8 * n_nodes)
                batch = slice(tasks[some][0].start, tasks[some][-1].stop)
                accept_moves(graph.strengths, communities, totals, penalty, nodes[batch], targets[batch], leads[batch])
        if len(again):
            nodes = order[again[order]]


def refine(
    graph: Level, communities: np.ndarray, order: np.ndarray, penalty: float, favor: float, least_share: float = 0.0
) -> np.ndarray:
    """Split every community into connected parts, and return each node's part."""
    members, bounds, _, tasks = _groups(graph, communities, order)
    parts = np.empty_like(members)
    parts[members] = np.arange(len(members), dtype=np.uint32)
    rules = penalty, favor, least_share
    thread_map(lambda task: grow_parts(*graph, members, bounds[task[0] : task[1] + 1], *rules, parts), tasks)
    return without_gaps(parts)


def shuffled(n_nodes: int, rng: np.random.Generator) -> np.ndarray:
    run = -(-n_nodes // ORDER_RUNS)
    order = (rng.permutation(np.arange(0, n_nodes, run))[:, None] + np.arange(run)).ravel()
    return order[order < n_nodes].astype(np.uint32)


def without_gaps(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0) - 1).astype(np.uint32)[labels]


def _groups(
    graph: Level, labels: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """Sort nodes by label. Also return each label's node and edge offsets, and ranges of labels of equal work."""
    members, bounds, edges = sort_by_label(graph.starts, graph.stops, labels, order, int(labels.max()) + 1)
    n_tasks = min(int(edges[-1]) // (2 * TASK_EDGES) + 1, MAX_TASKS)
    cuts = edges.searchsorted(np.arange(1, n_tasks) * edges[-1] // n_tasks)
    return members, bounds, edges, list(pairwise(sorted({0, *cuts.tolist(), len(bounds) - 1})))
