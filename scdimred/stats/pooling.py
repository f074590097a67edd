"""The moments of several sets of cells taken together, with no further pass."""

from collections.abc import Iterable

import numpy as np

from ..matrix.transforms import Index
from .moments import Moments

ROUNDING = 8 * np.finfo(np.float64).eps


def pick(found: Moments, sets: int | list[int] | Index = slice(None), genes: Index = slice(None)) -> Moments:
    """Return some of the sets on the first axis, and some of the genes."""
    return Moments(found.n[sets], found.mean[..., genes][sets], found.scatter[..., genes][sets])


def pooled(found: Moments, sets: Iterable[int] | None = None) -> Moments:
    """Pool the sets on the first axis, or the given ones. An empty pool has mean 0, and a constant gene scatter 0."""
    sets = list(range(len(found.n)) if sets is None else sets)
    n, (mean, scatter) = found.n[sets].sum(axis=0), np.zeros((2, *found.mean.shape[1:]))
    for each in sets:
        mean += np.where(found.n[each] > 0, found.n[each] * found.mean[each], 0)
    mean /= np.maximum(n, 1)
    for each in sets:
        scatter += found.scatter[each] + found.n[each] * squared_gap(found.mean[each], mean)
    return Moments(n, mean, scatter)


def pooled_without(found: Moments, left_out: int | None) -> Moments:
    return pooled(found, (each for each in range(len(found.n)) if each != left_out))


def squared_gap(mean: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return (mean − other)², but 0 where they differ only by rounding, or one is NaN."""
    gap = mean - other
    return np.where(np.abs(gap) > ROUNDING * np.abs(other), gap * gap, 0)
