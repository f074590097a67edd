"""The fit, against a general optimiser on scipy's likelihood, with a coefficient for each donor."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import f, nbinom

from scdimred.differential.moderation import moderated
from scdimred.differential.negative_binomial import deviances, fit, residuals_of

N_DONORS = 9


def reference_fit(counts, sizes, design, dispersion):
    """Return the coefficients, the log likelihood and the variance of the last coefficient."""

    def means(coefficients):
        return sizes * np.exp(design @ coefficients)

    def loss(coefficients):
        return -nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * means(coefficients))).sum()

    start = np.linalg.lstsq(design, np.log(counts / sizes))[0]
    best = minimize(loss, start, jac="3-point")
    weights = 1 / (1 / means(best.x) + dispersion)
    return best.x, -best.fun, np.linalg.inv(design.T * weights @ design)[-1, -1]


@pytest.mark.parametrize("paired", [False, True])
def test_the_fit_is_that_of_the_full_model(paired):
    rng = np.random.default_rng(0)
    sizes, dispersions = rng.lognormal(0, 1, (1 + paired, N_DONORS)), np.array([0.001, 0.1, 2.0, 0.3])
    covariate = rng.normal(size=N_DONORS)
    counts = 1.0 + rng.poisson(sizes[:, None] * rng.lognormal(2, 1.5, (1 + paired, 4, N_DONORS)))
    counts[-1, 3, -1] = 10**5  # far from any first guess
    if paired:
        design = np.column_stack([covariate, np.ones(N_DONORS)])
        whole = np.block([[np.eye(N_DONORS), 0 * design], [np.eye(N_DONORS), design]])
    else:
        design = whole = np.column_stack([np.ones(N_DONORS), covariate, np.arange(N_DONORS) > 3])

    full, null = (fit(counts, sizes, columns, dispersions) for columns in (design, design[:, :-1]))
    gains = (deviances(counts, null.means, dispersions) - deviances(counts, full.means, dispersions)).sum(axis=1)
    variances = residuals_of(counts, full.means, design, dispersions).influence.sum(axis=1)
    for gene, dispersion in enumerate(dispersions):
        data = counts[:, gene].ravel(), sizes.ravel()
        coefficients, likelihood, variance = reference_fit(*data, whole, dispersion)
        assert full.coefficients[gene, -2:] == pytest.approx(coefficients[-2:], abs=2e-3)
        assert variances[gene] == pytest.approx(variance, rel=2e-3)
        null_likelihood = reference_fit(*data, whole[:, :-1], dispersion)[1]
        assert gains[gene] == pytest.approx(2 * (likelihood - null_likelihood), abs=1e-3)


def test_moderation_finds_the_prior_and_spares_an_outlier():
    variances = np.append(2 * f.rvs(6, 5, size=20_000, random_state=0), 10**6)
    freedom = np.full(len(variances), 6.0)
    shrunk, gained = moderated(variances, freedom, np.arange(len(variances)))
    assert np.median(gained) == pytest.approx(5, rel=0.15)
    assert np.median(shrunk / ((6 * variances + 5 * 2) / 11)) == pytest.approx(1, abs=0.05)
    assert shrunk[-1] > 0.99 * 10**6
