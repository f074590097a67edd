"""The classifier: linear discriminant analysis by default, or any of scikit-learn's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import scipy.linalg

from ...errors import InputError, check_choice
from ...metrics.classification import class_number
from ...stats.moments import Moments

RIDGE = 1e-6

Classifier = Any  # of scikit-learn, which is slow to import and has no type annotations
Priors: TypeAlias = str | Mapping[Any, float] | Sequence[float] | pd.Series | np.ndarray


class Linear(NamedTuple):
    """A linear classifier: x · weights + intercept is each class's log probability, up to a constant."""

    weights: np.ndarray
    intercept: np.ndarray


@dataclass(frozen=True)
class Model:
    """The choice of classifier: `estimator`, or else linear discriminant analysis.

    Its covariance is the within-class scatter over n, plus `ridge` times each gene's variance on the diagonal.
    """

    priors: np.ndarray | None = None  # None for each class's share of the training cells
    ridge: float = RIDGE
    estimator: Classifier = None

    @classmethod
    def of(cls, priors: Priors | None, ridge: float, estimator: Classifier, classes: pd.Index) -> Self:
        if not isinstance(ridge, Real) or not 1e-10 <= ridge < np.inf:
            raise InputError(f"ridge={ridge!r} must be a number, 1e-10 or more.")
        if estimator is not None and (priors is not None or ridge != RIDGE):
            raise InputError("priors= and ridge= belong to the default model. Set the estimator's own parameters.")
        return cls(None if priors is None else _priors(priors, classes), float(ridge), _estimator(estimator))

    def name(self, diagonal: bool) -> str:
        return repr(self.estimator) if self.estimator is not None else "diagonal LDA" if diagonal else "LDA"

    def penalties(self, sizes: np.ndarray) -> np.ndarray:
        """Return −2 log prior for each class, up to a constant. It is infinite for a class without training cells."""
        with np.errstate(divide="ignore"):
            return -2 * np.log(sizes if self.priors is None else self.priors * (sizes > 0))

    def added_variance(self, overall: Moments) -> np.ndarray:
        return self.ridge * np.where(overall.scatter > 0, overall.scatter / overall.n, 1)

    def fit(self, classes: Moments, covariance: np.ndarray) -> Linear:
        """Return the discriminant for these class moments, and a covariance matrix or just its diagonal."""
        center = classes.n[:, 0] @ classes.mean / classes.n.sum()
        means = np.where(classes.n > 0, classes.mean - center, 0).T
        if covariance.ndim == 1:
            weights = means / covariance[:, None]
        else:
            weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(covariance, check_finite=False), means)
        halves = ((means * weights).sum(axis=0) + self.penalties(classes.n[:, 0])) / 2
        return Linear(weights, -halves - center @ weights)


def left_out_distances(
    model: Model, sizes: np.ndarray, labels: np.ndarray, own: np.ndarray, gaps: np.ndarray, apart: np.ndarray
) -> np.ndarray:
    """Return each cell's distance to each class, penalty included, under the model that is fitted without that cell.

    All are squared distances under the scatter of all n cells over n − 1, with any number of variants on the last
    axis: `own` from the cell to its class, `gaps` the excess of each class over that, `apart` from its class to each
    class. Taking the cell out changes the scatter by rank one, which the Sherman-Morrison formula undoes.
    """
    cells, size = np.arange(len(labels)), sizes[labels][:, None, None]
    stretch = np.where(size > 1, size / np.maximum(size - 1, 1), 0)
    weight = stretch / (sizes.sum() - 1)
    rest = np.maximum(1 - weight * own, 1e-300)
    distances = own + gaps + weight * (own + (gaps - apart) / 2) ** 2 / rest
    distances[cells, labels] = (stretch**2 * own / rest)[:, 0]
    return distances + model.penalties(sizes - (labels[:, None] == np.arange(len(sizes))))[:, :, None]


def _priors(priors: Priors, classes: pd.Index) -> np.ndarray:
    if isinstance(priors, str):
        check_choice("priors", priors, ["uniform"])
        return np.full(len(classes), 1 / len(classes))
    if isinstance(priors, Mapping | pd.Series):
        named = {class_number(label, classes, "priors"): weight for label, weight in priors.items()}
        priors = [named[number] for number in sorted(named)]
    weights = pd.to_numeric(np.ravel(priors), errors="coerce").astype(float)
    if len(weights) != len(classes) or not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError(f"priors= needs a weight above 0 for each of the {len(classes)} classes, or 'uniform'.")
    return weights / weights.sum()


def _estimator(estimator: Classifier) -> Classifier:
    """Return the classifier that is given as an object, by its name, or as a mapping of `name` and parameters."""
    if isinstance(estimator, str | Mapping):
        from sklearn.utils import all_estimators

        parameters = {"name": estimator} if isinstance(estimator, str) else dict(estimator)
        known = dict(all_estimators("classifier"))
        check_choice("estimator", name := parameters.pop("name", None), known)
        try:
            return known[name](**parameters)
        except TypeError as error:
            raise InputError(f"estimator={estimator!r} cannot be made: {error}.") from error
    if estimator is not None and not _is_classifier(estimator):
        raise InputError(f"estimator={estimator!r} must be a scikit-learn classifier, or the name of one.")
    return estimator


def _is_classifier(estimator: Classifier) -> bool:
    from sklearn.base import BaseEstimator, is_classifier

    return isinstance(estimator, BaseEstimator) and is_classifier(estimator)


def describe_estimator(estimator: Classifier) -> dict[str, Any] | None:
    """Return the mapping that makes this classifier again, if it is scikit-learn's and has plain parameters."""
    if not type(estimator).__module__.startswith("sklearn."):
        return None
    try:
        return json.loads(json.dumps({"name": type(estimator).__name__, **estimator.get_params(deep=False)}))
    except TypeError:
        return None


def class_names(names: pd.Index) -> np.ndarray:
    """Return the names as scikit-learn takes them: numbers stay numbers, and all else is text."""
    return names.to_numpy() if names.dtype.kind in "biu" else names.to_numpy(str)


def fitted(estimator: Classifier, values: np.ndarray, labels: np.ndarray, names: np.ndarray, seed: int) -> Classifier:
    """Return a fitted copy, seeded unless it has a seed. It is given class names, which `class_weight` may use."""
    from sklearn.base import clone

    copy = clone(estimator)
    unseeded = [key for key, value in copy.get_params().items() if key.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unseeded, seed)).fit(values, names[labels])
