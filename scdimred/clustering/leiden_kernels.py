"""The numba kernels of the Leiden algorithm. Each takes the arrays of a `Level` first."""

import numpy as np

from ..engine.jit import empty, kernel, zeros
from ..engine.simd import prefetch

MIN_GAIN = 1e-6  # of a node's strength: below it, a gain is rounding
AHEAD = 6  # how many nodes ahead to prefetch
PART = np.dtype([("total", "f8"), ("link", "f4"), ("grown", "i4")], align=True)  # side by side, in one cache line


@kernel(fast=True)
def row_sums(starts: np.ndarray, stops: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = empty(len(starts), np.float64)
    for node in range(len(sums)):
        total = 0.0
        for edge in range(starts[node], stops[node]):
            total += weights[edge]
        sums[node] = total
    return sums


@kernel
def sort_by_label(
    starts: np.ndarray, stops: np.ndarray, labels: np.ndarray, order: np.ndarray, n_labels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    bounds, edges = zeros(n_labels + 2, np.int64), zeros(n_labels + 1, np.int64)
    for node in range(len(labels)):
        bounds[labels[node] + 2] += 1
        edges[labels[node] + 1] += np.int64(stops[node] - starts[node])
    for label in range(n_labels):
        bounds[label + 2] += bounds[label + 1]
        edges[label + 1] += edges[label]
    members = empty(len(order), np.uint32)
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
def _look_ahead(starts: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, nodes: np.ndarray, place: int) -> None:
    """Prefetch the rows of upcoming nodes. Their order is random, so cache misses would take most of the time."""
    prefetch(starts, nodes[np.uint64(min(place + 2 * AHEAD, len(nodes) - 1))])
    start = np.int64(starts[nodes[np.uint64(min(place + AHEAD, len(nodes) - 1))]])
    for edge in (start, start + 16):
        prefetch(neighbors, edge)
        prefetch(weights, edge)


@kernel
def propose_moves(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    communities: np.ndarray,
    totals: np.ndarray,
    penalty: float,
    nodes: np.ndarray,
    targets: np.ndarray,
    leads: np.ndarray,
    at_once: bool,
    again: np.ndarray,
    links: np.ndarray,
    linked: np.ndarray,
) -> None:
    """Find each node's best community, and its lead in edge weight over the current one. `at_once` also moves it.

    Neighbours outside the new community are marked in `again` for another visit, unless that array is empty.
    """
    for place in range(len(nodes)):
        _look_ahead(starts, neighbors, weights, nodes, place)
        node = nodes[place]
        own, strength, inside, outside = communities[node], strengths[node], np.float32(0), np.float32(0)
        for edge in range(starts[node], stops[node]):
            weight = weights[edge] * np.float32((communities[neighbors[edge]] == own) & (neighbors[edge] != node))
            inside, outside = inside + weight, outside + (weights[edge] - weight)
        cost, targets[place] = penalty * strength, own
        staying = inside - cost * (totals[own] - strength) + MIN_GAIN * strength
        if staying >= outside:  # true for most nodes: no other community can be better
            continue
        n_linked = _tally(links, linked, 0, np.uint32(len(communities) + node), np.float32(0))
        for edge in range(starts[node], stops[node]):
            n_linked = _tally(links, linked, n_linked, communities[neighbors[edge]], weights[edge])
        best, best_gain, links[own] = own, staying, 0
        for slot in range(n_linked):
            community = linked[slot]
            gain, links[community] = links[community] - cost * totals[community], 0
            if gain > best_gain:
                best, best_gain = community, gain
        if best == own:
            continue
        targets[place], leads[place] = best, best_gain + cost * totals[best] - inside
        if at_once:
            _move(communities, totals, node, strength, best)
        if len(again):
            for edge in range(starts[node], stops[node]):
                again[neighbors[edge] if communities[neighbors[edge]] != best else np.uint32(len(communities))] = True


@kernel(inline=True)
def _move(communities: np.ndarray, totals: np.ndarray, node: int, strength: float, target: int) -> None:
    totals[communities[node]] -= strength
    totals[target] += strength
    communities[node] = target


@kernel
def accept_moves(
    strengths: np.ndarray,
    communities: np.ndarray,
    totals: np.ndarray,
    penalty: float,
    nodes: np.ndarray,
    targets: np.ndarray,
    leads: np.ndarray,
) -> None:
    """Apply the proposed moves in turn, if they still gain given the communities' updated sizes."""
    for place in range(len(nodes)):
        node, target = nodes[place], targets[place]
        own, strength = communities[node], strengths[node]
        if target != own and leads[place] > penalty * strength * (totals[target] - totals[own] + strength):
            _move(communities, totals, node, strength, target)


@kernel
def grow_parts(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    members: np.ndarray,
    bounds: np.ndarray,
    penalty: float,
    favor: float,
    least_share: float,
    parts: np.ndarray,
) -> None:
    """Refine each community: every node that is still alone joins the linked part with the best gain.

    The gain of a part that has already grown counts `favor` times. A node joins none if its weight within the community
    is below `least_share` of its weight beyond it. `parts` starts as each node's position in `members`, where each
    community is contiguous, so the writes of other tasks never point into this one's range.
    """
    for community in range(len(bounds) - 1):
        first, size = bounds[community], bounds[community + 1] - bounds[community]
        table, linked = zeros(size + 1, PART), empty(size + 2, np.uint32)
        totals, links, grown = table["total"], table["link"], table["grown"]
        for place in range(size):
            totals[place] = strengths[members[first + place]]
        totals[size] = np.inf  # stands for every node of another community

        for place in range(size):
            _look_ahead(starts, neighbors, weights, members, first + place)
            if grown[place]:
                continue
            node, n_linked = members[first + place], 0
            for edge in range(starts[node], stops[node]):
                part = min(np.uint64(parts[neighbors[edge]] - first), np.uint64(size))
                n_linked = _tally(links, linked, n_linked, part, weights[edge])
            links[place] = 0  # ignore self-loops
            best, best_gain, cost = np.uint32(place), 0.0, penalty * strengths[node]
            weight, beyond = np.float32(0), links[size]
            for slot in range(n_linked):
                other = linked[slot]
                weight += links[other]
                gain, links[other] = (links[other] - cost * totals[other]) * (favor if grown[other] else 1.0), 0
                if gain > best_gain:
                    best, best_gain = other, gain
            if best != place and weight - beyond >= least_share * beyond:
                parts[node], grown[best] = first + best, True
                totals[best] += strengths[node]


@kernel
def merge_rows(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    n_labels: int,
    members: np.ndarray,
    bounds: np.ndarray,
    first_label: int,
    last_label: int,
    filled: int,
    with_loops: bool,
    new_starts: np.ndarray,
    new_stops: np.ndarray,
    new_neighbors: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    """Sum the rows of each group of `members` by the `labels` of their neighbours."""
    links, linked = zeros(n_labels, np.float64), empty(n_labels + 1, np.uint32)
    for label in range(first_label, last_label):
        n_linked = 0
        for place in range(bounds[label], bounds[label + 1]):
            _look_ahead(starts, neighbors, weights, members, place)
            for edge in range(starts[members[place]], stops[members[place]]):
                n_linked = _tally(links, linked, n_linked, labels[neighbors[edge]], weights[edge])
        new_starts[label] = filled
        for slot in range(n_linked):
            other = linked[slot]
            if with_loops or other != label:
                new_neighbors[np.uint64(filled)], new_weights[np.uint64(filled)] = other, links[other]
                filled += 1
            links[other] = 0
        new_stops[label] = filled


@kernel
def with_stand_ins(neighbors: np.ndarray, first: int, n_own: int, communities: np.ndarray) -> np.ndarray:
    """Number a partition's nodes from 0, and any other node by `n_own` plus its community, if those are given."""
    local = np.empty_like(neighbors)
    for edge in range(len(neighbors)):
        own, stand_in = (
            np.uint32(neighbors[edge] - first),
            np.uint32(n_own + (communities[neighbors[edge]] if len(communities) else 0)),
        )
        local[edge] = own if own < n_own else stand_in
    return local


@kernel
def weight_inside(
    starts: np.ndarray, stops: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, first: int, labels: np.ndarray
) -> float:
    total = 0.0
    for node in range(len(starts)):
        for edge in range(starts[node], stops[node]):
            total += weights[edge] * np.float32(labels[neighbors[edge]] == labels[first + node])
    return total
