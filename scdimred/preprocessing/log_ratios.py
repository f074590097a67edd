"""Centred log ratios (CLR), the usual normalisation of antibody counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..errors import InputError, check_choice
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.transforms import Log1p, LowRank, Transform, log1p
from ..stats.totals import cell_totals, gene_totals
from .fitted import Fitted, check_genes

AXES = ("cell", "feature")
FLAVORS = ("standard", "seurat")


@dataclass(frozen=True, eq=False)
class _AboutMeans(Transform):
    """The mean of log(1 + x) in each cell and in each feature. Those of the axis that is not centred are 0."""

    per_cell = ("cell_means",)
    per_gene = ("feature_means",)

    cell_means: np.ndarray
    feature_means: np.ndarray


@dataclass(frozen=True, eq=False)
class LogRatio(_AboutMeans):
    """Gives log(1 + x) − mean. The means stay outside the blocks, which remain sparse."""

    yields = "CLR"
    logarithm = "log"

    def apply(self, block: Block, rows: slice) -> None:
        log1p(block.data, block.data)

    def gene_offset(self) -> np.ndarray | None:
        return -self.feature_means if self.feature_means.any() else None

    def low_rank(self) -> LowRank | None:
        if self.feature_means.any():
            return None
        return LowRank(self.cell_means[:, None], np.full((len(self.feature_means), 1), -1.0))


@dataclass(frozen=True, eq=False)
class SeuratLogRatio(_AboutMeans):
    """Gives log(1 + x / exp(mean)), in which zeros stay zeros."""

    yields = "Seurat CLR"
    logarithm = "log1p"

    def apply(self, block: Block, rows: slice) -> None:
        means = np.repeat(self.cell_means[rows], np.diff(block.indptr)) + self.feature_means[block.indices]
        block.data[:] *= np.exp(-means)
        log1p(block.data, block.data)


@dataclass(eq=False)
class CenteredLogRatio(Fitted):
    """Takes centred log ratios, with the parameters of `pp.clr`. Only `by="feature"` learns its `feature_means_`."""

    by: str = "cell"
    flavor: str = "standard"

    def fit(self, matrix: Matrix) -> Self:
        check_choice("by", self.by, AXES)
        check_choice("flavor", self.flavor, FLAVORS)
        n_cells, n_features = matrix.shape
        if (n_features if self.by == "cell" else n_cells) < 2:
            raise InputError(f"Log ratios by {self.by} need more values than {n_cells} cells × {n_features} features.")
        self.feature_means_ = np.zeros(n_features)
        if self.by == "feature":
            self.feature_means_ = gene_totals(matrix.then(Log1p())).total / n_cells
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        check_genes(matrix, len(self.feature_means_))
        cell_means = np.zeros(matrix.shape[0])
        if self.by == "cell":
            cell_means = cell_totals(matrix.then(Log1p())).total / matrix.shape[1]
        transform = LogRatio if self.flavor == "standard" else SeuratLogRatio
        return matrix.then(transform(cell_means, self.feature_means_))
