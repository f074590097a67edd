"""The Leiden algorithm (Traag, Waltman and van Eck, 2019) for modularity, on a symmetric graph.

Each level moves nodes between communities, refines every community into connected parts, and makes each part a
node of the next level. The result is the nodes of the last level, so every community is connected.
"""

from functools import partial
from itertools import count
from operator import add

import numpy as np

from ..engine import budget
from ..engine.threads import thread_map
from ..partitions.adjacency import Adjacency, Partition, Rows, look_up
from ..partitions.storage import SharedArray
from .leiden_kernels import weight_inside
from .levels import BYTES_PER_EDGE, BYTES_PER_NODE, ROUGH_NODES, Level, iterate
from .partitioned_levels import TASK_BYTES_PER_EDGE, coarsened, label_strengths

ROUGH_RESOLUTION = 1.2  # higher in the rough iteration, since the next one merges far more easily than it splits
LABEL_BYTES = 20  # for each node of a partitioned graph: its order, and its labels before and after a pass


def leiden(graph: Adjacency, resolution: float = 1.0, *, n_iterations: int = 2, seed: int = 0) -> np.ndarray:
    """Return each cell's community, from 0. A negative `n_iterations` continues while modularity rises.

    The first iteration on a large graph is rough: it only merges nodes, and the next one corrects them.
    """
    rng, penalty = np.random.default_rng(seed), resolution / (total_weight(graph) or 1.0)
    n_iterations = 2 if n_iterations == 1 and graph.is_partitioned else n_iterations
    labels, best = None, -np.inf
    for number in count() if n_iterations < 0 else range(n_iterations):
        rough = number == 0 and n_iterations != 1 and (graph.is_partitioned or graph.n_nodes > ROUGH_NODES)
        found = _iteration(graph, labels, penalty * (ROUGH_RESOLUTION if rough else 1), rng, rough)
        if n_iterations < 0 and not rough:
            best, previous = _modularity(graph, found, resolution), best
            if best <= previous:
                break
        labels = found
    assert labels is not None
    return graph.to_cells(labels).view(np.int32)


def _iteration(
    graph: Adjacency, labels: np.ndarray | None, penalty: float, rng: np.random.Generator, rough: bool
) -> np.ndarray:
    last, communities, node_of = coarsened(graph, labels, penalty, rng)
    budget.require(leiden_bytes(last), "Leiden clustering")
    return look_up(iterate(Level.of(Rows(*last.parts[0])), communities, penalty, rng, rough), node_of)


def leiden_each(
    graph: Adjacency, resolutions: list[float], *, n_iterations: int = 2, seed: int = 0
) -> list[np.ndarray]:
    """Run `leiden` at each resolution. On one partition they run in parallel, as far as the budget allows."""
    run = partial(leiden, graph, n_iterations=n_iterations, seed=seed)
    budget.require(leiden_bytes(graph) + 4 * graph.n_nodes * len(resolutions), "Leiden clustering")
    if len(resolutions) == 1 or graph.is_partitioned:  # outside a task, its own steps get the threads
        return list(map(run, resolutions))
    return thread_map(run, resolutions, label="Leiden", task_bytes=leiden_bytes(graph))


def leiden_bytes(graph: Adjacency) -> float:
    """Return the memory that clustering needs beside the graph."""
    if graph.is_partitioned:
        return LABEL_BYTES * graph.n_nodes + graph.task_bytes(TASK_BYTES_PER_EDGE)
    return BYTES_PER_EDGE * graph.n_edges + BYTES_PER_NODE * graph.n_nodes


def total_weight(graph: Adjacency) -> float:
    return graph.sum(_weight, add)


def _weight(part: Partition) -> float:
    return float(Level.of(part.edges).strengths.sum())


def modularity(graph: Adjacency, labels: np.ndarray, resolution: float = 1.0) -> float:
    """Return the share of the weight inside communities of cells, less `resolution` times that expected by chance."""
    return _modularity(graph, graph.to_nodes(labels).astype(np.uint32), resolution)


def _modularity(graph: Adjacency, labels: np.ndarray, resolution: float) -> float:
    shared = SharedArray.of(labels, np.uint32)
    strengths = label_strengths(graph, shared, int(labels.max()) + 1)
    if not (total := strengths.sum()):
        return 0.0
    return float(graph.sum(partial(_inside, shared), add) / total - resolution * np.square(strengths / total).sum())


def _inside(labels: SharedArray, part: Partition) -> float:
    return weight_inside(*Level.of(part.edges)[:4], part.nodes.start, labels.whole())
