"""What genes can learn from each other about their variances (Smyth 2004; Phipson et al. 2016)."""

from collections.abc import Callable

import numpy as np
from scipy.special import fdtrc, fdtri

MOST_BINS, GENES_A_BIN = 20, 100
PRIOR_FREEDOMS = np.geomspace(12, 0.5, 40)  # that the prior may have; two or three donors cannot show that it has more
UPPER_QUANTILE = 0.9


def trend(
    levels: np.ndarray, values: np.ndarray, average: Callable[[np.ndarray], float], at: np.ndarray | None = None
) -> np.ndarray:
    """Average the values in bins of genes of similar level, and interpolate at each gene, or at other levels."""
    bins = np.array_split(np.argsort(levels, kind="stable"), np.clip(len(levels) // GENES_A_BIN, 1, MOST_BINS))
    centers = [levels[genes[len(genes) // 2]] for genes in bins]
    return np.interp(levels if at is None else at, centers, [average(values[genes]) for genes in bins])


def moderated(variances: np.ndarray, freedom: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink variances towards their trend. Return them, and the degrees of freedom that each has gained.

    The prior is fitted to two quantiles, which outliers do not move. A gene whose variance is too large for that
    prior keeps its own.
    """
    typical, usual_freedom = np.maximum(trend(levels, variances, np.median), 1e-12), np.median(freedom)
    spreads = fdtri(usual_freedom, PRIOR_FREEDOMS, UPPER_QUANTILE) / fdtri(usual_freedom, PRIOR_FREEDOMS, 0.5)
    prior_freedom = np.interp(np.quantile(variances / typical, UPPER_QUANTILE), spreads, PRIOR_FREEDOMS)
    prior_freedom = min(prior_freedom, len(variances) / 2)  # a few cell types say little about each other
    prior = typical / fdtri(usual_freedom, prior_freedom, 0.5)

    tails = fdtrc(freedom, prior_freedom, variances / prior)
    order, gained = np.argsort(tails, kind="stable"), np.empty(len(tails))
    observed_tails = (np.arange(len(tails)) + 0.5) / len(tails)
    gained[order] = prior_freedom * np.maximum.accumulate(np.minimum(tails[order] / observed_tails, 1))
    return (freedom * variances + gained * prior) / (freedom + gained), gained
