"""The exact solver: eigenvectors of the covariance matrix."""

import numpy as np
import scipy.linalg

from ..stats.gram import Scatter
from .components import Components, fix_signs

QUICK_FROM = 500  # genes
QUICK_RESIDUAL = 2e-5


def _largest(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Overwrites the symmetric `matrix`."""
    wanted = len(matrix) - count, len(matrix) - 1
    values, vectors = scipy.linalg.eigh(matrix.T, subset_by_index=wanted, overwrite_a=True, check_finite=False)
    return values[::-1], vectors[:, ::-1]


def _largest_quickly(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Found in float32, in half the time, and polished in float64; in float64 throughout if a residual shows."""
    rough = np.empty(matrix.shape, np.float32)
    np.divide(matrix, matrix.diagonal().max() or 1, out=rough, casting="same_kind")
    basis = _largest(rough, min(count + 5, len(matrix)))[1].astype(np.float64)
    values, mix = scipy.linalg.eigh(basis.T @ (images := matrix @ basis), basis.T @ basis)
    values, mix = values[::-1][:count], np.ascontiguousarray(mix[:, ::-1][:, :count])
    residuals = np.linalg.norm(images @ mix - (vectors := basis @ mix) * values, axis=0)
    return (values, vectors) if (residuals <= QUICK_RESIDUAL * values).all() else _largest(matrix, count)


def covariance_components(state: Scatter, n_comps: int, zero_center: bool, from_float32: bool = False) -> Components:
    spread = state.scatter / (state.n - 1)
    if not zero_center:
        spread += np.outer(state.mean, state.mean * (state.n / (state.n - 1)))
    diagonal, size = np.maximum(spread.diagonal(), 0), len(spread)
    eigenvalues, axes = (_largest_quickly if from_float32 and size >= QUICK_FROM else _largest)(spread, n_comps)
    center = state.mean if zero_center else np.zeros(size)
    return Components(center, fix_signs(axes), eigenvalues, state.mean, diagonal, state.n)
