"""Scores of one gene at a time. A constant gene scores 0."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, xlogy

from ..matrix.matrix import Matrix
from ..stats.bands import gene_bands
from ..stats.histograms import histograms, quantile_edges
from ..stats.moments import Moments
from ..stats.pooling import pooled, squared_gap
from .splits import Cells, Folds
from .variable_genes import Cutoffs, by_dispersion

RANKINGS = ("correlation", "mutual_info", "fisher", "f_test")
MOST_BINS = 8


class Ranking(NamedTuple):
    overall: np.ndarray
    by_class: np.ndarray  # classes × genes, each class against the rest
    edges: np.ndarray | None = None  # genes × the edges between the bins of mutual_info


def _quotient(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return between / within, which is infinite for a gene that is constant within classes only."""
    with np.errstate(divide="ignore"):
        return between / np.where(between > 0, within, 1)


def _varies_in_lone_cells_only(classes: Moments, within: np.ndarray) -> np.ndarray:
    """Find the genes that are constant but for classes of one cell, whose stray counts would score infinity."""
    found, larger = within == 0, classes.n[:, 0] > 1
    means = classes.mean[:, found][larger]
    found[found] = (means == means[:1]).all(axis=0)
    return found


def from_moments(classes: Moments, method: str) -> Ranking:
    """Return the scores of any ranking except mutual_info, from the moments of each class."""
    overall = pooled(classes)
    n, present = overall.n, classes.n > 0
    spread = classes.n * squared_gap(np.where(present, classes.mean, 0), overall.mean)
    apart = spread * n / np.maximum(n - classes.n, 1)  # the between-class scatter of one class and the rest
    if method == "correlation":
        r = np.sign(classes.mean - overall.mean) * np.sqrt(np.minimum(_quotient(apart, overall.scatter), 1))
        return Ranking(np.abs(r).max(axis=0), r)
    within = classes.scatter.sum(axis=0)
    together = overall.scatter - apart
    together = np.where(together > 1e-12 * overall.scatter, together, within)  # where the difference is only rounding
    between = np.where(_varies_in_lone_cells_only(classes, within), 0, spread.sum(axis=0))
    fisher = Ranking(_quotient(between, within), _quotient(apart, together))
    if method == "fisher":
        return fisher
    count = present.sum()
    return Ranking(fisher.overall * (np.maximum(n - count, 1) / (count - 1)), fisher.by_class * np.maximum(n - 2, 1))


def f_test_pvalues(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return fdtrc(np.count_nonzero(sizes) - 1, sizes.sum() - np.count_nonzero(sizes), scores)


def mutual_info(cells: Cells, edges: np.ndarray) -> Ranking:
    """Return the mutual information of class and bin, in nats. Sums of c log c over the counts need no division."""
    counts, n = histograms(cells.matrix, cells.classes, edges), len(cells)
    in_bin = counts.sum(axis=0, dtype=np.int64)
    in_bin = np.column_stack([in_bin, n - in_bin.sum(axis=1)])
    table = xlogy(whole := np.arange(n + 1), whole) if n < in_bin.size else None

    def c_log_c(values: np.ndarray) -> np.ndarray:
        return xlogy(values, values) if table is None else table[values]

    base = c_log_c(np.array(n)) - c_log_c(in_bin).sum(axis=1)
    overall, by_class = base.copy(), np.empty(counts.shape[:2])
    for label, size in enumerate(cells.sizes):
        own = np.column_stack([counts[label], size - counts[label].sum(axis=1, dtype=np.int64)])
        inside = c_log_c(own).sum(axis=1) - c_log_c(size)
        overall += inside
        by_class[label] = base + inside + c_log_c(in_bin - own).sum(axis=1) - c_log_c(n - size)
    overall, by_class = (np.where(total > 1e-13 * n, total / n, 0) for total in (overall, by_class))
    return Ranking(overall, by_class, edges)


def top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` highest scores, highest first. Ties keep their order."""
    count = min(count, scores.shape[1])
    contenders = [np.flatnonzero(row >= np.partition(row, -count)[-count]) for row in scores]
    return np.array(
        [own[np.argsort(-row[own], kind="stable")[:count]] for row, own in zip(scores, contenders, strict=True)]
    )


def rank_in_bands(cells: Cells, method: str, n_bins: int | None) -> Iterator[tuple[slice, Ranking]]:
    """Yield the scores of as many genes at a time as the budget allows. Usually that is all of them."""
    if method != "mutual_info":
        for band, found in cells.moments_by_band(Folds.whole(len(cells))):
            yield band, from_moments(pooled(found), method)
        return
    n_bins = n_bins or int(np.clip(round(len(cells) ** (1 / 3)), 2, MOST_BINS))  # more bins would fit the noise
    gene_bytes = cells.classes.count * (12 * n_bins + 40) + 200 * n_bins
    for band in gene_bands(np.full(cells.matrix.shape[1], gene_bytes)):
        some = cells.of_genes(band)
        yield band, mutual_info(some, quantile_edges(some.matrix, n_bins))


def most_variable(matrix: Matrix, scatter: np.ndarray, log_base: float | None) -> np.ndarray:
    """Return the genes that vary, the most first: by normalised dispersion with a `log_base`, else by variance."""
    varying, spread = np.flatnonzero(scatter > 0), scatter
    if log_base:
        table = by_dispersion(matrix, "seurat", None, 1, Cutoffs(0, 0, 0, 0), 20, log_base)
        spread = table["dispersions_norm"].to_numpy()
    return varying[np.argsort(-spread[varying], kind="stable")]
