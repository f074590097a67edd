"""Nearest neighbours: exact for few points, otherwise by an inverted-file (IVF) index, with measured recall."""

from dataclasses import dataclass
from functools import partial
from math import ceil, inf, sqrt
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ..clustering.kmeans import fit_kmeans, nearest_centers
from ..engine import budget
from ..engine.simd import WIDTH
from ..engine.threads import spans, thread_map
from ..errors import InputError
from ..matrix.row_arrays import Embedding
from .knn_kernels import empty_panels, fill_panels, search_lists
from .points import Points

EXACT_POINTS = 2**14  # up to here, every pair is compared
LISTS_PER_ROOT = 1.5  # times the square root of the number of points
TRAINING_POINTS_PER_LIST = 40
TRAINING_PASSES = 5
RECALL_SAMPLE = 1024
LEAST_RECALL, STANDARD_ERRORS = 0.95, 5  # the sample's recall must exceed the least by this margin
FIRST_REACH, REACH_STEP = 0.2, 1.1
BATCH = 1024  # queries that scan each list together, and fit in the CPU cache
TASK_BYTES = 32 * 10**6


class Neighbors(NamedTuple):
    """Search results, one row per query and nearest first: int32 `indices`, float32 `distances`, and the recall."""

    indices: np.ndarray
    distances: np.ndarray
    recall: float


@dataclass(frozen=True)
class Effort:
    """The setting of a search for `k` neighbours: how far it looks beyond a query's own list, and its recall."""

    k: int
    reach: float
    recall: float


def nearest_neighbors(points: Embedding, k: int, *, metric: str = "euclidean", seed: int = 0) -> Neighbors:
    """Find the `k` nearest neighbours of each point, not counting the point itself."""
    n_points, n_dims = points.shape
    _check_count(k, n_points - 1)
    budget.require(search_bytes(n_points, n_dims, k), f"Finding {k} neighbours of {n_points:,} cells")
    return Index(points, metric=metric, seed=seed).among_themselves(k)


def search_bytes(n_points: int, n_dims: int, k: int) -> int:
    """Return the peak memory of an index and of the neighbours of its own points."""
    return n_points * (round(4.4 * n_dims) + 8 * k + 32)


