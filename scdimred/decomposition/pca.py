"""PCA of a Matrix: chooses the solver and the number of components."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from ..engine import budget
from ..engine.blas import one_blas_thread
from ..engine.scratch import ScratchArray
from ..engine.settings import settings
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..stats.gram import Scatter, scatter, scatter_bytes
from ..stats.matmul import project
from .components import Components, too_many
from .covariance import covariance_components
from .krylov import krylov_components

DEFAULT_COMPONENTS = 50
DEFAULT_TOLERANCE = 1e-2
MOST_GENES_FOR_COVARIANCE = 5000  # by default; beyond, its G³ eigensolve outweighs a few more passes


def default_solver(shape: tuple[int, int]) -> str:
    n, n_genes = shape
    affordable = budget.fits(scatter_bytes(n_genes) * (2 + (n // 2**14).bit_length()), 0.8)
    return "covariance_eigh" if n_genes <= MOST_GENES_FOR_COVARIANCE and affordable else "randomized"


def with_cache(matrix: Matrix) -> Matrix:
    """Keeps the blocks for the projection, and any further pass, in what the budget leaves over."""
    n, n_genes = matrix.shape
    sums = scatter_bytes(min(n_genes, MOST_GENES_FOR_COVARIANCE)) * (2 + settings.workers + (n // 2**14).bit_length())
    others = sums + 2 * settings.workers * matrix.source.reader_bytes + min(256 * n, budget.usable() // 4)
    return matrix.cached(0.8 * (budget.free() - others))


def choose(
    solve: Callable[[int], Components], shape: tuple[int, int], n_comps: float | None, zero_center: bool, eps: float
) -> Components:
    """The components that `n_comps` asks for: that many, that share of the variance, or by default up to 50."""
    n, n_genes = shape
    if n < 2 or n_genes < 1:
        raise InputError(f"PCA needs at least 2 cells and 1 gene, and there are {n} and {n_genes}.")
    limit = min(n - 1 if zero_center else n, n_genes)
    if isinstance(n_comps, Integral) and n_comps >= 1:
        if n_comps > limit:
            raise too_many(int(n_comps), limit, f"{n} cells and {n_genes} genes")
        found = solve(count := int(n_comps))
        if (rank := found.rank(eps)) < count:
            raise too_many(count, rank, "these values, in which genes or cells are constant or repeat each other")
    elif n_comps is None:
        found = solve(max(min(DEFAULT_COMPONENTS, min(shape) - 1), 1))
        count = found.rank(eps)
    elif isinstance(n_comps, Real) and 0 < n_comps < 1:
        found = solve(count := min(DEFAULT_COMPONENTS, limit))
        while found.variance_ratio.sum() < n_comps and count < limit:
            missing = (n_comps - found.variance_ratio.sum()) / max(found.variance_ratio[-1], 1e-12)
            found = solve(count := int(min(2 * (count + missing), limit)))
        count = min(int(np.searchsorted(found.variance_ratio.cumsum(), n_comps)) + 1, found.rank(eps))
    else:
        raise InputError(f"n_comps={n_comps!r} must be a whole number, or a share of the variance between 0 and 1.")
    if not count:
        raise too_many(1, 0, "these values")
    return replace(found, axes=found.axes[:, :count], eigenvalues=found.eigenvalues[:count])


def components_of_state(state: Scatter, n_comps: float | None, zero_center: bool = True) -> Components:
    with one_blas_thread():
        return choose(
            lambda count: covariance_components(state, count, zero_center, np.dtype(np.float64)),
            (state.n, len(state.mean)),
            n_comps,
            zero_center,
            float(np.finfo(np.float64).eps),
        )


def fit_pca(
    matrix: Matrix,
    n_comps: float | None = None,
    *,
    solver: str | None = None,
    zero_center: bool = True,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
) -> Components:
    """`solver` is "covariance_eigh" or "randomized". Pass a Matrix `with_cache` to read it only once."""
    states: list[Scatter] = []

    def solve(count: int) -> Components:
        if (solver or default_solver(matrix.shape)) == "randomized":
            return krylov_components(matrix, count, zero_center, tolerance, seed)
        if not states:
            budget.require(3 * scatter_bytes(matrix.shape[1]), f"The covariance of {matrix.shape[1]} genes")
            states.append(scatter(matrix))
        return covariance_components(states[0], count, zero_center, matrix.dtype)

    with one_blas_thread():
        return choose(solve, matrix.shape, n_comps, zero_center, float(np.finfo(matrix.dtype).eps))


def scores(
    matrix: Matrix, components: Components, dtype: np.typing.DTypeLike = np.float32
) -> np.ndarray | ScratchArray:
    with one_blas_thread():
        return project(matrix, components.center, components.axes, dtype)
