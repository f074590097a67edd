"""Selecting genes by the cells' classes, as scikit-learn selectors."""

import warnings
from collections.abc import Collection
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from ..adapter.records.selections import GENE_LISTS, named_genes
from ..errors import InputError, check_choice, check_count, counted
from ..matrix.matrix import Matrix
from ..selection.classifiers.models import RIDGE, Classifier, Priors
from ..selection.options import DEFAULT_SIZE, WRAPPERS, SelectionOptions
from ..selection.result import Selection
from ..selection.selectors import GeneRanker, GeneSelector
from ..selection.splits import Labels, Splitting
from .base import ColumnSelector, Data, Seed, kind_of, renaming, seed_from
from .csr_in_memory import read_in_place

Columns: TypeAlias = Collection[int] | Collection[bool] | Collection[str] | None


class LabelledSelector(ColumnSelector):
    """A selector that learns from a class for each cell."""

    n_features: int | None

    def _labels(self, y: Any, n_cells: int) -> Labels:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        labels = _one_each("y", y, n_cells)
        classes = np.asarray(pd.unique(labels))
        if classes.dtype.kind == "f" and (classes % 1 != 0).any():
            raise InputError(f"Unknown label type: continuous. {type(self).__name__} takes classes, so bin y first.")
        return labels

    def _select(self, columns: np.ndarray) -> None:
        super()._select(columns)
        if len(columns) < (self.n_features or 0):
            warnings.warn(f"n_features={self.n_features}, but only {len(columns)} could be selected.", stacklevel=2)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _one_each(name: str, values: Any, n_cells: int) -> Labels:
    """Return a value for each cell. A categorical keeps its codes, which spares comparing the text."""
    column = (
        values if isinstance(values, pd.Series | pd.Categorical) else column_or_1d(values, input_name=name, warn=True)
    )
    if len(column) != n_cells:
        raise InputError(f"X has {n_cells} samples, but {name} has {len(column)}. Give one value for each sample.")
    if missing := int(pd.isna(column).sum()):
        raise InputError(f"{name} is NaN or None for {counted(missing, 'sample')}. Drop such rows from X and {name}.")
    return column


class RankSelector(LabelledSelector):
    """Keep the genes that best tell the classes apart one by one, by a score of `tl.rank_features`.

    With `method="f_test"` it is scikit-learn's `SelectKBest`. `fit` sets `scores_` for every gene, `pvalues_` (None
    except for "f_test"), `genes_` (the selected columns, best first) and `support_`.

    Parameters
    ----------
    n_features
        How many genes. Default: 50, or all if there are fewer.
    method, n_bins
        "fisher", "f_test", "correlation" or "mutual_info", and the bins of the last, as for `tl.rank_features`.
    """

    def __init__(self, n_features: int | None = None, *, method: str = "fisher", n_bins: int | None = None) -> None:
        self.n_features = n_features
        self.method = method
        self.n_bins = n_bins

    def fit(self, X: Data, y: Any) -> Self:
        """Score the genes against the classes `y`, in one pass."""
        check_count("n_features", self.n_features)
        ranker, (X, matrix) = GeneRanker(self.method, self.n_bins), self._read(X, reset=True, min_cells=2)
        with renaming(labels="y"):
            binned = self.method == "mutual_info"  # bins need the true zero
            ranker.fit(matrix.unscaled() if binned else read_in_place(X, matrix), self._labels(y, matrix.shape[0]))
        self.scores_, self.pvalues_ = ranker.scores, ranker.pvalues
        self.genes_ = ranker.order[: self.n_features or DEFAULT_SIZE]
        self._select(self.genes_)
        return self


class SearchSelector(LabelledSelector):
    """A selector that runs a method of `tl.select_features`, whose arguments are its parameters."""

    __metadata_request__fit: ClassVar = {"groups": True}  # as scikit-learn's splitters by group do

    def _search(self, matrix: Matrix, labels: Labels | None, groups: Any, arguments: dict[str, Any]) -> Selection:
        for name in GENE_LISTS:
            if (given := arguments.pop(name)) is not None:
                arguments[name] = self._positions(name, given)
        arguments["random_state"] = seed_from(arguments["random_state"])
        donors = None if groups is None else _one_each("groups", groups, matrix.shape[0])
        with renaming(labels="y"):
            selection = GeneSelector(SelectionOptions(**arguments)).fit(matrix, labels, donors).selection
        self.genes_, self.scores_ = selection.genes, selection.scores
        self._select(self.genes_)
        return selection

    def _positions(self, name: str, genes: Any) -> np.ndarray:
        """Return the positions of columns that are given by position, by a mask, or by name."""
        given, n_genes = np.ravel(sorted(genes) if isinstance(genes, set) else genes), self.n_features_in_
        if given.dtype == bool and len(given) == n_genes:
            return np.flatnonzero(given)
        if not len(given) or (given.dtype.kind in "iu" and 0 <= given.min() <= given.max() < n_genes):
            return pd.unique(given.astype(np.int64))
        if given.dtype.kind in "OUT" and hasattr(self, "feature_names_in_"):
            return named_genes(AnnData(var=pd.DataFrame(index=self.feature_names_in_)), given)
        raise InputError(
            f"{name}= must be positions from 0 to {n_genes - 1}, or a mask of the {n_genes} features of X. "
            "Names work only where X is a DataFrame: for adata.X, pass adata.var_names.isin(names)."
        )


