"""Nearest neighbours of any number of cells, by an index of two levels that need not be in memory.

k-means cuts the cells into regions, and each region into lists. A query visits the regions within its reach, and in
each the lists within its reach. Regions and lists do not grow with the data, so a query's work grows only slowly.
Numbering the cells list after list gives the order of the graph's nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from ..clustering.kmeans import nearest_centers
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import Embedding
from ..matrix.scan import add
from ..partitions.adjacency import Adjacency, Rows, partition_bounds, slices_of
from ..partitions.shuffle import collect, deal
from ..partitions.storage import Parts, SharedArray
from ..partitions.tasks import for_each, task_map, task_reduce
from .effort import SAMPLE_QUERIES, Accuracy, Effort, least_effort
from .lists import Lists, Queries, Search, ordered_centers
from .points import Points

LIST_POINTS = 256
TRAINING_POINTS_PER_REGION = 256
LARGEST_REGION = 2.0  # times a partition; k-means cannot split a mass of duplicates, so those are dealt out by row
SEARCH_QUERIES = 2**15
CENTERS_AT_ONCE = 32


def search_task_bytes(n_cells: int, n_dims: int, k: int) -> float:
    """Return the memory of one task: a region as it is sorted into lists, or two regions and a partition's results."""
    size = int(partition_bounds(n_cells)[1])
    region, queries = LARGEST_REGION * size * 6.6 * n_dims, min(size, SEARCH_QUERIES)
    return 2 * region + queries * (8 * n_dims + 8 * (k + 32) + 4 * CENTERS_AT_ONCE) + 16 * k * size


def neighbor_graph(
    embedding: Embedding, k: int, metric: str, seed: int, target: Accuracy
) -> tuple[Adjacency, Accuracy]:
    """Return the distances from each cell to its `k` nearest neighbours, nearest first, and their measured accuracy."""
    n_cells, n_dims = embedding.shape
    bounds, task_bytes = partition_bounds(n_cells), search_task_bytes(n_cells, n_dims, k)
    regions, order = Regions.of(Points(SharedArray.of(embedding), metric), seed, task_bytes)
    to_distances = Points(embedding, metric).distances
    effort, blocks = regions.tune(k, target, to_distances, seed, task_bytes), slices_of(bounds)
    parts = Parts(len(blocks), (8 * k + 4) * n_cells, n_cells)

    def keep(number: int, found: tuple[np.ndarray, np.ndarray]) -> None:
        indices, squares = found
        shape = blocks[number].stop - blocks[number].start, k
        if not (indices.shape == squares.shape == shape and 0 <= indices.min() <= indices.max() < n_cells):
            raise ValueError("These are not the neighbours of this partition.")  # they may come from a checkpoint
        distances = to_distances(squares.reshape(-1))
        parts[number] = Rows(np.arange(0, indices.size + 1, k, dtype=np.int32), indices.reshape(-1), distances)

    search = partial(regions.neighbors_of, effort)
    for_each(search, blocks, keep, label="Neighbours", task_bytes=task_bytes, resumable=True)
    return Adjacency(bounds, parts, k * np.diff(bounds), order), effort.accuracy


