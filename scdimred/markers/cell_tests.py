"""Tests of every gene between a group of cells and a reference group, or all other cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ..engine.threads import thread_map
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..stats.bands import gene_bands, partials_held
from ..stats.binned_ranks import binned_rank_sums
from ..stats.group_table import GroupTable
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups
from ..stats.ranks import ALL_CELLS, exact_rank_sums
from .logistic import logistic_weights
from .student import student_pvalues

EXACT_CELLS = 50_000  # up to here ranks are exact by default
PSEUDOCOUNT = 1e-9


class Contrast(NamedTuple):
    """One group's results by gene."""

    scores: np.ndarray
    pvals: np.ndarray
    auc_error: float = 0.0  # no gene's U / (n₁n₂) is further than this from the exact one


@dataclass(frozen=True)
class Sides:
    """The sums of each group and of the cells that it is compared with. The first two are Σx and the detections."""

    table: GroupTable
    sizes: np.ndarray
    reference: int

    def n_cells(self, group: int) -> np.ndarray:
        """Return the sizes of the group and of the others, as a column."""
        others = self.sizes.sum() - self.sizes[group] if self.reference == ALL_CELLS else self.sizes[self.reference]
        return np.array([[self.sizes[group]], [others]], np.float64)

    def sums(self, group: int, which: slice) -> np.ndarray:
        """Return some of the sums, each as the group's and the others' × genes."""
        own = self.table[group][which]
        others = self.table.overall[which] - own if self.reference == ALL_CELLS else self.table[self.reference][which]
        return np.stack([own, others], axis=1)

    def means(self, group: int) -> np.ndarray:
        totals, detected = self.sums(group, slice(2))
        return totals * (detected > 0) / self.n_cells(group)

    def shares(self, group: int) -> np.ndarray:
        """Return the share of cells that express each gene."""
        return self.sums(group, slice(1, 2))[0] / self.n_cells(group)


class Test(NamedTuple):
    contrast: Callable[[int], Contrast]
    sides: Sides


def wilcoxon(matrix: Matrix, groups: Groups, reference: int, *, tie_correct: bool, exact: bool) -> Test:
    """Return the rank-sum test, by the normal approximation without a continuity correction."""
    sides, unresolved = Sides(GroupTable(4, groups.count, matrix.shape[1]), groups.sizes(), reference), 0
    for band in (exact_rank_sums if exact else binned_rank_sums)(matrix, groups, reference):
        sides.table.append(band.table)
        unresolved = max(unresolved, band.unresolved)
        del band  # before the next one is made

    def contrast(group: int) -> Contrast:
        (own, others), (lead, ties) = sides.n_cells(group).ravel(), sides.table[group][2:]
        n = own + others
        spread = n + 1 - (ties / (n * (n - 1)) if tie_correct else np.zeros(len(ties)))
        varies = spread > 1  # one odd value among equal ones gives 3
        scores = np.where(varies, lead, 0) / np.sqrt(own * others * np.maximum(spread, 1) / 3)
        error = unresolved / (2 * (max(own, others) if reference == ALL_CELLS else others))
        return Contrast(scores, 2 * ndtr(-np.abs(scores)), float(error))

    return Test(contrast, sides)


def _moment_sums(matrix: Matrix, groups: Groups) -> np.ndarray:
    """Return Σx, the detections, Σd and Σd² of each group, where d is x less the gene's mean over all groups."""
    found = grouped_moments(matrix, groups, detected=True)
    detected, sizes, table = found.detected, found.n.ravel(), np.empty((4, *found.mean.shape))
    assert detected is not None
    first = found.mean[0]
    center = first + sum((mean - first) * n for mean, n in zip(found.mean, sizes, strict=True)) / sizes.sum()

    def fill(group: int) -> None:
        n, gaps = sizes[group], found.mean[group] - center
        table[:, group] = found.mean[group] * n, detected[group], gaps * n, found.scatter[group] + gaps**2 * n

    thread_map(fill, range(groups.count))
    return table


def welch(matrix: Matrix, groups: Groups, reference: int, *, overestimate: bool) -> Test:
    """Return Welch's t-test. To `overestimate` the variance, the others count as no more cells than the group has."""
    sides = Sides(GroupTable(4, groups.count, matrix.shape[1]), groups.sizes(), reference)
    matrix = with_long_tasks(matrix, 32 * groups.count * matrix.shape[1])
    for band in gene_bands(np.full(matrix.shape[1], 32 * (partials_held(matrix) + 1) * groups.count)):
        sides.table.append(_moment_sums(matrix.take(genes=band), groups))

    def contrast(group: int) -> Contrast:
        n, (shifts, squares) = sides.n_cells(group), sides.sums(group, slice(2, 4))
        offsets = shifts / n
        scatter = squares - n * offsets**2
        variances = np.where(scatter > 1e-13 * sides.table.overall[3], scatter, 0) / (n - 1)
        n = n[[0, 0]] if overestimate else n
        errors = variances / n
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = (offsets[0] - offsets[1]) / np.sqrt(errors.sum(axis=0))
            freedom = np.nan_to_num(errors.sum(axis=0) ** 2 / (errors**2 / (n - 1)).sum(axis=0), nan=1)
        scores[np.isnan(scores)] = 0
        return Contrast(scores, student_pvalues(scores, freedom))

    return Test(contrast, sides)


def logistic(matrix: Matrix, groups: Groups, reference: int) -> Test:
    """Return each gene's weight for the group, in one model of all groups, as its score. There is no p-value."""
    weights, sides = logistic_weights(matrix, groups), welch(matrix, groups, reference, overestimate=False).sides
    return Test(lambda group: Contrast(weights[:, group], np.full(len(weights), np.nan)), sides)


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
    """Return the genes from the highest score down, and in their own order where scores are equal."""
    keys = -np.abs(scores) if by_size else -scores
    order = np.argsort(keys)  # this sort and the next are vectorised, which a stable one is not
    keys = keys[order]
    places = np.cumsum(np.append(False, keys[1:] > keys[:-1]))
    return np.sort(places << 32 | order) & (2**32 - 1)