class SequentialSelector(SearchSelector):
    """Add or remove one gene at a time by cross-validation, as `tl.select_features` does with "forward" or "backward".

    It is the counterpart of scikit-learn's `SequentialFeatureSelector`. `fit` sets `genes_` (the selected columns, in
    the order chosen), `scores_` (along the way) and `support_`. Those scores guided the search, so they are too high:
    cross-validate the whole pipeline for a fair one.

    Parameters
    ----------
    estimator
        A scikit-learn classifier, which is refitted for every gene tried. Default: linear discriminant analysis, which
        is updated instead and is far faster.
    n_features, tol
        The number of genes, counting those of `keep`. Without it, the search stops when adding or removing a gene
        raises the score by less than `tol`.
    direction
        "forward" or "backward".
    scoring, positive, cv, priors, ridge, max_expression, max_candidates, random_state
        As for `tl.select_features`.
    candidates, keep, exclude
        The columns to choose from, those that must be selected, and those that must not. Each is a list of positions or
        a mask; or, if X is a DataFrame, a list of names and patterns such as `"RPL*"`.
    """

    def __init__(
        self,
        estimator: Classifier = None,
        *,
        n_features: int | None = None,
        tol: float | None = None,
        direction: str = "forward",
        scoring: str = "balanced_accuracy",
        positive: object = None,
        cv: Splitting = 5,
        priors: Priors | None = None,
        ridge: float = RIDGE,
        candidates: Columns = None,
        keep: Columns = None,
        exclude: Columns = None,
        max_expression: float | None = None,
        max_candidates: int | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.estimator = estimator
        self.n_features = n_features
        self.tol = tol
        self.direction = direction
        self.scoring = scoring
        self.positive = positive
        self.cv = cv
        self.priors = priors
        self.ridge = ridge
        self.candidates = candidates
        self.keep = keep
        self.exclude = exclude
        self.max_expression = max_expression
        self.max_candidates = max_candidates
        self.random_state = random_state

    def fit(self, X: Data, y: Any, groups: Any = None) -> Self:
        """Search for the genes that predict `y`. With `groups`, the search's folds keep each donor whole."""
        arguments = self.get_params(deep=False)
        check_choice("direction", method := arguments.pop("direction"), WRAPPERS)
        _, matrix = self._read(X, reset=True, min_cells=2)
        matrix = matrix if self.max_expression is None else matrix.unscaled()
        self._search(matrix, self._labels(y, matrix.shape[0]), groups, arguments | {"method": method})
        return self


class PanelSelector(SearchSelector):
    """Choose a panel of genes that tells all pairs of classes apart, as `tl.select_features` does with "panel".

    Without `y`, it chooses the genes that best keep the cells' neighbourhoods apart, and X must be logged.

    `fit` sets `support_` and `genes_`, the selected columns in the order chosen: the first k are the panel of size k.
    `scores_` is the score after each gene. `spares_` is a column that can replace each, or -1.

    Parameters
    ----------
    n_features
        How many genes, those of `keep` included. Default: 50, or all that vary if they are fewer.
    candidates, keep, exclude
        As for `SequentialSelector`.
    max_expression, min_detection, max_total_expression, gene_loss, capture, max_candidates, random_state
        As for `tl.select_features`.
    """

    def __init__(
        self,
        n_features: int | None = None,
        *,
        candidates: Columns = None,
        keep: Columns = None,
        exclude: Columns = None,
        max_expression: float | None = None,
        min_detection: float | None = None,
        max_total_expression: float | None = None,
        gene_loss: float | None = None,
        capture: float | None = None,
        max_candidates: int | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_features = n_features
        self.candidates = candidates
        self.keep = keep
        self.exclude = exclude
        self.max_expression = max_expression
        self.min_detection = min_detection
        self.max_total_expression = max_total_expression
        self.gene_loss = gene_loss
        self.capture = capture
        self.max_candidates = max_candidates
        self.random_state = random_state

    def fit(self, X: Data, y: Any = None, groups: Any = None) -> Self:
        """Choose the panel. With `groups`, it prefers genes that hold in every donor."""
        matrix = self._read(X, reset=True, min_cells=2)[1].unscaled()
        labels, held = None if y is None else self._labels(y, matrix.shape[0]), kind_of(matrix)
        if y is None and held.kind in ("counts", "normalized"):
            raise InputError(f"Without y, X must be logged, but it holds {held}. Put LogNormalize first.")
        arguments = self.get_params(deep=False) | {"log_base": held.base if held.kind == "log" else None}
        notes = self._search(matrix, labels, groups, arguments | {"method": "panel"}).notes
        assert notes is not None
        self.spares_ = notes.spares
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
