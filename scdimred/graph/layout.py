"""UMAP's layout (McInnes, Healy and Melville, 2018) by stochastic gradient descent, in any number of dimensions.

Updates are synchronous: in an epoch each node moves only itself, using the others' positions from the start of the
epoch. So tasks share nothing, their order does not matter, and a tile of nodes steps together in SIMD.
"""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.threads import spans, thread_map

TILE = 256
TASK_NODES = 32 * TILE
CROWD = 2**15  # the pool of negative samples, drawn anew in each epoch; a tile reads runs of it
MOST_STEPS = 32
LONGEST_PUSH = 4.0
NOBODY = 2**32 - 1
GOLDEN = 0.6180339887498949  # advancing phases by this samples each edge evenly over the epochs


def curve_parameters(spread: float, min_dist: float) -> tuple[float, float]:
    """Fit a and b so that 1 / (1 + a d²ᵇ) is about 1 up to `min_dist`, and then decays on the scale `spread`."""
    from scipy.optimize import curve_fit

    lengths = np.linspace(0, 3, 300)  # in units of spread, where the fit converges from a = b = 1
    wanted = np.exp(-np.maximum(lengths - min_dist / spread, 0))
    (a, b), _ = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), lengths, wanted)
    return float(a / spread ** (2 * b)), float(b)


def layout_bytes(n_nodes: int, n_dims: int) -> int:
    return n_nodes * (20 * n_dims + 32) + 12 * CROWD * n_dims


def optimize_layout(
    graph: sp.csr_matrix,
    start: np.ndarray,
    *,
    a: float,
    b: float,
    n_epochs: int,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: int = 5,
    seed: int = 0,
) -> np.ndarray:
    """Lay out a symmetric float32 CSR graph, from `start` scaled to fill [0, 10] on each axis."""
    n_nodes, rng = len(start), np.random.default_rng(seed)
    extent = np.ptp(start, axis=0)
    now = np.ascontiguousarray((start - start.min(axis=0)) * (10 / np.where(extent > 0, extent, 1)), np.float32)
    now += 1e-4 * rng.standard_normal(now.shape, np.float32)  # nodes at one spot feel no force from each other
    following, phases = np.empty_like(now), rng.random(n_nodes, np.float32)

    # UMAP visits a node in proportion to its strength, which scales pull and push alike and so does not change where
    # it comes to rest. Here all nodes take the mean number of steps, and the weaker ones take shorter steps.
    strengths, heaviest = graph @ np.ones(n_nodes, np.float32), graph.data.max(initial=0) or 1.0
    n_steps = int(np.clip(np.rint(strengths.mean() / heaviest), 1, MOST_STEPS))
    paces = np.minimum(strengths / np.float32(heaviest * n_steps), 1)
    edges = graph.indptr.astype(np.uint64), graph.indices.astype(np.int32, copy=False).view(np.uint32), graph.data
    nodes, tasks = (strengths, paces, phases), spans(n_nodes, TASK_NODES)

    def move(arguments: tuple[Any, ...], task: slice) -> None:
        _epoch(task.start, task.stop, *edges, *nodes, n_steps, negative_sample_rate, *arguments)

    for epoch in range(n_epochs):
        crowd = rng.integers(n_nodes, size=min(CROWD, 4 * n_nodes) + TILE, dtype=np.uint32)
        numbers = np.array([a, b, gamma, alpha * (1 - epoch / n_epochs), epoch * GOLDEN % 1], np.float32)
        state = numbers, rng.integers(2**63, dtype=np.uint64), crowd, now.take(crowd, axis=0).T.copy(), now, following
        thread_map(partial(move, state), tasks)
        now, following = following, now
    return now


@kernel(fast=True, inline=True)
def _power(x: np.float32, exponent: np.float32) -> np.float32:
    """Approximate xᵉ for x > 0 to about 0.1%, with cubics for log₂ of the mantissa and for 2 to a fraction."""
    bits = np.float32(x).view(np.int32)
    m = np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2.0**-23)
    log = np.float32(np.int32((bits >> 23) - 127))
    log += m * (np.float32(1.4228654) + m * (np.float32(-0.5820856) + m * np.float32(0.1592202)))
    log = min(max(log * exponent, np.float32(-60)), np.float32(60))
    whole = np.floor(log)
    f = log - whole
    rest = np.float32(1) + f * (np.float32(0.6954244) + f * (np.float32(0.2263077) + f * np.float32(0.0782679)))
    return rest * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@kernel
