"""A selection together with its score on cells that it never saw."""

from dataclasses import dataclass, replace

import numpy as np

from ...metrics.classification import ClassCounts
from ..by_fold import SHARED_FOLDS, WRAPPERS, FoldSelector, Recipe, Selection
from ..classifiers.prediction import needs_diagonal, predict_folds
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


def _outer_study(study: FoldSelector, recipe: Recipe) -> FoldSelector:
    """The study itself where its folds will do, so that its passes are shared."""
    if study.folds.count in SHARED_FOLDS and study.can_leave_out(recipe):
        return study
    return FoldSelector(
        study.cells, split(study.cells, OUTER_FOLDS, recipe.seed).expanded("the selection"), recipe.pool
    )


def _tested(cells: Cells, folds: Folds) -> list[int]:
    by_class = cross_table(folds, cells.classes).cumsum(axis=0)
    enough = (by_class.sum(axis=1) >= ENOUGH_CELLS) & (by_class > 0)[:, cells.sizes > 0].all(axis=1)
    if cells.donors is not None:
        enough &= (cross_table(folds, cells.donors) > 0).sum(axis=1).cumsum() >= ENOUGH_DONORS
    return list(range(int(enough.argmax()) + 1 if enough.any() else folds.count))


def select(cells: Cells, recipe: Recipe, why_unscored: str | None = None) -> tuple[Selection, HeldOut | str]:
    """The panel from all the cells; and the score of the same recipe on held-out folds, or why there is none."""
    if why_unscored is None and np.count_nonzero(cells.sizes >= FEWEST_IN_A_CLASS) < 2:
        why_unscored = f"The {len(cells)} rows are too few to hold any out: two classes need {FEWEST_IN_A_CLASS} each."
    folds = Folds.whole(len(cells))
    try:
        if recipe.method in WRAPPERS or why_unscored is None:
            folds = split(cells, recipe.cv, recipe.seed)
    except TooFewError as error:
        if recipe.method in WRAPPERS:
            raise
        why_unscored = f"The rows are too few to hold any out. {error}"
    if recipe.method not in WRAPPERS and folds.count not in SHARED_FOLDS:
        folds = Folds.whole(len(cells))
    study = FoldSelector(cells, folds, recipe.pool)
    if why_unscored is not None:
        return study.panels(recipe, [None])[0], why_unscored
    inner = replace(recipe, cv=repeatable_cv(recipe, folds))
    try:
        outer = _outer_study(study, inner)
        tested = _tested(cells, outer.folds)
        if outer is study:
            panel, *trials = study.panels(inner, [None, *tested])
        else:
            trials, (panel,) = outer.panels(inner, tested), study.panels(inner, [None])
    except TooFewError as error:
        return study.panels(recipe, [None])[0], f"The rows are too few to hold any out and still select. {error}"
    folds = outer.folds
    del study, outer  # their sums are large
    genes = {fold: trial.genes for fold, trial in zip(tested, trials, strict=True)}
    diagonal = needs_diagonal(cells, folds, max(map(len, genes.values())), recipe.model)
    predictions = predict_folds(cells, folds, [genes], recipe.model, diagonal=diagonal, seed=recipe.seed)
    confusion = predictions.confusions(cells, folds).sum(axis=0)
    return panel, HeldOut(
        float(recipe.scoring(ClassCounts.of(confusion))), confusion, len(tested), recipe.model.name(diagonal)
    )


def repeatable_cv(recipe: Recipe, folds: Folds | None = None) -> int | str:
    """`cv` as it applies to any subset of the cells: folds that were given cell by cell become five."""
    if isinstance(recipe.cv, str | int | np.integer):
        return recipe.cv if isinstance(recipe.cv, str) else int(recipe.cv)
    return "loo" if folds is not None and folds.single else OUTER_FOLDS
