"""How often predicted classes are the true ones."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ..engine import budget
from ..errors import InputError, check_choice, suggest
from .labels import IGNORED, IgnoreLabels, contingency

RATES = ("precision", "recall", "f1")
AVERAGES = ("macro", "micro", "weighted")
AVERAGED_RATES = tuple(f"{rate}_{average}" for rate in RATES for average in AVERAGES)
SCORINGS = ("balanced_accuracy", "accuracy", "roc_auc", *RATES, *AVERAGED_RATES)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


@dataclass(frozen=True)
class ClassCounts:
    """Counts of cells for each class, on the last axis: predicted rightly, predicted as it, and truly in it."""

    hits: np.ndarray
    called: np.ndarray
    support: np.ndarray

    @classmethod
    def of(cls, confusion: np.ndarray) -> Self:
        return cls(confusion.diagonal(axis1=-2, axis2=-1), confusion.sum(axis=-2), confusion.sum(axis=-1))

    def rate(self, name: str) -> np.ndarray:
        """Return one of `RATES` for each class against the rest; 0 where it is undefined."""
        wholes = {"precision": self.called, "recall": self.support, "f1": (self.called + self.support) / 2}
        return _ratio(self.hits, wholes[name])

    def average(self, name: str, average: str) -> np.ndarray:
        if average == "micro":  # with one class a cell, all three rates are the accuracy
            return self.hits.sum(axis=-1) / self.support.sum(axis=-1)
        weights = self.support if average == "weighted" else self.support + self.called > 0
        return (self.rate(name) * weights).sum(axis=-1) / weights.sum(axis=-1)


@dataclass(frozen=True)
class Scoring:
    """A score of predicted classes: one of `SCORINGS`, with the number of the positive class if it needs one."""

    name: str = "balanced_accuracy"
    positive: int | None = None

    @classmethod
    def of(cls, name: str, positive: object, classes: pd.Index) -> Self:
        check_choice("scoring", name, SCORINGS)
        if name in RATES and positive is None:
            raise InputError(f"scoring={name!r} is for one class. Name it with positive=, or use '{name}_macro'.")
        return cls(name, None if positive is None else class_number(positive, classes, "positive"))

    @property
    def needs_probabilities(self) -> bool:
        """Such a score cannot be computed from counts."""
        return self.name == "roc_auc"

    @property
    def needs_called(self) -> bool:
        return self.name not in ("balanced_accuracy", "accuracy", "recall")

    def __call__(self, counts: ClassCounts) -> np.ndarray:
        if self.name == "balanced_accuracy":
            return counts.rate("recall").sum(axis=-1) / (counts.support > 0).sum(axis=-1)
        if self.name in RATES:
            return counts.rate(self.name)[..., self.positive]
        return counts.average(*("recall_micro" if self.name == "accuracy" else self.name).split("_"))


def class_number(label: object, classes: pd.Index, argument: str) -> int:
    """Return the position of a class. It may be given as text, which is all that a config or a store may keep."""
    for number, name in enumerate(classes):
        if name == label or str(name) == str(label):
            return number
    raise InputError(f"{argument} names {label!r}, which is not one of the classes. {suggest(label, classes)}")


def labelled_confusion(counts: np.ndarray, classes: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(counts, classes.rename("true"), classes.rename("predicted"))


@dataclass(frozen=True)
class ClassificationReport:
    """Scores of predicted classes. A rate whose divisor is 0 is given as 0, as in scikit-learn.

    Attributes
    ----------
    accuracy, balanced_accuracy
        The share of cells predicted rightly, and the mean recall of the true classes.
    precision, recall, f1
        Of the `positive` class; or, where there is none, the macro averages.
    positive
        The class that those three describe, or None.
    classes
        `precision`, `recall`, `f1`, `specificity` and `support` of each class against the rest.
    averages
        `precision`, `recall` and `f1`, in the rows `macro`, `micro` and `weighted`.
    confusion
        As from `metrics.confusion_matrix`.
    n_left_out
        Cells with a missing or ignored label.
    """

    accuracy: float
    balanced_accuracy: float
    precision: float
    recall: float
    f1: float
    positive: Any
    classes: pd.DataFrame
    averages: pd.DataFrame
    confusion: pd.DataFrame
    n_left_out: int

    def __repr__(self) -> str:
        lines = [f"accuracy {self.accuracy:.4f}, balanced accuracy {self.balanced_accuracy:.4f}"]
        lines += [] if self.positive is None else [f"positive class: {self.positive}"]
        return "\n".join([*lines, self.classes.round(4).to_string(), self.averages.round(4).to_string()])


def report_of(confusion: pd.DataFrame, positive: object = None) -> ClassificationReport:
    """Return the `classification_report` of a confusion matrix that is already counted."""
    counts, names = ClassCounts.of(confusion.to_numpy()), confusion.index.rename(None)
    others = counts.support.sum() - counts.support
    extra = {"specificity": _ratio(others - counts.called + counts.hits, others), "support": counts.support}
    classes = pd.DataFrame({rate: counts.rate(rate) for rate in RATES} | extra, names)
    averages = pd.DataFrame({rate: [counts.average(rate, each) for each in AVERAGES] for rate in RATES}, AVERAGES)
    row = averages.loc["macro"] if positive is None else classes.iloc[class_number(positive, names, "positive")]
    return ClassificationReport(
        accuracy=float(Scoring("accuracy")(counts)),
        balanced_accuracy=float(Scoring()(counts)),
        **{rate: float(row[rate]) for rate in RATES},
        positive=positive,
        classes=classes,
        averages=averages,
        confusion=confusion,
        n_left_out=confusion.attrs.get("n_left_out", 0),
    )


def confusion_matrix(true: Any, predicted: Any, ignore_labels: IgnoreLabels = IGNORED) -> pd.DataFrame:
    """Count the cells of each true class (rows) by their predicted class (columns).

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.

    Returns
    -------
    DataFrame
        A square table over the classes of both sides. `attrs["n_left_out"]` counts the cells without a label.
    """
    table = contingency(true, predicted, ignore_labels)
    classes = table.true_names.union(table.predicted_names, sort=False)
    if all(names.is_monotonic_increasing for names in (table.true_names, table.predicted_names)):
        classes = table.true_names.union(table.predicted_names)
    budget.require(16 * len(classes) ** 2, f"A confusion matrix of {len(classes)} classes")
    counts = np.zeros((len(classes), len(classes)), np.int64)
    counts[np.ix_(*map(classes.get_indexer, (table.true_names, table.predicted_names)))] = table.counts.toarray()
    confusion = labelled_confusion(counts, classes)
    confusion.attrs["n_left_out"] = table.n_left_out
    return confusion


def classification_report(
    true: Any, predicted: Any, positive: object = None, ignore_labels: IgnoreLabels = IGNORED
) -> ClassificationReport:
    """Score predicted labels: accuracy, balanced accuracy, and each class's precision, recall and F1.

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.
    positive
        The class whose precision, recall and F1 head the report. Without it, they are macro averages.

    Returns
    -------
    ClassificationReport
        `accuracy`, `balanced_accuracy`, `precision`, `recall` and `f1`, and the tables `classes`, `averages` and
        `confusion`.
    """
    confusion = confusion_matrix(true, predicted, ignore_labels)
    if not (confusion.sum(axis=0) * confusion.sum(axis=1)).any() and min(confusion.shape) > 3:
        raise InputError(
            "true and predicted have no label in common. To score clusters, use metrics.adjusted_rand_index."
        )
    return report_of(confusion, positive)
