"""k-means in bounded memory: several starts on a sample, then Lloyd passes streamed over every point."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil, log

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.scratch import read_rows
from ..engine.threads import spans, thread_map
from ..errors import InputError, check_numbers, counted
from ..matrix.row_arrays import Embedding, rows_at
from ..partitions.storage import SharedArray
from ..partitions.tasks import task_map

SAMPLE_ROWS = 2**16  # the starts see this many points, or SAMPLE_ROWS_PER_CLUSTER a cluster if that is more
SAMPLE_ROWS_PER_CLUSTER = 64
QUICK_SEEDING_ROWS_PER_CLUSTER = 16
STREAMED_PASSES = 10  # centres from the sample are already close
TOLERANCE = 1e-5  # a pass that lowers the inertia by less than this share is the last
START_TOLERANCE = 1e-3  # the same, for starts that compete: only the best is taken further
READ_ROWS = 2**14
MAX_TASKS = 128  # each returns one sum a centre
TILE_PRODUCTS = 2**16  # points × centres whose products stay in cache


@dataclass(frozen=True)
class KMeansFit:
    """A k-means result: the centres, each point's nearest centre, and the sum of squared distances to it."""

    centers: np.ndarray
    labels: np.ndarray
    inertia: float


def fit_kmeans(
    points: Embedding, n_clusters: int, *, n_init: int = 10, max_iter: int = 300, seed: int = 0, greedy: bool = True
) -> KMeansFit:
    """Fit k-means, keeping the best of `n_init` k-means++ starts.

    `greedy=False` seeds from a small sample with one candidate per centre, which is faster for hundreds of centres. A
    cluster stays empty only if there are fewer distinct points than clusters.
    """
    n_points, n_dims = points.shape
    check_numbers(1, whole=True, n_clusters=n_clusters, n_init=n_init, max_iter=max_iter)
    if n_clusters > n_points:
        raise InputError(f"Cannot form {n_clusters} clusters from {counted(n_points, 'cell')}. Lower n_clusters.")
    n_sampled = min(n_points, max(SAMPLE_ROWS, SAMPLE_ROWS_PER_CLUSTER * n_clusters))
    start_bytes = 8 * n_sampled * (n_dims + 16) + 8 * MAX_TASKS * n_clusters * n_dims
    budget.require(4 * n_points + start_bytes, f"k-means with {n_clusters} clusters")

    sample_rng, *start_rngs = np.random.default_rng(seed).spawn(1 + n_init)
    sample = _sample(points, n_sampled, sample_rng)

    def start(rng: np.random.Generator, tolerance: float = START_TOLERANCE) -> KMeansFit:
        return _lloyd(sample, _seed(sample, n_clusters, greedy, rng), max_iter, tolerance)

    if n_init == 1:  # outside a task, so that its passes get the threads
        best = start(start_rngs[0], TOLERANCE)
    else:
        fits = thread_map(start, start_rngs, task_bytes=start_bytes)
        best = _lloyd(sample, min(fits, key=lambda fit: fit.inertia).centers, max_iter)
    if n_sampled == n_points:
        return best
    return _lloyd(SharedArray.of(points), best.centers, min(max_iter, STREAMED_PASSES), label="k-means")


def nearest_centers(points: Embedding, centers: np.ndarray) -> np.ndarray:
    """Return the number of each point's nearest centre, as int32."""
    labels = np.empty(points.shape[0], np.int32)

    def task(rows: slice) -> None:
        for run, _, nearest in _assign(points, rows, centers):
            labels[run] = nearest

    thread_map(task, _tasks(len(labels)))
    return labels


