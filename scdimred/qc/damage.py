"""Finding dying and broken cells, which have both a high mitochondrial share and little other RNA.

A healthy type can have either mark, and its cells overlap with damaged ones. So a cell with a high share is judged by
the population that it most likely belongs to, not by its own counts alone.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ..engine.threads import spans

SMALLEST_SAMPLE_JUDGED = 50
BULK_TOTAL = 5e6  # a median total from which the rows are taken for bulk samples, whose depth says nothing of damage
MADS = 2.5  # of the mitochondrial share, on the logit scale
LOWEST_LIMIT, HIGHEST_LIMIT = 0.15, 0.35
NEGLIGIBLE = 0.01  # smaller shares count as this, so that their noise does not widen the limit
STANDARD_ERRORS = 2  # by which a share must pass the limit, as that of a small cell is noisy
DAMAGED_SIZE = 0.5  # a damaged population has under this share of the other cells' non-mitochondrial counts
SIZES = np.log(DAMAGED_SIZE) + 0.2 * (np.arange(-12, 12) + 0.5)  # the populations' possible sizes, as log ratios
SHARES, SHARE_SPREAD = np.arange(-2, 3.1, 0.5), 0.4  # their possible shares and the spread within each, as logits
SIZE_SPREADS = 0.2, 0.6  # the least and most spread of log sizes within a population
FITTED_CELLS, ITERATIONS = 2000, 40
FEWEST_SAMPLES, OUTLIER_FOLD, OUTLIER_MADS = 3, 2, 3


class Damage(NamedTuple):
    """The verdict on one sample."""

    damaged: np.ndarray
    share_limit: float  # above which a cell may be damaged
    count_limit: float  # on the non-mitochondrial counts of a population


def _spread(values: np.ndarray) -> float:
    """Return the median absolute deviation, scaled to a normal distribution's standard deviation."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def _likelihoods(values: np.ndarray, grid: np.ndarray, spread: float) -> np.ndarray:
    return np.exp(-(((values.clip(grid[0], grid[-1])[:, None] - grid) / spread) ** 2) / 2)


def _in_small_population(shares: np.ndarray, sizes: np.ndarray, size_spread: float) -> np.ndarray:
    """Fit a mixture of populations on a grid of share and size by EM, and return which cells are of the small ones."""

    def likelihoods(cells: slice) -> tuple[np.ndarray, np.ndarray]:
        return _likelihoods(logit(shares[cells]), SHARES, SHARE_SPREAD), _likelihoods(sizes[cells], SIZES, size_spread)

    by_share, by_size = likelihoods(slice(None, None, 1 + len(shares) // FITTED_CELLS))
    weights = np.ones((len(SHARES), len(SIZES)))
    for _ in range(ITERATIONS):
        weights *= by_share.T @ (by_size / np.vecdot(by_share @ weights, by_size)[:, None]) / len(by_size)
    votes = weights * np.sign(np.log(DAMAGED_SIZE) - SIZES)
    pieces = map(likelihoods, spans(len(shares), FITTED_CELLS))
    return np.concatenate([np.vecdot(by_share @ votes, by_size) > 0 for by_share, by_size in pieces])


def row_noun(n_rows: int, totals: np.ndarray | None = None) -> str:
    """Return what to call the rows of a matrix: bulk samples are known by their depth, and few rows may be either."""
    if totals is not None and len(totals) and np.median(totals) >= BULK_TOTAL:
        return "samples"
    return "cells or samples" if n_rows < SMALLEST_SAMPLE_JUDGED else "cells"


def find_damage(totals: np.ndarray, mitochondrial: np.ndarray) -> Damage | None:
    """Judge the cells of one sample by their total and mitochondrial counts. None if they are too few, or are bulk."""
    damaged, counted = np.zeros(len(totals), bool), np.flatnonzero(totals > 0)
    if len(counted) < SMALLEST_SAMPLE_JUDGED or np.median(totals := totals[counted].astype(np.float64)) >= BULK_TOTAL:
        return None
    shares = np.minimum(mitochondrial[counted] / totals, 1)
    logits = logit(shares.clip(NEGLIGIBLE, 1 - NEGLIGIBLE))
    highest = max(HIGHEST_LIMIT, np.median(shares) + LOWEST_LIMIT)  # many damaged cells widen the spread
    limit = float(np.clip(expit(np.median(logits) + MADS * _spread(logits)), LOWEST_LIMIT, highest))
    suspect = shares > limit + STANDARD_ERRORS * np.sqrt(limit * (1 - limit) / totals)
    sizes = np.log1p(totals * (1 - shares))
    usual = np.median(sizes[~suspect])
    if suspect.any():
        spread = float(np.clip(_spread(sizes[~suspect]), *SIZE_SPREADS))
        damaged[counted[suspect]] = _in_small_population(shares[suspect], sizes[suspect] - usual, spread)
    return Damage(damaged, limit, float(DAMAGED_SIZE * np.exp(usual)))


def outliers(values: np.ndarray) -> np.ndarray:
    """Return which samples' values are at least twice the median, and three deviations above it on a log scale."""
    if len(values) < FEWEST_SAMPLES:
        return np.zeros(len(values), bool)
    logs = np.log(values)
    return logs - np.median(logs) > max(OUTLIER_MADS * _spread(logs), np.log(OUTLIER_FOLD))
