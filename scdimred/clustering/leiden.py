"""The Leiden algorithm (Traag, Waltman and van Eck, 2019) for modularity, on a symmetric CSR graph.

Each level moves nodes between communities, refines every community into connected parts, and makes each part a
node of the next level. The result is the nodes of the last level, so every community is connected.
"""

from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.threads import thread_map

MAX_STARTS = 4  # on a small graph, where luck moves modularity most and a start costs least
STARTS_EDGES = 2**20
VISITS_PER_NODE = 3  # in a large level; what is left to gain is found more cheaply a level up
MIN_VISITS = 2**16
ORDER_RUNS = 2**12  # nodes are shuffled in this many runs, so that a large graph is still read in sequence
TASK_EDGES = 2**18
MAX_TASKS = 32
BYTES_PER_EDGE, BYTES_PER_NODE = 14, 80  # beside the graph: two coarser levels, and the labels
MIN_GAIN = 1e-6  # of a node's strength: below it, a gain is rounding


class Level(NamedTuple):
    """A graph whose rows may have gaps between them, so that tasks can write it side by side."""

    starts: np.ndarray
    stops: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    strengths: np.ndarray  # these include the edges inside a node, which its row leaves out

    @classmethod
    def of(cls, graph: Any) -> "Level":
        """Shares the arrays of a CSR graph that has positive float32 weights and int32 indices."""
        offsets = graph.indptr.astype(np.uint64)
        weights = graph.data.astype(np.float32, copy=False)
        neighbors = graph.indices.astype(np.int32, copy=False).view(np.uint32)
        return cls(offsets[:-1], offsets[1:], neighbors, weights, _row_sums(offsets[:-1], offsets[1:], weights))


