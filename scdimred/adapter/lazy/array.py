"""A dask array that wraps a Matrix: any library can compute it, and our steps can get the Matrix back.

The Matrix is stored on the array's graph layer, which survives copies, views, layers, `raw` and pickling.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from inspect import isfunction
from numbers import Real
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from pandas.api.types import is_integer

from ...engine import budget
from ...engine.progress import log
from ...engine.scratch import ScratchArray
from ...engine.threads import spans, thread_map
from ...matrix.matrix import EVERYTHING, Matrix
from ...matrix.row_arrays import RowArray
from ...matrix.scan import load, load_dense, stays_sparse
from ...matrix.source import PARTITION_ROWS, array_source
from ...matrix.stats_cache import StatsCache
from ...preprocessing.thresholds import Threshold
from . import hooks
from .loaded import NUMPY_REDUCTIONS, Loaded, reduced

DENSE_CHUNK_VALUES = 2**24


class _MatrixLayer(MaterializedLayer):
    matrix: Matrix | None = None
    scratch: ScratchArray | None = None


class LazyArray(Array):
    """A dask array that derives from a Matrix. Slices keep the Matrix, and `np.asarray` gives dense values."""

    __slots__ = ()  # so that an Array can be given this class in place

    # dask claims the array API, which sparse chunks do not meet. anndata and scanpy would then bypass our methods.
    # None hides the claim from `isinstance` with a protocol, and `__getattribute__` hides it from `hasattr`.
    __array_namespace__ = None

    def __getattribute__(self, name: str) -> Any:
        if name == "__array_namespace__":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __array__(self, dtype: Any = None, copy: bool | None = None, **options: Any) -> np.ndarray:
        """Return dense values. dask would wrap a sparse result as a single object, which breaks scanpy's plots."""
        if not sp.issparse(self._meta) or self.ndim != 2:
            return super().__array__(dtype, copy, **options)
        return np.asarray(self.toarray(), dtype)

    def toarray(self) -> np.ndarray:
        """Load the values as a dense array, if that fits the memory budget."""
        n_cells, n_genes = self.shape if self.ndim == 2 else (self.size, 1)
        budget.require(2 * self.nbytes, f"A dense copy of {n_cells:,} cells and {n_genes:,} genes")
        return load_dense(matrix) if (matrix := matrix_in(self)) else _dense(self.compute())

    def todense(self) -> Loaded:
        return self.toarray().view(Loaded)

    def __getitem__(self, index: Any) -> Array:
        if sp.issparse(self._meta) and (axes := _with_axes_kept(index, self.shape)):
            kept, dropped = axes  # dask would declare a 1-D result here, but compute a 2-D sparse matrix
            return self[kept].map_blocks(_dense, meta=np.empty((0, 0), self.dtype))[dropped]
        matrix = matrix_in(self)
        subset = matrix and _subset(matrix, index)
        if subset is None:
            return adopt_array(super().__getitem__(index))
        return self.copy() if subset is matrix else lazy_array(subset)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Send `np.sum` and the like to our methods, and keep this class through `anndata.concat`."""
        if function in NUMPY_REDUCTIONS and args and args[0] is self:
            return getattr(self, NUMPY_REDUCTIONS[function])(*args[1:], **kwargs)
        if function in (np.argsort, np.sort) and self.ndim == 1:  # dask's take no `kind`, and pandas no lazy positions
            return function(np.asarray(self), *args[1:], **kwargs)
        types = [Array if issubclass(each, Array) else each for each in types]  # dask mixes no subclasses
        return adopt_array(super().__array_function__(function, types, args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, super().__reduce__()[1]


def _dense(values: Any) -> np.ndarray:
    return values.toarray() if sp.issparse(values) else values


def _with_axes_kept(index: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """Split an index that has an integer in two: one that keeps both axes, and one that then drops that axis."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(shape) != 2 or len(parts) > 2 or any(each is None or each is Ellipsis for each in parts):
        return None
    kept = tuple(slice(each, each + 1 or None) if is_integer(each) else each for each in parts)
    dropped = tuple(0 if is_integer(each) else EVERYTHING for each in parts)
    return (kept, dropped) if 0 in dropped else None


