"""PCA of a Matrix: the fitted object, and its choice of solver and number of components."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from ..engine import budget
from ..engine.blas import one_blas_thread
from ..engine.scratch import ScratchArray
from ..engine.settings import settings
from ..errors import InputError, check_choice, counted
from ..matrix.matrix import Matrix
from ..matrix.source import PARTITION_ROWS
from ..preprocessing.fitted import check_genes, ratio
from ..preprocessing.scaling import Scaler
from ..stats.gram import Scatter, scatter, scatter_bytes
from ..stats.matmul import project
from ..stats.totals import cell_totals
from .components import Components, too_many
from .covariance import covariance_components
from .krylov import krylov_bytes, krylov_components

DEFAULT_COMPONENTS = 50
# The randomized solver's default residual: where it is asked for, and where it stands in for the exact solver.
RANDOMIZED_TOLERANCE, STAND_IN_TOLERANCE = 1e-2, 1e-3
MOST_GENES_FOR_COVARIANCE = 5000  # by default; beyond, its G³ eigensolve outweighs a few more passes
DEPTH_SAMPLE = 64, 64  # runs of cells, and their length


@dataclass(eq=False)
class PCA:
    """Principal components, with the parameters of `pp.pca`.

    `solver` is "covariance_eigh", "randomized", "incremental", or None to choose by shape and budget. A fit sets
    `components_`, `solver_`, `scaler_` (None without `scale`) and `state_` (None unless incremental). With
    `keep_sums`, `partial_fit` can also add to an unscaled "covariance_eigh" fit. With
    `max_depth_correlation` it also sets `depth_correlation_`, for the components that were dropped too.
    """

    n_comps: float | None = None
    solver: str | None = None
    zero_center: bool = True
    scale: bool = False
    max_value: float | None = None
    tolerance: float | None = None
    seed: int = 0
    keep_sums: bool = False
    max_depth_correlation: float | None = None

    def __post_init__(self) -> None:
        check_choice("solver", self.solver, (None, "covariance_eigh", "randomized", "incremental"))
        if self.max_depth_correlation is not None and not 0 < self.max_depth_correlation <= 1:
            raise InputError(f"max_depth_correlation={self.max_depth_correlation!r} must be above 0 and at most 1.")
        self.scaler_: Scaler | None = None
        self.state_: Scatter | None = None
        self._sums: Scatter | None = None
        self.components_: Components

    def fit(self, matrix: Matrix) -> Self:
        self._fit(matrix)
        return self

    def partial_fit(self, matrix: Matrix) -> Self:
        """Add these cells to those of earlier incremental fits. The result does not depend on their order."""
        earlier = self.state_ or self._sums
        if hasattr(self, "components_") and not earlier:
            raise InputError("partial_fit cannot add to this fit, which kept no sums. Fit with solver='incremental'.")
        self._fit_pooled(matrix.astype(np.float64), [earlier] if earlier else [])
        return self

    def transform(self, matrix: Matrix, dtype: DTypeLike = np.float32) -> np.ndarray | ScratchArray:
        """Return the cells' scores, in scratch if they do not fit the budget."""
        check_genes(matrix, len(self.components_.center))
        if self.state_:
            return self._scores(matrix.astype(np.float64), dtype)
        return self._scores(self.scaler_.transform(matrix) if self.scaler_ else matrix, dtype)

    def fit_transform(
        self,
        matrix: Matrix,
        dtype: DTypeLike = np.float32,
        earlier: Sequence[Scatter] = (),
        counts: Matrix | None = None,
    ) -> np.ndarray | ScratchArray:
        """Fit and project, reading the cells once if they fit the budget. `earlier` are `state_`s to pool with.

        `counts` give the depths for `max_depth_correlation`, if the Matrix's own source has lost its zeros.
        """
        return self._scores(self._fit(matrix, earlier, counts), dtype)

    def _fit(self, matrix: Matrix, earlier: Sequence[Scatter] = (), counts: Matrix | None = None) -> Matrix:
        """Fit, and return the cached Matrix that `_scores` takes."""
        if earlier or self.solver == "incremental":
            matrix = _with_cache(matrix.astype(np.float64))
            self._fit_pooled(matrix, earlier)
            return matrix
        self.state_, self.scaler_ = None, Scaler(self.zero_center, self.max_value) if self.scale else None
        self.solver_ = self.solver or _default_solver(matrix.shape)
        count = self.n_comps if isinstance(self.n_comps, int) else DEFAULT_COMPONENTS
        reserved = krylov_bytes(matrix.shape[1], count, matrix.dtype) if self.solver_ == "randomized" else 0
        matrix = _with_cache(self.scaler_.fit_transform(matrix) if self.scaler_ else matrix, reserved)
        tolerance = self.tolerance or (RANDOMIZED_TOLERANCE if self.solver else STAND_IN_TOLERANCE)
        summed: list[Scatter] = []

        def solve(count: int) -> Components:
            if self.solver_ == "randomized":
                return krylov_components(matrix, count, self.zero_center, tolerance, self.seed)
            if not summed:
                summed.append(_affordable_scatter(matrix, n_copies=3))
            return covariance_components(summed[0], count, self.zero_center, matrix.dtype)

        self._choose(solve, matrix.shape, matrix.dtype)
        self._sums = summed[0] if self.keep_sums and summed and not self.scale else None
        if self.max_depth_correlation is not None:
            self._drop_depth(matrix, counts or matrix.before(), self.max_depth_correlation)
        return matrix

    def _drop_depth(self, matrix: Matrix, counts: Matrix, limit: float) -> None:
        """Drop the components whose scores follow the logarithm of the cells' detected genes, judged on a sample."""
        rows, found = matrix.pilot_rows(*DEPTH_SAMPLE), self.components_
        depth = np.log1p(cell_totals(counts.take(rows)).detected)
        scores = self._scores(matrix.take(rows), np.float64)[:]
        depth, scores = depth - depth.mean(), scores - scores.mean(axis=0)
        self.depth_correlation_ = ratio(depth @ scores, np.linalg.norm(scores, axis=0) * np.linalg.norm(depth))
        if not (kept := np.abs(self.depth_correlation_) <= limit).any():
            raise InputError("Every component follows sequencing depth. Raise n_comps or max_depth_correlation.")
        self.components_ = replace(found, axes=found.axes[:, kept], eigenvalues=found.eigenvalues[kept])

    def _fit_pooled(self, matrix: Matrix, earlier: Sequence[Scatter]) -> None:
        """Fit to the summed scatter of these cells and earlier ones. In float64, any split agrees to 1e-12."""
        if self.max_value is not None:
            raise InputError("An incremental fit cannot clip to max_value: clipping is not additive.")
        if self.max_depth_correlation is not None:
            raise InputError(
                "An incremental fit cannot use max_depth_correlation: it keeps no depths of earlier cells."
            )
        for each in earlier:
            check_genes(matrix, len(each.mean))
        with one_blas_thread():
            pooled = state = sum(earlier, _affordable_scatter(matrix, n_copies=4 + len(earlier)))
        scaler = None
        if self.scale:
            variance = pooled.scatter.diagonal() / max(pooled.n - 1, 1)
            std = np.sqrt(np.where(variance > 1e-24 * pooled.mean**2, variance, 1))
            scaler = Scaler.of(pooled.mean, std, self.zero_center)
            state = Scatter(
                pooled.n, np.where(self.zero_center, 0, pooled.mean / std), pooled.scatter / np.outer(std, std)
            )
        solve = partial(covariance_components, state, zero_center=self.zero_center, dtype=matrix.dtype)
        self._choose(solve, (state.n, len(state.mean)), matrix.dtype)
        self.state_, self.scaler_, self.solver_, self._sums = pooled, scaler, "incremental", None

    def _choose(self, solve: Callable[[int], Components], shape: tuple[int, int], dtype: np.dtype) -> None:
        with one_blas_thread():
            self.components_ = _chosen(solve, shape, self.n_comps, self.zero_center, float(np.finfo(dtype).eps))

    def _scores(self, matrix: Matrix, dtype: DTypeLike) -> np.ndarray | ScratchArray:
        center, axes = self.components_.center, self.components_.axes
        if self.state_ and self.scaler_:  # an incremental fit never scales the cells, so scale the axes
            center, axes = self.state_.mean * self.zero_center, axes / self.scaler_.std_[:, None]
        with one_blas_thread():
            return project(matrix, center, axes, dtype)


