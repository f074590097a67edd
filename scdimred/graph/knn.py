"""Nearest neighbours in memory: exact for few points, otherwise by an inverted-file index, with measured recall."""

from math import inf, sqrt
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ..clustering.kmeans import nearest_centers
from ..engine import budget
from ..engine.threads import spans, thread_map
from ..errors import InputError, counted
from ..matrix.row_arrays import Embedding
from ..partitions.shuffle import by_bucket
from .effort import RECALL, SAMPLE_QUERIES, Accuracy, Effort, least_effort
from .lists import Lists, Queries, Search
from .points import Points

EXACT_POINTS = 2**14  # up to here, every pair is compared
LISTS_PER_ROOT = 1.5  # times the square root of the number of points
TASK_QUERIES = 1024
TASK_BYTES = 32 * 10**6
USUAL_TARGET = Accuracy(RECALL, inf)


class Neighbors(NamedTuple):
    """Search results, one row per query and nearest first: int32 `indices`, float32 `distances`, and their accuracy."""

    indices: np.ndarray
    distances: np.ndarray
    accuracy: Accuracy


def nearest_neighbors(
    points: Embedding, k: int, *, metric: str = "euclidean", seed: int = 0, target: Accuracy = USUAL_TARGET
) -> Neighbors:
    """Find the `k` nearest neighbours of each point, not counting the point itself."""
    n_points, n_dims = points.shape
    _check_count(k, n_points - 1)
    budget.require(search_bytes(n_points, n_dims, k), f"Finding {k} neighbours of {n_points:,} cells")
    return Index(points, metric=metric, seed=seed).among_themselves(k, target)


def search_bytes(n_points: int, n_dims: int, k: int) -> int:
    """Return the peak memory of an index and of the neighbours of its own points."""
    return n_points * (round(6.6 * n_dims) + 8 * k + 32)


class Index:
    """A copy of some points, in which the neighbours of any others can be found."""

    def __init__(self, points: Embedding, *, metric: str = "euclidean", seed: int = 0) -> None:
        source = Points(points, metric)
        self.metric, self.shape, self._seed, self._distances = metric, source.shape, seed, source.distances
        n_lists = min(round(LISTS_PER_ROOT * sqrt(len(source))), 2**16) if len(source) > EXACT_POINTS else 1
        self._lists = Lists.of(source, n_lists, seed)

    def tune(self, queries: Embedding, k: int, target: Accuracy = USUAL_TARGET) -> Effort:
        """Find the effort that reaches the target on a sample of `queries`, to pass to `search`."""
        _check_count(k, self.shape[0])
        source = Points(queries, self.metric)
        if source.shape[1] != self.shape[1]:
            raise InputError(f"The queries have {source.shape[1]} dimensions, and the reference {self.shape[1]}.")
        if len(self._lists.centers) == 1 or not len(source):
            return Effort(k)
        sample = source.take(source.draw(SAMPLE_QUERIES, np.random.default_rng([self._seed, 1])))
        return self._tune(self._sorted(sample)[1], k, target)

    def search(self, queries: np.ndarray, effort: Effort) -> Neighbors:
        """Find the neighbours of a block of queries, in the calling thread. A few thousand at a time is fastest."""
        order, block = self._sorted(Points(queries, self.metric)[0 : len(queries)])
        found = _empty_neighbors(len(order), effort)
        for batch in spans(len(order), TASK_QUERIES):
            self._fill(found, order[batch], block.part(batch), effort)
        return found

    def among_themselves(self, k: int, target: Accuracy = USUAL_TARGET) -> Neighbors:
        """Find the `k` nearest neighbours of each indexed point, not counting the point itself."""
        _check_count(k, self.shape[0] - 1)
        slots, effort = self._lists.slots(), Effort(k)
        if len(self._lists.centers) > 1:
            sample = np.sort(np.random.default_rng([self._seed, 1]).choice(slots, SAMPLE_QUERIES, replace=False))
            effort = self._tune(self._lists.as_queries(sample), k, target)
        found = _empty_neighbors(len(slots), effort)

        def task(batch: slice) -> None:
            queries = self._lists.as_queries(slots[batch])
            self._fill(found, queries.own, queries, effort)

        thread_map(task, spans(len(slots), TASK_QUERIES), label="Neighbours", task_bytes=TASK_BYTES)
        return found

    def _sorted(self, points: np.ndarray) -> tuple[np.ndarray, Queries]:
        """Return the order that sorts points by their home lists, and the points in that order."""
        homes = nearest_centers(points, self._lists.centers)
        order = by_bucket(homes, len(self._lists.centers))[0]
        return order, Queries(points[order], homes[order], np.full(len(order), -1, np.int32))

    def _fill(self, found: Neighbors, rows: np.ndarray, queries: Queries, effort: Effort) -> None:
        search = Search(queries, effort.k).start(self._lists, effort.reach)
        found.indices[rows], found.distances[rows] = search.found, self._distances(search.squares)

    def _tune(self, sample: Queries, k: int, target: Accuracy) -> Effort:
        def distances_at(reach: float) -> np.ndarray:
            parts = map(sample.part, spans(len(sample.own), SAMPLE_QUERIES // 4))
            squares = thread_map(lambda part: Search(part, k).start(self._lists, reach).squares, parts)
            return self._distances(np.concatenate(squares))

        return least_effort(distances_at, distances_at(inf), target)


def _check_count(k: int, available: int) -> None:
    if not isinstance(k, Integral) or not 1 <= k <= available:
        raise InputError(
            f"Cannot find {k!r} neighbours among {counted(max(available, 0), 'cell')}. Ask for fewer, and 1 or more."
        )


def _empty_neighbors(n_queries: int, effort: Effort) -> Neighbors:
    shape = n_queries, effort.k
    return Neighbors(np.empty(shape, np.int32), np.empty(shape, np.float32), effort.accuracy)
