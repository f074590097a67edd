"""Small results of calls on a lazy array, such as sums and masks. They are computed at once and held in memory."""

from typing import Any, Self

import numpy as np

from ...engine import budget
from ...matrix.matrix import Matrix
from ...stats.reductions import extremes, sums
from . import hooks

NUMPY_REDUCTIONS = {getattr(np, name): name for name in ("sum", "mean", "max", "min", "any", "all")}


class Loaded(np.ndarray):
    """A numpy array that also takes the calls which code written for a scipy or dask X makes on such a result."""

    @property
    def A1(self) -> np.ndarray:
        return np.asarray(self).ravel()

    def toarray(self) -> np.ndarray:
        return np.asarray(self)

    todense = compute = toarray

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Loaded) if array.ndim else array[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class LoadedNumber(np.float64):
    """A number that also takes dask's `compute`."""

    def compute(self) -> Self:
        return self


hooks.write_like(Loaded, np.ndarray)
hooks.write_like(LoadedNumber, np.float64)


def reduced(matrix: Matrix, dtype: np.dtype, name: str, axis: int | None, keepdims: bool) -> Any:
    """Return what numpy's reduction `name` gives for the Matrix as an array of `dtype`, but add up in 64 bits."""
    budget.require(24 * matrix.shape[0], f"The {name} of each of {matrix.shape[0]:,} cells")
    by_cell = axis in (1, -1)
    if dtype.kind in "iu":
        matrix = matrix.astype(np.float64)  # float32 would round large integers
    if name in ("sum", "mean"):
        values = sums(matrix, by_cell)
        values = values.sum(keepdims=True) if axis is None else values
        if name == "mean":
            values /= np.prod(matrix.shape) / len(values)
        elif dtype.kind != "f":
            values = values.astype(np.int64)
    else:
        values = extremes(matrix, by_cell, largest=name in ("max", "any")).astype(dtype)
        values = getattr(values, name)(keepdims=True) if axis is None else values
    if keepdims:
        return np.expand_dims(values, int(by_cell)).view(Loaded)
    if axis is None:
        return LoadedNumber(values[0]) if values.dtype.kind == "f" else values[0]
    return values.view(Loaded)
