"""The scatter matrix of each of a few groups of cells, in one pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..matrix.block import ALL_GENES, Block, Buffers, take
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import Source
from .gram import TILE_ENTRIES, Scatter, _Accumulator, _finish, _Layout, _plan, scatter_bytes
from .moments import Groups

LARGE_PARTIAL = 2**25  # bytes; making and merging more than this for every partition rivals the products
MOST_JOINED, FEWEST_TASKS = 8, 8


class _Joined(Source):
    """A source with several of its partitions to a task."""

    def __init__(self, inner: Source, step: int) -> None:
        self.name, self.shape, self.dtype, self.sparse = inner.name, inner.shape, inner.dtype, inner.sparse
        self.reader_bytes, self._inner, self._step = inner.reader_bytes, inner, step

    def partition_bounds(self) -> np.ndarray:
        return np.append(self._inner.partition_bounds()[:-1][:: self._step], self.shape[0])

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        for start, stop in pairwise(np.unique(np.searchsorted(rows, self._inner.partition_bounds()))):
            yield from self._inner.blocks(rows[start:stop], dtype)


def with_long_tasks(matrix: Matrix, n_groups: int) -> Matrix:
    """The same values, partitioned to suit `scatters`. Any cache goes on after this."""
    step = min(MOST_JOINED, -(-(len(matrix.source.partition_bounds()) - 1) // FEWEST_TASKS))
    if step < 2 or n_groups * scatter_bytes(matrix.shape[1]) < LARGE_PARTIAL:
        return matrix
    return replace(matrix, source=_Joined(matrix.source, step), cache=None)


def _products(layout: _Layout, part: Matrix, codes: np.ndarray, kept: np.ndarray | None) -> tuple[Any, ...]:
    present, sizes = np.unique(codes[codes >= 0], return_counts=True)
    accumulators = {int(g): _Accumulator(layout, int(n), part.dtype) for g, n in zip(present, sizes, strict=True)}
    buffers, copies = Buffers(), []
    for rows, block in part.blocks():
        for group in np.unique(codes[rows][codes[rows] >= 0]):
            accumulators[group].add(*take(block, np.flatnonzero(codes[rows] == group), ALL_GENES, buffers))
        if kept is not None and len(wanted := np.flatnonzero(kept[rows] >= 0)):
            copies.append((kept[rows][wanted], take(block, wanted, ALL_GENES, buffers).to_csr(part.shape[1]).copy()))
    for accumulator in accumulators.values():
        accumulator.flush()
    return {group: accumulator.sums for group, accumulator in accumulators.items()}, copies


def scatters(
    matrix: Matrix, groups: Groups, copy_rows: np.ndarray | None = None
) -> tuple[dict[int, Scatter], sp.csr_matrix | None]:
    """The Scatter of each group that has cells; and from the same pass the rows `copy_rows`, without `offset`."""
    layout, sizes, kept = _plan(matrix), groups.sizes(), None
    if copy_rows is not None:
        kept = np.full(matrix.shape[0], -1, np.int32)
        kept[copy_rows] = np.arange(len(copy_rows))
    tile_rows = np.minimum(sizes, layout.tile_rows).sum()
    sums, copies = scan(
        matrix,
        partial(_products, layout),
        per_cell=[groups.codes, kept],
        label="Covariance by fold",
        partial_bytes=groups.count * scatter_bytes(matrix.shape[1]),
        work_bytes=tile_rows * (layout.width * matrix.dtype.itemsize + 2 * TILE_ENTRIES / layout.tile_rows),
    )
    # `_finish` takes only the number of cells, and the offset, from its matrix.
    found = {g: _finish(replace(matrix, rows=range(sizes[g])), layout, sums.pop(g)) for g in sorted(sums)}
    if not copies:
        return found, None
    places, pieces = zip(*copies, strict=True)
    return found, sp.vstack(pieces, format="csr")[np.argsort(np.concatenate(places))]
