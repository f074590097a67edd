"""A selection together with its score on cells that it never saw."""

from dataclasses import replace

import numpy as np

from ...stats.grouped import cross_table
from ..by_fold import FoldSelector, genes_by_fold, select_alone
from ..options import DEFAULT_FOLDS, SelectionOptions
from ..result import Selection
from ..splits import Cells, Folds, TooFewError, split
from .cross_validation import Evaluation, Validation, validate
from .curve import held_out_curve

FEWEST_IN_A_CLASS = 3
MOST_REPEATS = 200  # of the selection, for leave-one-out


def select_and_score(
    cells: Cells, options: SelectionOptions, n_permutations: int = 0, curve: bool = False
) -> tuple[Selection, Validation | str]:
    """Return the selection from all the cells, and its cross-validation or a sentence on why there is none."""
    model, scoring, seed = options.model(cells.names), options.scorer(cells.names), options.random_state
    if np.count_nonzero(cells.sizes >= FEWEST_IN_A_CLASS) < 2:
        note = (
            f"The {len(cells)} cells or samples are too few to hold any out: two classes need {FEWEST_IN_A_CLASS} each."
        )
        return select_alone(cells, options), note
    if cells.donors is not None and np.count_nonzero(cross_table(cells.classes, cells.donors), axis=1).max() < 2:
        note = "A held-out donor's class would never be learnt: a class needs two or more donors."
        return select_alone(cells, options), note
    try:
        cv, folds = options.cv, split(cells, options.cv, seed)
        if folds.single and len(cells) > MOST_REPEATS:
            selection = select_alone(cells, options)
            cv, folds = DEFAULT_FOLDS, split(cells, DEFAULT_FOLDS, seed)
            fold_genes = genes_by_fold(cells, folds, options)
        else:
            selection, fold_genes = _select_in_folds(cells, folds, options)
    except TooFewError as error:
        return select_alone(cells, options), f"The cells or samples are too few to hold any out. {error}"
    if curve:
        selection = replace(selection, curve=held_out_curve(cells, folds, options, fold_genes, len(selection.genes)))
    evaluation = Evaluation(cv, model, scoring, n_permutations=n_permutations, seed=seed)
    return selection, validate(cells, folds, options, evaluation, fold_genes)


def _select_in_folds(cells: Cells, folds: Folds, options: SelectionOptions) -> tuple[Selection, list[np.ndarray]]:
    """Return the selection from all the cells and the genes without each fold, in shared passes where possible."""
    selector = FoldSelector(cells, folds)
    if not selector.can_leave_out(options):
        return select_alone(cells, options), genes_by_fold(cells, folds, options)
    selection, *others = selector.select(options, [None, *range(folds.count)])
    return selection, [each.genes for each in others]
