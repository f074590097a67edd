"""A Matrix as a plain dask array that any library can compute, and that we can turn back into the Matrix.

The Matrix rides on the array's graph layer, which survives copies, views, layers and `raw`.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import scipy.sparse as sp
from anndata._core import index as anndata_index
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..engine import budget
from ..engine.scratch import ScratchArray
from ..engine.threads import spans, thread_map
from ..matrix.matrix import EVERYTHING, Matrix
from ..matrix.scan import load, stays_sparse
from ..matrix.source import PARTITION_ROWS, array_source

DENSE_CHUNK_VALUES = 2**24


class _MatrixLayer(MaterializedLayer):
    matrix: Matrix | None = None
    scratch: ScratchArray | None = None


def _load_rows(matrix: Matrix, rows: slice) -> Any:
    return thread_map(load, [matrix.take(rows)])[0]  # as a task of ours, so that it starts no others


def lazy_array(matrix: Matrix) -> da.Array:
    matrix, name, (n, n_genes) = replace(matrix, describe=None, cache=None), f"scdimred-{uuid4().hex}", matrix.shape
    sparse = stays_sparse(matrix)
    height = PARTITION_ROWS if sparse else int(np.clip(DENSE_CHUNK_VALUES // max(n_genes, 1), 1, PARTITION_ROWS))
    chunks = spans(n, height) or [slice(0, 0)]
    layer = _MatrixLayer({(name, i, 0): (partial(_load_rows, matrix, rows),) for i, rows in enumerate(chunks)})
    layer.matrix = matrix
    meta = sp.csr_matrix((0, 0), dtype=matrix.dtype) if sparse else np.empty((0, 0), matrix.dtype)
    heights = tuple(rows.stop - rows.start for rows in chunks)
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, (heights, (n_genes,)), meta=meta)


def _layer_of(array: Any) -> Any:
    return array.dask.layers.get(array.name) if isinstance(array, da.Array) else None


def matrix_in(array: Any) -> Matrix | None:
    """The Matrix behind one of our lazy arrays; None for any other array."""
    return getattr(_layer_of(array), "matrix", None)


def as_element(result: np.ndarray | ScratchArray) -> Any:
    """A per-cell result in a form that `obsm` takes: itself, or lazy where it lies in scratch."""
    if not isinstance(result, ScratchArray):
        return result
    array = lazy_array(Matrix.of(array_source("the embedding", result), "continuous").astype(result.dtype))
    _layer_of(array).scratch = result
    return array


def from_element(array: Any) -> Any:
    """The inverse of `as_element`."""
    scratch = getattr(_layer_of(array), "scratch", None)
    return array if scratch is None else scratch


_dispatch = getattr(anndata_index, "_subset_dispatch", anndata_index._subset)
_subset_other = _dispatch.dispatch(da.Array)


@_dispatch.register(da.Array)
def _subset(array: da.Array, index: tuple[Any, ...]) -> da.Array:
    """Slices of an AnnData stay on the fast path."""
    if (matrix := matrix_in(array)) is not None:
        rows, genes = (each if isinstance(each, slice) else np.asarray(each) for each in (*index, EVERYTHING)[:2])
        numbers = matrix.gene_numbers()[genes]
        if getattr(rows, "ndim", 1) == 1 and len(np.unique(numbers)) == len(numbers):
            subset = matrix.take(rows, genes)
            return array if subset is matrix else lazy_array(subset)
    return _subset_other(array, index)


_other_to_numpy = da.Array.__array__


def _to_numpy(array: da.Array, dtype: Any = None, **options: Any) -> np.ndarray:
    """dask wraps a sparse result as one object, on which scanpy's plots fail. What derives from ours becomes dense."""
    if not sp.issparse(array._meta) or not any(isinstance(each, _MatrixLayer) for each in array.dask.layers.values()):
        return _other_to_numpy(array, dtype, **options)
    budget.require(2 * array.nbytes, f"A dense copy of {array.shape[0]:,} cells and {array.shape[1]:,} genes")
    return np.asarray(array.compute().toarray(), dtype)


da.Array.__array__ = _to_numpy
