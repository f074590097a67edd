"""Picks a subset of points that stands for all of them, rare populations included."""

import numpy as np

from ..clustering.kmeans import fit_kmeans, nearest_centers
from ..engine.threads import thread_map
from .points import Points

QUOTA = 100  # points that a stratum keeps at least, where it has them: enough to be each other's neighbours
FEWEST_STRATA, MOST_STRATA = 8, 512
TRAINING_POINTS_PER_STRATUM = 128
FEWEST_TRAINING_POINTS = 2**14
TRAINING_PASSES = 10
MISFIT_SHARE = 0.02


def choose_sketch(points: Points, size: int, seed: int = 0) -> np.ndarray:
    """Ascending row numbers of about `size` points: the same share of every stratum, and more of the small ones."""
    rng = np.random.default_rng(seed)
    n_strata = min(max(size // (2 * QUOTA), FEWEST_STRATA), MOST_STRATA)
    strata = _stratify(points, n_strata, rng)
    sizes = sum(np.bincount(strata[rows], minlength=n_strata) for rows in points.blocks())
    chances = _shares(np.asarray(sizes), size)
    draws = (rng.random(rows.stop - rows.start) < chances[strata[rows]] for rows in points.blocks())
    return np.concatenate(
        [rows.start + np.flatnonzero(drawn) for rows, drawn in zip(points.blocks(), draws, strict=True)]
    )


def _stratify(points: Points, n_strata: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's k-means centre, except that the points that fit theirs worst are grouped by how they miss it.

    A rare population seldom wins a centre, but its points all miss in one direction, while noise has no direction.
    """
    n_common = n_strata - n_strata // 4
    n_training = max(TRAINING_POINTS_PER_STRATUM * n_strata, FEWEST_TRAINING_POINTS)

    def centers_of(sample: np.ndarray, count: int, greedy: bool) -> np.ndarray:
        count, seed = min(count, len(sample)), int(rng.integers(2**31))
        return fit_kmeans(sample, count, n_init=1, max_iter=TRAINING_PASSES, seed=seed, greedy=greedy).centers

    def fit(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        homes = nearest_centers(block, centers)
        residuals = block - centers[homes]
        return homes, np.einsum("ij,ij->i", residuals, residuals)

    sample = points.take(points.draw(n_training, rng))
    centers = centers_of(sample, n_common, greedy=False)
    homes, errors = fit(sample)
    # Populations differ in their noise, so judge a point by what is usual for its centre.
    usual = (np.bincount(homes, errors, n_common) + errors.mean()) / (np.bincount(homes, minlength=n_common) + 1)
    limits = usual * np.quantile(errors / np.maximum(usual[homes], 1e-30), 1 - MISFIT_SHARE)
    strata = np.empty(len(points), np.uint16)

    def assign(rows: slice) -> np.ndarray:
        strata[rows], errors = fit(points[rows])
        return rows.start + np.flatnonzero(errors > limits[strata[rows]])

    misfits = thread_map(assign, points.blocks(), label="Sketching")
    pool = np.concatenate(misfits)
    if not len(pool):
        return strata
    pool = np.sort(rng.choice(pool, min(len(pool), n_training), replace=False))
    directions = centers_of(points.take(pool) - centers[strata[pool]], n_strata - n_common, greedy=True)

    def regroup(task: tuple[slice, np.ndarray]) -> None:
        block, rows = task
        residuals = points[block][rows - block.start] - centers[strata[rows]]
        strata[rows] = n_common + nearest_centers(residuals, directions)

    thread_map(regroup, zip(points.blocks(), misfits, strict=True), label="Sketching")
    return strata


def _shares(sizes: np.ndarray, total: int) -> np.ndarray:
    """The share of each stratum to keep: at least a quota that takes up half of `total`, and otherwise one rate."""
    least = np.minimum(total / (2 * len(sizes)) / np.maximum(sizes, 1), 1)
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        low, high = (rate, high) if np.maximum(least, rate) @ sizes < total else (low, rate)
    return np.maximum(least, high)