def _affordable_scatter(matrix: Matrix, n_copies: int) -> Scatter:
    budget.require(n_copies * scatter_bytes(matrix.shape[1]), f"The covariance of {matrix.shape[1]} genes")
    return scatter(matrix)


def _default_solver(shape: tuple[int, int]) -> str:
    n, n_genes = shape
    affordable = budget.fits(scatter_bytes(n_genes) * (2 + (n // PARTITION_ROWS).bit_length()), 0.8)
    return "covariance_eigh" if n_genes <= MOST_GENES_FOR_COVARIANCE and affordable else "randomized"


def _with_cache(matrix: Matrix, reserved: float = 0) -> Matrix:
    """Cache the blocks for the projection and any further pass, in the memory that the fit leaves free."""
    n, n_genes = matrix.shape
    n_partials = 2 + settings.workers + (n // PARTITION_ROWS).bit_length()
    sums = scatter_bytes(min(n_genes, MOST_GENES_FOR_COVARIANCE)) * n_partials
    others = sums + 2 * settings.workers * matrix.source.reader_bytes + min(256 * n, budget.usable() // 4)
    return matrix.cached(0.8 * (budget.free() - others - reserved))


def _chosen(
    solve: Callable[[int], Components], shape: tuple[int, int], n_comps: float | None, zero_center: bool, eps: float
) -> Components:
    """Return the components that `n_comps` asks for: that many, that share of the variance, or by default up to 50."""
    n, n_genes = shape
    if n < 2 or n_genes < 1:
        raise InputError(
            f"PCA needs at least 2 cells and 1 gene, and got {counted(n, 'cell')} and {counted(n_genes, 'gene')}."
        )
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
