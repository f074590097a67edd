"""Negative binomial regression of many genes at once, with a log link and known dispersions.

Counts are samples of a donor (one or two) × genes × donors. Where each donor has two samples, the donor's own level
has a closed form, so pairing adds no coefficient and the cost stays linear in the number of donors.
"""

from typing import NamedTuple

import numpy as np

MAX_STEPS = 50
TOLERANCE = 1e-7  # of the deviance that another step would gain


class Fit(NamedTuple):
    coefficients: np.ndarray  # genes × coefficients
    means: np.ndarray  # in the shape of the counts


def _means(counts: np.ndarray, sizes: np.ndarray, effects: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Return the expected counts. For pairs, each donor's level is the root of its quadratic score equation."""
    if len(counts) == 1:
        return (sizes[0] * np.exp(effects))[None]
    ratio, total = sizes[1] / sizes[0] * np.exp(effects), counts[0] + counts[1]
    linear = 1 + ratio - dispersion * (counts[0] * ratio + counts[1])
    level = 2 * total / (linear + np.sqrt(linear**2 + 8 * dispersion * ratio * total))
    return np.array([level, level * ratio])


def _by_donor(weights: np.ndarray) -> np.ndarray:
    """Return each donor's weight. That of a pair is the weight of the difference between its samples."""
    return weights[0] if len(weights) == 1 else weights[0] * weights[1] / (weights[0] + weights[1])


def _information(weights: np.ndarray, design: np.ndarray) -> np.ndarray:
    return (weights[:, None, :] * design.T) @ design


def fit(
    counts: np.ndarray, sizes: np.ndarray, design: np.ndarray, dispersion: np.ndarray, start: np.ndarray | None = None
) -> Fit:
    """Maximise the likelihood by Newton's method. The counts must be positive, so that the maximum is finite."""
    design, dispersion = np.asfortranarray(design), dispersion[:, None]
    if start is None:
        rates = counts.sum(axis=2) / sizes.sum(axis=1)[:, None]
        level = rates[0] if len(counts) == 1 else rates[1] / rates[0]
        start = np.outer(np.log(level), np.linalg.lstsq(design, np.ones(len(design)))[0])
    coefficients, active = start.copy(), np.arange(counts.shape[1])
    means = current = _means(counts, sizes, coefficients @ design.T, dispersion)
    for _ in range(MAX_STEPS if design.shape[1] else 0):
        damping = 1 / (1 + dispersion * current)
        score = ((counts[-1] - current[-1]) * damping[-1]) @ design
        curvature = _information(_by_donor(current * (1 + dispersion * counts) * damping**2), design)
        step = np.linalg.solve(curvature, score[..., None])[..., 0]
        moving = (score * step).sum(axis=1) > TOLERANCE
        if not moving.all():
            active, step, counts, dispersion = active[moving], step[moving], counts[:, moving], dispersion[moving]
        if not len(active):
            break
        # Shortened like this, a step cannot overshoot, so no line search is needed.
        reach = np.abs(step @ design.T).max(axis=1, keepdims=True)
        coefficients[active] += step * np.log1p(reach) / reach
        means[:, active] = current = _means(counts, sizes, coefficients[active] @ design.T, dispersion)
    return Fit(coefficients, means)


def deviances(counts: np.ndarray, means: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Return genes × donors: twice the log likelihood that the means lose against the counts themselves."""
    shape = 1 / dispersion[:, None]
    terms = counts * np.log(counts / means) - (counts + shape) * np.log((counts + shape) / (means + shape))
    return np.maximum(2 * terms.sum(axis=0), 0)


class Residuals(NamedTuple):
    """How a fit misses the counts. Each field is genes × donors."""

    squares: np.ndarray  # of the Pearson residuals
    expected: np.ndarray  # what the squares average if the dispersion is right: one less the leverage
    weights: np.ndarray
    influence: np.ndarray  # each donor's part in the variance of the last coefficient


def residuals_of(counts: np.ndarray, means: np.ndarray, design: np.ndarray, dispersion: np.ndarray) -> Residuals:
    design = np.asfortranarray(design)
    weights = _by_donor(means / (1 + dispersion[:, None] * means))
    ratios = counts / means
    misses = ratios[-1] - (1 if len(counts) == 1 else ratios[0])
    pulls = np.linalg.inv(_information(weights, design)) @ design.T
    leverage = weights * np.einsum("gcd,cd->gd", pulls, design.T)
    return Residuals(weights * misses**2, np.maximum(1 - leverage, 1e-9), weights, weights * pulls[:, -1] ** 2)