def _plain(value: Any) -> Any:
    is_subclass = isinstance(value, Array) and type(value) is not Array
    return Array(value.dask, value.name, value.chunks, meta=value) if is_subclass else value


def _adopting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of dask's Array to return a LazyArray. Operands become plain, as dask refuses other subclasses."""

    @wraps(method)
    def adopting(self: LazyArray, *args: Any, **kwargs: Any) -> Any:
        return adopt_array(method(self, *map(_plain, args), **kwargs))

    return adopting


def _reducing(name: str) -> Callable[..., Any]:
    """Return the method that computes a reduction of a 2-D array at once, in one scan. dask's fail on sparse chunks."""
    by_dask = getattr(LazyArray, name)

    @wraps(by_dask)
    def reducing(self: LazyArray, axis: Any = None, *args: Any, keepdims: bool = False, **options: Any) -> Any:
        is_plain_call = axis in (None, 0, 1, -1, -2) and not args and all(each is None for each in options.values())
        if not (is_plain_call and self.ndim == 2 and self.size > 0 and self.dtype.kind in "biuf"):
            return by_dask(self, axis, *args, **options, **({"keepdims": True} if keepdims else {}))
        if name in ("any", "all") and self.dtype != bool:
            return reducing(self.astype(bool), axis, keepdims=keepdims)
        matrix = matrix_in(self) or getattr(_layer_of(self), "compared", None)
        matrix = matrix or replace(Matrix.of(array_source("the array", self)), finite=False)
        return reduced(matrix, self.dtype, name, axis, keepdims)

    return reducing


def _comparing(name: str) -> Callable[..., Any]:
    """Return a comparison that notes its result as a Matrix too, so that `(X > 0).sum(0)` loads no whole chunk."""
    by_dask = getattr(LazyArray, name)

    @wraps(by_dask)
    def comparing(self: LazyArray, other: Any) -> Any:
        result = by_dask(self, other)
        if isinstance(other, Real) and (matrix := matrix_in(self)):
            _layer_of(result).compared = replace(matrix.then(Threshold(name, float(other))), stats=StatsCache())
        return result

    return comparing


def _loading_one_gene(name: str) -> Callable[..., Any]:
    """Return a method that works on a single column in memory, so that anndata and pandas can use its result."""
    by_dask = getattr(LazyArray, name)

    @wraps(by_dask)
    def loading(self: LazyArray, *args: Any, **kwargs: Any) -> Any:
        if self.shape[1:] != (1,) or any(isinstance(each, Array) for each in args):
            return by_dask(self, *args, **kwargs)
        return getattr(self.todense(), name)(*args, **kwargs)

    return loading


_COMPARISONS = [f"__{name}__" for name in ("lt", "le", "eq", "ne", "ge", "gt")]
_ARITHMETIC = [f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "pow", "matmul")]
_OPERATORS = (*_COMPARISONS, *_ARITHMETIC, "__neg__", "__abs__", "__array_ufunc__")
for _name, _method in vars(Array).items():
    if isfunction(_method) and (_name[0] != "_" or _name in _OPERATORS):
        setattr(LazyArray, _name, _adopting(_method))
for _name in set(NUMPY_REDUCTIONS.values()):
    setattr(LazyArray, _name, _reducing(_name))
for _name in _COMPARISONS:
    setattr(LazyArray, _name, _comparing(_name))
for _name in (*_COMPARISONS, "ravel", "flatten", "squeeze"):
    setattr(LazyArray, _name, _loading_one_gene(_name))
hooks.register_array(LazyArray)


def _unpickled(*arguments: Any) -> Array:
    return adopt_array(Array(*arguments))


def adopt_array(value: Any) -> Any:
    """Turn a plain dask array that derives from a Matrix into a LazyArray, in place. Return `value` in any case."""
    if hooks.FOR_ARRAYS:
        hooks.register_with_scanpy(LazyArray, adopt_array)
    if hooks.FOR_ARRAYS and type(value) is Array and matrices_behind(value):
        value.__class__ = LazyArray
    return value


