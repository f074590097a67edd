"""How far a search looks: just far enough to meet its target on a sample of queries, against exact search."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

SAMPLE_QUERIES = 1024
RECALL, QUICK_RECALL = 0.95, 0.8
QUICK_ABOVE = 2_500_000  # cells; with more, neighbours that are missed have others at nearly the same distance
QUICK_DISTANCE_RATIO = 1.01
STANDARD_ERRORS = 5  # by which the sample must beat the target
FIRST_REACH, LEAST_REACH, LONGEST_REACH, PRECISION = 0.4, 0.01, 100.0, 1.025


@dataclass(frozen=True)
class Accuracy:
    """The share of the true neighbours that a search finds, and the mean distance to those found over the true mean."""

    recall: float = 1.0
    distance_ratio: float = 1.0


@dataclass(frozen=True)
class Effort:
    """The setting of a search for `k` neighbours: how far it looks beyond a query's own list, and how well it does."""

    k: int
    reach: float = inf
    accuracy: Accuracy = Accuracy()


def target_for(n_cells: int, recall: float | None = None) -> Accuracy:
    """Return the accuracy to reach: the `recall` that was asked for, or the default for this many cells."""
    if recall is None and n_cells > QUICK_ABOVE:
        return Accuracy(QUICK_RECALL, QUICK_DISTANCE_RATIO)
    return Accuracy(recall or RECALL, inf)


def least_effort(distances_at: Callable[[float], np.ndarray], exact: np.ndarray, target: Accuracy) -> Effort:
    """Find the least reach that meets `target`, by bisection. Both arrays hold the sample's distances.

    A tie counts as found. Exact duplicates are always found, so they do not count towards the target.
    """
    best, hard, true_mean = Effort(exact.shape[1]), exact[:, -1] > 0, exact.mean(dtype=float)
    too_short, reach = 0.0, FIRST_REACH
    while target.recall < 1 and LEAST_REACH < reach < LONGEST_REACH and best.reach > PRECISION * too_short:
        distances = distances_at(reach)
        recalls = np.mean(distances <= exact[:, -1:], axis=1)
        excess = (distances - exact).mean(axis=1, dtype=float) / (true_mean or 1)
        enough = not hard.any() or 1 - _upper_bound(1 - recalls[hard]) >= target.recall
        if enough and 1 + _upper_bound(excess) <= target.distance_ratio:
            best = Effort(best.k, reach, Accuracy(float(recalls.mean()), float(1 + excess.mean())))
        else:
            too_short = reach
        reach = 2 * reach if best.reach == inf else sqrt(best.reach * too_short) or reach / 2
    return best


def _upper_bound(values: np.ndarray) -> float:
    return values.mean() + STANDARD_ERRORS * values.std() / sqrt(len(values))
