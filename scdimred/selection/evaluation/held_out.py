"""A selection together with its score on cells that it never saw."""

from dataclasses import dataclass, replace

import numpy as np

from ...metrics.classification import ClassCounts
from ..by_fold import SHARED_FOLDS, FoldSelector, Selection
from ..classifiers.prediction import needs_diagonal, predict_folds
from ..options import WRAPPERS, SelectionOptions
from ..splits import Cells, Folds, TooFewError, cross_table, split

ENOUGH_CELLS, ENOUGH_DONORS = 750, 10  # folds are held out in turn until they come to this many
FEWEST_IN_A_CLASS = 3
OUTER_FOLDS = 5


@dataclass(frozen=True)
class HeldOut:
    score: float
    confusion: np.ndarray
    n_folds: int
    model: str


def _outer_selector(selector: FoldSelector, options: SelectionOptions) -> FoldSelector:
    """Return the selector for the held-out folds: the same one, with its passes, if its folds will do."""
    if selector.folds.count in SHARED_FOLDS and selector.can_leave_out(options):
        return selector
    return FoldSelector(
        selector.cells,
        split(selector.cells, OUTER_FOLDS, options.random_state).expanded("the selection"),
        selector.genes,
    )


def _tested(cells: Cells, folds: Folds) -> list[int]:
    by_class = cross_table(folds, cells.classes).cumsum(axis=0)
    enough = (by_class.sum(axis=1) >= ENOUGH_CELLS) & (by_class > 0)[:, cells.sizes > 0].all(axis=1)
    if cells.donors is not None:
        enough &= (cross_table(folds, cells.donors) > 0).sum(axis=1).cumsum() >= ENOUGH_DONORS
    return list(range(int(enough.argmax()) + 1 if enough.any() else folds.count))


def select_and_score(cells: Cells, options: SelectionOptions, score: bool) -> tuple[Selection, HeldOut | str | None]:
    """Return the selection from all the cells, and if asked for, its held-out score or why there is none."""
    model, scoring, why_unscored = options.model(cells.names), options.scorer(cells.names), None if score else ""
    if why_unscored is None and np.count_nonzero(cells.sizes >= FEWEST_IN_A_CLASS) < 2:
        why_unscored = f"The {len(cells)} rows are too few to hold any out: two classes need {FEWEST_IN_A_CLASS} each."
    folds = Folds.whole(len(cells))
    try:
        if options.method in WRAPPERS or why_unscored is None:
            folds = split(cells, options.cv, options.random_state)
    except TooFewError as error:
        if options.method in WRAPPERS:
            raise
        why_unscored = f"The rows are too few to hold any out. {error}"
    if options.method not in WRAPPERS and folds.count not in SHARED_FOLDS:
        folds = Folds.whole(len(cells))
    selector = FoldSelector(cells, folds, options.allowed_genes(cells.matrix.shape[1]))
    if why_unscored is not None:
        return selector.select(options, [None])[0], why_unscored or None
    inner = replace(options, cv=repeatable_cv(options, folds))
    try:
        outer = _outer_selector(selector, inner)
        tested = _tested(cells, outer.folds)
        if outer is selector:
            panel, *trials = selector.select(inner, [None, *tested])
        else:
            trials, (panel,) = outer.select(inner, tested), selector.select(inner, [None])
    except TooFewError as error:
        return selector.select(options, [None])[0], f"The rows are too few to hold any out and still select. {error}"
    folds = outer.folds
    del selector, outer  # their sums are large
    genes = {fold: trial.genes for fold, trial in zip(tested, trials, strict=True)}
    diagonal = needs_diagonal(cells, folds, max(map(len, genes.values())), model)
    predictions = predict_folds(cells, folds, [genes], model, diagonal=diagonal, seed=options.random_state)
    confusion = predictions.confusions(cells, folds).sum(axis=0)
    return panel, HeldOut(float(scoring(ClassCounts.of(confusion))), confusion, len(tested), model.name(diagonal))


def repeatable_cv(options: SelectionOptions, folds: Folds | None = None) -> int | str:
    """Return `cv` in a form that applies to any subset of the cells. Folds given cell by cell become five."""
    if isinstance(options.cv, str | int | np.integer):
        return options.cv if isinstance(options.cv, str) else int(options.cv)
    return "loo" if folds is not None and folds.single else OUTER_FOLDS
