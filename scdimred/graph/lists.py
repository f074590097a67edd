"""Points grouped into lists by their nearest k-means centre, and the state of a search through such lists."""

from functools import partial
from math import ceil, sqrt
from typing import NamedTuple, Self

import numpy as np

from ..clustering.kmeans import fit_kmeans, nearest_centers
from ..engine.simd import WIDTH
from ..engine.threads import spans, thread_map
from ..partitions.shuffle import by_bucket
from .knn_kernels import empty_panels, fill_panels, search_homes, search_nearby
from .points import Points

TRAINING_POINTS_PER_LIST = 40
TRAINING_PASSES = 5
SAMPLE_PANELS = 32
MISFIT = 1.5  # times the usual squared distance from a centre; beyond it, a query's reach is stretched
MOST_STRETCH = 2.5  # more would make a few outliers cost as much as all other cells
BATCH = 4096  # queries that scan each list together, and fit in the CPU cache


def ordered_centers(sample: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Fit k-means centres. Similar ones are numbered together, so that a batch of queries visits few lists."""
    fit = partial(fit_kmeans, n_init=1, max_iter=TRAINING_PASSES, seed=seed, greedy=False)
    centers, n_groups = fit(sample, count).centers, round(sqrt(count))
    return centers[by_bucket(fit(centers, n_groups).labels, n_groups)[0]]


class Lists(NamedTuple):
    """An inverted-file index: a copy of the points, list after list, each padded to whole panels."""

    centers: np.ndarray
    starts: np.ndarray  # the first panel of each list, then the end
    panels: np.ndarray
    rows: np.ndarray  # the number of the point in each slot of each panel, or −1
    points: np.ndarray  # in each slot

    @classmethod
    def of(cls, points: Points, n_lists: int, seed: int) -> Self:
        sample = points.take(points.draw(TRAINING_POINTS_PER_LIST * max(n_lists, 1), np.random.default_rng(seed)))
        if n_lists > 1:
            homes = nearest_centers(points, centers := ordered_centers(sample, n_lists, seed))
        else:
            homes, centers = np.zeros(len(points), np.int32), sample.mean(axis=0, keepdims=True)
        order, offsets = by_bucket(homes, len(centers))
        used = np.flatnonzero(np.diff(offsets))
        sizes = np.diff(offsets)[used]
        starts = np.r_[0, np.cumsum(-(-sizes // WIDTH))]
        slots, rows = np.empty(len(points), np.int64), np.full((starts[-1], WIDTH), -1, np.int32)
        slots[order] = np.arange(len(points)) + np.repeat(starts[:-1] * WIDTH - offsets[used], sizes)
        rows.reshape(-1)[slots] = np.arange(len(points), dtype=np.int32)
        n_dims = points.shape[1]
        panels, copy = empty_panels(len(rows), ceil(n_dims / 2) + 2), np.zeros((rows.size, n_dims), np.float32)
        thread_map(lambda block: copy.__setitem__(slots[block], points[block]), points.blocks())
        fill_panels(*(lists := cls(centers[used], starts, panels, rows, copy)))
        return lists

    def slots(self) -> np.ndarray:
        """Return the slots that hold a point."""
        return np.flatnonzero(self.rows >= 0)

    def usual_square(self) -> float:
        """Return the median squared distance of a point from its centre, from a sample."""
        squares = self.panels[:: ceil(len(self.panels) / SAMPLE_PANELS), -2]
        return float(np.median(squares[squares < np.inf]))

    def as_queries(self, slots: np.ndarray) -> "Queries":
        """Return the points in these sorted slots."""
        panels, lanes = np.divmod(slots, WIDTH)
        homes = (np.searchsorted(self.starts, panels, "right") - 1).astype(np.int32)
        return Queries(self.points.take(slots, axis=0), homes, self.rows[panels, lanes])


class Queries(NamedTuple):
    """Points sorted by their home lists, with the `own` row that each must not find, or −1."""

    points: np.ndarray
    homes: np.ndarray
    own: np.ndarray

    def part(self, rows: slice) -> "Queries":
        return Queries(*(array[rows] for array in self))


class Search:
    """The `k` nearest points that each query has met: their rows in `found`, and squared distances in `squares`."""

    def __init__(self, queries: Queries, k: int) -> None:
        self.queries, n_queries = queries, len(queries.points)
        squares, found = (empty_panels(n_queries, ceil(k / WIDTH)).reshape(n_queries, -1) for _ in range(2))
        self._state = np.zeros(n_queries, np.float32), squares, found.view(np.int32), k - 1
        self._panels = empty_panels(ceil(min(n_queries, BATCH) / WIDTH), queries.points.shape[1])
        self.reaches = np.full(n_queries, np.inf, np.float32)
        self._away = queries._replace(homes=np.full(n_queries, -1, np.int32))
        self.squares, self.found = squares[:, :k], found.view(np.int32)[:, :k]

    def start(self, lists: Lists, reach: float) -> Self:
        """Search the lists that hold the queries' homes.

        A query that lies unusually far from its home gets a longer reach. Cells of a rare type are such, since they
        have no centre of their own, and their neighbours are spread over many lists.
        """
        search_homes(*self.queries, *self._state, tuple(lists))
        misfit = self._state[0] / np.float32(MISFIT * lists.usual_square() + 1e-30)
        self.reaches = np.float32(reach) * np.clip(misfit, 1, sqrt(MOST_STRETCH)) ** 2
        if len(lists.centers) > 1:  # or there is no other list, and a kernel less to compile
            self._scan(self.queries, lists, np.arange(len(self.found)))
        return self

    def visit(self, lists: Lists, chosen: np.ndarray) -> None:
        """Search other lists for the `chosen` queries. Without a `start`, this searches all of them."""
        self._scan(self._away, lists, chosen)

    def _scan(self, queries: Queries, lists: Lists, chosen: np.ndarray) -> None:
        for batch in spans(len(chosen), ceil(len(chosen) / ceil(len(chosen) / BATCH))):
            search_nearby(*queries, *self._state, tuple(lists), chosen[batch], self._panels, self.reaches)
