"""The exact solver: eigenvectors of the covariance matrix."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from ..stats.gram import Scatter
from .components import Components, fix_signs

QUICK_FROM = 10  # genes a component, and for 50 at least
QUICK_RESIDUAL = {"float32": 2e-5, "float64": 1e-12}  # ‖Cv − λv‖ / λ


def _largest(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenvalues and their vectors. The symmetric `matrix` is overwritten."""
    wanted = len(matrix) - count, len(matrix) - 1
    values, vectors = scipy.linalg.eigh(matrix.T, subset_by_index=wanted, overwrite_a=True, check_finite=False)
    return values[::-1], vectors[:, ::-1]


def _largest_quickly(matrix: np.ndarray, count: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
    """As `_largest`, by Lanczos iteration in `dtype`, refined in float64. Return None if its checks fail."""
    rough, scale = np.empty(matrix.shape, dtype), matrix.diagonal().max() or 1
    np.divide(matrix, scale, out=rough, casting="same_kind")
    times = partial(scipy.linalg.get_blas_funcs("symv", dtype=dtype), 1.0, rough.T)
    rng, tolerance = np.random.default_rng(0), QUICK_RESIDUAL[dtype.name]

    def lanczos(product: Callable[[np.ndarray], np.ndarray], k: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
        start = rng.standard_normal(len(rough), dtype)
        return eigsh(LinearOperator(rough.shape, product, dtype=dtype), k, which="LA", v0=start, tol=tol, maxiter=30)

    try:
        values, basis = lanczos(times, count, tolerance / 4)
        # From one start it can overlook the twin of a repeated eigenvalue, which is then the largest one left.
        if lanczos(lambda x: times(x) - basis @ (values * (x @ basis)), 1, 1e-2)[0] > values.min():
            return None
    except ArpackError:
        return None
    basis = basis.astype(np.float64)
    values, mix = scipy.linalg.eigh(basis.T @ (images := matrix @ basis), basis.T @ basis)
    values, mix = values[::-1], np.ascontiguousarray(mix[:, ::-1])
    residuals = np.linalg.norm(images @ mix - (vectors := basis @ mix) * values, axis=0)
    return (values, vectors) if (residuals <= tolerance * values).all() else None


def covariance_components(state: Scatter, n_comps: int, zero_center: bool, dtype: np.dtype) -> Components:
    """Return the principal axes of a Scatter. `dtype` is that of the values that were summed."""
    spread = state.scatter / (state.n - 1)
    if not zero_center:
        spread += np.outer(state.mean, state.mean * (state.n / (state.n - 1)))
    diagonal, size = np.maximum(spread.diagonal(), 0), len(spread)
    found = _largest_quickly(spread, n_comps, dtype) if size >= QUICK_FROM * max(n_comps, 50) else None
    eigenvalues, axes = found or _largest(spread, n_comps)
    center = state.mean if zero_center else np.zeros(size)
    return Components(center, fix_signs(axes), eigenvalues, state.mean, diagonal, state.n)
