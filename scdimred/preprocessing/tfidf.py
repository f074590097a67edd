"""TF-IDF, the usual normalisation of chromatin accessibility."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..engine.jit import kernel
from ..errors import InputError
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.transforms import Transform, log1p
from ..stats.totals import cell_totals, gene_totals
from .fitted import Fitted, check_genes, ratio


@dataclass(frozen=True, eq=False)
class LogTfidf(Transform):
    """Gives log(1 + x · its cell's factor · its peak's inverse frequency)."""

    yields = "TF-IDF"
    logarithm = "log1p"
    per_cell = ("factors",)
    per_gene = ("idf",)

    factors: np.ndarray
    idf: np.ndarray

    def apply(self, block: Block, rows: slice) -> None:
        _weigh(*block, np.ascontiguousarray(self.factors[rows]), np.ascontiguousarray(self.idf))
        log1p(block.data, block.data)


@dataclass(frozen=True, eq=False)
class TermFrequency(Transform):
    """Undoes the logarithm and the weights of TF-IDF, which leaves counts that are scaled to a common total."""

    yields = "normalized"
    per_gene = ("idf",)

    idf: np.ndarray

    def apply(self, block: Block, rows: slice) -> None:
        block.data[:] = ratio(np.expm1(block.data), self.idf[block.indices])


@kernel
def _weigh(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, factors: np.ndarray, idf: np.ndarray) -> None:
    for row in range(len(factors)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for entry in range(len(values)):
            values[entry] *= factors[row] * idf[genes[entry]]


@dataclass(eq=False)
class Tfidf(Fitted):
    """Gives log(1 + `scale_factor` · TF · IDF), as Signac does by default.

    TF is a count over its cell's total. `idf_` is the number of fitted cells over the peak's total in them, or 0.
    """

    scale_factor: float = 1e4

    def fit(self, matrix: Matrix) -> Self:
        if not 0 < self.scale_factor < np.inf:
            raise InputError(f"scale_factor={self.scale_factor!r} must be above 0.")
        if not (totals := gene_totals(matrix).total).any():
            raise InputError(f"{matrix.source.name} has no counts to normalise in these cells and peaks.")
        self.idf_ = ratio(matrix.shape[0], totals)
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        check_genes(matrix, len(self.idf_))
        factors = ratio(self.scale_factor, cell_totals(matrix).total)
        return matrix.then(LogTfidf(factors.astype(matrix.dtype), self.idf_.astype(matrix.dtype)))
