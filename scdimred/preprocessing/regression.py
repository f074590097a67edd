"""Least squares of every gene on a few numbers a cell, with an intercept for each group."""

from dataclasses import dataclass

import numpy as np

from ..engine import budget
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.transforms import Transform
from ..stats.grouped import grouped_moments
from ..stats.matmul import cross_products
from ..stats.moments import Groups, moments

COLLINEAR = 1e-10  # a direction of the covariates with this share of the largest one's variance is rounding


@dataclass(frozen=True, eq=False)
class Residual(Transform):
    """Gives x − its group's mean − covariates · slopes."""

    yields = "scaled"
    per_cell = ("groups", "covariates")
    per_gene = ("means", "slopes")
    tables = ("covariates", "means", "slopes")
    dense = True

    groups: np.ndarray
    covariates: np.ndarray
    means: np.ndarray  # genes × groups
    slopes: np.ndarray  # genes × covariates

    def apply(self, block: Block, rows: slice) -> None:
        values = block.data.reshape(block.n_rows, len(self.means))
        values -= self.means.T[self.groups[rows]] + self.covariates[rows] @ self.slopes.T


def _orthonormal(columns: list[np.ndarray], groups: Groups) -> np.ndarray:
    """Return an orthonormal basis of the columns, centred within groups. Constant and repeated ones add nothing."""
    design, sizes = np.empty((len(groups.codes), len(columns))), groups.sizes()
    for column, values in zip(design.T, columns, strict=True):
        column[:] = values - (np.bincount(groups.codes, values) / sizes)[groups.codes]
        length = np.linalg.norm(column)
        column *= 1 / length if length > COLLINEAR * np.linalg.norm(values) else 0
    variances, axes = np.linalg.eigh(design.T @ design)
    kept = variances > COLLINEAR * variances.max(initial=0)
    return design @ (axes[:, kept] / np.sqrt(variances[kept]))


def residuals(matrix: Matrix, columns: list[np.ndarray], groups: Groups) -> Matrix:
    """Return the residuals of the fit. Their moments are cached, so scaling them needs no pass."""
    n_cells, n_genes = matrix.shape
    budget.require(32 * (n_cells * len(columns) + groups.count * n_genes), "Regressing out")
    found = grouped_moments(matrix, groups) if groups.count > 1 else moments(matrix)
    design = _orthonormal(columns, groups)
    slopes = cross_products(matrix, design, "Regressing") if design.shape[1] else np.zeros((0, n_genes))
    scatter = np.atleast_2d(found.scatter).sum(axis=0)
    slopes *= scatter > 0
    left = scatter - np.square(slopes).sum(axis=0)
    tables = (np.asarray(each, matrix.dtype) for each in (design, np.atleast_2d(found.mean).T, slopes.T))
    result = matrix.then(Residual(groups.codes, *tables))
    result.stats.per_gene[result.key("powers")] = np.array([np.zeros(n_genes), left * (left > COLLINEAR * scatter)])
    return result