@dataclass(frozen=True, eq=False)
class Regions:
    """The centre of each region, its first node, and its `Lists`, whose rows are nodes."""

    centers: np.ndarray
    bounds: np.ndarray
    lists: Parts

    @classmethod
    def of(cls, points: Points, seed: int, task_bytes: float) -> tuple[Self, np.ndarray]:
        """Index the points. Also return the cell of each node."""
        (n_cells, n_dims), blocks = points.shape, slices_of(partition_bounds(len(points)))
        sample = points.take(points.draw(TRAINING_POINTS_PER_REGION * len(blocks), np.random.default_rng(seed)))
        centers = ordered_centers(sample, len(blocks), seed)
        expected = np.bincount(nearest_centers(sample, centers), minlength=len(centers)) / TRAINING_POINTS_PER_REGION
        copies = np.maximum(np.ceil(expected / LARGEST_REGION), 1).astype(np.int32)

        dealt = Parts(len(blocks), 4 * n_cells * (n_dims + 1), n_cells)
        task = partial(_deal_points, points, blocks, centers, copies, dealt)
        sizes = task_reduce(task, range(len(blocks)), add, label="Sorting cells", task_bytes=task_bytes)
        used = np.flatnonzero(sizes)
        lists = Parts(len(used), 6.6 * n_cells * n_dims, n_cells)
        regions = cls(centers.repeat(copies, axis=0)[used], np.r_[0, np.cumsum(sizes[used])], lists)
        index = partial(regions._index, dealt, used, seed)
        return regions, np.concatenate(task_map(index, range(len(used)), label="Indexing cells", task_bytes=task_bytes))

    def _index(self, dealt: Parts, buckets: np.ndarray, seed: int, region: int) -> np.ndarray:
        """Sort one region into lists, and return its cells in their new order."""
        cells, points = collect(dealt, buckets[region])
        lists = Lists.of(Points(points, "euclidean"), len(cells) // LIST_POINTS, seed)
        rows, slots = lists.rows.reshape(-1), lists.slots()
        cells, rows[slots] = cells[rows[slots]], np.arange(self.bounds[region], self.bounds[region + 1])
        self.lists[region] = lists
        return cells

    def tune(
        self, k: int, target: Accuracy, to_distances: Callable[[np.ndarray], np.ndarray], seed: int, task_bytes: float
    ) -> Effort:
        """Find the effort that reaches the target on a sample of the cells."""
        n_nodes, rng = int(self.bounds[-1]), np.random.default_rng([seed, 1])
        nodes = np.sort(rng.choice(n_nodes, min(SAMPLE_QUERIES, n_nodes), replace=False))
        samples = [(region, self._queries(region, places)) for region, places in self._by_region(nodes)]
        everyone = Queries(*map(np.concatenate, zip(*(queries for _, queries in samples), strict=True)))
        exact = task_reduce(
            partial(self._exactly, everyone, k), range(len(self.lists)), _nearest, task_bytes=task_bytes
        )

        def distances_at(reach: float) -> np.ndarray:
            squares = thread_map(lambda each: self._search(*each, k, reach).squares, samples, task_bytes=task_bytes)
            return to_distances(np.concatenate(squares))

        return least_effort(distances_at, to_distances(exact), target)

    def _exactly(self, queries: Queries, k: int, region: int) -> np.ndarray:
        search = Search(queries, k)
        search.visit(Lists(*self.lists[region]), np.arange(len(queries.own)))
        return search.squares.copy()

    def neighbors_of(self, effort: Effort, nodes: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest nodes of each of these nodes, and their squared distances."""
        shape = nodes.stop - nodes.start, effort.k
        found, squares = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for region, places in self._by_region(np.arange(nodes.start, nodes.stop)):
            for batch in np.array_split(places, -(-len(places) // SEARCH_QUERIES)):
                search = self._search(region, self._queries(region, batch), effort.k, effort.reach)
                rows = search.queries.own - nodes.start
                found[rows], squares[rows] = search.found, search.squares
        return found, squares

    def _by_region(self, nodes: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Split sorted nodes by region, as their places within it."""
        pieces = np.split(nodes, np.searchsorted(nodes, self.bounds[1:-1]))
        return [(region, piece - self.bounds[region]) for region, piece in enumerate(pieces) if len(piece)]

    def _queries(self, region: int, places: np.ndarray) -> Queries:
        lists = Lists(*self.lists[region])
        return lists.as_queries(lists.slots()[places])

    def _search(self, home: int, queries: Queries, k: int, reach: float) -> Search:
        """Search the queries' own region, and then the others from the nearest on, as the neighbours draw closer."""
        search = Search(queries, k).start(Lists(*self.lists[home]), reach)
        steps, offsets = self.centers - self.centers[home], queries.points - self.centers[home]
        lengths = np.einsum("ij,ij->i", steps, steps)
        others = np.argsort(lengths, kind="stable")
        others, limits = others[others != home], search.reaches * search.squares[:, -1]
        for group in (others[some] for some in spans(len(others), CENTERS_AT_ONCE)):
            farther = lengths[group, None] - (2 * steps[group]) @ offsets.T  # than the home centre, squared
            for region, gaps in zip(group.tolist(), farther, strict=True):
                if len(chosen := np.flatnonzero(gaps < limits)):
                    search.visit(Lists(*self.lists[region]), chosen)
                    limits[chosen] = search.reaches[chosen] * search.squares[chosen, -1]
        return search


def _deal_points(
    points: Points, blocks: list[slice], centers: np.ndarray, copies: np.ndarray, dealt: Parts, number: int
) -> np.ndarray:
    """Deal a block of cells to their regions, and return how many each got."""
    block, cells = points[blocks[number]], np.arange(blocks[number].start, blocks[number].stop, dtype=np.int32)
    nearest = nearest_centers(block, centers)
    regions = (np.cumsum(copies) - copies)[nearest] + cells % copies[nearest]
    dealt[number] = offsets, *_ = deal(regions, copies.sum(), cells, block)
    return np.diff(offsets)


def _nearest(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.sort(np.hstack([left, right]), axis=1)[:, : left.shape[1]]
