"""How far a cross-validated score can be trusted: its interval, and its p-value under shuffled labels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from ...stats.grouped import cross_table
from ...stats.moments import Groups
from ..splits import Cells, TooFewError

LEVEL = 0.95
MOST_UNITS = 200
SHARED_TRAINING = 2  # the folds' models share training cells, so their errors vary more than independent ones
ENOUGH_REACHED = 10  # shuffles that reach the score, after which more could not make it significant


def independent_units(cells: Cells) -> Groups:
    """Return the groups of cells whose errors are independent: donors, or else the cells dealt out class by class."""
    if cells.donors is not None:
        present = cells.donors.sizes() > 0
        return Groups(((present.cumsum() - 1) % MOST_UNITS)[cells.donors.codes], min(int(present.sum()), MOST_UNITS))
    codes = np.empty(len(cells), np.int16)
    codes[np.argsort(cells.classes.codes, kind="stable")] = np.resize(np.arange(MOST_UNITS, dtype=np.int16), len(cells))
    return Groups(codes, min(len(cells), MOST_UNITS))


def interval(score: float, without_each_unit: np.ndarray, cells: Cells) -> tuple[float, float]:
    """Return Wilson's interval for the number of independent trials that has the score's jackknife variance.

    Unlike score ± 2 standard errors, it stays within 0 and 1, and does not vanish at a perfect score.
    """
    n_units = len(without_each_unit)
    variance = (n_units - 1) * np.var(without_each_unit)
    if variance > 1e-20 and 0 < score < 1:
        trials = min(score * (1 - score) / variance, len(cells))
    else:
        trials = len(cells) if cells.donors is None else np.count_nonzero(cells.donors.sizes())
    weight = SHARED_TRAINING * stdtrit(n_units - 1, (1 + LEVEL) / 2) ** 2 / trials
    middle, reach = score + weight / 2, np.sqrt(weight * score * (1 - score) + weight**2 / 4)
    low, high = (middle - reach) / (1 + weight), (middle + reach) / (1 + weight)
    return float(np.clip(low, 0, score)), float(np.clip(high, score, 1))


def shuffled(cells: Cells, rng: np.random.Generator) -> Cells:
    """Return the cells with their classes shuffled. Cells of one donor and class keep a class in common.

    Donors that have one class exchange their classes. A donor that has several exchanges those among themselves.
    """
    classes, donors = cells.classes, cells.donors
    if donors is None:
        return replace(cells, classes=Groups(rng.permutation(classes.codes), classes.count))
    has = cross_table(donors, classes) > 0
    new_class = np.zeros(has.shape, classes.codes.dtype)
    pure = np.flatnonzero(has.sum(axis=1) == 1)
    new_class[pure] = rng.permutation(has[pure].argmax(axis=1))[:, None]
    for donor in np.flatnonzero(has.sum(axis=1) > 1):
        new_class[donor, has[donor]] = rng.permutation(np.flatnonzero(has[donor]))
    return replace(cells, classes=Groups(new_class[donors.codes, classes.codes], classes.count))


def permutation_test(
    cells: Cells, score: float, score_of: Callable[[Cells], float], most: int, seed: int
) -> tuple[float, np.ndarray]:
    """Return the p-value of the score, and the scores under shuffled labels.

    It stops early once the score is plainly no better than chance, by the exact rule of Besag and Clifford.
    """
    rng, scores, reached = np.random.default_rng([seed, 1]), list[float](), 0
    enough = max(ENOUGH_REACHED, most // 10)
    while len(scores) < most:
        try:
            scores.append(score_of(shuffled(cells, rng)))
        except TooFewError:  # these labels have no score, and count against ours
            scores.append(np.nan)
        reached += not scores[-1] < score - 1e-12
        if reached == enough:
            return reached / len(scores), np.array(scores)
    return (reached + 1) / (most + 1), np.array(scores)
