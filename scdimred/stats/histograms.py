"""How many cells of each group fall in each bin of each gene. Zero has a bin of its own."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..engine.jit import kernel
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..matrix.scan import load_sparse, scan
from .bands import scan_bands
from .moments import Groups

EDGES_AT_ONCE = 8  # compared in one vector operation


def quantile_edges(matrix: Matrix, n_bins: int) -> np.ndarray:
    """Return genes × (n_bins − 1) values that cut each gene's non-zeros into equal parts, in a sample of rows.

    A value equal to an edge goes below it. A gene that the sample never shows has one bin for all its non-zeros.
    """
    pilot = load_sparse(matrix.pilot(run_rows=32)).tocsc()
    pilot.eliminate_zeros()
    counts, edges = np.diff(pilot.indptr), np.full((matrix.shape[1], n_bins - 1), np.inf)
    sizes = np.ceil(np.log2(np.maximum(counts, 1)))
    for size in np.unique(sizes[counts > 0]):  # genes of like count are padded, and sorted together
        genes = np.flatnonzero((sizes == size) & (counts > 0))
        padded = np.full((len(genes), 2 ** int(size)), np.inf, pilot.dtype)
        padded[np.arange(padded.shape[1]) < counts[genes, None]] = pilot[:, genes].data
        padded.sort(axis=1)
        edges[genes] = np.take_along_axis(padded, (counts[genes, None] * np.arange(1, n_bins) - 1) // n_bins, axis=1)
    return edges


@intrinsic
def _count_below(context: Any, table: Any, row: Any, value: Any) -> Any:
    """`(table[row] < value).sum()` in one vector operation, for a contiguous table EDGES_AT_ONCE wide."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(table)(context, builder, arguments[0]).data
        vector = ir.VectorType(context.get_value_type(table.dtype), EDGES_AT_ONCE)
        place = builder.gep(builder.bitcast(start, vector.as_pointer()), [arguments[1]])
        copies = ir.Constant(vector, ir.Undefined)
        for lane in range(EDGES_AT_ONCE):
            copies = builder.insert_element(copies, arguments[2], ir.IntType(32)(lane))
        below = builder.fcmp_ordered("<", builder.load(place, align=4, typ=vector), copies)
        return builder.zext(builder.ctpop(builder.bitcast(below, ir.IntType(EDGES_AT_ONCE))), ir.IntType(32))

    fits = table.ndim == 2 and table.layout == "C" and value == table.dtype
    return (types.uint32(table, types.uintp, value), generate) if fits else None


@kernel
def _count(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    codes: np.ndarray,
    order: np.ndarray,
    edges: np.ndarray,
    counts: np.ndarray,
) -> None:
    """`edges` is runs × genes × EDGES_AT_ONCE. Rows go class by class, so that a class's table stays in cache."""
    bins = np.empty(counts.shape[1], np.uint32)
    for row in order:
        start, stop = indptr[row], indptr[row + 1]
        table, genes, values = counts[codes[row]], indices[start:stop], data[start:stop]
        bins[: len(genes)] = 0
        for run in range(len(edges)):
            some = edges[run]
            for entry in range(len(genes)):
                bins[entry] += _count_below(some, genes[entry], values[entry])
        for entry in range(len(genes)):  # a loop of its own, so that many cache misses overlap
            table[genes[entry], bins[entry]] += values[entry] != 0


def _counts(edges: np.ndarray, shape: tuple[int, ...], part: Matrix, codes: np.ndarray) -> np.ndarray:
    counts = np.zeros(shape, np.uint32)
    for rows, block in part.blocks():
        _count(*block, codes[rows].astype(np.uint32), np.argsort(codes[rows]), edges, counts)
    return counts


def histograms(matrix: Matrix, groups: Groups, edges: np.ndarray) -> np.ndarray:
    """Count, as groups × genes × bins, the non-zero values, for rising `edges`. Every cell must have a group."""
    n_edges = edges.shape[1]
    padded = np.full((len(edges), -(-n_edges // EDGES_AT_ONCE) * EDGES_AT_ONCE), np.inf, matrix.dtype)
    padded[:, :n_edges] = edges
    padded = padded.reshape(len(edges), padded.shape[1] // EDGES_AT_ONCE, EDGES_AT_ONCE)
    parts = []
    for band in scan_bands(matrix, 4 * groups.count * (n_edges + 1)):
        some = matrix.take(genes=band)
        shape = groups.count, some.shape[1], n_edges + 1
        function = partial(_counts, np.ascontiguousarray(padded[band].swapaxes(0, 1)), shape)
        some = with_long_tasks(some, 4 * np.prod(shape))
        parts.append(scan(some, function, per_cell=[groups.codes], label="Binning", partial_bytes=4 * np.prod(shape)))
    return np.concatenate(parts, axis=1)
