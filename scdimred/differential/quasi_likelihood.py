"""The quasi-likelihood test of a condition (Lund et al. 2012), for genes and for cell types alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from ..engine.threads import spans, thread_map
from .design import Comparison, Stratum
from .moderation import moderated, trend
from .negative_binomial import Residuals, deviances, fit, residuals_of

PRIOR_COUNT = 0.125  # added to a sample of average size, so that a condition without counts has a finite fold change
PRIOR_TOTAL = 2  # at most, over all samples, or it would shrink the fold changes of many small ones
FIRST_DISPERSION, DISPERSION_LIMITS = 0.05, (1e-4, 4.0)
DISPERSION_GENES, DISPERSION_ROUNDS = 1000, 2
CHUNK_ENTRIES = 2**15  # genes × samples that one task fits; its arrays stay in the processor's cache


class Effects(NamedTuple):
    """The effect of the condition on each gene."""

    log2fc: np.ndarray
    standard_error: np.ndarray  # of log2fc
    statistic: np.ndarray  # follows Student's t if there is no effect
    freedom: np.ndarray

    @property
    def pvalue(self) -> np.ndarray:
        return 2 * stdtr(self.freedom, -np.abs(self.statistic))


def _in_chunks(function: Callable[[np.ndarray], np.ndarray], genes: np.ndarray, stratum: Stratum) -> np.ndarray:
    """Call a function on a few genes at a time, and join its results along their last axis."""
    chunks = [genes[part] for part in spans(len(genes), max(CHUNK_ENTRIES // stratum.samples.size, 1))]
    return np.hstack(thread_map(function, chunks, task_bytes=8 * CHUNK_ENTRIES * (20 + 3 * stratum.design.shape[1])))


def _padded(counts: np.ndarray, sizes: np.ndarray, stratum: Stratum) -> np.ndarray:
    """Return the stratum's counts as `fit` takes them, with the prior count shared out by size."""
    padded = counts + min(PRIOR_COUNT, PRIOR_TOTAL / len(sizes)) * sizes / sizes.mean()
    return np.array([padded.take(samples, axis=1) for samples in stratum.samples])


def _winsorized_mean(values: np.ndarray) -> float:
    return np.minimum(values, np.quantile(values, 0.95)).mean()


def _dispersions(counts: np.ndarray, sizes: np.ndarray, stratum: Stratum, levels: np.ndarray) -> np.ndarray:
    """Return the trend of the dispersion with the level of expression, by moments, from a sample of the genes."""

    def estimate(genes: np.ndarray) -> np.ndarray:
        own, dispersion = _padded(counts[genes], sizes, stratum), dispersions[genes]
        means = fit(own, sizes[stratum.samples], stratum.design, dispersion).means
        squares, expected, weights, _ = residuals_of(own, means, stratum.design, dispersion)
        excess = (weights * (squares - expected)).sum(axis=1)
        return dispersion + excess / (len(own) * (weights**2 * expected).sum(axis=1))

    sampled = np.argsort(levels, kind="stable")[:: max(len(levels) // DISPERSION_GENES, 1)]
    dispersions = np.full(len(levels), FIRST_DISPERSION)
    for _ in range(DISPERSION_ROUNDS):
        estimates = _in_chunks(estimate, sampled, stratum)
        dispersions = trend(levels[sampled], estimates, _winsorized_mean, at=levels).clip(*DISPERSION_LIMITS)
    return dispersions


def _weighted_scale(squares: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the residual variance over that of the model, and two counts of its degrees of freedom.

    The first follows from the weights. The second is lower where a few donors make most of the variance.
    """
    terms, expected = weights * squares + 1e-100, np.vecdot(weights, expected)
    total = terms.sum(axis=1)
    freedom = expected * weights.sum(axis=1) / np.vecdot(weights, weights)
    return np.array([total / expected, freedom, np.minimum(freedom, 3 * total**2 / np.vecdot(terms, terms))])


def _scale(residuals: Residuals, deviance: np.ndarray) -> np.ndarray:
    """Return, for each gene, the largest of three estimates by `_weighted_scale`.

    The usual one pools all deviances. The other two weigh each donor by its influence on the fold change, as a sandwich
    estimate does, so they notice a small side that varies more. Pearson's residuals notice a donor far above the rest.
    """
    ways = (deviance, residuals.weights), (deviance, residuals.influence), (residuals.squares, residuals.influence)
    estimates = np.array([_weighted_scale(squares, residuals.expected, weights) for squares, weights in ways])
    return np.choose(estimates[:, 0].argmax(axis=0), estimates)


def _stratum_effects(counts: np.ndarray, sizes: np.ndarray, stratum: Stratum) -> Effects:
    def fitted(genes: np.ndarray) -> np.ndarray:
        own, dispersion = _padded(counts[genes], sizes, stratum), dispersions[genes]
        full = fit(own, sizes[stratum.samples], stratum.design, dispersion)
        null = fit(own, sizes[stratum.samples], stratum.design[:, :-1], dispersion, full.coefficients[:, :-1])
        deviance = deviances(own, full.means, dispersion)
        gain = np.maximum((deviances(own, null.means, dispersion) - deviance).sum(axis=1), 0)
        residuals = residuals_of(own, full.means, stratum.design, dispersion)
        unscaled = residuals.influence.sum(axis=1)
        poisson = 1 - len(own) * dispersion * np.vecdot(residuals.influence, residuals.weights) / unscaled
        return np.array([full.coefficients[:, -1], gain, unscaled, poisson, *_scale(residuals, deviance)])

    levels = np.log1p(counts.sum(axis=1, dtype=np.float64))
    dispersions = _dispersions(counts, sizes, stratum, levels)
    found = _in_chunks(fitted, np.arange(len(counts)), stratum)
    change, gain, unscaled, poisson, scale, freedom, safe_freedom = found
    scale, gained = moderated(scale, freedom, levels)
    scale = np.maximum(scale, poisson)  # counts vary at least as much as sampling makes them
    statistic = np.sign(change) * np.sqrt(gain / scale)
    return Effects(change / np.log(2), np.sqrt(scale * unscaled) / np.log(2), statistic, safe_freedom + gained)


def condition_effects(counts: np.ndarray, sizes: np.ndarray, comparison: Comparison) -> Effects:
    """Test each row of `counts`, whose columns are the samples of the comparison and have these relative sizes.

    Paired and unpaired donors are fitted apart, and their estimates averaged by precision. Meier's (1953) correction
    allows for the error in those weights, and changes nothing where there is one stratum.
    """
    strata = [_stratum_effects(counts, sizes, stratum) for stratum in comparison.strata]
    log2fc, error, statistic, freedom = np.array(strata).transpose(1, 0, 2)
    precision = (error**-2).sum(axis=0)
    shares = error**-2 / precision
    inflation = 1 + 4 * (shares * (1 - shares) / freedom).sum(axis=0)
    return Effects(
        (shares * log2fc).sum(axis=0),
        np.sqrt(inflation / precision),
        (np.sqrt(shares / inflation) * statistic).sum(axis=0),
        1 / (shares**2 / freedom).sum(axis=0),
    )
