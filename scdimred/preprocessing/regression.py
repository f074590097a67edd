"""Least squares of every gene on a few numbers a cell, with an intercept for each group."""

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import Residual
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups, moments

COLLINEAR = 1e-10  # a direction of the covariates with this share of the largest one's variance is rounding


@kernel
def _add_products(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, covariates: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(covariates)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for column in range(len(sums)):
            line, factor = sums[column], np.float64(covariates[row, column])
            for entry in range(len(genes)):
                line[genes[entry]] += factor * values[entry]


def _products(part: Matrix, covariates: np.ndarray) -> np.ndarray:
    sums = np.zeros((covariates.shape[1], part.shape[1]))
    for rows, block in part.blocks():
        _add_products(*block, covariates[rows], sums)
    return sums


def _orthonormal(columns: list[np.ndarray], groups: Groups) -> np.ndarray:
    """Cells × directions that span the columns, less their groups' means. Constant and repeated ones fall out."""
    design, sizes = np.empty((len(groups.codes), len(columns))), groups.sizes()
    for column, values in zip(design.T, columns, strict=True):
        column[:] = values - (np.bincount(groups.codes, values) / sizes)[groups.codes]
        length = np.linalg.norm(column)
        column *= 1 / length if length > COLLINEAR * np.linalg.norm(values) else 0
    variances, axes = np.linalg.eigh(design.T @ design)
    kept = variances > COLLINEAR * variances.max(initial=0)
    return design @ (axes[:, kept] / np.sqrt(variances[kept]))


def residuals(matrix: Matrix, columns: list[np.ndarray], groups: Groups) -> Matrix:
    """What the fit leaves of a Matrix that `keeps_zeros`. Its moments are known, so scaling it needs no pass."""
    n_cells, n_genes = matrix.shape
    budget.require(32 * (n_cells * len(columns) + groups.count * n_genes), "Regressing out")
    found = grouped_moments(matrix, groups) if groups.count > 1 else moments(matrix)
    design = _orthonormal(columns, groups)
    slopes = np.zeros((0, n_genes))
    if design.shape[1]:
        slopes = scan(
            matrix, _products, per_cell=[design], label="Regressing", partial_bytes=8 * len(columns) * n_genes
        )
    scatter = np.atleast_2d(found.scatter).sum(axis=0)
    slopes *= scatter > 0
    left = scatter - np.square(slopes).sum(axis=0)
    tables = (np.asarray(each, matrix.dtype) for each in (design, np.atleast_2d(found.mean).T, slopes.T))
    result = matrix.then(Residual(groups.codes, *tables))
    result.stats.per_gene[result.key("powers")] = np.array([np.zeros(n_genes), left * (left > COLLINEAR * scatter)])
    return result
