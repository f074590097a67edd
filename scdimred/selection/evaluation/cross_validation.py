"""Cross-validation of fixed genes, or of a selection that each fold repeats."""

from dataclasses import dataclass, replace

import numpy as np

from ...engine.scratch import ScratchArray, allocate
from ...engine.threads import spans
from ...errors import check_numbers
from ...metrics.classification import ClassCounts, Scoring
from ...metrics.roc import mean_auc
from ...stats.grouped import cross_table
from ...stats.moments import Groups
from ..by_fold import genes_by_fold
from ..classifiers.models import Model
from ..classifiers.prediction import Predictions, needs_diagonal, predict_folds, predict_left_out
from ..options import SelectionOptions
from ..splits import Cells, Folds, Splitting, is_rule, split
from .uncertainty import independent_units, interval, permutation_test

TILE_ROWS = 2**16

GeneChoice = np.ndarray | SelectionOptions  # fixed genes, or a selection to repeat in each fold


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How genes are scored: the arguments of `tl.cross_validate`."""

    cv: Splitting
    model: Model
    scoring: Scoring
    diagonal: bool | None = None
    probabilities: bool = False
    n_permutations: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_numbers(0, whole=True, n_permutations=self.n_permutations)


@dataclass(frozen=True)
class Validation:
    score: float  # of the held-out predictions of all the folds together
    interval: tuple[float, float]
    fold_scores: np.ndarray
    confusion: np.ndarray
    model: str
    recall_by_donor: np.ndarray | None
    fold_genes: list[np.ndarray] | None
    probabilities: np.ndarray | ScratchArray | None
    pvalue: float | None = None
    shuffled_scores: np.ndarray | None = None


def validate(
    cells: Cells, folds: Folds, genes: GeneChoice, how: Evaluation, fold_genes: list[np.ndarray] | None = None
) -> Validation:
    """Score the held-out predictions of every fold. `fold_genes` saves repeating a selection that the caller made."""
    if isinstance(genes, SelectionOptions) and fold_genes is None:
        fold_genes = genes_by_fold(cells, folds, genes)
    predictions, name = _predict(cells, folds, genes, fold_genes, how)
    predicted, units = predictions.classes[:][:, 0], independent_units(cells)
    right, donors = predicted == cells.classes.codes, cells.donors
    if how.scoring.needs_probabilities:
        assert predictions.probabilities is not None
        score, without_each, by_fold = _by_auc(cells, folds, units, predictions.probabilities, how.scoring.positive)
    else:
        score, without_each, by_fold = _by_counts(cells, folds, units, predicted, how.scoring)
    done = Validation(
        score,
        interval(score, without_each, cells),
        right.astype(np.float32) if folds.single else by_fold,
        cross_table(cells.classes, Groups(predicted, cells.classes.count)),
        name,
        None if donors is None else Groups(donors.codes[right], donors.count).sizes() / np.maximum(donors.sizes(), 1),
        fold_genes,
        predictions.probabilities if how.probabilities else None,
    )
    if not how.n_permutations:
        return done

    def score_of(shuffled: Cells) -> float:
        own_folds = split(shuffled, how.cv, how.seed) if is_rule(how.cv) else folds
        return validate(shuffled, own_folds, genes, replace(how, probabilities=False, n_permutations=0)).score

    pvalue, scores = permutation_test(cells, score, score_of, how.n_permutations, how.seed)
    return replace(done, pvalue=pvalue, shuffled_scores=scores)


def _predict(
    cells: Cells, folds: Folds, genes: GeneChoice, fold_genes: list[np.ndarray] | None, how: Evaluation
) -> tuple[Predictions, str]:
    """Return the predictions, and the name of the model that made them."""
    panels, model = [genes] if isinstance(genes, np.ndarray) else fold_genes or [], how.model
    diagonal = needs_diagonal(cells, folds, max(map(len, panels)), model) if how.diagonal is None else how.diagonal
    probabilities = how.probabilities or how.scoring.needs_probabilities
    if folds.single and fold_genes is None and model.estimator is None and not diagonal:
        return predict_left_out(cells, panels[0], model, probabilities=probabilities), model.name(diagonal)
    each = folds.expanded("the fit of this model")
    panel = dict(enumerate(fold_genes or panels * each.count))
    found = predict_folds(cells, each, [panel], model, diagonal=diagonal, probabilities=probabilities, seed=how.seed)
    return found, model.name(diagonal)


Scores = tuple[float, np.ndarray, np.ndarray]  # of all the cells, without each unit, and of each fold


def _by_counts(cells: Cells, folds: Folds, units: Groups, predicted: np.ndarray, scoring: Scoring) -> Scores:
    true, count = cells.classes, cells.classes.count
    right = predicted == true.codes

    def counts_by(groups: Groups) -> np.ndarray:
        hits = cross_table(Groups(groups.codes[right], groups.count), Groups(true.codes[right], count))
        return np.array([hits, cross_table(groups, Groups(predicted, count)), cross_table(groups, true)])

    by_unit = counts_by(units)
    total = by_unit.sum(axis=1, keepdims=True)
    whole, without_each, by_fold = (scoring(ClassCounts(*each)) for each in (total, total - by_unit, counts_by(folds)))
    return float(whole[0]), without_each, by_fold


def _by_auc(
    cells: Cells, folds: Folds, units: Groups, chances: np.ndarray | ScratchArray, positive: int | None
) -> Scores:
    labels, tiles = cells.classes.codes, spans(len(cells), TILE_ROWS)
    totals = np.concatenate([chances[rows].sum(axis=1, dtype=np.float64) for rows in tiles])
    classes = range(cells.classes.count) if positive is None else [positive]

    def auc(chosen: np.ndarray | slice) -> tuple[float, np.ndarray]:
        def share(label: int) -> np.ndarray:
            # Dividing by the total in float64 keeps apart the probabilities that float32 rounds to 1.
            return (np.concatenate([chances[rows][:, label].astype(np.float64) for rows in tiles]) / totals)[chosen]

        return mean_auc(labels[chosen], classes, share)

    score, influence = auc(slice(None))
    without_each = score - np.bincount(units.codes, influence) * units.count / (units.count - 1)
    return score, without_each, np.array([auc(folds.codes == fold)[0] for fold in range(folds.count)])


def on_all_rows(values: np.ndarray | ScratchArray, mask: np.ndarray) -> np.ndarray | ScratchArray:
    """Return the rows of `values` at the places in `mask`, and NaN elsewhere."""
    if mask.all():
        return values
    spread, done = allocate((len(mask), values.shape[1]), values.dtype), 0
    for rows in spans(len(mask), TILE_ROWS):
        piece = np.full((rows.stop - rows.start, values.shape[1]), np.nan, values.dtype)
        piece[mask[rows]] = values[done : (done := done + int(mask[rows].sum()))]
        spread[rows] = piece
    return spread