class Index:
    """An inverted-file index: a copy of the points, grouped into lists by their nearest k-means centre."""

    def __init__(self, points: Embedding, *, metric: str = "euclidean", seed: int = 0) -> None:
        source = Points(points, metric)
        self.metric, self.shape, self._seed, self._distances = metric, source.shape, seed, source.distances
        used, homes = np.zeros(1, int), np.zeros(len(source), np.int32)
        centers = np.zeros((1, source.shape[1]), np.float32)
        if len(source) > EXACT_POINTS:
            centers = _list_centers(source, seed)
            homes = nearest_centers(source, centers)
            used = np.flatnonzero(np.bincount(homes))
        self._centers = centers[used]

        sizes = np.bincount(homes, minlength=1)[used]
        self._starts = np.r_[0, np.cumsum(-(-sizes // WIDTH))]  # in panels
        self._rows = np.full((self._starts[-1], WIDTH), -1, np.int32)
        slots = np.empty(len(source), np.int64)
        slots[_order(homes)] = np.arange(len(source)) + np.repeat(
            self._starts[:-1] * WIDTH - (np.cumsum(sizes) - sizes), sizes
        )
        self._rows.reshape(-1)[slots] = np.arange(len(source), dtype=np.int32)
        self._panels = empty_panels(len(self._rows), source.shape[1])
        thread_map(lambda rows: fill_panels(self._panels, slots[rows], source[rows]), source.blocks())

    def tune(self, queries: Embedding, k: int) -> Effort:
        """Find the effort that reaches the target recall on a sample of `queries`, to pass to `search`."""
        _check_count(k, self.shape[0])
        source = Points(queries, self.metric)
        if source.shape[1] != self.shape[1]:
            raise InputError(f"The queries have {source.shape[1]} dimensions, and the reference {self.shape[1]}.")
        if len(self._centers) == 1 or not len(source):
            return Effort(k, inf, 1.0)
        sample = source.take(source.draw(RECALL_SAMPLE, np.random.default_rng([self._seed, 1])))
        homes = nearest_centers(sample, self._centers)
        order = _order(homes)
        return self._tune(sample[order], homes[order], np.full(len(sample), -1, np.int32), k)

    def search(self, queries: np.ndarray, effort: Effort) -> Neighbors:
        """Find the neighbours of a block of queries, in the calling thread. A few thousand at a time is fastest."""
        block = Points(queries, self.metric)[0 : len(queries)]
        homes = nearest_centers(block, self._centers)
        order, found = _order(homes), _empty_neighbors(len(block), effort)
        for batch in spans(len(block), BATCH):
            rows = order[batch]
            no_own_rows = np.full(len(rows), -1, np.int32)
            found.indices[rows], squares = self._scan(block[rows], homes[rows], no_own_rows, effort.k, effort.reach)
            found.distances[rows] = self._distances(squares)
        return found

    def among_themselves(self, k: int) -> Neighbors:
        """Find the `k` nearest neighbours of each indexed point, not counting the point itself."""
        _check_count(k, self.shape[0] - 1)
        slots = np.flatnonzero(self._rows >= 0)
        effort = Effort(k, inf, 1.0)
        if len(self._centers) > 1:
            sample = np.sort(np.random.default_rng([self._seed, 1]).choice(slots, RECALL_SAMPLE, replace=False))
            effort = self._tune(*self._as_queries(sample), k)
        found = _empty_neighbors(len(slots), effort)

        def task(batch: slice) -> None:
            queries, homes, own = self._as_queries(slots[batch])
            found.indices[own], squares = self._scan(queries, homes, own, k, effort.reach)
            found.distances[own] = self._distances(squares)

        thread_map(task, spans(len(slots), BATCH), label="Neighbours", task_bytes=TASK_BYTES)
        return found

    def _as_queries(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coordinates, home lists and row numbers of the points in these slots."""
        panels, lanes = np.divmod(slots, WIDTH)
        homes = (np.searchsorted(self._starts, panels, "right") - 1).astype(np.int32)
        return np.ascontiguousarray(self._panels[panels, :, lanes]), homes, self._rows[panels, lanes]

    def _tune(self, queries: np.ndarray, homes: np.ndarray, own: np.ndarray, k: int) -> Effort:
        """Widen the search until its recall against exact search is high enough. A tie counts as found."""

        def squares_at(reach: float) -> np.ndarray:
            parts = spans(len(queries), RECALL_SAMPLE // 4)
            return np.concatenate(thread_map(lambda s: self._scan(queries[s], homes[s], own[s], k, reach)[1], parts))

        radii, reach = squares_at(inf)[:, -1:], FIRST_REACH
        while True:
            recalls = np.mean(squares_at(reach) <= radii, axis=1)
            hard = recalls[radii[:, 0] > 0]  # exact duplicates are always found, and would inflate the recall
            if not len(hard) or hard.mean() - STANDARD_ERRORS * hard.std() / sqrt(len(hard)) >= LEAST_RECALL:
                return Effort(k, reach, float(recalls.mean()))
            reach *= REACH_STEP if reach < 1 else 2  # few data sets need more than 1, so take large steps there

    def _scan(
        self, queries: np.ndarray, homes: np.ndarray, own: np.ndarray, k: int, reach: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbours' row numbers and squared distances. The queries must be sorted by home list."""
        query_panels = empty_panels(ceil(len(queries) / WIDTH), queries.shape[1])
        fill_panels(query_panels, np.arange(len(queries)), queries)
        squares = empty_panels(len(queries), ceil(k / WIDTH)).reshape(len(queries), -1)
        found = empty_panels(len(queries), ceil(k / WIDTH)).reshape(squares.shape).view(np.int32)
        lists = self._centers, self._starts, self._panels, self._rows
        search_lists(queries, query_panels, homes, own, *lists, reach, k - 1, squares, found)
        return found[:, :k], squares[:, :k]


def _list_centers(points: Points, seed: int) -> np.ndarray:
    """Fit the lists' centres. Similar ones are numbered together, so that a batch of queries visits few lists."""
    n_lists = min(round(LISTS_PER_ROOT * sqrt(len(points))), 2**16)
    sample = points.take(points.draw(TRAINING_POINTS_PER_LIST * n_lists, np.random.default_rng(seed)))
    fit = partial(fit_kmeans, n_init=1, max_iter=TRAINING_PASSES, seed=seed, greedy=False)
    centers = fit(sample, n_lists).centers
    return centers[_order(fit(centers, round(sqrt(n_lists))).labels)]


def _check_count(k: int, available: int) -> None:
    if not isinstance(k, Integral) or not 1 <= k <= available:
        raise InputError(f"Cannot find {k!r} neighbours among {max(available, 0)} cells. Ask for fewer, and 1 or more.")


def _order(homes: np.ndarray) -> np.ndarray:
    return np.argsort(homes.astype(np.uint16), kind="stable")  # 16 bits get a radix sort


def _empty_neighbors(n_queries: int, effort: Effort) -> Neighbors:
    """Allocate the result of a search."""
    shape = n_queries, effort.k
    return Neighbors(np.empty(shape, np.int32), np.empty(shape, np.float32), effort.recall)
