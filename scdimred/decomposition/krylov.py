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
FEWEST_BLOCKS = 3
WIDE_BYTES = 2**30  # a space that would be larger, as for peaks, is kept in the working type and in fewer blocks
NARROWED_BYTES = 640 * 2**20
MOST_PASSES = 100
WARM_UP_CELLS = 2**14
FLOAT32_SAFE = 1e3  # a gene's squared mean over its variance; float32 cancels above it


def _width(n_genes: int, n_comps: int) -> int:
    return min(-(-(n_comps + 10) // ROW_STEP) * ROW_STEP, n_genes)


def _space(n_genes: int, width: int, dtype: np.dtype) -> tuple[int, np.dtype]:
    """Return the number of blocks in the space, and their type. They depend on the shape, and not on the budget."""
    values_a_block = 2 * n_genes * width  # the vectors and their images
    if 8 * values_a_block * MOST_BLOCKS <= WIDE_BYTES:
        return MOST_BLOCKS, np.dtype(np.float64)
    return max(NARROWED_BYTES // (values_a_block * dtype.itemsize), FEWEST_BLOCKS), dtype


def krylov_bytes(n_genes: int, n_comps: int, dtype: np.dtype) -> int:
    """Return the memory that the solver needs: its space, and three more blocks in float64."""
    n_blocks, kept_as = _space(n_genes, width := _width(n_genes, n_comps), dtype)
    return 2 * n_genes * width * (n_blocks * kept_as.itemsize + 3 * 8)


def krylov_components(matrix: Matrix, n_comps: int, zero_center: bool, tolerance: float, seed: int) -> Components:
    """Iterate until every axis has ‖Cv − λv‖ ≤ tolerance · λ. Eigenvalues are then right to about tolerance²."""
    n, n_genes = matrix.shape
    found = moments(matrix)
    center = found.mean if zero_center else np.zeros(n_genes)
    stored_mean = found.mean if matrix.offset is None else found.mean - matrix.offset
    cancels = matrix.low_rank is not None or (stored_mean**2 > FLOAT32_SAFE * found.variance()).any()
    dtype = np.dtype(np.float64) if cancels or tolerance < 1e-4 else matrix.dtype
    budget.require(krylov_bytes(n_genes, n_comps, dtype), "The randomized solver")
    width = _width(n_genes, n_comps)
    start = np.random.default_rng(seed).standard_normal((n_genes, width)).astype(_space(n_genes, width, dtype)[1])
    if n >= 8 * WARM_UP_CELLS:  # iterations on a sample are cheap, and leave fewer to make on the whole
        start = _iterate(matrix.pilot(WARM_UP_CELLS // 256, 256), center, start, n_comps, 0.1, dtype)[1]
    eigenvalues, axes, residual, passes = _iterate(matrix, center, start, n_comps, tolerance, dtype)
    spread = (found.scatter + n * (found.mean - center) ** 2) / (n - 1)
    axes = fix_signs(axes[:, :n_comps].astype(np.float64))
    return Components(center, axes, eigenvalues[:n_comps], found.mean, spread, n, residual, passes)


def _iterate(
    matrix: Matrix, center: np.ndarray, block: np.ndarray, n_comps: int, tolerance: float, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, float, int]:
    n_genes, width = block.shape
    n_blocks, kept_as = _space(n_genes, width, dtype)
    basis, images = np.empty((2, min(width * n_blocks, n_genes), n_genes), kept_as)  # one vector a row
    reduced, size = np.zeros((len(basis), len(basis))), 0
    for passes in range(1, MOST_PASSES + 1):
        block = _orthonormal(block[:, : len(basis) - size], basis[:size])
        new = slice(size, size := size + block.shape[1])
        basis[new], images[new] = block.T, gram_product(matrix, center, block, dtype)[0].T / (matrix.shape[0] - 1)
        reduced[new, :size] = images[new] @ basis[:size].T
        values, mix = np.linalg.eigh(reduced[:size, :size])
        values, mix = values[::-1], np.ascontiguousarray(mix[:, ::-1].T, kept_as)
        axes = mix[:width] @ basis[:size]
        errors = mix[:width] @ images[:size] - values[:width, None].astype(kept_as) * axes
        floor = max(1e3 * np.finfo(dtype).eps * values[0], np.finfo(float).tiny)  # for axes beyond the data's rank
        residual = float((np.linalg.norm(errors, axis=1) / np.maximum(values[:width], floor))[:n_comps].max())
        if residual <= tolerance or size == n_genes:
            return values[:width], axes.T, residual, passes
        block = errors.T  # they span the next Krylov block
        if size == len(basis):
            kept = size // 2
            basis[:kept] = mix[:kept] @ basis
            images[:kept] = mix[:kept] @ images
            reduced[:kept, :kept], size = np.diag(values[:kept]), kept
    raise InputError(
        f"The randomized solver reached a residual of {residual:.2g} in {MOST_PASSES} passes, not tol={tolerance:g}. "
        "Raise tol, or use svd_solver='covariance_eigh'."
    )


def _orthonormal(block: np.ndarray, basis: np.ndarray) -> np.ndarray:
    for _ in range(2):  # the second round removes what rounding, or a dependent column, let through
        block = scipy.linalg.qr(block - basis.T @ (basis @ block), mode="economic", check_finite=False)[0]
    return block
