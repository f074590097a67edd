"""The options of a gene selection, and their checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
import pandas as pd

from ..errors import InputError, check_choice, check_count
from ..metrics.classification import Scoring
from .classifiers.models import RIDGE, Classifier, Model, Priors
from .ranking import RANKINGS
from .splits import Splitting, check_seed

WRAPPERS = ("forward", "backward")
METHODS = ("panel", *RANKINGS, "mrmr", *WRAPPERS)
ASSAY_OPTIONS = ("min_detection", "max_total_expression", "gene_loss", "capture")
APPLIES_TO: dict[str, tuple[str, ...]] = {
    "tol": WRAPPERS,
    "max_candidates": ("panel", "mrmr", *WRAPPERS),
    "n_bins": ("mutual_info",),
    **dict.fromkeys(ASSAY_OPTIONS, ("panel",)),
}
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "tol": (np.isfinite, ""),
    "max_expression": (np.isfinite, ""),
    "min_detection": (lambda value: 0 <= value <= 1, " from 0 to 1"),
    "max_total_expression": (lambda value: 0 < value < np.inf, " above 0"),
    "gene_loss": (lambda value: 0 <= value < 1, " from 0 to below 1"),
    "capture": (lambda value: 0 < value <= 1, " above 0, and at most 1"),
}
DEFAULT_FOLDS = 5
DEFAULT_SIZE = 50  # for the methods that cannot stop by themselves

NO_GENES = np.empty(0, np.int64)


def require_eligible(n_eligible: int) -> None:
    if not n_eligible:
        raise InputError(
            "No gene that varies is left to choose. Loosen candidates=, exclude=, max_expression= or min_detection=."
        )


@dataclass(frozen=True, eq=False)
class SelectionOptions:
    """The arguments of `tl.select_features` that decide which genes are chosen. Genes are column positions."""

    method: str = "panel"
    n_features: int | None = None
    candidates: np.ndarray | None = None  # None for all
    keep: np.ndarray = field(default_factory=lambda: NO_GENES)
    exclude: np.ndarray = field(default_factory=lambda: NO_GENES)
    max_expression: float | None = None
    min_detection: float | None = None
    max_total_expression: float | None = None
    gene_loss: float | None = None
    capture: float | None = None
    max_candidates: int | None = None
    cv: Splitting = DEFAULT_FOLDS
    scoring: str = "balanced_accuracy"
    positive: object = None
    estimator: Classifier = None
    priors: Priors | None = None
    ridge: float = RIDGE
    tol: float | None = None
    n_bins: int | None = None
    random_state: int = 0
    log_base: float | None = None  # of the matrix, if it holds log1p values

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        for name in ("n_features", "max_candidates", "n_bins"):
            check_count(name, getattr(self, name))
        if isinstance(self.cv, Iterator):
            object.__setattr__(self, "cv", list(self.cv))  # it may be read more than once
        check_seed(self.random_state)
        for name, methods in APPLIES_TO.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise InputError(
                    f"{name}= applies to method={' or '.join(map(repr, methods))}, not to {self.method!r}."
                )
        for name, (is_valid, limits) in RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and is_valid(float(value))):
                raise InputError(f"{name}={value!r} must be a number{limits}.")
        if self.n_features is not None and self.tol is not None:
            raise InputError("n_features= and tol= are two ways to stop. Give one of them.")
        if self.n_features is not None and self.n_features < len(self.keep):
            raise InputError(
                f"n_features={self.n_features} is fewer than the {len(self.keep)} genes of keep=, which count towards "
                "it. Raise it."
            )

    @property
    def size(self) -> int:
        """The number of genes for a method that does not stop by itself."""
        return self.n_features or max(DEFAULT_SIZE, len(self.keep))

    @property
    def repeatable_cv(self) -> int | str:
        """`cv` in a form that can be stored, and that applies to any subset of the cells."""
        if isinstance(self.cv, str):
            return self.cv
        return int(self.cv) if isinstance(self.cv, Integral) else DEFAULT_FOLDS

    @property
    def criterion(self) -> str:
        """The name of what guides the choice. A wrapper counts predictions, which is not enough for the ROC AUC."""
        if self.method in WRAPPERS:
            return "balanced_accuracy" if self.scoring == "roc_auc" else self.scoring
        return "separation" if self.method == "panel" else self.method

    def allowed_genes(self, n_genes: int) -> np.ndarray:
        """Return the sorted positions of the genes that may be chosen, those of `keep` included."""
        allowed = np.full(n_genes, self.candidates is None)
        if self.candidates is not None:
            allowed[self.candidates] = True
        allowed[self.exclude] = False
        allowed[self.keep] = True
        if not allowed.any():
            raise InputError("No gene is left to choose. Loosen candidates= or exclude=.")
        return np.flatnonzero(allowed)

    def model(self, classes: pd.Index) -> Model:
        return Model.of(self.priors, self.ridge, self.estimator, classes)

    def scorer(self, classes: pd.Index) -> Scoring:
        return Scoring.of(self.scoring, self.positive, classes)

    def search_scorer(self, classes: pd.Index) -> Scoring:
        return Scoring.of(self.criterion, self.positive, classes)
