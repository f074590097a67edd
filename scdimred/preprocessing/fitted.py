"""The base of objects that learn from one Matrix and then apply what they learnt to any with the same genes."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from ..errors import InputError, counted
from ..matrix.matrix import Matrix


class Fitted(ABC):
    """As in scikit-learn, the constructor takes parameters, and `fit` sets attributes whose names end in `_`."""

    @abstractmethod
    def fit(self, matrix: Matrix) -> Self: ...

    @abstractmethod
    def transform(self, matrix: Matrix) -> Matrix: ...

    def fit_transform(self, matrix: Matrix) -> Matrix:
        return self.fit(matrix).transform(matrix)


def check_genes(matrix: Matrix, n_fitted: int) -> None:
    """Refuse a Matrix of another width, on which kernels would read past the fitted arrays."""
    if matrix.shape[1] != n_fitted:
        raise InputError(
            f"The fit was to {counted(n_fitted, 'gene')}, and these cells have {matrix.shape[1]}. Use the same genes."
        )


def ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """Divide, with 0 where `below` is 0, as for a cell or gene without counts."""
    return above / np.where(below == 0, np.inf, below)
