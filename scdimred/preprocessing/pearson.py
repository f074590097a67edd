"""Analytic Pearson residuals of a negative binomial model (Lause, Berens and Kobak 2021).

A count x has the expectation μ = its cell's total × its gene's share of all counts, and the residual
(x − μ) / √(μ + μ²/θ), clipped. No residual is zero, but that of a zero count is a smooth function of the cell's total.
So the residuals of all zeros are a matrix of low rank, to within rounding, and the blocks can stay sparse: they hold
how far each count's residual is from that of a zero.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.polynomial import chebyshev

from ..engine import budget
from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..engine.threads import spans
from ..errors import InputError
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import LowRank, Transform
from ..stats.grouped import grouped_sums
from ..stats.moments import Groups
from ..stats.totals import cell_totals, gene_totals
from .fitted import Fitted, check_genes, ratio

PRECISION = {"float32": 2e-7, "float64": 1e-12}  # of the low-rank term, as a share of each gene's largest
TABLE_VALUES = 2**20  # computed at a time


@kernel(inline=True)
def _residual(x: float, mean: float, inverse_theta: float, clip: float) -> tuple[float, float]:
    """Return the clipped residuals of `x` and of zero. Both are 0 where nothing is expected."""
    variance: Any = mean + mean * mean * inverse_theta
    scale = np.float32(mean > 0) / np.sqrt(max(variance, np.float32(1e-37)))
    return min(max((x - mean) * scale, -clip), clip), max(-mean * scale, -clip)


@kernel
def _to_residuals(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    totals: np.ndarray,
    shares: np.ndarray,
    inverse_theta: float,
    clip: float,
    less_zero: bool,
) -> None:
    means = np.empty(len(shares), data.dtype)
    for row in range(len(totals)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for entry in range(len(genes)):  # a loop of its own, so that the next one vectorises
            means[entry] = totals[row] * shares[genes[entry]]
        for entry in range(len(genes)):
            own, of_zero = _residual(values[entry], means[entry], inverse_theta, clip)
            values[entry] = own - of_zero if less_zero else own


@dataclass(frozen=True, eq=False)
class PearsonResiduals(Transform):
    """Gives the residuals in dense blocks. This is for a `clip` so low that it reaches those of zeros."""

    yields = "Pearson residual"
    per_cell: ClassVar[tuple[str, ...]] = ("totals",)
    per_gene: ClassVar[tuple[str, ...]] = ("shares",)
    dense = True

    totals: np.ndarray
    shares: np.ndarray
    theta: float
    clip: float

    def cell_totals(self) -> np.ndarray:
        return self.totals

    def apply(self, block: Block, rows: slice) -> None:
        number = block.data.dtype.type
        totals, shares = np.ascontiguousarray(self.totals[rows]), np.ascontiguousarray(self.shares)
        _to_residuals(*block, totals, shares, number(1 / self.theta), number(self.clip), not self.dense)


@dataclass(frozen=True, eq=False)
class SparsePearsonResiduals(PearsonResiduals):
    """Gives the residuals as sparse blocks, plus those of zeros as a low-rank term."""

    per_cell = ("totals", "cell_terms")
    per_gene = ("shares", "gene_terms")
    tables = ("cell_terms", "gene_terms")
    dense = False

    cell_terms: np.ndarray
    gene_terms: np.ndarray

    def low_rank(self) -> LowRank:
        return LowRank(self.cell_terms, self.gene_terms)


class _DepthGrid:
    """A few totals from which a smooth function of the total can be interpolated: Chebyshev nodes in its logarithm."""

    def __init__(self, totals: np.ndarray, precision: float) -> None:
        low, high = np.log([totals[totals > 0].min(), totals.max()])
        self._middle, self._radius = (low + high) / 2, max((high - low) / 2, 1e-3)
        # The residual of zero is analytic within π of the real axis, which gives the rate at which errors fall.
        rate = np.arcsinh(np.pi / self._radius)
        self._degree = int(np.ceil(np.log(10 / precision) / rate))
        points = chebyshev.chebpts1(self._degree + 1)
        self.nodes = np.exp(self._middle + self._radius * points)
        self._to_coefficients = np.linalg.inv(chebyshev.chebvander(points, self._degree))

    def weights(self, totals: np.ndarray) -> np.ndarray:
        """Return the weights, totals × nodes, that give a function's values from those at the nodes, or else 0."""
        points = (np.log(np.where(totals > 0, totals, self.nodes[0])) - self._middle) / self._radius
        return chebyshev.chebvander(points, self._degree) @ self._to_coefficients * (totals > 0)[:, None]


