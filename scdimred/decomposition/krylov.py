"""The iterative solver, for when the covariance matrix is too large: block Krylov iteration from a random start.

Each pass multiplies one block of vectors by the covariance matrix without forming it, and Rayleigh–Ritz takes the
best axes within all the blocks so far. Nothing of the size of the cells is held.
"""

import numpy as np
import scipy.linalg

from ..engine import budget
from ..engine.simd import ROW_STEP
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..stats.matmul import gram_product
from ..stats.moments import moments
from .components import Components, fix_signs

MOST_BLOCKS = 12  # then the space restarts from its best vectors
MOST_PASSES = 100
WARM_UP_CELLS = 2**14
FLOAT32_SAFE = 1e3  # a gene's squared mean over its variance; float32 cancels above it


def krylov_components(matrix: Matrix, n_comps: int, zero_center: bool, tolerance: float, seed: int) -> Components:
    """Iterate until every axis has ‖Cv − λv‖ ≤ tolerance · λ. Eigenvalues are then right to about tolerance²."""
    n, n_genes = matrix.shape
    found = moments(matrix)
    center = found.mean if zero_center else np.zeros(n_genes)
    stored_mean = found.mean if matrix.offset is None else found.mean - matrix.offset
    cancels = matrix.low_rank is not None or (stored_mean**2 > FLOAT32_SAFE * found.variance()).any()
    dtype = np.dtype(np.float64) if cancels or tolerance < 1e-4 else matrix.dtype
    width = min(-(-(n_comps + 10) // ROW_STEP) * ROW_STEP, n_genes)
    budget.require(2 * 8 * n_genes * width * (MOST_BLOCKS + 3), "The randomized solver")
    start = np.random.default_rng(seed).standard_normal((n_genes, width))
    if n >= 8 * WARM_UP_CELLS:  # iterations on a sample are cheap, and leave fewer to make on the whole
        start = _iterate(matrix.pilot(WARM_UP_CELLS // 256, 256), center, start, n_comps, 0.1, dtype)[1]
    eigenvalues, axes, residual, passes = _iterate(matrix, center, start, n_comps, tolerance, dtype)
    spread = (found.scatter + n * (found.mean - center) ** 2) / (n - 1)
    axes = fix_signs(axes[:, :n_comps])
    return Components(center, axes, eigenvalues[:n_comps], found.mean, spread, n, residual, passes)


def _iterate(
    matrix: Matrix, center: np.ndarray, block: np.ndarray, n_comps: int, tolerance: float, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, float, int]:
    n_genes, width = block.shape
    basis, images = np.empty((2, min(width * MOST_BLOCKS, n_genes), n_genes))  # one vector a row
    reduced, size = np.zeros((len(basis), len(basis))), 0
    for passes in range(1, MOST_PASSES + 1):
        block = _orthonormal(block[:, : len(basis) - size], basis[:size])
        new = slice(size, size := size + block.shape[1])
        basis[new], images[new] = block.T, gram_product(matrix, center, block, dtype)[0].T / (matrix.shape[0] - 1)
        reduced[new, :size] = images[new] @ basis[:size].T
        values, mix = np.linalg.eigh(reduced[:size, :size])
        values, mix = values[::-1], np.ascontiguousarray(mix[:, ::-1].T)
        axes = mix[:width] @ basis[:size]
        errors = mix[:width] @ images[:size] - values[:width, None] * axes
        floor = max(1e3 * np.finfo(dtype).eps * values[0], np.finfo(float).tiny)  # for axes beyond the data's rank
        residual = float((np.linalg.norm(errors, axis=1) / np.maximum(values[:width], floor))[:n_comps].max())
        if residual <= tolerance or size == n_genes:
            return values[:width], axes.T, residual, passes
        block = errors.T  # they span the next Krylov block
        if size == len(basis):
            kept = size // 2
            basis[:kept], images[:kept] = mix[:kept] @ basis, mix[:kept] @ images
            reduced[:kept, :kept], size = np.diag(values[:kept]), kept
    raise InputError(
        f"The randomized solver reached a residual of {residual:.2g} in {MOST_PASSES} passes, not tol={tolerance:g}. "
        "Raise tol, or use svd_solver='covariance_eigh'."
    )


def _orthonormal(block: np.ndarray, basis: np.ndarray) -> np.ndarray:
    for _ in range(2):  # the second round removes what rounding, or a dependent column, let through
        block = scipy.linalg.qr(block - basis.T @ (basis @ block), mode="economic", check_finite=False)[0]
    return block
