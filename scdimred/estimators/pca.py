"""Principal component analysis, as a scikit-learn transformer."""

from typing import Self

import numpy as np
from dask.array.core import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from ..adapter.lazy.array import as_element
from ..decomposition import pca as fitted
from ..errors import InputError, check_choice
from ..pp.pca import SOLVERS
from .base import Data, MatrixEstimator, Seed, check_optional, renaming, seed_from

NAMES = {"n_comps": "n_components", "solver": "svd_solver"}


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MatrixEstimator):
    """Compute principal components, as `pp.pca` does. Sparse X is centred without being made dense.

    A fit sets scikit-learn's `components_`, `explained_variance_`, `explained_variance_ratio_`, `singular_values_`,
    `n_components_` and `n_samples_seen_`, and also `svd_solver_`. What is projected is `(X - mean_) / scale_`. The
    scores are a numpy array, or a dask array if they are too large for the memory budget.

    Parameters
    ----------
    n_components
        The number of components; or, between 0 and 1, the share of the variance to keep. Default: 50, or fewer if the
        data is too small.
    svd_solver
        "covariance_eigh" (exact), "randomized" (iterative, for many genes) or "incremental" (exact, in float64).
        "auto" and "arpack" choose between the first two by shape and memory budget.
    zero_center
        If False, do not centre the genes, which gives a truncated SVD.
    scale, max_value
        First scale the genes, and clip at `max_value`, as `pp.scale` does.
    tol, random_state
        The tolerance and the seed of the randomized solver, as for `pp.pca`.
    """

    def __init__(
        self,
        n_components: float | None = None,
        *,
        svd_solver: str = "auto",
        zero_center: bool = True,
        scale: bool = False,
        max_value: float | None = None,
        tol: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.svd_solver = svd_solver
        self.zero_center = zero_center
        self.scale = scale
        self.max_value = max_value
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Data, y: object = None) -> Self:
        """Find the axes. `y` is ignored."""
        with renaming(**NAMES):
            self._adopt(self._unfitted().fit(self._read(X, reset=True, min_cells=2)[1]))
        return self

    def fit_transform(self, X: Data, y: object = None) -> Data:
        """Find the axes and return the scores, reading X once if it fits the memory budget."""
        model, (_, matrix) = self._unfitted(), self._read(X, reset=True, min_cells=2)
        with renaming(**NAMES):
            scores = model.fit_transform(matrix, matrix.dtype)
        self._adopt(model)
        return as_element(scores)

    def partial_fit(self, X: Data, y: object = None) -> Self:
        """Add these cells to those fitted so far. The axes are exactly those of all the cells, in any order.

        It can follow a `fit` by the "incremental" solver, or by "covariance_eigh" without `scale`.
        """
        first = not hasattr(self, "components_")
        model = self._unfitted() if first else self._model
        model.n_comps = self.n_components
        with renaming(**NAMES):
            self._adopt(model.partial_fit(self._read(X, reset=first, min_cells=2 if first else 1)[1]))
        return self

    def transform(self, X: Data) -> Data:
        """Return the cells' scores."""
        check_is_fitted(self, "components_")
        _, matrix = self._read(X, reset=False)
        return as_element(self._model.transform(matrix, matrix.dtype))

    def inverse_transform(self, X: Data) -> Data:
        """Return the dense values that these scores stand for. Lazy scores give a dask array."""
        check_is_fitted(self, "components_")
        scores = X if isinstance(X, Array) else check_array(X, dtype=[np.float64, np.float32])
        if scores.shape[1:] != (self.n_components_,):
            raise InputError(f"X has shape {scores.shape}, but this PCA has {self.n_components_} components.")
        dtype = np.result_type(scores.dtype, np.float32)
        return scores @ (self.components_ * self.scale_).astype(dtype) + self.mean_.astype(dtype)

    def _unfitted(self) -> fitted.PCA:
        check_choice("svd_solver", self.svd_solver, SOLVERS)
        check_optional(max_value=self.max_value, tol=self.tol)
        if self.max_value is not None and not self.scale:
            raise InputError("max_value= clips standardised values, so it needs scale=True.")
        solver = None if self.svd_solver in ("auto", "arpack") else self.svd_solver
        options = self.zero_center, self.scale, self.max_value, self.tol, seed_from(self.random_state)
        return fitted.PCA(self.n_components, solver, *options, keep_sums=True)

    def _adopt(self, model: fitted.PCA) -> None:
        """Keep a fitted model, and show its results under scikit-learn's names."""
        found, scaler = model.components_, model.scaler_
        self._model, self.svd_solver_ = model, model.solver_
        self.components_, self.n_samples_seen_ = found.axes.T, found.n_cells
        self.n_components_ = self._n_features_out = len(self.components_)
        self.explained_variance_, self.explained_variance_ratio_ = found.variance, found.variance_ratio
        self.singular_values_ = np.sqrt(found.eigenvalues * (found.n_cells - 1))
        self.scale_ = scaler.std_ if scaler else np.ones(len(found.center))
        self.mean_ = found.center * self.scale_  # clipping moves the centre of scaled values away from 0
        if scaler and scaler.zero_center:
            self.mean_ += scaler.mean_