def leiden(graph: Level, resolution: float = 1.0, *, n_iterations: int = 2, seed: int = 0) -> np.ndarray:
    """Each node's community, from 0. A negative `n_iterations` goes on while modularity rises."""
    n_starts = min(max(STARTS_EDGES // max(len(graph.neighbors), 1), 1), MAX_STARTS)
    rng = np.random.default_rng(seed)
    found = [_optimize(graph, resolution, n_iterations, rng) for _ in range(n_starts)]
    best = max(found, key=lambda labels: modularity(graph, labels, resolution)) if n_starts > 1 else found[0]
    return best.view(np.int32)


def leiden_each(graph: Level, resolutions: list[float], *, n_iterations: int = 2, seed: int = 0) -> list[np.ndarray]:
    """`leiden` at each resolution, side by side as far as the budget allows."""
    run = partial(leiden, graph, n_iterations=n_iterations, seed=seed)
    work_bytes = BYTES_PER_EDGE * len(graph.neighbors) + BYTES_PER_NODE * len(graph.strengths)
    budget.require(work_bytes, "Leiden clustering")
    if len(resolutions) == 1:  # outside a task, its own steps get the threads
        return [run(resolutions[0])]
    return thread_map(run, resolutions, label="Leiden", task_bytes=work_bytes)


def modularity(graph: Level, labels: np.ndarray, resolution: float = 1.0) -> float:
    """The share of the weight that lies inside communities, less `resolution` times the share expected there."""
    total = graph.strengths.sum()
    if not total:
        return 0.0
    merged = aggregate(graph, labels)
    between = _row_sums(merged.starts, merged.stops, merged.weights).sum()
    return float(1 - between / total - resolution * np.square(merged.strengths / total).sum())


def aggregate(graph: Level, labels: np.ndarray) -> Level:
    """The graph with one node for each label."""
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
    thread_map(lambda task: _merge_rows(*graph[:4], labels, members, bounds, *task, room[task[0]], *merged[:4]), tasks)
    return merged


def _optimize(graph: Level, resolution: float, n_iterations: int, rng: np.random.Generator) -> np.ndarray:
    labels = np.arange(len(graph.strengths), dtype=np.uint32)
    penalty = resolution / (graph.strengths.sum() or 1.0)
    best = -np.inf
    for _ in count() if n_iterations < 0 else range(n_iterations):
        labels = _iterate(graph, labels, penalty, rng)
        if n_iterations < 0:
            best, previous = modularity(graph, labels, resolution), best
            if best <= previous:
                break
    return labels


def _iterate(graph: Level, communities: np.ndarray, penalty: float, rng: np.random.Generator) -> np.ndarray:
    node_of = np.arange(len(communities), dtype=np.uint32)
    while True:
        n_nodes = len(communities)
        order = _shuffled(n_nodes, rng)
        max_visits = max(VISITS_PER_NODE * n_nodes, MIN_VISITS)
        _move_nodes(*graph, communities, order.copy(), penalty, max_visits, np.zeros((n_nodes, 2)))
        parts = _refine(graph, communities, order, penalty)
        n_parts = int(parts.max()) + 1
        if n_parts == n_nodes:
            return node_of
        inherited = np.empty(n_parts, np.uint32)
        inherited[parts] = communities
        graph, communities, node_of = aggregate(graph, parts), _without_gaps(inherited), parts[node_of]


def _shuffled(n_nodes: int, rng: np.random.Generator) -> np.ndarray:
    run = -(-n_nodes // ORDER_RUNS)
    order = (rng.permutation(np.arange(0, n_nodes, run))[:, None] + np.arange(run)).ravel()
    return order[order < n_nodes].astype(np.uint32)


def _without_gaps(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0) - 1).astype(np.uint32)[labels]


def _groups(
    graph: Level, labels: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """Nodes by label, each label's first node and first edge, and ranges of labels with equal work."""
    members, bounds, edges = _sort_by_label(graph.starts, graph.stops, labels, order, int(labels.max()) + 1)
    n_tasks = min(int(edges[-1]) // TASK_EDGES + 1, MAX_TASKS)
    cuts = np.searchsorted(edges, np.linspace(0, edges[-1], n_tasks + 1)[1:-1])
    return members, bounds, edges, list(pairwise(sorted({0, *cuts.tolist(), len(bounds) - 1})))


def _refine(graph: Level, communities: np.ndarray, order: np.ndarray, penalty: float) -> np.ndarray:
    members, bounds, _, tasks = _groups(graph, communities, order)
    places, parts = np.empty_like(members), np.empty_like(members)
    places[members] = np.arange(len(members), dtype=np.uint32)
    thread_map(lambda task: _grow_parts(*graph, members, places, bounds[task[0] : task[1] + 1], penalty, parts), tasks)
    return _without_gaps(parts)[places]


@kernel
def _row_sums(starts: np.ndarray, stops: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = np.empty(len(starts))
    for node in range(len(sums)):
        total = 0.0
        for edge in range(starts[node], stops[node]):
            total += weights[edge]
        sums[node] = total
    return sums


@kernel
def _sort_by_label(
    starts: np.ndarray, stops: np.ndarray, labels: np.ndarray, order: np.ndarray, n_labels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    bounds, edges = np.zeros(n_labels + 2, np.int64), np.zeros(n_labels + 1, np.int64)
    for node in range(len(labels)):
        bounds[labels[node] + 2] += 1
        edges[labels[node] + 1] += np.int64(stops[node] - starts[node])
    for label in range(n_labels):
        bounds[label + 2] += bounds[label + 1]
        edges[label + 1] += edges[label]
    members = np.empty(len(order), np.uint32)
    for node in order:
        members[bounds[labels[node] + 1]] = node
        bounds[labels[node] + 1] += 1
    return members, bounds[:-1], edges


@kernel(inline=True)
def _tally(links: np.ndarray, linked: np.ndarray, n_linked: int, label: int, weight: float) -> int:
    """Add to a label's weight, and list the label if it is new. A branch here would mostly be mispredicted."""
    before = links[label]
    links[label] = before + weight
    linked[np.uint64(n_linked)] = label
    return n_linked + (before == 0)


@kernel(inline=True)
def _best_link(
    links: np.ndarray, linked: np.ndarray, n_linked: int, totals: np.ndarray, cost: float, best: int, best_gain: float
) -> tuple[int, float]:
    """The listed label that gains most, if it beats `best`. The tally is cleared."""
    for slot in range(n_linked):
        label = linked[slot]
        gain = links[label] - cost * totals[label]
        links[label] = 0
        if gain > best_gain:
            best, best_gain = label, gain
    return best, best_gain


@kernel
def _move_nodes(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    communities: np.ndarray,
    queue: np.ndarray,
    penalty: float,
    max_visits: int,
    table: np.ndarray,
) -> None:
    """Move each queued node to the community that gains most, and queue the neighbours that it leaves behind."""
    n_nodes = len(communities)
    # A community's three numbers share a row of zeros, and so one cache miss.
    totals, sizes, links = table[:, 0], table.view(np.int32)[:, 2], table.view(np.float32)[:, 3]
    for node in range(n_nodes):
        totals[communities[node]] += strengths[node]
        sizes[communities[node]] += 1
    vacant, n_vacant = np.empty(n_nodes, np.uint32), 0
    for community in range(n_nodes):
        if sizes[community] == 0:
            vacant[n_vacant] = community
            n_vacant += 1
    linked = np.empty(n_nodes + 1, np.uint32)
    queued = np.ones(n_nodes, np.bool_)
    head, tail, n_queued = 0, 0, n_nodes

    for visit in range(max_visits):
        if n_queued == 0:
            break
        node = queue[head]
        head = head + 1 if head + 1 < n_nodes else 0
        n_queued -= 1
        queued[node] = False
        n_linked = 0
        for edge in range(starts[node], stops[node]):
            if neighbors[edge] != node:
                n_linked = _tally(links, linked, n_linked, communities[neighbors[edge]], weights[edge])
        own, strength = communities[node], strengths[node]
        totals[own] -= strength
        cost = penalty * strength
        staying = links[own] - cost * totals[own] + MIN_GAIN * strength
        best, best_gain = _best_link(links, linked, n_linked, totals, cost, own, staying)
        if best_gain < 0 and sizes[own] > 1:  # better off alone
            n_vacant -= 1
            best = vacant[n_vacant]
        totals[best] += strength
        if best == own:
            continue

        communities[node] = best
        sizes[best] += 1
        sizes[own] -= 1
        if sizes[own] == 0:
            vacant[n_vacant] = own
            n_vacant += 1
        if visit + n_queued < max_visits:
            for edge in range(starts[node], stops[node]):
                other = neighbors[edge]
                wanted = (communities[other] != best) & ~queued[other]
                queue[tail] = other  # the slot is free, since `node` has left the queue
                queued[other] |= wanted
                n_queued += wanted
                tail = tail + wanted if tail + wanted < n_nodes else 0


@kernel
def _grow_parts(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    members: np.ndarray,
    places: np.ndarray,
    bounds: np.ndarray,
    penalty: float,
    parts: np.ndarray,
) -> None:
    """Inside each community, let every node that is still alone join the linked part that gains most.

    Nodes and parts go by their place in `members`, where a community is one run that stays in cache.
    """
    for community in range(len(bounds) - 1):
        first, size = bounds[community], bounds[community + 1] - bounds[community]
        part_of, alone, totals = np.empty(size + 1, np.uint32), np.ones(size, np.bool_), np.empty(size + 1)
        for place in range(size):
            part_of[place], totals[place] = place, strengths[members[first + place]]
        part_of[size], totals[size] = size, np.inf  # stands for every node of another community
        links, linked = np.zeros(size + 1, np.float32), np.empty(size + 2, np.uint32)

        for place in range(size):
            if alone[place]:
                node, n_linked = members[first + place], 0
                for edge in range(starts[node], stops[node]):
                    other = min(np.uint64(places[neighbors[edge]] - first), np.uint64(size))
                    n_linked = _tally(links, linked, n_linked, part_of[other], weights[edge])
                links[place] = -np.inf
                best, _ = _best_link(links, linked, n_linked, totals, penalty * strengths[node], np.uint32(place), 0.0)
                links[place] = 0
                if best != place:
                    part_of[place], alone[best] = best, False
                    totals[best] += strengths[node]
            parts[first + place] = first + part_of[place]


@kernel
def _merge_rows(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    members: np.ndarray,
    bounds: np.ndarray,
    first_label: int,
    last_label: int,
    filled: int,
    new_starts: np.ndarray,
    new_stops: np.ndarray,
    new_neighbors: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    links, linked = np.zeros(len(new_starts)), np.empty(len(new_starts) + 1, np.uint32)
    for label in range(first_label, last_label):
        n_linked = 0
        for place in range(bounds[label], bounds[label + 1]):
            for edge in range(starts[members[place]], stops[members[place]]):
                n_linked = _tally(links, linked, n_linked, labels[neighbors[edge]], weights[edge])
        new_starts[label] = filled
        for slot in range(n_linked):
            other = linked[slot]
            if other != label:
                new_neighbors[np.uint64(filled)], new_weights[np.uint64(filled)] = other, links[other]
                filled += 1
            links[other] = 0
        new_stops[label] = filled
