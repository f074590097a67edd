"""Standardising genes without making the matrix dense."""

import numpy as np

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.transforms import Scale
from ..stats.moments import moments


def scaled(
    matrix: Matrix, zero_center: bool = True, max_value: float | None = None
) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """The Matrix at unit variance, and the mean and standard deviation (ddof 1; 1 for a constant gene) it used."""
    if matrix.shape[0] < 2:
        raise InputError(f"Scaling needs at least 2 cells, and there are {matrix.shape[0]}.")
    if max_value is not None and not max_value > 0:
        raise InputError(f"max_value={max_value!r} must be above 0, or None for no clipping.")
    found = moments(matrix)
    std = np.where(found.scatter > 0, np.sqrt(found.variance()), 1)
    high = np.inf if max_value is None else max_value
    earlier = 0 if matrix.offset is None else matrix.offset
    center = (found.mean if zero_center else np.zeros_like(std)) - earlier
    never_zero = (found.mean - earlier) ** 2 > 1.01 * found.scatter  # a single zero would scatter more
    scale = Scale.of(center, std, -high if zero_center else -np.inf, high, never_zero)
    return matrix.then(scale), found.mean, std
