"""Tests of every gene between a group of cells and a reference group, or all other cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr

from ..matrix.matrix import Matrix
from ..stats.binned_ranks import binned_rank_sums
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups
from ..stats.ranks import ALL_CELLS, exact_rank_sums
from .logistic import logistic_weights

EXACT_CELLS = 50_000  # up to here ranks are exact by default
PSEUDOCOUNT = 1e-9


class Contrast(NamedTuple):
    """One group's results by gene. `means` and `shares` (of cells expressing) are its own, then the others'."""

    scores: np.ndarray
    pvals: np.ndarray
    means: np.ndarray
    shares: np.ndarray
    auc_error: float = 0.0  # no gene's U / (n₁n₂) is further than this from the exact one


Test = Callable[[int], Contrast]


@dataclass(frozen=True)
class _Sides:
    """A quantity that adds over groups, for one group and for the cells it is compared with."""

    by_group: np.ndarray
    reference: int
    overall: np.ndarray

    @classmethod
    def of(cls, by_group: np.ndarray, reference: int) -> "_Sides":
        return cls(by_group, reference, by_group.sum(axis=0))

    def __getitem__(self, group: int) -> np.ndarray:
        own = self.by_group[group]
        return np.array([own, self.overall - own if self.reference == ALL_CELLS else self.by_group[self.reference]])


def _per_cell(totals: _Sides, detected: _Sides, sizes: _Sides, group: int) -> tuple[np.ndarray, np.ndarray]:
    n, counts = sizes[group][:, None], detected[group]
    return np.where(counts > 0, totals[group], 0) / n, counts / n


def wilcoxon(matrix: Matrix, groups: Groups, reference: int, *, tie_correct: bool, exact: bool) -> Test:
    """The rank-sum test, by the normal approximation without a continuity correction."""
    sums = (exact_rank_sums if exact else binned_rank_sums)(matrix, groups, reference)
    totals, detected, sizes = (_Sides.of(each, reference) for each in (sums.total, sums.detected, groups.sizes()))

    def contrast(group: int) -> Contrast:
        own, others = sizes[group].astype(np.float64)
        n = own + others
        spread = n + 1 - (sums.ties[group] / (n * (n - 1)) if tie_correct else np.zeros(matrix.shape[1]))
        varies = spread > 1  # one odd value among equal ones gives 3
        scores = np.where(varies, sums.lead[group], 0) / np.sqrt(own * others * np.maximum(spread, 1) / 3)
        error = sums.unresolved.max() / (2 * (max(own, others) if reference == ALL_CELLS else others))
        return Contrast(scores, 2 * ndtr(-np.abs(scores)), *_per_cell(totals, detected, sizes, group), float(error))

    return contrast


def welch(matrix: Matrix, groups: Groups, reference: int, *, overestimate: bool) -> Test:
    """Welch's t-test. To `overestimate` the variance, the others count as no more cells than the group has."""
    found = grouped_moments(matrix, groups, detected=True)
    assert found.detected is not None
    totals, detected, sizes = (_Sides.of(x, reference) for x in (found.mean * found.n, found.detected, found.n[:, 0]))
    center = found.mean[0] + ((found.mean - found.mean[0]) * found.n).sum(axis=0) / sizes.overall
    shifts = _Sides.of((found.mean - center) * found.n, reference)
    squares = _Sides.of(found.scatter + (found.mean - center) ** 2 * found.n, reference)

    def contrast(group: int) -> Contrast:
        n = sizes[group][:, None].astype(np.float64)
        offsets = shifts[group] / n
        scatter = squares[group] - n * offsets**2
        variances = np.where(scatter > 1e-13 * squares.overall, scatter, 0) / (n - 1)
        n = n[[0, 0]] if overestimate else n
        errors = variances / n
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = (offsets[0] - offsets[1]) / np.sqrt(errors.sum(axis=0))
            freedom = np.nan_to_num(errors.sum(axis=0) ** 2 / (errors**2 / (n - 1)).sum(axis=0), nan=1)
        scores[np.isnan(scores)] = 0
        return Contrast(scores, 2 * stdtr(freedom, -np.abs(scores)), *_per_cell(totals, detected, sizes, group))

    return contrast


def logistic(matrix: Matrix, groups: Groups, reference: int) -> Test:
    """A gene's score is its weight for the group in one model of all groups. There is no p-value."""
    weights, described = logistic_weights(matrix, groups), welch(matrix, groups, reference, overestimate=False)
    return lambda group: described(group)._replace(scores=weights[:, group], pvals=np.full(len(weights), np.nan))


def benjamini_hochberg(pvals: np.ndarray) -> np.ndarray:
    order, adjusted = np.argsort(-pvals), np.empty(len(pvals))
    adjusted[order] = np.minimum.accumulate(pvals[order] * len(pvals) / np.arange(len(pvals), 0, -1))
    return adjusted


def bonferroni(pvals: np.ndarray) -> np.ndarray:
    return np.minimum(pvals * len(pvals), 1)


def log2_fold_change(means: np.ndarray, log_base: float | None, plus_one: bool = True) -> np.ndarray:
    """Of the first mean over the second, after undoing the logarithm if the values are log(1 + x), or log(x)."""
    if log_base is not None and not plus_one:
        return (means[0] - means[1]) * np.log2(log_base)
    own, others = (means if log_base is None else np.expm1(means * np.log(log_base))) + PSEUDOCOUNT
    with np.errstate(divide="ignore", invalid="ignore"):  # means of continuous values may be negative
        return np.log2(own / others)


def best_first(scores: np.ndarray, by_size: bool) -> np.ndarray:
    """Genes from the highest score down, and in their own order where scores are equal."""
    return np.argsort(-np.abs(scores) if by_size else -scores, kind="stable")