def _tasks(n_points: int) -> list[slice]:
    return spans(n_points, max(READ_ROWS // 4, ceil(n_points / MAX_TASKS)))


def _sample(points: Embedding, size: int, rng: np.random.Generator) -> np.ndarray:
    n_points = points.shape[0]
    if size == n_points:
        return read_rows(points, slice(0, n_points))
    return rows_at(points, np.sort(rng.choice(n_points, size, replace=False)), READ_ROWS)


def _seed(sample: np.ndarray, n_clusters: int, greedy: bool, rng: np.random.Generator) -> np.ndarray:
    if not greedy:
        sample = sample[rng.permutation(len(sample))[: QUICK_SEEDING_ROWS_PER_CLUSTER * n_clusters]]
    draws = rng.random((n_clusters, 2 + int(log(n_clusters)) if greedy else 1))
    return sample[_plus_plus(np.ascontiguousarray(sample.T), draws)]


def _lloyd(
    points: Embedding, centers: np.ndarray, max_iter: int, tolerance: float = TOLERANCE, label: str = ""
) -> KMeansFit:
    shared = points if isinstance(points, SharedArray) else SharedArray(points)
    labels = shared.beside((points.shape[0],), np.int32)
    previous = np.inf
    for n_updates in range(max_iter + 1):
        found = task_map(partial(_update, shared, centers, labels), _tasks(points.shape[0]), label=label)
        sums, sizes, inertias, reach, farthest = zip(*found, strict=True)
        inertia, size = sum(inertias), np.sum(sizes, axis=0)
        if not np.isfinite(inertia):
            raise InputError("The embedding holds NaN or infinite values. Remove those cells, or compute it again.")
        if n_updates == max_iter or inertia >= previous * (1 - tolerance):
            break
        previous = inertia
        centers = np.where(size[:, None] > 0, sum(sums) / np.maximum(size, 1)[:, None], centers).astype(np.float32)
        if len(empty := np.flatnonzero(size == 0)):  # restart these at the points farthest from their centres
            worst = np.argsort(-np.concatenate(reach), kind="stable")[: len(empty)]
            centers[empty] = np.concatenate(farthest)[worst]
    return KMeansFit(centers, labels[0 : points.shape[0]], float(inertia))


def _update(
    points: Embedding, centers: np.ndarray, labels: SharedArray, rows: slice
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray, np.ndarray]:
    """Label some points. Return each centre's sum and size, the inertia, and each centre's farthest point."""
    sums, sizes, inertia = np.zeros(centers.shape), np.zeros(len(centers), np.int64), 0.0
    reach, farthest = np.zeros(len(centers), np.float32), centers.copy()
    for run, block, nearest in _assign(points, rows, centers):
        labels[run] = nearest
        inertia += _accumulate(block, nearest, centers, sums, sizes, reach, farthest)
    return sums, sizes, inertia, reach, farthest


def _assign(points: Embedding, rows: slice, centers: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield runs of these rows, each with its points and their nearest centres."""
    origin = centers.mean(axis=0, dtype=np.float64).astype(np.float32)  # centring avoids cancellation in float32
    shifted = np.asarray(centers - origin, np.float32)
    half_norms = 0.5 * np.einsum("ij,ij->i", shifted, shifted)
    tile_rows = max(128, min(TILE_PRODUCTS // len(centers), 1024))
    for start in range(rows.start, rows.stop, READ_ROWS):
        block = read_rows(points, run := slice(start, min(start + READ_ROWS, rows.stop)))
        nearest = np.empty(len(block), np.int32)
        for tile in spans(len(block), tile_rows):
            _closest(shifted @ (block[tile] - origin).T, half_norms, nearest[tile])
        yield run, block, nearest


@kernel
def _closest(products: np.ndarray, half_norms: np.ndarray, nearest: np.ndarray) -> None:
    """Find each point's nearest centre. `products` is centres × points, so that the inner loop vectorises."""
    lowest = np.full(len(nearest), np.inf, np.float32)
    nearest[:] = 0
    for center in range(len(half_norms)):
        row, half_norm, number = products[center], half_norms[center], np.int32(center)
        for point in range(len(nearest)):
            score = half_norm - row[point]
            closer = score < lowest[point]
            nearest[point] = number if closer else nearest[point]
            lowest[point] = score if closer else lowest[point]


@kernel(fast=True)
def _accumulate(
    block: np.ndarray,
    nearest: np.ndarray,
    centers: np.ndarray,
    sums: np.ndarray,
    sizes: np.ndarray,
    reach: np.ndarray,
    farthest: np.ndarray,
) -> float:
    """Add points to their centres' sums, track each centre's farthest point, and return the inertia."""
    inertia = 0.0
    for point in range(len(block)):
        center = np.uint32(nearest[point])
        squared = np.float32(0)
        for dim in range(block.shape[1]):
            sums[center, dim] += block[point, dim]
            squared += (block[point, dim] - centers[center, dim]) ** 2
        sizes[center] += 1
        inertia += float(squared)
        if squared > reach[center]:
            reach[center] = squared
            for dim in range(block.shape[1]):
                farthest[center, dim] = block[point, dim]
    return inertia


@kernel(fast=True)
def _plus_plus(columns: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Choose k-means++ seeds from dims × points. Each row of `draws` samples the candidates for one centre."""
    n_dims, n_points = columns.shape
    chosen = np.empty(len(draws), np.int64)
    closest = np.full(n_points, np.inf, np.float32)
    best, trial = np.empty(n_points, np.float32), np.empty(n_points, np.float32)
    total = 0.0
    for center in range(len(draws)):
        best_total = np.inf
        for attempt in range(draws.shape[1] if center else 1):
            candidate = 0 if center else int(draws[0, 0] * n_points)
            left = draws[center, attempt] * total
            while center and candidate < n_points - 1 and left >= closest[candidate]:
                left -= closest[candidate]
                candidate += 1
            trial[:] = 0
            for dim in range(n_dims):
                column, value = columns[dim], columns[dim, candidate]
                for point in range(n_points):
                    trial[point] += (column[point] - value) ** 2
            trial_total = 0.0
            for point in range(n_points):
                trial[point] = min(trial[point], closest[point])
                trial_total += trial[point]
            if attempt == 0 or trial_total < best_total:
                chosen[center], best_total = candidate, trial_total
                best, trial = trial, best
        closest, best, total = best, closest, best_total
    return chosen
