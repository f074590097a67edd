"""Cross-validation of fixed genes, or of a selection that each fold repeats."""

from dataclasses import dataclass

import numpy as np

from ...engine.scratch import ScratchArray, allocate
from ...engine.threads import spans
from ...metrics.classification import ClassCounts, Scoring
from ...stats.moments import Groups
from ..classifiers.models import Model
from ..classifiers.prediction import needs_diagonal, predict_folds, predict_left_out
from ..splits import Cells, Folds


@dataclass(frozen=True)
class Validation:
    scores: np.ndarray
    mean: float
    pooled: float  # the score of all the predictions together
    confusion: np.ndarray
    model: str
    recall_by_donor: np.ndarray | None
    fold_genes: list[np.ndarray] | None
    probabilities: np.ndarray | ScratchArray | None


def validate(
    cells: Cells,
    folds: Folds,
    genes: np.ndarray | list[np.ndarray],
    model: Model,
    scoring: Scoring,
    diagonal: bool | None,
    probabilities: bool,
    seed: int,
) -> Validation:
    """Score the held-out predictions from `genes`: the same ones for every fold, or a list with those of each."""
    fold_genes = genes if isinstance(genes, list) else None
    panels = [genes] if isinstance(genes, np.ndarray) else fold_genes or []
    if diagonal is None:
        diagonal = needs_diagonal(cells, folds, max(map(len, panels)), model)
    if folds.single and fold_genes is None and model.estimator is None and not diagonal:
        predictions = predict_left_out(cells, panels[0], model, probabilities=probabilities)
    else:
        each = folds.expanded("the fit of this model")
        panel = dict(enumerate(fold_genes or panels * each.count))
        predictions = predict_folds(
            cells, each, [panel], model, diagonal=diagonal, probabilities=probabilities, seed=seed
        )

    confusions, right = predictions.confusions(cells, folds), predictions.classes[:][:, 0] == cells.classes.codes
    pooled = float(scoring(ClassCounts.of(confusions.sum(axis=0))))
    scores = right.astype(np.float32) if folds.single else scoring(ClassCounts.of(confusions))
    donors = cells.donors
    by_donor = None if donors is None else Groups(donors.codes[right], donors.count).sizes() / donors.sizes()
    name = model.name(diagonal)
    mean = pooled if folds.single else float(scores.mean())
    return Validation(
        scores, mean, pooled, confusions.sum(axis=0), name, by_donor, fold_genes, predictions.probabilities
    )


def on_all_rows(values: np.ndarray | ScratchArray, mask: np.ndarray) -> np.ndarray | ScratchArray:
    """Return the rows of `values` at the places in `mask`, and NaN elsewhere."""
    if mask.all():
        return values
    spread, done = allocate((len(mask), values.shape[1]), values.dtype), 0
    for rows in spans(len(mask), 2**16):
        piece = np.full((rows.stop - rows.start, values.shape[1]), np.nan, values.dtype)
        piece[mask[rows]] = values[done : (done := done + int(mask[rows].sum()))]
        spread[rows] = piece
    return spread
