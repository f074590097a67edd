"""The model that a panel is chosen under: each class's mean and variance, and one covariance within classes."""

from dataclasses import dataclass, replace

import numpy as np

from ...engine.threads import spans
from ...errors import InputError
from ...stats.moments import Moments
from .sample import TILE_ROWS, Sample, row_moments

DONOR_PENALTY = 3  # the variance between donors is counted this many times more
FULL_DONOR = 10  # cells of a class, from which a donor has a full vote


@dataclass(frozen=True)
class ClassProfiles:
    """Classes × candidates, with each gene centred and scaled to variance 1 within the average class."""

    means: np.ndarray
    variances: np.ndarray
    covariance: np.ndarray


def class_profiles(sample: Sample, exact: Moments | None = None) -> ClassProfiles:
    """Return the profiles of the sample's classes, which all weigh the same.

    `exact` gives the moments of all the cells of each class, which then take the place of the sample's.
    """
    sampled = sample.class_moments()
    classes = exact or sampled
    means = classes.mean - classes.mean.mean(axis=0)
    overall = (classes.scatter / classes.n + means**2).mean(axis=0)
    # One imagined cell of the overall variance keeps a class of a few like cells from seeming free of noise.
    variances = (classes.scatter + np.where(overall > 0, overall, 1)) / classes.n
    if sample.donors is not None:
        variances += DONOR_PENALTY * _between_donors(sample, sample.donors, sampled)
    unit = np.sqrt(variances.mean(axis=0))

    lines = np.searchsorted(sample.classes, sample.labels)
    weights = (len(sample.classes) * sampled.n) ** -0.5
    covariance = np.zeros((len(unit), len(unit)), np.float32)
    for tile in spans(len(lines), TILE_ROWS):
        residuals = sample.values[sample.rows[tile]].toarray()
        residuals -= sampled.mean.astype(residuals.dtype)[lines[tile]]
        residuals = residuals.astype(np.float32, copy=False)
        residuals *= (weights / unit).astype(np.float32)[lines[tile]]
        covariance += residuals.T @ residuals
    # The sample's variances may exceed the exact ones, and only a diagonal that is raised keeps this a covariance.
    shrink = np.maximum(covariance.diagonal(), 1) ** -0.5
    covariance *= shrink * shrink[:, None]
    np.fill_diagonal(covariance, 1)
    return ClassProfiles((means / unit).astype(np.float32), (variances / unit**2).astype(np.float32), covariance)


def _between_donors(sample: Sample, donors: np.ndarray, classes: Moments) -> np.ndarray:
    """Return the variance of the donors' means in each class, beyond what their few cells explain."""
    between = np.zeros_like(classes.mean)
    for line, members in enumerate(sample.members):
        variance, votes = classes.scatter[line] / len(members), 0
        for donor in np.unique(donors[members]):
            rows = sample.rows[members[donors[members] == donor]]
            gap, vote = row_moments(sample.values, rows).mean - classes.mean[line], min(len(rows), FULL_DONOR)
            between[line] += vote * (gap**2 - variance / len(rows))
            votes += vote
        between[line] /= votes
    return np.maximum(between, 0)


def thinned(sample: Sample, whole: Sample, capture: float, log_base: float | None, seed: int) -> Sample:
    """Return the sample as an assay would see it that captures this share of the counts.

    `whole` is the same cells with all their genes. A cell's smallest value there is taken to be one count.
    """
    smallest = np.ones(len(whole.rows))
    for number, row in enumerate(whole.rows):
        values = whole.values.data[whole.values.indptr[row] : whole.values.indptr[row + 1]]
        if (values < 0).any():
            raise InputError("capture= needs counts or their logarithms, and these values are negative. Leave it out.")
        smallest[number] = values[values > 0].min(initial=np.inf)
    scale = np.log(log_base or np.e)
    amounts = sample.values.data
    if log_base:
        amounts, smallest = np.expm1(amounts * scale), np.expm1(smallest * scale)
    one_count = np.repeat(np.where(np.isfinite(smallest), smallest, 1), np.diff(sample.values.indptr))
    counts = np.random.default_rng(seed).binomial(np.rint(amounts / one_count).astype(np.int64), capture)
    amounts = counts * one_count / capture
    values = sample.values.copy()
    values.data[:] = np.log1p(amounts) / scale if log_base else amounts
    return replace(sample, values=values)
