"""Choosing a sketch: a stratified subsample of points that keeps rare populations."""

import numpy as np

from ..clustering.kmeans import fit_kmeans, nearest_centers
from ..engine.threads import thread_map
from .points import Points

CENTERS, DIRECTIONS = 256, 128
TRAINING_POINTS = 2**15
TRAINING_PASSES = 10
MISFIT_SHARE = 0.02
QUOTA = 100  # points kept of a distinct stratum: enough to be each other's neighbours
QUOTA_SHARE = 0.2  # of the sketch, at most: quotas also favour noisy points, which blur the common types
LONE_POINTS = 8  # a stratum of this size counts as half as distinct


def choose_sketch(points: Points, size: int, seed: int = 0) -> np.ndarray:
    """Return the sorted rows of about `size` points: the same share of every stratum, more of small, distinct ones."""
    rng = np.random.default_rng(seed)
    strata, offsets = _stratify(points, QUOTA / size, rng)
    sizes = np.sum([np.bincount(strata[rows], minlength=len(offsets)) for rows in points.blocks()], axis=0)
    shares = _shares(sizes, offsets * sizes / (sizes + LONE_POINTS), size)

    def draw(rows: slice) -> np.ndarray:
        return rows.start + np.flatnonzero(rng.random(rows.stop - rows.start) < shares[strata[rows]])

    return np.concatenate([draw(rows) for rows in points.blocks()])


def _stratify(points: Points, rare_share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's stratum, and each stratum's squared distance from the nearest commoner points.

    Strata are k-means clusters, except that the worst-fitted points are grouped by their residuals. A rare population
    seldom gets its own centre, but its residuals share a direction, while those of noise do not.
    """

    def centers_of(sample: np.ndarray, count: int, greedy: bool) -> np.ndarray:
        count, seed = min(count, len(sample)), int(rng.integers(2**31))
        return fit_kmeans(sample, count, n_init=1, max_iter=TRAINING_PASSES, seed=seed, greedy=greedy).centers

    def fit(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        homes = nearest_centers(block, centers)
        residuals = block - centers[homes]
        return homes, np.einsum("ij,ij->i", residuals, residuals)

    sample = points.take(points.draw(TRAINING_POINTS, rng))
    centers = centers_of(sample, CENTERS, greedy=False)
    homes, errors = fit(sample)
    counts = np.bincount(homes, minlength=len(centers))
    offsets = _peak_offsets(centers, counts / len(sample), rare_share)
    # Populations differ in their noise, so judge a point by what is usual for its centre.
    usual = (np.bincount(homes, errors, len(centers)) + errors.mean()) / (counts + 1)
    limits = usual * np.quantile(errors / np.maximum(usual[homes], 1e-30), 1 - MISFIT_SHARE)
    strata = np.empty(len(points), np.uint16)

    def assign(rows: slice) -> np.ndarray:
        strata[rows], errors = fit(points[rows])
        return rows.start + np.flatnonzero(errors > limits[strata[rows]])

    misfits = thread_map(assign, points.blocks(), label="Sketching")
    pool = np.concatenate(misfits)
    if not len(pool):
        return strata, offsets
    pool = np.sort(rng.choice(pool, min(len(pool), TRAINING_POINTS), replace=False))
    directions = centers_of(points.take(pool) - centers[strata[pool]], DIRECTIONS, greedy=True)

    def regroup(task: tuple[slice, np.ndarray]) -> None:
        block, rows = task
        residuals = points[block][rows - block.start] - centers[strata[rows]]
        strata[rows] = len(centers) + nearest_centers(residuals, directions)

    thread_map(regroup, zip(points.blocks(), misfits, strict=True), label="Sketching")
    return strata, np.r_[offsets, np.square(directions).sum(axis=1)]


def _peak_offsets(centers: np.ndarray, shares: np.ndarray, rare_share: float) -> np.ndarray:
    """Return each centre's squared distance to the nearest larger cluster, or 0 if its population is common.

    A centre's population includes every cluster that leads to it by such steps from smaller to larger.
    """
    order, offsets, headed = np.argsort(shares, kind="stable"), np.zeros(len(centers)), shares.copy()
    for position, center in enumerate(order[:-1]):
        larger = order[position + 1 :]
        squares = np.square(centers[larger] - centers[center]).sum(axis=1)
        headed[larger[squares.argmin()]] += headed[center]
        offsets[center] = squares.min() if headed[center] < rare_share else 0
    return offsets


def _shares(sizes: np.ndarray, distinctness: np.ndarray, total: int) -> np.ndarray:
    """Return the share of each stratum to keep. The most distinct strata get a quota, while there is room."""
    quotas = np.minimum(sizes, max(QUOTA, QUOTA_SHARE * total / len(sizes)))
    ranking = np.argsort(-distinctness, kind="stable")
    quotas[ranking[np.cumsum(quotas[ranking]) > QUOTA_SHARE * total]] = 0
    least, low, high = quotas / np.maximum(sizes, 1), 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        low, high = (rate, high) if np.maximum(least, rate) @ sizes < total else (low, rate)
    return np.maximum(least, high)
