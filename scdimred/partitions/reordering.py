"""Moving graphs and embeddings between the cells' own order and the order of a graph's nodes.

What is in memory is gathered row by row. What is on disk is shuffled, so that it is only ever read in sequence.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.scratch import is_mapped, read_rows
from ..engine.simd import prefetch
from ..engine.threads import thread_map
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding
from ..matrix.scan import load_sparse
from ..matrix.source import Source, band_blocks
from .adjacency import Adjacency, Partition, Rows, offsets_of, partition_bounds, slices_of
from .shuffle import by_bucket, collect, deal
from .storage import Parts, SharedArray
from .tasks import task_map

AHEAD = 8  # rows to prefetch
SHORT_ROW = 256  # edges; up to here, counting the smaller ones is faster than sorting
_SAME = np.empty(0, np.int32)  # in place of new numbers for the columns


def partitioned(matrix: sp.csr_matrix | Matrix, ranks: np.ndarray) -> Adjacency:
    """Return a square matrix in partitions, with cell i as node `ranks[i]`. The edges of each row are sorted."""
    n_nodes, bounds = len(ranks), partition_bounds(len(ranks))
    order = np.empty_like(ranks)
    for cells in (blocks := slices_of(bounds)):
        order[ranks[cells]] = np.arange(cells.start, cells.stop)
    if isinstance(matrix, Matrix):
        n_edges = n_nodes * len(_loaded(matrix, blocks, 0).data) // blocks[0].stop
        shuffled = _Shuffled(partial(_loaded, matrix, blocks), n_edges, ranks, sort=True)
        rows_of, run = shuffled.__getitem__, task_map
    else:
        n_edges, rows = matrix.nnz, Rows.of(matrix)
        rows_of, run = lambda number: _taken(rows, order[blocks[number]], ranks, sort=True), thread_map  # type: ignore[assignment]
    parts = Parts(len(blocks), 8 * n_edges, n_nodes)
    sizes = run(partial(_keep, rows_of, parts), range(len(blocks)), task_bytes=24 * n_edges / len(blocks))
    return Adjacency(bounds, parts, np.array(sizes), order)


def with_unit_weights(graph: Adjacency) -> Adjacency:
    """Return the graph in which every edge has the weight 1."""
    if not graph.is_partitioned:
        return Adjacency.of(in_memory(graph, sort=True).sign())
    parts = Parts(len(graph.parts), 8 * graph.n_edges, graph.n_nodes)
    graph.map(partial(_keep_unweighted, parts), per_edge=16)
    return replace(graph, parts=parts)


def _keep_unweighted(parts: Parts, part: Partition) -> None:
    parts[part.number] = part.edges._replace(data=np.ones_like(part.edges.data))


def in_memory(graph: Adjacency, sort: bool) -> sp.csr_matrix:
    """Return a graph as a scipy matrix in the cells' order. Unless `sort`, each row's edges keep their order."""
    if (order := graph.order) is None:
        return Rows(*graph.parts[0]).to_csr(graph.n_nodes)
    indptr = offsets_of(graph.to_cells(np.concatenate([np.diff(part[0]) for part in graph.parts])))
    found, blocks = Rows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)), graph.bounds

    def place(number: int) -> None:
        cells = order[blocks[number] : blocks[number + 1]]
        _copy_rows(*graph.parts[number], np.arange(len(cells), dtype=np.int32), order, sort, indptr[cells], *found[1:])

    thread_map(place, range(len(graph.parts)), task_bytes=graph.task_bytes(8))
    return found.to_csr(graph.n_nodes)


class AdjacencySource(Source):
    """A partitioned graph as a matrix in the cells' order. Our steps use `graph`; any other reader causes a shuffle."""

    def __init__(self, graph: Adjacency, sort: bool) -> None:
        self.name, self.shape, self.dtype = "the neighbour graph", (graph.n_nodes,) * 2, np.dtype(np.float32)
        assert isinstance(graph.parts, Parts)
        graph.parts.spill()
        self.graph, self.sort, self.bound_to_process = graph, sort, graph.parts.bound_to_process
        self.reader_bytes = Source.reader_bytes + int(graph.task_bytes(24))
        self._shuffled: _Shuffled | None = None
        self._lock = threading.Lock()

    def _in_cell_order(self) -> "_Shuffled":
        with self._lock:
            if self._shuffled is None:
                assert self.graph.order is not None
                self._shuffled = _Shuffled(
                    self.graph.parts.__getitem__, self.graph.n_edges, self.graph.order, self.sort
                )
            return self._shuffled

    def __getstate__(self) -> dict[str, Any]:
        """Shuffle before a copy is made, or every copy would do it again."""
        return vars(self) | {"_shuffled": self._in_cell_order(), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def partition_bounds(self) -> np.ndarray:
        return self.graph.bounds

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        number = int(np.searchsorted(self.graph.bounds, rows[0], "right")) - 1
        band = self._in_cell_order()[number].to_csr(self.shape[1])
        yield from band_blocks(self.name, band, int(self.graph.bounds[number]), rows, dtype)


def points_by_partition(graph: Adjacency, embedding: Embedding) -> Callable[[int], np.ndarray]:
    """Return a function that gives a task the points of one partition of `graph`, as float32."""
    points, blocks = SharedArray.of(embedding), slices_of(graph.bounds)
    if graph.order is None:
        return lambda number: read_rows(points, blocks[number])
    if isinstance(points.array, np.ndarray) and not is_mapped(points.array):
        return partial(_gathered, points, graph.order, blocks)
    dealt = Parts(len(blocks), 4 * graph.n_nodes * (points.shape[1] + 1), graph.n_nodes)
    task = partial(_deal_points, points, SharedArray.of(graph.ranks(), np.int32), blocks, dealt)
    task_map(task, range(len(blocks)), label="Sorting cells", task_bytes=8 * blocks[0].stop * points.shape[1])
    return partial(_collected_points, dealt)


def _gathered(points: SharedArray, order: np.ndarray, blocks: list[slice], number: int) -> np.ndarray:
    return np.ascontiguousarray(points.whole()[order[blocks[number]]], np.float32)


def _deal_points(points: SharedArray, ranks: SharedArray, blocks: list[slice], dealt: Parts, number: int) -> None:
    nodes = ranks[blocks[number]]
    dealt[number] = deal(nodes // blocks[0].stop, len(blocks), nodes, read_rows(points, blocks[number]))


def _collected_points(dealt: Parts, number: int) -> np.ndarray:
    nodes, points = collect(dealt, number)
    return points.take(_inverse(nodes), axis=0)


class _Shuffled:
    """A square matrix in partitions, after row and column i have become `numbers[i]`."""

    def __init__(
        self, read: Callable[[int], Sequence[np.ndarray]], n_edges: int, numbers: np.ndarray, sort: bool
    ) -> None:
        n_nodes, self._blocks = len(numbers), slices_of(partition_bounds(len(numbers)))
        self._rows, self._edges = (Parts(len(self._blocks), 8 * count, n_nodes) for count in (n_nodes, n_edges))
        task, task_bytes = (
            partial(self._deal, read, SharedArray.of(numbers, np.int32), sort),
            24 * n_edges / len(self._rows),
        )
        task_map(task, range(len(self._blocks)), label="Sorting the graph", task_bytes=task_bytes)

    def _deal(self, read: Callable[[int], Sequence[np.ndarray]], numbers: SharedArray, sort: bool, number: int) -> None:
        nodes = numbers[self._blocks[number]]
        order, offsets = by_bucket(nodes // self._blocks[0].stop, len(self._blocks))
        rows = _taken(Rows(*read(number)), order, numbers.whole(), sort)
        self._rows[number] = offsets, nodes[order], np.diff(rows.indptr)
        self._edges[number] = rows.indptr[offsets], rows.indices, rows.data

    def __getitem__(self, number: int) -> Rows:
        nodes, lengths = collect(self._rows, number)
        return _taken(Rows(offsets_of(lengths), *collect(self._edges, number)), _inverse(nodes), _SAME, sort=False)


def _inverse(nodes: np.ndarray) -> np.ndarray:
    """Return the order that sorts a permutation of consecutive numbers."""
    order = np.empty(len(nodes), np.int32)
    order[nodes - nodes.min()] = np.arange(len(nodes))
    return order


def _loaded(matrix: Matrix, blocks: list[slice], number: int) -> Rows:
    return Rows.of(load_sparse(matrix.take(blocks[number])))


def _keep(rows_of: Callable[[int], Rows], parts: Parts, number: int) -> int:
    parts[number] = rows = rows_of(number)
    return len(rows.data)


def _taken(source: Rows, rows: np.ndarray, numbers: np.ndarray, sort: bool) -> Rows:
    indptr = offsets_of(source.indptr[rows + 1] - source.indptr[rows])
    taken = Rows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32))
    _copy_rows(*source, rows.astype(np.int32, copy=False), numbers, sort, *taken)
    return taken


@kernel
def _copy_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    numbers: np.ndarray,
    sort: bool,
    starts: np.ndarray,
    new_indices: np.ndarray,
    new_data: np.ndarray,
) -> None:
    """Copy `rows` to their `starts` in the new arrays. Column i becomes `numbers[i]`, unless that array is empty."""
    columns = np.empty(SHORT_ROW, np.int32)
    for place in range(len(rows)):
        coming = min(place + AHEAD, len(rows) - 1)
        for step in (0, 16):
            prefetch(indices, indptr[rows[coming]] + step)
            prefetch(data, indptr[rows[coming]] + step)
            prefetch(new_indices, starts[coming] + step)
            prefetch(new_data, starts[coming] + step)
        first, start = np.uint64(indptr[rows[place]]), np.uint64(starts[place])
        length = np.uint64(indptr[rows[place] + 1]) - first
        for edge in range(length):
            column = indices[first + edge]
            new_indices[start + edge] = numbers[np.uint32(column)] if len(numbers) else column
            new_data[start + edge] = data[first + edge]
        if sort and length > SHORT_ROW:
            _sort_row(new_indices[start : start + length], new_data[start : start + length])
        elif sort:
            padded = (length + np.uint64(31)) // np.uint64(32) * np.uint64(32)
            for edge in range(padded):
                columns[edge] = new_indices[start + edge] if edge < length else 2**31 - 1
            for edge in range(length):
                column, position = columns[edge], np.int32(0)
                for other in range(padded):
                    earlier = (columns[other] < column) | (
                        (columns[other] == column) & (np.int32(other) < np.int32(edge))
                    )
                    position = np.int32(position + np.int32(earlier))
                new_indices[start + np.uint64(position)] = column
                new_data[start + np.uint64(position)] = data[first + edge]


@kernel
def _sort_row(columns: np.ndarray, values: np.ndarray) -> None:
    """Sort a row by its columns, by Shell's method, which compiles far faster than numba's own sorts."""
    gap = len(columns)
    while gap > 1:
        gap = gap // 3 + 1
        for edge in range(gap, len(columns)):
            column, value, place = columns[edge], values[edge], edge
            while place >= gap and columns[place - gap] > column:
                columns[place], values[place] = columns[place - gap], values[place - gap]
                place -= gap
            columns[place], values[place] = column, value
