"""The scatter matrix of each of a few groups of cells, in one pass if the budget allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..matrix.block import ALL_GENES, Buffers, take
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from .bands import scan_bands
from .gram import TILE_ENTRIES, Accumulator, Layout, Scatter, finished, plan_layout, scatter_bytes
from .moments import Groups


def _products(layout: Layout, part: Matrix, codes: np.ndarray, kept: np.ndarray | None) -> tuple[Any, ...]:
    present, sizes = np.unique(codes[codes >= 0], return_counts=True)
    accumulators = {int(g): Accumulator(layout, int(n), part.dtype) for g, n in zip(present, sizes, strict=True)}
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
    matrix: Matrix,
    groups: Groups,
    copy_rows: np.ndarray | None = None,
    keep: Callable[[Scatter], Any] = lambda each: each,
) -> tuple[dict[int, Any], sp.csr_matrix | None]:
    """Return `keep(Scatter)` for each group that has cells, and a copy of the rows `copy_rows` without `offset`."""
    layout, sizes, kept = plan_layout(matrix), groups.sizes(), None
    if copy_rows is not None:
        kept = np.full(matrix.shape[0], -1, np.int32)
        kept[copy_rows] = np.arange(len(copy_rows))
    group_bytes, found, copies = scatter_bytes(matrix.shape[1]), dict[int, Any](), []
    matrix = with_long_tasks(matrix, groups.count * group_bytes)
    row_bytes = layout.width * matrix.dtype.itemsize + 2 * TILE_ENTRIES / layout.tile_rows
    for band in scan_bands(matrix, group_bytes, groups.count):
        inside = (groups.codes >= band.start) & (groups.codes < band.stop)
        sums, copied = scan(
            matrix,
            partial(_products, layout),
            per_cell=[np.where(inside, groups.codes, -1), None if band.start else kept],
            label="Covariance by fold",
            partial_bytes=len(sizes[band]) * group_bytes,
            work_bytes=np.minimum(sizes[band], layout.tile_rows).sum() * row_bytes,
            fits=lambda found: all(map(layout.fits, found[0].values())),
        )
        found |= {g: keep(finished(int(sizes[g]), matrix.offset, layout, sums.pop(g))) for g in sorted(sums)}
        copies += copied
        budget.give_back(collect=False)
    if not copies:
        return found, None
    places, pieces = zip(*copies, strict=True)
    return found, sp.vstack(pieces, format="csr")[np.argsort(np.concatenate(places))]