@dataclass(eq=False)
class PearsonModel(Fitted):
    """Gives Pearson residuals with the overdispersion `theta`, clipped to ±`clip`.

    A fit sets each gene's `shares_` of all counts, and `clip_`, which is by default the root of the number of cells.
    """

    theta: float = 100
    clip: float | None = None

    def __post_init__(self) -> None:
        if not self.theta > 0:
            raise InputError(f"theta={self.theta!r} must be above 0. Infinity gives the Poisson model.")
        if self.clip is not None and not self.clip >= 0:
            raise InputError(f"clip={self.clip!r} must not be negative. Infinity switches clipping off.")

    def fit(self, matrix: Matrix) -> Self:
        if not (totals := gene_totals(matrix).total).any():
            raise InputError(f"{matrix.source.name} has no counts to normalise in these cells and genes.")
        self.shares_, self.clip_ = totals / totals.sum(), self._clip_for(matrix.shape[0])
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        check_genes(matrix, len(self.shares_))
        totals = cell_totals(matrix).total
        model = totals, self.shares_, float(self.theta), self.clip_
        if not self._is_smooth(totals, self.shares_, self.clip_):
            return matrix.then(PearsonResiduals(*model))
        return matrix.then(SparsePearsonResiduals(*model, *self._zero_terms(totals, matrix.dtype)))

    def _clip_for(self, n_cells: int) -> float:
        return float(np.sqrt(n_cells) if self.clip is None else self.clip)

    def _of_zeros(self, totals: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Return the unclipped residuals of zero counts, totals × genes."""
        means = np.outer(totals, shares)
        return -np.sqrt(means / (1 + means / self.theta))

    def _is_smooth(self, totals: np.ndarray, shares: np.ndarray, clip: float) -> bool:
        """Return whether clipping spares all zeros. It does from `clip` = √θ on, so by default from 100 cells."""
        return bool(totals.any() and self._of_zeros(totals.max(), shares.max()).item() >= -clip)

    def _zero_terms(self, totals: np.ndarray, dtype: np.dtype) -> LowRank:
        """Return the residuals of zeros, in the lowest rank that has the precision of `dtype`."""
        grid = _DepthGrid(totals, precision := PRECISION[dtype.name])
        table = self._of_zeros(grid.nodes, self.shares_)
        relative = ratio(table, table.min(axis=0))
        basis = np.linalg.svd(relative, full_matrices=False)[0]
        for rank in range(1, basis.shape[1] + 1):
            kept = basis[:, :rank]
            if np.abs(relative - kept @ (kept.T @ relative)).max() <= precision:
                break
        budget.require(len(totals) * rank * dtype.itemsize, "Pearson residuals")
        cells = np.empty((len(totals), rank), dtype)
        for rows in spans(len(totals), TABLE_VALUES // len(grid.nodes)):
            cells[rows] = grid.weights(totals[rows]) @ kept
        return LowRank(cells, table.T @ kept)

    def _zero_sums(self, totals: np.ndarray, shares: np.ndarray, clip: float) -> np.ndarray:
        """Return each gene's Σr and Σr² as they would be if all its counts were zero."""
        nodes, weights = np.unique(totals, return_counts=True)
        if self._is_smooth(totals, shares, clip):
            grid = _DepthGrid(totals, PRECISION["float64"])
            pieces = spans(len(nodes), TABLE_VALUES // len(grid.nodes))
            weights = np.sum([weights[some] @ grid.weights(nodes[some]) for some in pieces], axis=0)
            nodes = grid.nodes
        sums = np.zeros((2, len(shares)))
        for some in spans(len(nodes), max(TABLE_VALUES // len(shares), 1)):
            table = np.maximum(self._of_zeros(nodes[some], shares), -clip)
            sums += weights[some] @ table, weights[some] @ table**2
        return sums

    def variances(self, matrix: Matrix, batches: Groups) -> np.ndarray:
        """Return the variance (ddof 0) of each gene's residuals, batches × genes, with a model fitted to each batch.

        Every cell must have a batch. The moments of the counts are cached on the way.
        """
        totals, sizes = cell_totals(matrix).total, batches.sizes()
        sums = gene_totals(matrix).total[None] if batches.count == 1 else grouped_sums(matrix, batches)
        shares, clip = ratio(sums, sums.sum(axis=1, keepdims=True)), self._clip_for(len(totals))
        function = partial(_stored_sums, shares.astype(matrix.dtype), 1 / self.theta, clip)
        found = scan(
            matrix, function, per_cell=[totals, batches.codes], label="Residuals", partial_bytes=4 * shares.nbytes
        )
        matrix.stats.per_gene[matrix.key("powers")] = np.sum([each[:, 2:] for each in found.values()], axis=0).T
        variances = np.empty(shares.shape)
        for batch, stored in found.items():
            of_zeros = self._zero_sums(totals[batches.codes == batch], shares[batch], clip)
            mean, mean_square = (of_zeros + stored[:, :2].T) / sizes[batch]
            variances[batch] = np.maximum(mean_square - mean**2, 0)
        return variances


@kernel
def _add_residual_powers(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    totals: np.ndarray,
    slots: np.ndarray,
    shares: np.ndarray,
    inverse_theta: float,
    clip: float,
    sums: np.ndarray,
) -> None:
    means = np.empty(shares.shape[1], data.dtype)
    own, of_zero = np.empty_like(means), np.empty_like(means)
    for row in range(len(totals)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        table, batch_shares, total = sums[slots[row]], shares[slots[row]], totals[row]
        for entry in range(len(genes)):
            means[entry] = total * batch_shares[genes[entry]]
        for entry in range(len(genes)):
            own[entry], of_zero[entry] = _residual(values[entry], means[entry], inverse_theta, clip)
        for entry in range(len(genes)):
            r, z, x = np.float64(own[entry]), np.float64(of_zero[entry]), np.float64(values[entry])
            add_lanes(table, genes[entry], (r - z, r * r - z * z, x, x * x))


def _stored_sums(
    shares: np.ndarray, inverse_theta: float, clip: float, part: Matrix, totals: np.ndarray, codes: np.ndarray
) -> dict[int, np.ndarray]:
    """For each batch present, return what the counts add to each gene's Σr and Σr² beyond zeros, and Σx and Σx²."""
    present, slots = np.unique(codes, return_inverse=True)
    sums, number = np.zeros((len(present), part.shape[1], 4)), part.dtype.type
    totals, model = totals.astype(part.dtype), (shares[present], number(inverse_theta), number(clip))
    for rows, block in part.blocks():
        _add_residual_powers(*block, totals[rows], slots[rows], *model, sums)
    return dict(zip(present.tolist(), sums, strict=True))
