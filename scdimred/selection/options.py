"""The options of a gene selection, and their checks."""

from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import pandas as pd

from ..errors import InputError, check_choice, check_count
from ..metrics.classification import Scoring
from .classifiers.models import RIDGE, Classifier, Model, Priors
from .ranking import RANKINGS
from .splits import Splitting

WRAPPERS = ("forward", "backward")
METHODS = (*RANKINGS, "mrmr", *WRAPPERS)
APPLIES_TO = {"tol": WRAPPERS, "max_candidates": ("mrmr", *WRAPPERS), "n_bins": ("mutual_info",)}
DEFAULT_SIZE = 50  # for the methods that cannot stop by themselves

NO_GENES = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class SelectionOptions:
    """The arguments of `tl.select_features` that decide which genes are chosen. Genes are column positions."""

    method: str
    n_features: int | None = None
    candidates: np.ndarray | None = None  # None for all
    keep: np.ndarray = field(default_factory=lambda: NO_GENES)
    exclude: np.ndarray = field(default_factory=lambda: NO_GENES)
    max_expression: float | None = None
    max_candidates: int | None = None
    cv: Splitting = 5
    scoring: str = "balanced_accuracy"
    positive: object = None
    estimator: Classifier = None
    priors: Priors | None = None
    ridge: float = RIDGE
    tol: float | None = None
    n_bins: int | None = None
    random_state: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        for name in ("n_features", "max_candidates", "n_bins"):
            check_count(name, getattr(self, name))
        for name, methods in APPLIES_TO.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise InputError(
                    f"{name}= applies to method={' or '.join(map(repr, methods))}, not to {self.method!r}."
                )
        for name in ("tol", "max_expression"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and np.isfinite(float(value))):
                raise InputError(f"{name}={value!r} must be a number.")
        if self.n_features is not None and self.tol is not None:
            raise InputError("n_features= and tol= are two ways to stop. Give one of them.")
        if self.n_features is not None and self.n_features < len(self.keep):
            raise InputError(
                f"n_features={self.n_features} is fewer than the {len(self.keep)} genes of keep=, "
                "which count towards it."
            )

    @property
    def size(self) -> int:
        """The number of genes for a method that does not stop by itself."""
        return self.n_features or max(DEFAULT_SIZE, len(self.keep))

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
