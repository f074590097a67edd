"""Differential abundance: the numbers of cells of each group, against the groups that do not change."""

import numpy as np

from ..markers.cell_tests import benjamini_hochberg
from .design import Comparison, Untestable
from .quasi_likelihood import Effects, condition_effects

CHANGED = 0.05  # the false discovery rate at which the baseline is taken to hold a changed group


def abundance_effects(cells: np.ndarray, comparison: Comparison) -> tuple[Effects, np.ndarray]:
    """Test each row of groups × the comparison's samples. Return the effects, and which groups are the baseline.

    When one group grows, the shares of all others fall. So while any group of the baseline changes, the one furthest
    from the median change leaves it, and all are tested again. More than half of the groups always stay.
    """
    if len(cells) < 2:
        raise Untestable("the cells are all of one group")
    baseline = np.ones(len(cells), bool)
    while True:
        effects = condition_effects(cells, np.maximum(cells[baseline].sum(axis=0), 0.5), comparison)
        if benjamini_hochberg(effects.pvalue)[baseline].min() > CHANGED or baseline.sum() - 1 <= len(cells) / 2:
            return effects, baseline
        distances = np.abs(effects.log2fc - np.median(effects.log2fc[baseline])) / effects.standard_error
        baseline[np.argmax(np.where(baseline, distances, -1))] = False
