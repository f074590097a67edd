"""A test of whether a barcode's counts could all have been drawn from the ambient RNA (Lun et al. 2019).

emptyDrops simulates the distribution of its statistic. This one has moments in closed form, so nothing is simulated.
With x a gene's count and μ its expectation, it is Σ ((x − μ)² − x) / (μ + 1): Pearson's statistic less its sampling
noise, and damped so that single counts of rare genes weigh little.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc

from ..engine.jit import kernel
from ..matrix.matrix import Matrix

GRID = 48  # totals at which the moments are computed, to be interpolated
CALIBRATION_BARCODES, CALIBRATION_TOTAL = 200, 20  # fewer empty droplets, or smaller ones, are taken to be ideal
UPPER_QUANTILE, UPPER_Z = 0.9, 1.2816


class Null(NamedTuple):
    """The statistic's distribution among ideal empty droplets, as `departures` sums it."""

    mean: np.ndarray
    std: np.ndarray
    skew: np.ndarray


@kernel(fast=True)
def _departures(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, profiles: np.ndarray, codes: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        genes, counts = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        profile, total, statistic = profiles[codes[row]], counts.sum(), 0.0
        for entry in range(len(genes)):
            expected = total * np.float64(profile[genes[entry]])
            statistic += counts[entry] * (counts[entry] - 1 - 2 * expected) / (expected + 1)
        out[row] = statistic


def departures(profiles: np.ndarray, partition: Matrix, codes: np.ndarray) -> tuple[None, np.ndarray]:
    """Return each barcode's statistic against its sample's profile, less the terms that only its total decides."""
    found = np.empty(partition.shape[0])
    for rows, block in partition.blocks():
        _departures(*block, profiles, codes[rows].astype(np.int32), found[rows])
    return None, found


def _null(profile: np.ndarray, pooled: float, totals: np.ndarray) -> Null:
    """Sum the Poisson cumulants of each gene's term.

    Fixing the total lowers the mean a little. The error of a profile from only `pooled` counts raises it.
    """
    shares, n_genes = np.unique(profile[profile > 0].astype(np.float64), return_counts=True)
    grid = np.geomspace(totals.min(), totals.max() + 1, GRID)
    mu = grid[:, None] * shares
    offset = (mu**2 / (mu + 1)) @ n_genes
    bias = np.interp(totals, grid, grid / pooled * (grid - offset))
    std = np.sqrt((2 * mu**2 / (mu + 1) ** 2) @ n_genes)
    skew = ((8 * mu**3 + 4 * mu**2) / (mu + 1) ** 3) @ n_genes / std**3
    offset, std, skew = (np.exp(np.interp(np.log(totals), np.log(grid), np.log(each))) for each in (offset, std, skew))
    return Null(bias - offset * (1 + 1 / totals), std * (1 + totals / pooled), skew)


def _excess(z: np.ndarray, skew: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of `z` from its quantiles, which a few cells do not move."""
    middle, upper = np.quantile(z, [0.5, UPPER_QUANTILE])
    shift = np.median(skew) / 6  # of the median below the mean, by the Cornish-Fisher expansion
    spread = max((upper - middle) / (UPPER_Z + shift * UPPER_Z**2), 1)
    return middle + spread * shift, spread


def _growth(z: np.ndarray, skew: np.ndarray, totals: np.ndarray, excess: float) -> float:
    """Return the share of the excess that is proportional to the total, erring high by one standard error."""
    halves = np.array_split(np.argsort(totals, kind="stable"), 2)
    (low, spread), (high, _) = (_excess(z[half], skew[half]) for half in halves)
    if_proportional = excess * (np.median(totals[halves[1]]) - np.median(totals[halves[0]])) / np.median(totals)
    rise = high - low + 2.5 * spread / np.sqrt(len(z))
    return max(rise / if_proportional, 0) if if_proportional > max(rise, 0) else 1


def ambient_test(
    statistics: np.ndarray, totals: np.ndarray, profile: np.ndarray, pooled: float, empty: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each barcode's p-value, and by how many standard deviations the `empty` ones exceed ideal droplets.

    Real empty droplets vary more than ideal ones. Part of their excess is the same at any total, as when molecules
    are counted twice, and part grows with the total, as when droplets differ. Both parts are measured and allowed for.
    """
    null = _null(profile, pooled, totals)
    z, excess = (statistics - null.mean) / null.std, 0.0
    if empty.sum() >= CALIBRATION_BARCODES and (typical := np.median(totals[empty])) >= CALIBRATION_TOTAL:
        excess, spread = _excess(z[empty], null.skew[empty])
        factor = 1 + _growth(z[empty], null.skew[empty], totals[empty], excess) * np.maximum(totals / typical - 1, 0)
        z = (z - max(excess, 0) * factor) / np.sqrt(1 + (spread**2 - 1) * factor)
    shape = 4 / null.skew**2  # of the gamma distribution with that skew
    return gammaincc(shape, np.maximum(shape + z * np.sqrt(shape), 0)), float(excess)
