"""The model that a panel is chosen under: each class's mean and variance, and one covariance within classes."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from ...engine.threads import spans
from ...stats.moments import Moments
from ...stats.pooling import pooled
from .sample import TILE_ROWS, CellSample, dense_rows, row_moments, stacked

DONOR_PENALTY = 3  # the variance between donors is counted this many times more
MOST_CORRELATED = 12_000  # cells, which cost the square of the candidates each
FULL_DONOR = 10  # cells of a class, from which a donor has a full vote


@dataclass(frozen=True)
class ClassProfiles:
    """Classes × candidates, with each gene centred and scaled to variance 1 within the average class."""

    means: np.ndarray
    variances: np.ndarray
    covariance: np.ndarray


def class_profiles(copies: list[CellSample], exact_means: np.ndarray | None) -> ClassProfiles:
    """Return the profiles of the classes, which all weigh the same.

    `copies` is the sample, and then the same cells with fewer counts, if any. `exact_means` are from many more cells
    of each class, and take the sample's error out of its means.
    """
    cells, by_copy = copies[0], [each.class_moments() for each in copies]
    plain, sampled = by_copy[0], pooled(stacked(by_copy))
    means = sampled.mean if exact_means is None else sampled.mean + np.nan_to_num(exact_means - plain.mean)
    means, variances = means - means.mean(axis=0), sampled.scatter / sampled.n
    overall = (variances + means**2).mean(axis=0)
    # One imagined cell of the overall variance keeps a class of a few like cells from seeming free of noise.
    variances += np.where(overall > 0, overall, 1) / plain.n
    if cells.donors is not None:
        variances += DONOR_PENALTY * _between_donors(cells, cells.donors, plain)
    unit = np.sqrt(variances.mean(axis=0))

    covariance = _correlations(copies, sampled.mean)
    shared = (np.sqrt((sampled.scatter / sampled.n).mean(axis=0)) / unit).astype(np.float32)
    covariance *= shared  # what was added to the variances is each gene's own
    covariance *= shared[:, None]
    np.fill_diagonal(covariance, 1)
    return ClassProfiles((means / unit).astype(np.float32), (variances / unit**2).astype(np.float32), covariance)


def _correlations(copies: list[CellSample], class_means: np.ndarray) -> np.ndarray:
    """Return the correlations between the genes within the average class."""
    cells, genes = copies[0], np.arange(class_means.shape[1])
    step = -(-len(copies) * len(cells.rows) // MOST_CORRELATED)
    products, means = np.zeros((len(genes), len(genes)), np.float32), class_means.astype(cells.values.dtype)
    chosen = np.concatenate([members[::step] for members in cells.members])
    lines = np.searchsorted(cells.classes, cells.labels[chosen])
    weights = np.bincount(lines).astype(np.float32) ** -0.5
    for copy, tile in product(copies, spans(len(chosen), TILE_ROWS)):
        residuals = means[lines[tile]]
        np.subtract(dense_rows(copy.values, copy.rows[chosen[tile]], genes), residuals, out=residuals)
        residuals = residuals.astype(np.float32, copy=False)
        residuals *= weights[lines[tile], None]
        products += residuals.T @ residuals
        del residuals
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    products /= lengths
    products /= lengths[:, None]
    return products


def _between_donors(sample: CellSample, donors: np.ndarray, classes: Moments) -> np.ndarray:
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
