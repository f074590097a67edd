"""The Leiden algorithm (Traag, Waltman and van Eck, 2019) for modularity, on a symmetric CSR graph.

Each level moves nodes between communities, refines every community into connected parts, and makes each part a
node of the next level. The result is the nodes of the last level, so every community is connected.
"""

import threading
from functools import partial
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.threads import spans, thread_map
from .leiden_kernels import accept_moves, grow_parts, merge_rows, propose_moves, row_sums, sort_by_label

VISITS_PER_NODE = 3  # in a large level; what is left to gain is found more cheaply a level up
MIN_VISITS = 2**16
ROUGH_NODES = 2**14  # above this, the first iteration only merges nodes, and the next one corrects them
ROUGH_RESOLUTION = 1.2  # higher in that iteration, since the next one merges far more easily than it splits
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
    def of(cls, graph: sp.csr_matrix) -> "Level":
        """Wrap a CSR graph with positive weights. Float32 weights and int32 indices are not copied."""
        offsets = graph.indptr.astype(np.uint64)
        weights = graph.data.astype(np.float32, copy=False)
        neighbors = graph.indices.astype(np.int32, copy=False).view(np.uint32)
        return cls(offsets[:-1], offsets[1:], neighbors, weights, row_sums(offsets[:-1], offsets[1:], weights))


def leiden(graph: Level, resolution: float = 1.0, *, n_iterations: int = 2, seed: int = 0) -> np.ndarray:
    """Return each node's community, from 0. A negative `n_iterations` continues while modularity rises."""
    rng, penalty = np.random.default_rng(seed), resolution / (graph.strengths.sum() or 1.0)
    labels, best = np.arange(len(graph.strengths), dtype=np.uint32), -np.inf
    for number in count() if n_iterations < 0 else range(n_iterations):
        rough = number == 0 and n_iterations != 1 and len(labels) > ROUGH_NODES
        found = _iterate(graph, labels.copy(), penalty * (ROUGH_RESOLUTION if rough else 1), rng, rough)
        if n_iterations < 0 and not rough:
            best, previous = modularity(graph, found, resolution), best
            if best <= previous:
                break
        labels = found
    return labels.view(np.int32)


def leiden_each(graph: Level, resolutions: list[float], *, n_iterations: int = 2, seed: int = 0) -> list[np.ndarray]:
    """Run `leiden` at each resolution, in parallel as far as the budget allows."""
    run = partial(leiden, graph, n_iterations=n_iterations, seed=seed)
    work_bytes = BYTES_PER_EDGE * len(graph.neighbors) + BYTES_PER_NODE * len(graph.strengths)
    budget.require(work_bytes, "Leiden clustering")
    if len(resolutions) == 1:  # outside a task, its own steps get the threads
        return [run(resolutions[0])]
    return thread_map(run, resolutions, label="Leiden", task_bytes=work_bytes)


def modularity(graph: Level, labels: np.ndarray, resolution: float = 1.0) -> float:
    """Return the share of the weight inside communities, less `resolution` times the share expected by chance."""
    total = graph.strengths.sum()
    if not total:
        return 0.0
    merged = aggregate(graph, labels)
    between = row_sums(merged.starts, merged.stops, merged.weights).sum()
    return float(1 - between / total - resolution * np.square(merged.strengths / total).sum())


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
    thread_map(lambda task: merge_rows(*graph[:4], labels, members, bounds, *task, room[task[0]], *merged[:4]), tasks)
    return merged


def _iterate(
    graph: Level, communities: np.ndarray, penalty: float, rng: np.random.Generator, rough: bool
) -> np.ndarray:
    node_of = np.arange(len(communities), dtype=np.uint32)
    while True:
        n_nodes = len(communities)
        order = _shuffled(n_nodes, rng)
        if rough:
            communities = parts = _refine(graph, np.zeros_like(communities), order, penalty)
        else:
            _move_nodes(graph, communities, order, penalty)
            communities = _without_gaps(communities)
            parts = _refine(graph, communities, order, penalty)
        n_parts = int(parts.max()) + 1
        if n_parts == n_nodes:
            return node_of
        inherited = np.empty(n_parts, np.uint32)
        inherited[parts] = communities
        graph, communities, node_of = aggregate(graph, parts), inherited, parts[node_of]
        rough &= n_parts > ROUGH_NODES


def _move_nodes(graph: Level, communities: np.ndarray, order: np.ndarray, penalty: float) -> None:
    """Move each node to the community with the best gain, then revisit the nodes whose neighbours moved away."""
    n_nodes, degree = len(order), max((graph.stops - graph.starts).mean(), 1)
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
        if n_nodes < BATCHED_NODES or len(nodes) * degree < BATCHED_EDGES:
            propose(slice(len(nodes)), at_once=True)
        else:
            tasks = spans(len(nodes), min(int(TASK_EDGES / degree) + 1, n_nodes // BATCHES))
            for some in spans(len(tasks), round(n_nodes / BATCHES / tasks[0].stop)):
                thread_map(propose, tasks[some], task_bytes=8 * n_nodes)
                batch = slice(tasks[some][0].start, tasks[some][-1].stop)
                accept_moves(graph.strengths, communities, totals, penalty, nodes[batch], targets[batch], leads[batch])
        if len(again):
            nodes = order[again[order]]


def _refine(graph: Level, communities: np.ndarray, order: np.ndarray, penalty: float) -> np.ndarray:
    favor = FAVOR if len(order) > ROUGH_NODES else 1.0
    members, bounds, _, tasks = _groups(graph, communities, order)
    parts = np.empty_like(members)
    parts[members] = np.arange(len(members), dtype=np.uint32)
    thread_map(lambda task: grow_parts(*graph, members, bounds[task[0] : task[1] + 1], penalty, favor, parts), tasks)
    return _without_gaps(parts)


def _shuffled(n_nodes: int, rng: np.random.Generator) -> np.ndarray:
    run = -(-n_nodes // ORDER_RUNS)
    order = (rng.permutation(np.arange(0, n_nodes, run))[:, None] + np.arange(run)).ravel()
    return order[order < n_nodes].astype(np.uint32)


def _without_gaps(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0) - 1).astype(np.uint32)[labels]


def _groups(
    graph: Level, labels: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """Sort nodes by label. Also return each label's node and edge offsets, and ranges of labels of equal work."""
    members, bounds, edges = sort_by_label(graph.starts, graph.stops, labels, order, int(labels.max()) + 1)
    n_tasks = min(int(edges[-1]) // (2 * TASK_EDGES) + 1, MAX_TASKS)
    cuts = edges.searchsorted(np.arange(1, n_tasks) * edges[-1] // n_tasks)
    return members, bounds, edges, list(pairwise(sorted({0, *cuts.tolist(), len(bounds) - 1})))
