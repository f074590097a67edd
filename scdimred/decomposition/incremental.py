"""PCA that can take more cells later: its state is their exact scatter, so the order of arrival does not matter."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from ..engine import budget
from ..matrix.matrix import Matrix
from ..stats.gram import Scatter, scatter, scatter_bytes


def updated(earlier: Sequence[Scatter], matrix: Matrix) -> Scatter:
    """One pass over the new cells alone. Give a float64 Matrix for sums that agree to 1e-12 however they are split."""
    budget.require((4 + len(earlier)) * scatter_bytes(matrix.shape[1]), f"The covariance of {matrix.shape[1]} genes")
    return reduce(add, earlier, scatter(matrix))


def standardized(state: Scatter, zero_center: bool) -> tuple[Scatter, np.ndarray]:
    """The state that scaling all its cells to unit variance would have given, and the deviations."""
    variance = state.scatter.diagonal() / max(state.n - 1, 1)
    std = np.sqrt(np.where(variance > 1e-24 * state.mean**2, variance, 1))
    mean = np.zeros_like(std) if zero_center else state.mean / std
    return Scatter(state.n, mean, state.scatter / np.outer(std, std)), std