def _subset(matrix: Matrix, index: Any) -> Matrix | None:
    """Return `matrix[index]` for slices and at most one mask or list of positions; None if dask must do it."""
    parts = [*index, EVERYTHING][: max(len(index), 2)] if isinstance(index, tuple) else [index, EVERYTHING]
    parts = [EVERYTHING if each is Ellipsis else each for each in parts]  # scikit-learn takes rows as X[rows, ...]
    parts = [np.asarray(each) if isinstance(each, list | pd.Series | pd.Index) else each for each in parts]
    if len(parts) != 2 or not any(isinstance(each, slice) for each in parts):
        return None
    for part, length in zip(parts, matrix.shape, strict=True):
        is_vector = isinstance(part, np.ndarray) and part.ndim == 1
        if not (isinstance(part, slice) or (is_vector and (part.dtype.kind in "iu" or _is_mask(part, length)))):
            return None
    genes = matrix.gene_numbers()[parts[1]]
    return matrix.take(*parts) if len(np.unique(genes)) == len(genes) else None


def _is_mask(vector: np.ndarray, length: int) -> bool:
    return vector.dtype == bool and len(vector) == length


def _load_rows(loader: Callable[[Matrix], Any], matrix: Matrix, rows: slice) -> Any:
    return thread_map(loader, [matrix.take(rows)])[0]  # inside a task, the loader starts no more threads


def lazy_array(matrix: Matrix) -> Any:
    """Wrap a Matrix as a dask array. Under dask's query planning, which anndata cannot use, load it instead."""
    if hooks.QUERY_PLANNING:
        log.warning(f"Loading {matrix.source.name}: anndata cannot slice dask arrays while array.query-planning is on.")
        return load(matrix)
    matrix, name, (n, n_genes) = replace(matrix, describe=None, cache=None), f"scdimred-{uuid4().hex}", matrix.shape
    sparse = stays_sparse(matrix) and hooks.FOR_ARRAYS  # numpy cannot read a plain dask array with sparse chunks
    height = PARTITION_ROWS if sparse else int(np.clip(DENSE_CHUNK_VALUES // max(n_genes, 1), 1, PARTITION_ROWS))
    chunks, loader = spans(n, height) or [slice(0, 0)], load if hooks.FOR_ARRAYS else load_dense
    layer = _MatrixLayer({(name, i, 0): (partial(_load_rows, loader, matrix, rows),) for i, rows in enumerate(chunks)})
    layer.matrix = matrix
    meta = sp.csr_matrix((0, 0), dtype=matrix.dtype) if sparse else np.empty((0, 0), matrix.dtype)
    heights = tuple(rows.stop - rows.start for rows in chunks)
    return adopt_array(Array(HighLevelGraph({name: layer}, {name: set()}), name, (heights, (n_genes,)), meta=meta))


def _layer_of(array: Any) -> Any:
    return array.dask.layers.get(array.name) if isinstance(array, Array) else None


def matrix_in(array: object) -> Matrix | None:
    """Return the Matrix that a lazy array wraps, or None for any other array."""
    return getattr(_layer_of(array), "matrix", None)


def matrices_behind(array: object) -> list[Matrix]:
    """Return every Matrix that computing a dask array would read, even after other operations on the array."""
    layers = array.dask.layers.values() if isinstance(array, Array) else ()
    return [layer.matrix for layer in layers if isinstance(layer, _MatrixLayer) and layer.matrix]


def cut(array: Any, rows: slice | np.ndarray, columns: slice | np.ndarray = EVERYTHING) -> Any:
    """Subset any element of an AnnData by masks of rows and columns. A lazy array keeps its Matrix."""
    if matrix := matrix_in(array):
        return lazy_array(matrix.take(rows, columns))
    if isinstance(array, np.ndarray) and isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        return array[np.ix_(rows, columns)]
    array = array[rows] if isinstance(rows, np.ndarray) else array
    return array[:, columns] if isinstance(columns, np.ndarray) else array


def as_element(result: RowArray) -> RowArray:
    """Return a per-cell result in a form that `obsm` accepts. A scratch array is wrapped as a lazy array."""
    if not isinstance(result, ScratchArray):
        return result
    array = lazy_array(Matrix.of(array_source("the embedding", result), "continuous").astype(result.dtype))
    if (layer := _layer_of(array)) is not None:
        layer.scratch = result
    return array


def from_element(array: RowArray) -> RowArray:
    """Undo `as_element`: return the scratch array inside a lazy one, and any other array unchanged."""
    scratch = getattr(_layer_of(array), "scratch", None)
    return array if scratch is None else scratch
