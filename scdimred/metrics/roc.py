"""The area under the ROC curve."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, counted
from .classification import class_number
from .labels import IGNORED, IgnoreLabels, encode_labels


def _below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the share of `others` that are below each value. A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / (2 * len(others))


def mean_auc(
    labels: np.ndarray, classes: Iterable[int], scores_of: Callable[[int], np.ndarray]
) -> tuple[float, np.ndarray]:
    """Return the mean AUC of the classes, each against the rest, and how much each cell adds to it (DeLong).

    A class is skipped if no cell or every cell has it. The AUC is NaN if all are.
    """
    areas, influence = [], np.zeros(len(labels))
    for label in classes:
        inside = labels == label
        if inside.any() and not inside.all():
            scores = scores_of(label)
            own, others = scores[inside], scores[~inside]
            areas.append((wins := _below(own, others)).mean())
            influence[inside] += (wins - areas[-1]) / len(own)
            influence[~inside] += (1 - _below(others, own) - areas[-1]) / len(others)
    return (float(np.mean(areas)), influence / len(areas)) if areas else (np.nan, influence)


def roc_auc(true: Any, scores: Any, positive: object = None, ignore_labels: IgnoreLabels = IGNORED) -> float:
    """Return the area under the ROC curve: the chance that a cell of a class outscores a cell of another class.

    Parameters
    ----------
    true, ignore_labels
        As for `metrics.pair_confusion`.
    scores
        A value for each cell, which is higher for the class `positive`; or a table with a column for each class.
        A DataFrame's columns are matched by name. An array's are in the order of the classes that have a cell.
    positive
        The class to score against the rest. By default, with a table, the mean over all classes.
    """
    codes, names = encode_labels(true, ignore_labels, "true")
    values, labelled = np.asarray(scores, float), codes >= 0
    present, labels = np.unique(codes[labelled], return_inverse=True)
    names = names[present]
    if len(names) < 2:
        raise InputError(f"true has {counted(len(names), 'class', 'classes')}, and the ROC AUC needs two.")
    if isinstance(scores, pd.DataFrame):
        values = values[:, [class_number(name, scores.columns, "true") for name in names]]
    if values.shape not in ((len(codes),), (len(codes), len(names))) or np.isnan(values[labelled]).any():
        raise InputError(f"scores needs a number, or one for each of {len(names)} classes, for all {len(codes)} cells.")
    if values.ndim == 1 and positive is None:
        raise InputError("Name the class that has the higher scores with positive=.")
    classes = range(len(names)) if positive is None else [class_number(positive, names, "positive")]
    values = values[labelled]
    return mean_auc(labels, classes, lambda label: values if values.ndim == 1 else values[:, label])[0]
