"""Two-sided p-values of Student's t, several times faster than scipy's where there are many degrees of freedom.

With y = log(1 + t² / f) and T = f / 2 − 1/4, the p-value is in proportion to the integral, from y upward, of
exp(−Tv) · v^−½ · (sinh(v/2) / (v/2))^−½. The last factor is a series in v². Its terms integrate to incomplete gamma
functions, which follow from erfc by a recurrence.
"""

import math

import numpy as np
from scipy.special import stdtr

from ..engine.jit import kernel

N_TERMS, FEWEST_DEGREES, LARGEST_Y = 8, 30, 0.5  # within these limits the terms left out are below rounding


def _series() -> np.ndarray:
    """Return the coefficients of (sinh(v/2) / (v/2))^−½ in v², by the recurrence for a power of a series."""
    base, terms = [1 / (math.factorial(2 * k + 1) * 4**k) for k in range(N_TERMS)], [1.0]
    for n in range(1, N_TERMS):
        terms.append(sum((k / 2 - n) * base[k] * terms[n - k] for k in range(1, n + 1)) / n)
    return np.array(terms)


@kernel
def _expand(scores: np.ndarray, freedom: np.ndarray, series: np.ndarray, pvals: np.ndarray) -> None:
    """Fill `pvals`, with NaN where the expansion does not hold."""
    for gene in range(len(pvals)):
        y, scale = math.log1p(scores[gene] ** 2 / freedom[gene]), freedom[gene] / 2 - 0.25
        if not (freedom[gene] >= FEWEST_DEGREES and y <= LARGEST_Y):
            pvals[gene] = np.nan
            continue
        # For s = ½, 1½ and so on, these are Γ(s, Ty) and Γ(s), over √π · T^(s − ½).
        tail, whole, step = math.erfc(math.sqrt(scale * y)), 1.0, 1 / scale
        edge, above, total = math.sqrt(scale * y / math.pi) * math.exp(-scale * y) * step, tail, whole
        for term in range(1, N_TERMS):
            first, second = (2 * term - 1.5) * step, (2 * term - 0.5) * step
            tail, whole = first * second * tail + edge * (second + y), first * second * whole
            edge, above, total = edge * y * y, above + series[term] * tail, total + series[term] * whole
        pvals[gene] = min(above / total, 1.0)


SERIES = _series()


def student_pvalues(scores: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    _expand(scores, freedom, SERIES, pvals := np.empty(len(scores)))
    left = np.flatnonzero(np.isnan(pvals))
    pvals[left] = 2 * stdtr(freedom[left], -np.abs(scores[left]))
    return pvals
