"""The model that a panel is chosen under: each class's mean and variance, and one covariance within classes."""

from dataclasses import dataclass

import numpy as np

from ...engine.threads import spans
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


def class_profiles(cells: Sample, with_copies: Sample, exact_means: np.ndarray | None) -> ClassProfiles:
    """Return the profiles of the classes, which all weigh the same.

    `with_copies` is `cells` and any thinned copies of them. `exact_means` are those of all the cells of each class,
    and take the sample's error out of its means.
    """
    plain = cells.class_moments()
    sample, sampled = with_copies, plain if with_copies is cells else with_copies.class_moments()
    means = sampled.mean if exact_means is None else sampled.mean + (exact_means - plain.mean)
    means, variances = means - means.mean(axis=0), sampled.scatter / sampled.n
    overall = (variances + means**2).mean(axis=0)
    # One imagined cell of the overall variance keeps a class of a few like cells from seeming free of noise.
    variances += np.where(overall > 0, overall, 1) / plain.n
    if cells.donors is not None:
        variances += DONOR_PENALTY * _between_donors(cells, cells.donors, plain)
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
