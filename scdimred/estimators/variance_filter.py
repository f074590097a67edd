"""Selecting genes by their variance, as a scikit-learn selector."""

from typing import Self

import numpy as np

from ..errors import InputError, check_choice, check_count, check_numbers
from ..matrix.matrix import Matrix
from ..selection.variable_genes import VariableGenes
from ..stats.moments import moments
from .base import ColumnSelector, Data, kind_of

FLAVORS = ("variance", "seurat", "cell_ranger", "seurat_v3", "seurat_v3_paper")


class VarianceFilter(ColumnSelector):
    """Keep the genes that vary: by plain variance, or as `pp.highly_variable_genes` chooses them.

    By default it drops the constant genes, as scikit-learn's `VarianceThreshold` does. `fit` sets `variances_`, with
    the same divisor n as there, and `support_`.

    Parameters
    ----------
    threshold
        Keep only genes whose variance is above this.
    n_features
        Keep at most this many, the most variable. Default: all that pass; for the other flavours, the default of
        `pp.highly_variable_genes`.
    flavor
        "variance" ranks by the variance itself, which favours highly expressed genes. "seurat" and "cell_ranger" take
        logged values, "seurat_v3" and "seurat_v3_paper" take counts, and these compare genes of like mean.
    """

    def __init__(self, threshold: float = 0.0, *, n_features: int | None = None, flavor: str = "variance") -> None:
        self.threshold = threshold
        self.n_features = n_features
        self.flavor = flavor

    def fit(self, X: Data, y: object = None) -> Self:
        """Choose the genes. `y` is ignored."""
        check_numbers(0, threshold=self.threshold)
        check_count("n_features", self.n_features)
        check_choice("flavor", self.flavor, FLAVORS)
        _, matrix = self._read(X, reset=True, min_cells=2)
        self.variances_ = moments(matrix).variance(ddof=0)
        ranked = np.argsort(-self.variances_, kind="stable") if self.flavor == "variance" else self._variable(matrix)
        chosen = ranked[self.variances_[ranked] > self.threshold][: self.n_features]
        if not len(chosen):
            raise InputError(
                f"No feature in X passes flavor={self.flavor!r} with a variance above threshold={self.threshold}. "
                f"The largest variance is {self.variances_.max():g}."
            )
        self._select(chosen)
        return self

    def _variable(self, matrix: Matrix) -> np.ndarray:
        held, takes_counts = kind_of(matrix), self.flavor.startswith("seurat_v3")
        if held.kind != ("counts" if takes_counts else "log"):
            needs, place = ("counts", "before") if takes_counts else ("logged values", "after")
            raise InputError(
                f"flavor={self.flavor!r} takes {needs}, but X holds {held}. Put VarianceFilter {place} LogNormalize, "
                "or use flavor='variance'."
            )
        return np.flatnonzero(VariableGenes(self.flavor, self.n_features, log_base=held.base).fit(matrix).chosen_)