def _choose_partners(
    first: int,
    size: int,
    indptr: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    phases: np.ndarray,
    turn: np.float32,
    partners: np.ndarray,
) -> None:
    """Choose the neighbour that attracts each node at each step, by systematic sampling of its edges by weight."""
    n_steps = len(partners) - 1  # the last row takes what lies past the last step
    partners.fill(NOBODY)
    for lane in range(size):
        node = np.uint64(first + lane)
        partners[0, lane] = node
        along, stretch = phases[node] + turn, np.float32(n_steps) / max(strengths[node], np.float32(1e-30))
        along -= np.floor(along)
        for edge in range(indptr[node], indptr[node + np.uint64(1)]):
            partners[np.uint32(min(int(along), n_steps)), lane] = neighbors[edge]
            along += stretch * weights[edge]
    for step in range(1, n_steps):
        before, chosen = partners[step - 1], partners[step]
        for lane in range(size):
            chosen[lane] = before[lane] if chosen[lane] == NOBODY else chosen[lane]  # a heavy edge gets several steps


@kernel(fast=True, inline=True)
def _advance(places: np.ndarray, gaps: np.ndarray, forces: np.ndarray, rates: np.ndarray, limit: np.float32) -> None:
    """Move the nodes along `gaps`, and zero `forces`, which next accumulates squared distances."""
    for dim in range(len(places)):
        for lane in range(len(forces)):
            places[dim, lane] += rates[lane] * min(max(forces[lane] * gaps[dim, lane], -limit), limit)
    for lane in range(len(forces)):
        forces[lane] = 0


@kernel(fast=True)
def _epoch(
    first: int,
    last: int,
    indptr: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    paces: np.ndarray,
    phases: np.ndarray,
    n_steps: int,
    n_negatives: int,
    numbers: np.ndarray,
    key: np.uint64,
    crowd: np.ndarray,
    crowd_places: np.ndarray,
    now: np.ndarray,
    following: np.ndarray,
) -> None:
    a, b, gamma, rate, turn = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    n_dims, one, tiny, limit = now.shape[1], np.float32(1), np.float32(1e-12), np.float32(LONGEST_PUSH)
    # An edge pulls both its ends, and is stored twice. A node that moves only itself must feel it twice.
    pull, push = np.float32(-4) * a * b, np.float32(2) * gamma * b
    places, gaps = np.zeros((n_dims, TILE), np.float32), np.zeros((n_dims, TILE), np.float32)
    forces, rates = np.zeros(TILE, np.float32), np.zeros(TILE, np.float32)
    partners = np.empty((n_steps + 1, TILE), np.uint32)
    state = key ^ (np.uint64(first) * np.uint64(0x9E3779B97F4A7C15))
    for start in range(first, last, TILE):
        size = min(TILE, last - start)
        _choose_partners(start, size, indptr, neighbors, weights, strengths, phases, turn, partners)
        for lane in range(size):
            rates[lane] = rate * paces[start + lane]
            for dim in range(n_dims):
                places[dim, lane] = now[start + lane, dim]
        for step in range(n_steps):
            for dim in range(n_dims):
                for lane in range(size):
                    gaps[dim, lane] = now[partners[step, lane], dim]
                for lane in range(size):
                    gaps[dim, lane] = places[dim, lane] - gaps[dim, lane]
                    forces[lane] += gaps[dim, lane] * gaps[dim, lane]
            for lane in range(size):
                square = forces[lane] + tiny
                power = _power(square, b)
                forces[lane] = pull * power / (square * (one + a * power))
            _advance(places, gaps, forces, rates, limit + limit)

            for _ in range(n_negatives):
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                offset = ((state >> np.uint64(32)) * np.uint64(len(crowd) - TILE)) >> np.uint64(32)
                for dim in range(n_dims):
                    for lane in range(size):
                        gaps[dim, lane] = places[dim, lane] - crowd_places[dim, offset + np.uint64(lane)]
                        forces[lane] += gaps[dim, lane] * gaps[dim, lane]
                for lane in range(size):
                    square = forces[lane]
                    force = push / ((np.float32(1e-3) + square) * (one + a * _power(square + tiny, b)))
                    forces[lane] = force * np.float32(crowd[offset + np.uint64(lane)] != np.uint32(start + lane))
                _advance(places, gaps, forces, rates, limit)
        for lane in range(size):
            for dim in range(n_dims):
                following[start + lane, dim] = places[dim, lane]
