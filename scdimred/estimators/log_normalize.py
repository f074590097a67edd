"""Normalising and logging counts, as a scikit-learn transformer."""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..adapter.values.matrices import array_like
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..preprocessing.normalization import Logarithm, Normalizer
from ..stats.totals import cell_totals, numbers_in
from .base import Data, MatrixEstimator, check_optional, kind_of
from .csr_in_memory import plain_totals, transformed


class _Counts(NamedTuple):
    X: Data
    matrix: Matrix
    totals: np.ndarray | None  # only for a CSR matrix in memory that needs no scan


class LogNormalize(OneToOneFeatureMixin, TransformerMixin, MatrixEstimator):
    """Scale each cell's counts to one total and take log(1 + x), as `pp.normalize_total` and `pp.log1p` do.

    `fit` sets `target_sum_`, to which later cells are scaled too. Sparse X stays sparse, and X from `sd.read` stays on
    disk. Negative values are refused, and so are values that are clearly logged already.

    Parameters
    ----------
    target_sum
        The total; by default the median over the fitted cells that have counts.
    exclude_highly_expressed, max_fraction
        Leave out of the totals any gene that is more than `max_fraction` of some fitted cell.
    base
        The base of the logarithm. Default: e.
    """

    def __init__(
        self,
        target_sum: float | None = None,
        *,
        exclude_highly_expressed: bool = False,
        max_fraction: float = 0.05,
        base: float | None = None,
    ) -> None:
        self.target_sum = target_sum
        self.exclude_highly_expressed = exclude_highly_expressed
        self.max_fraction = max_fraction
        self.base = base

    def fit(self, X: Data, y: object = None) -> Self:
        """Learn the total to scale to. `y` is ignored."""
        self._fit(self._counts(X, reset=True))
        return self

    def transform(self, X: Data) -> Data:
        """Return the logged values. Lazy X is read once for its cells' totals, and the rest is deferred."""
        check_is_fitted(self, "target_sum_")
        return self._transform(self._counts(X, reset=False))

    def fit_transform(self, X: Data, y: object = None) -> Data:
        """Fit and transform, totalling the cells only once."""
        self._fit(counts := self._counts(X, reset=True))
        return self._transform(counts)

    def _counts(self, X: Data, *, reset: bool) -> _Counts:
        X, matrix = self._read(X, reset=reset)
        totals = plain_totals(X, matrix) if sp.issparse(X) and not self.exclude_highly_expressed else None
        if totals is None and (not matrix.keeps_zeros or numbers_in(matrix).negative):
            raise InputError("Negative values in data passed to LogNormalize. It takes counts, before any scaling.")
        held = kind_of(matrix)
        if held.kind not in ("counts", "normalized", "unlogged") and held.known_by != "guess":
            raise InputError(f"LogNormalize takes counts, but X holds {held}. Pass the counts, or drop this step.")
        return _Counts(X, matrix, totals)

    def _fit(self, counts: _Counts) -> None:
        check_optional(target_sum=self.target_sum, max_fraction=self.max_fraction, base=self.base)
        max_fraction = self.max_fraction if self.exclude_highly_expressed else None
        self._logarithm = Logarithm(self.base).fit(counts.matrix)
        self._normalizer = Normalizer(self.target_sum, max_fraction).fit(counts.matrix, counts.totals)
        self.target_sum_ = self._normalizer.target_sum_

    def _transform(self, counts: _Counts) -> Data:
        X, matrix, totals = counts
        if (cell_totals(matrix).total if totals is None else totals).any():  # a batch of empty cells stays empty
            matrix = self._normalizer.transform(matrix, totals)
        logged = self._logarithm.transform(matrix)
        return array_like(X, logged) if totals is None else transformed(X, logged)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags
