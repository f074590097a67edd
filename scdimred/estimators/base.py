"""What all the estimators share: reading X as a Matrix, seeds, and errors in scikit-learn's terms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from dask.array.core import Array
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..adapter.lazy.array import matrix_in
from ..adapter.values.held import Held, held_in
from ..adapter.values.matrices import array_like
from ..adapter.values.notes import Element
from ..errors import InputError, check_numbers
from ..matrix.matrix import Matrix
from ..matrix.source import array_source
from .csr_in_memory import read_in_place

Data = Any  # cells × genes: an array, a sparse matrix, a DataFrame, a lazy X or another dask array
Seed: TypeAlias = int | np.random.RandomState | None


class MatrixEstimator(BaseEstimator):
    """An estimator that reads X through a Matrix, and so never needs all of it in memory."""

    def _read(self, X: Data, *, reset: bool, min_cells: int = 1) -> tuple[Data, Matrix]:
        """Return X as scikit-learn validates it, and its Matrix. The passes over the Matrix refuse NaN and infinity."""
        name = type(self).__name__
        if isinstance(X, AnnData):
            raise InputError(f"{name} takes a matrix, not an AnnData. Pass adata.X, a layer, or an entry of obsm.")
        if not isinstance(X, Array):
            options = {"accept_sparse": "csr", "ensure_all_finite": False, "ensure_min_samples": min_cells}
            X = validate_data(self, X, reset=reset, **options)
        elif X.ndim != 2 or X.shape[0] < min_cells or X.shape[1] < 1:
            raise InputError(f"{name} needs a 2-D X with {min_cells} or more samples, and its shape is {X.shape}.")
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X, matrix_in(X) or Matrix.of(array_source("X", X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        if tags.transformer_tags:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class ColumnSelector(SelectorMixin, MatrixEstimator):
    """A selector whose `fit` sets the mask `support_`."""

    support_: np.ndarray

    def transform(self, X: Data) -> Data:
        """Return the selected columns of X, in their order in X. Lazy X stays lazy, and is not read."""
        support = self.get_support()
        few_sparse = sp.issparse(X) and X.dtype in (np.float32, np.float64) and 0 < support.mean() < 0.5
        if few_sparse or isinstance(X, Array | AnnData):  # a scan picks a few columns faster than scipy does
            X, matrix = self._read(X, reset=False)
            return array_like(X, read_in_place(X, matrix).take(genes=support))
        return super().transform(X)

    def _select(self, columns: np.ndarray) -> None:
        self.support_ = np.isin(np.arange(self.n_features_in_), columns)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self, "support_")
        return self.support_


def kind_of(matrix: Matrix) -> Held:
    """Return what a Matrix holds, as far as its transforms and a sample of its values show."""
    var = pd.DataFrame(index=pd.RangeIndex(matrix.shape[1]))
    return held_in(Element("X", matrix, var, {}, lambda: pd.RangeIndex(matrix.shape[0])))


def check_optional(**numbers: Any) -> None:
    """Check that each parameter is None or a number that is not negative."""
    check_numbers(0, **{name: value for name, value in numbers.items() if value is not None})


def seed_from(random_state: Seed) -> int:
    """Return an integer seed. None and a RandomState give a new one at each call, as in scikit-learn."""
    if isinstance(random_state, Integral):
        check_numbers(0, whole=True, random_state=random_state)
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Make errors call the arguments of the fitted objects by the names that the estimator has for them."""
    try:
        yield
    except InputError as error:
        error.args = (re.sub(rf"\b({'|'.join(names)})(?==)", lambda found: names[found[0]], str(error)),)
        raise
