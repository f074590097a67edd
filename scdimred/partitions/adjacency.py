"""A graph in partitions of consecutive nodes, numbered so that neighbours tend to lie near each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from ..engine.merge_tree import Partial
from ..engine.threads import spans, thread_map
from .tasks import Result, task_map, task_reduce

UNPARTITIONED = 2**16  # a graph of up to this many nodes is one partition, in the cells' own order
PARTITION_NODES = 2**14, 2**17
FEWEST_PARTITIONS = 8
CHUNK_NODES = 2**20


def partition_bounds(n_nodes: int) -> np.ndarray:
    """Return the first node of each partition, then the end. They depend on the number of nodes alone."""
    size = int(np.clip(2 ** max((n_nodes // FEWEST_PARTITIONS).bit_length() - 1, 0), *PARTITION_NODES))
    return np.r_[np.arange(0, n_nodes, size) if n_nodes > UNPARTITIONED else 0, n_nodes]


def needs_partitions(n_nodes: int) -> bool:
    return len(partition_bounds(n_nodes)) > 2


def slices_of(bounds: np.ndarray) -> list[slice]:
    return [slice(*pair) for pair in pairwise(bounds.tolist())]


class Rows(NamedTuple):
    """Rows of a CSR matrix, with `indptr` from 0, int32 `indices` and float32 `data`."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray

    @classmethod
    def of(cls, matrix: sp.csr_matrix) -> Self:
        """Wrap a scipy matrix. Arrays of the right type are not copied."""
        return cls(matrix.indptr, matrix.indices.astype("i4", copy=False), matrix.data.astype("f4", copy=False))

    @classmethod
    def stacked(cls, blocks: Sequence[Sequence[np.ndarray]]) -> Self:
        indptrs, indices, data = zip(*blocks, strict=True)
        return cls(offsets_of(np.concatenate(list(map(np.diff, indptrs)))), *map(np.concatenate, (indices, data)))

    def to_csr(self, n_columns: int) -> sp.csr_matrix:
        return sp.csr_matrix((self.data, self.indices, self.indptr), shape=(len(self.indptr) - 1, n_columns))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the `indptr` of rows of these lengths, as int32 where that is enough."""
    indptr = np.zeros(len(lengths) + 1, np.int32 if lengths.sum() < 2**31 else np.int64)
    np.cumsum(lengths, out=indptr[1:])
    return indptr


class Partition(NamedTuple):
    """What a task gets of a graph: the partition's number, its nodes, and their edges to any nodes."""

    number: int
    nodes: slice
    edges: Rows


@dataclass(frozen=True, eq=False)
class Adjacency:
    """A square sparse matrix in partitions of rows. `order` gives each node's cell, unless they are the same."""

    bounds: np.ndarray
    parts: Sequence[tuple[np.ndarray, ...]]  # the `Rows` of each partition
    sizes: np.ndarray  # the number of edges in each
    order: np.ndarray | None = None

    @classmethod
    def of(cls, matrix: sp.csr_matrix) -> Self:
        """Wrap a scipy matrix as one partition."""
        return cls(np.array([0, matrix.shape[0]]), [Rows.of(matrix)], np.array([matrix.nnz]))

    @property
    def n_nodes(self) -> int:
        return int(self.bounds[-1])

    @property
    def n_edges(self) -> int:
        return int(self.sizes.sum())

    @property
    def is_partitioned(self) -> bool:
        return len(self.parts) > 1

    def task_bytes(self, per_edge: float, per_node: float = 64) -> float:
        """Return the memory of the largest task, given what it needs for each edge and node of its partition."""
        return float((per_edge * self.sizes + per_node * np.diff(self.bounds)).max())

    def map(self, function: Callable[[Partition], Result], *, label: str = "", per_edge: float = 8) -> list[Result]:
        """Call `function` on each partition, on threads or on the cluster."""
        task = partial(_on_partition, function, self.parts, self.bounds)
        return task_map(task, range(len(self.parts)), label=label, task_bytes=self.task_bytes(per_edge))

    def sum(self, function: Callable[[Partition], Partial], merge: Callable[[Partial, Partial], Partial]) -> Partial:
        """Call `function` on each partition, and merge the results."""
        task = partial(_on_partition, function, self.parts, self.bounds)
        return task_reduce(task, range(len(self.parts)), merge, task_bytes=self.task_bytes(8))

    def to_nodes(self, per_cell: np.ndarray) -> np.ndarray:
        """Put an array with a row for each cell into the order of the nodes."""
        return per_cell if self.order is None else look_up(per_cell, self.order)

    def to_cells(self, per_node: np.ndarray) -> np.ndarray:
        """Put an array with a row for each node into the order of the cells."""
        if (order := self.order) is None:
            return per_node
        per_cell = np.empty_like(per_node)
        thread_map(lambda nodes: per_cell.__setitem__(order[nodes], per_node[nodes]), spans(len(order), CHUNK_NODES))
        return per_cell

    def ranks(self) -> np.ndarray:
        """Return each cell's node."""
        return self.to_cells(np.arange(self.n_nodes, dtype=np.int32))


def is_permutation(numbers: np.ndarray) -> bool:
    """Whether these are the numbers from 0, each once."""
    if numbers.ndim != 1 or numbers.min() != 0 or numbers.max() != len(numbers) - 1:
        return False
    seen = np.zeros(len(numbers), bool)
    seen[numbers] = True
    return bool(seen.all())


def look_up(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `table[rows]`. It works in chunks, since numpy would first widen all of `rows` to 64 bits."""
    found = np.empty((len(rows), *table.shape[1:]), table.dtype)
    thread_map(lambda chunk: table.take(rows[chunk], 0, found[chunk], "wrap"), spans(len(rows), CHUNK_NODES))
    return found


def _on_partition(
    function: Callable[[Partition], Result], parts: Sequence[tuple[np.ndarray, ...]], bounds: np.ndarray, number: int
) -> Result:
    return function(Partition(number, slice(int(bounds[number]), int(bounds[number + 1])), Rows(*parts[number])))
