"""The moments of several sets of cells taken together, with no further pass."""

import numpy as np

from .moments import Moments

ROUNDING = 8 * np.finfo(np.float64).eps


def pick(found: Moments, sets: object = slice(None), genes: object = slice(None)) -> Moments:
    """Some of the sets on the first axis, and some of the genes."""
    return Moments(found.n[sets], found.mean[..., genes][sets], found.scatter[..., genes][sets])  # type: ignore[index]


def pooled(found: Moments) -> Moments:
    """Over the first axis. A set without cells has mean 0, and a gene that is constant throughout has scatter 0."""
    n, means = found.n.sum(axis=0), np.where(found.n > 0, found.mean, 0)
    mean = (found.n * means).sum(axis=0) / np.maximum(n, 1)
    return Moments(n, mean, found.scatter.sum(axis=0) + (found.n * squared_gap(means, mean)).sum(axis=0))


def squared_gap(mean: np.ndarray, other: np.ndarray) -> np.ndarray:
    """(mean − other)², but 0 where they differ only by rounding."""
    gap = mean - other
    return np.where(np.abs(gap) > ROUNDING * np.abs(other), gap * gap, 0)
