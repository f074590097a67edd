"""UMAP's layout (McInnes, Healy and Melville, 2018) by stochastic gradient descent, in any number of dimensions.

Updates are synchronous: in an epoch each node moves only itself, using the others' positions from the start of the
epoch. So tasks share nothing, their order does not matter, and a tile of nodes steps together in SIMD.
"""

from contextlib import closing
from functools import partial
from math import ceil

import numpy as np

from ..engine.jit import kernel, zeros
from ..engine.progress import Progress
from ..engine.saving.checkpoints import resumable_loop
from ..engine.settings import settings
from ..engine.threads import spans
from ..partitions.adjacency import CHUNK_NODES, Adjacency
from ..partitions.storage import SharedArray
from ..partitions.tasks import cluster_threads, task_map
from .partners import TILE, Partners

TASK_NODES = 32 * TILE  # a task is a multiple of this; the layout does not depend on how the nodes are cut
MOST_TASK_BLOCKS = 16
FEWEST_CLUSTER_NODES = 2**19  # with no more than this, one thread ends an epoch before a cluster would answer
CROWD = 2**15  # the pool of negative samples, drawn anew in each epoch; a tile reads runs of it
LONGEST_PUSH = 4.0
DEFAULT_CURVE = 0.5830300203414425, 1.3341669924314914  # the fit for UMAP's defaults, to spare a slow import


def curve_parameters(spread: float, min_dist: float) -> tuple[float, float]:
    """Fit a and b so that 1 / (1 + a d²ᵇ) is about 1 up to `min_dist`, and then decays on the scale `spread`."""
    if (spread, min_dist) == (1, 0.5):
        return DEFAULT_CURVE
    from scipy.optimize import curve_fit

    lengths = np.linspace(0, 3, 300)  # in units of spread, where the fit converges from a = b = 1
    wanted = np.exp(-np.maximum(lengths - min_dist / spread, 0))
    (a, b), _ = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), lengths, wanted)
    return float(a / spread ** (2 * b)), float(b)


def layout_bytes(n_nodes: int, n_dims: int) -> int:
    """Return the memory of a layout, beside its graph and its table of partners."""
    return n_nodes * (12 * n_dims + 8) + 12 * CROWD * n_dims


def optimize_layout(
    graph: Adjacency,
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
    """Lay out a symmetric graph. `start`, in the order of the nodes, is overwritten. The result is by cell."""
    n_nodes, partners = graph.n_nodes, Partners.of(graph, n_epochs, seed)
    _fill_box(start, np.random.default_rng(seed))
    now = SharedArray.of(start) if n_nodes > FEWEST_CLUSTER_NODES else SharedArray(start)
    following = now.beside(start.shape, np.float32, resident=True)
    if threads := 0 if now.bound_to_process else cluster_threads():
        tasks = spans(n_nodes, TASK_NODES * ceil(n_nodes / threads / TASK_NODES))  # every task costs the scheduler time
    else:
        tasks = spans(n_nodes, TASK_NODES * min(ceil(n_nodes / settings.workers / TASK_NODES / 8), MOST_TASK_BLOCKS))
    settled = a, b, n_epochs, alpha, gamma, negative_sample_rate, seed
    with (
        resumable_loop("UMAP", (start, graph.sizes, settled), start.shape) as loop,
        closing(Progress("UMAP", n_epochs - loop.n_done)) as progress,
    ):
        if loop.n_done:
            now[0:n_nodes] = loop.state
        for epoch in range(loop.n_done, n_epochs):
            numbers = np.array([a, b, gamma, alpha * (1 - epoch / n_epochs)], np.float32)
            draws = None if threads else _draws(now, seed, epoch)  # workers draw their own, which spares the driver
            move = partial(_move, partners, now, following, negative_sample_rate, numbers, seed, epoch, draws)
            task_map(move, tasks)
            now, following = following, now
            loop.record(epoch + 1, now.whole)
            progress.advance()
    del following
    return graph.to_cells(now.whole()) if graph.order is not None else np.array(now.whole())


def _fill_box(places: np.ndarray, rng: np.random.Generator) -> None:
    """Scale each axis to [0, 10], in place, and part the nodes at one spot, which feel no force from each other."""
    low, high = (np.array([extreme(axis) for axis in places.T]) for extreme in (np.min, np.max))
    for rows in spans(len(places), CHUNK_NODES):
        places[rows] = (places[rows] - low) * (10 / np.where(high > low, high - low, 1))
        places[rows] += 1e-4 * rng.standard_normal(places[rows].shape, np.float32)


def _draws(now: SharedArray, seed: int, epoch: int) -> tuple[np.uint64, np.ndarray, np.ndarray]:
    """Return an epoch's key for choosing pushes, its pool of negative samples, and their positions."""
    rng, n_nodes = np.random.default_rng([seed, 1, epoch]), now.shape[0]
    key = rng.integers(2**63, dtype=np.uint64)
    crowd = rng.integers(n_nodes, size=min(CROWD, 4 * n_nodes) + TILE, dtype=np.uint32)
    return key, crowd, now.whole().take(crowd, axis=0).T.copy()


def _move(
    partners: Partners,
    now: SharedArray,
    following: SharedArray,
    n_negatives: int,
    numbers: np.ndarray,
    seed: int,
    epoch: int,
    draws: tuple[np.uint64, np.ndarray, np.ndarray] | None,
    nodes: slice,
) -> None:
    """Move some nodes for one epoch. `numbers` are a, b, gamma and the learning rate."""
    places, draws = now.whole(), draws or _draws(now, seed, epoch)
    for run, table, paces in partners.at(epoch, nodes):
        moved = np.empty_like(places[run])
        _epoch(run.start, table, paces, n_negatives, numbers, *draws, places, moved)
        following[run] = moved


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
    partners: np.ndarray,
    paces: np.ndarray,
    n_negatives: int,
    numbers: np.ndarray,
    key: np.uint64,
    crowd: np.ndarray,
    crowd_places: np.ndarray,
    now: np.ndarray,
    moved: np.ndarray,
) -> None:
    """Move the nodes from `first` on. `partners` is tiles × steps × TILE."""
    a, b, gamma, rate = numbers[0], numbers[1], numbers[2], numbers[3]
    n_dims, one, tiny, limit = now.shape[1], np.float32(1), np.float32(1e-12), np.float32(LONGEST_PUSH)
    # An edge pulls both its ends, and is stored twice. A node that moves only itself must feel it twice.
    pull, push = np.float32(-4) * a * b, np.float32(2) * gamma * b
    places, gaps = zeros((n_dims, TILE), np.float32), zeros((n_dims, TILE), np.float32)
    forces, rates = zeros(TILE, np.float32), zeros(TILE, np.float32)
    for tile in range(len(partners)):
        start, size = first + tile * TILE, min(TILE, len(moved) - tile * TILE)
        state = key ^ (np.uint64(start) * np.uint64(0x9E3779B97F4A7C15))
        for lane in range(size):
            rates[lane] = rate * paces[tile * TILE + lane]
            for dim in range(n_dims):
                places[dim, lane] = now[start + lane, dim]
        for step in range(partners.shape[1]):
            for dim in range(n_dims):
                for lane in range(size):
                    gaps[dim, lane] = now[partners[tile, step, lane], dim]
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
                moved[tile * TILE + lane, dim] = places[dim, lane]
