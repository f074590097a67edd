"""Soft clusters of cells on the unit sphere. Memberships are computed a tile at a time, and never stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..clustering.kmeans import fit_kmeans
from ..engine.jit import kernel
from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..graph.points import Points
from ..matrix.scan import add
from ..partitions.storage import SharedArray
from ..partitions.tasks import task_map, task_reduce
from ..stats.moments import Groups

SMALLEST_SIGMA = 0.03  # exp(2 / sigma) must be a float32
CELLS_PER_CLUSTER, MOST_CLUSTERS = 30, 100
SEEDING_CELLS, SEEDING_PASSES = 2**15, 10
TILE_ROWS = 1024
TASK_ROWS = 2**13, 2**17  # more with many batches, so that a task's table costs little beside its cells


class Tally(NamedTuple):
    """What each batch gives each cluster."""

    sizes: np.ndarray  # batches × clusters
    sums: np.ndarray | None  # batches × clusters × dimensions
    free_energy: float  # Σ over cells of −σ log Σₖ priorₖ exp(−distanceₖ / σ)


def unit_rows(points: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points))
    return (points / np.where(lengths > 0, lengths, 1)[:, None]).astype(np.float32, copy=False)


def first_centers(points: Any, n_clusters: int | None, seed: int) -> np.ndarray:
    """k-means on the directions of a sample. It reads every point, so any that is not finite is refused here."""
    source, count = Points(points, "euclidean"), n_clusters or round(points.shape[0] / CELLS_PER_CLUSTER)
    count = n_clusters or int(np.clip(count, 1, MOST_CLUSTERS))
    sample = unit_rows(source.take(source.draw(max(SEEDING_CELLS, 32 * count), np.random.default_rng(seed))))
    return fit_kmeans(sample, count, n_init=1, max_iter=SEEDING_PASSES, seed=seed, greedy=False).centers


def task_rows(batches: Groups) -> int:
    n_cells = len(batches.codes)
    return min(int(np.clip(min(64 * batches.count, (n_cells + 1) // 2), *TASK_ROWS)), n_cells)


@kernel(fast=True)
def _directions(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), points.shape[1]), np.float32)
    for number in range(len(rows)):
        point, square = points[rows[number]], np.float32(1e-30)
        for dim in range(len(point)):
            square += point[dim] * point[dim]
        factor = np.float32(1) / np.sqrt(square)
        for dim in range(len(point)):
            out[number, dim] = point[dim] * factor
    return out


@kernel(fast=True)
def _weigh(shares: np.ndarray, codes: np.ndarray, priors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turn affinities into memberships, add them to `sizes`, and return what each row was divided by."""
    totals = np.empty(len(shares), np.float32)
    for row in range(len(shares)):
        line, prior, size, total = shares[row], priors[codes[row]], sizes[codes[row]], np.float32(1e-37)
        for cluster in range(len(line)):
            total += line[cluster] * prior[cluster]
        totals[row], factor = total, np.float32(1) / total
        for cluster in range(len(line)):
            share = line[cluster] * prior[cluster] * factor
            line[cluster] = share = share if share > np.float32(1e-20) else np.float32(0)  # subnormals are slow
            size[cluster] += share
    return totals


@kernel
def _add_products(
    shares: np.ndarray, points: np.ndarray, runs: np.ndarray, codes: np.ndarray, sums: np.ndarray
) -> None:
    for run in range(len(runs) - 1):
        first, last = runs[run], runs[run + 1]
        product, table = np.dot(shares[first:last].T, points[first:last]).ravel(), sums[codes[first]].ravel()
        for entry in range(len(table)):
            table[entry] += product[entry]


@kernel
def _subtract_shifts(
    shares: np.ndarray, shifts: np.ndarray, runs: np.ndarray, codes: np.ndarray, rows: np.ndarray, points: np.ndarray
) -> None:
    for run in range(len(runs) - 1):
        first, last = runs[run], runs[run + 1]
        moves = np.dot(shares[first:last], shifts[codes[first]])
        for number in range(last - first):
            point = points[rows[first + number]]
            for dim in range(len(point)):
                point[dim] -= moves[number, dim]


def _runs(codes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.flatnonzero(codes[1:] != codes[:-1]) + 1, [len(codes)]])


@dataclass(frozen=True)
class SoftClusters:
    """A cell of batch b at direction z belongs to cluster k in proportion to priors[b, k] exp(−2(1 − z·yₖ) / σ)."""

    centers: np.ndarray
    sigma: float
    priors: np.ndarray

    def _tiles(self, block: np.ndarray, codes: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Rows, batches, memberships and their divisors, with the cells of a batch together."""
        axes, priors = unit_rows(self.centers).T * np.float32(2 / self.sigma), self.priors.astype(np.float32)
        order = np.argsort(codes, kind="stable")
        for tile in spans(len(order), TILE_ROWS):
            rows = order[tile]
            shares, own = _directions(block, rows) @ axes, codes[rows].astype(np.uint32)
            yield rows, own, shares, _weigh(np.exp(shares, out=shares), own, priors, sizes)

    def _task_bytes(self, batches: Groups) -> int:
        return 8 * (self.priors.size + 2 * task_rows(batches)) * self.centers.shape[1]

    def _tasks(self, batches: Groups) -> list[tuple[slice, np.ndarray]]:
        return [(rows, batches.codes[rows]) for rows in spans(len(batches.codes), task_rows(batches))]

    def tally(self, points: SharedArray, batches: Groups, summed: SharedArray | None = None) -> Tally:
        """Make one pass. Memberships come from `points`, and weigh the rows of `summed` if it is given."""
        task = partial(self._tally, points, summed)
        return Tally(*task_reduce(task, self._tasks(batches), add, task_bytes=self._task_bytes(batches)))

    def _tally(
        self, points: SharedArray, summed: SharedArray | None, task: tuple[slice, np.ndarray]
    ) -> tuple[Any, ...]:
        (span, batches), sizes, sums, energy = task, np.zeros(self.priors.shape), None, 0.0
        if summed is not None:
            values = read_rows(summed, span)
            sums = np.zeros((*sizes.shape, values.shape[1]), np.float32)
        for rows, codes, shares, totals in self._tiles(read_rows(points, span), batches, sizes):
            energy += 2 * len(rows) - self.sigma * np.log(totals).sum(dtype=np.float64)
            if sums is not None:
                _add_products(shares, values.take(rows, axis=0), _runs(codes), codes, sums)
        return sizes, sums, energy

    def shift(self, points: SharedArray, batches: Groups, original: SharedArray, shifts: np.ndarray) -> SharedArray:
        """Return `original` less each cell's mixture of `shifts`. It may overwrite other `points`."""
        in_place = points is not original and points.bound_to_process  # a worker's task may run twice
        out = points if in_place else original.beside(original.shape, np.float32)
        task = partial(self._shift, points, original, np.ascontiguousarray(shifts, np.float32), out)
        task_map(task, self._tasks(batches), task_bytes=self._task_bytes(batches))
        return out

    def _shift(
        self,
        points: SharedArray,
        original: SharedArray,
        shifts: np.ndarray,
        out: SharedArray,
        task: tuple[slice, np.ndarray],
    ) -> None:
        span, batches = task
        moved, sizes = read_rows(original, span).copy(), np.zeros(self.priors.shape)
        for rows, codes, shares, _ in self._tiles(read_rows(points, span), batches, sizes):
            _subtract_shifts(shares, shifts, _runs(codes), codes, rows, moved)
        out[span] = moved
