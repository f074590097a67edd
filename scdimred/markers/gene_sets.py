"""Scores of sets of genes, for cells and for clusters."""

import numpy as np
import pandas as pd

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..stats.grouped import grouped_sums
from ..stats.matmul import project
from ..stats.moments import Groups, moments

CLEAR_DIFFERENCE = 1.0  # between two clusters' mean natural logarithms


def control_genes(
    matrix: Matrix, genes: np.ndarray, pool: np.ndarray, *, size: int, n_bins: int, draw_own: bool, seed: int | None
) -> np.ndarray:
    """Draw up to `size` control genes from each expression bin of the `pool` that holds one of `genes`.

    With `draw_own`, `genes` take part in the draw and are dropped after it.
    """
    ranks = pd.Series(moments(matrix).mean[pool]).rank(method="min").to_numpy()
    bins, own = ranks // max(round(len(pool) / (n_bins - 1)), 1), np.isin(pool, genes)
    rng, drawn = np.random.RandomState(seed), []  # the generator that scanpy draws with, for the same controls
    for level in np.unique(bins[own]):
        candidates = pool[(bins == level) & (draw_own | ~own)]
        drawn.append(rng.choice(candidates, size, replace=False) if size < len(candidates) else candidates)
    controls = np.setdiff1d(np.concatenate(drawn), genes)
    if not len(controls):
        raise InputError("No other gene has a similar mean, to serve as a control. Lower n_bins, or widen gene_pool.")
    return controls


def cell_scores(matrix: Matrix, gene_sets: list[np.ndarray], controls: list[np.ndarray]) -> np.ndarray:
    """Score cells × gene sets in one pass: each cell's mean over a set, less its mean over that set's controls."""
    weights = np.zeros((matrix.shape[1], len(gene_sets)))
    for column, genes, others in zip(weights.T, gene_sets, controls, strict=True):
        column[genes], column[others] = 1 / len(genes), -1 / len(others)
    used = weights.any(axis=1)
    return project(matrix.take(genes=used), np.zeros(used.sum()), weights[used], np.float64)[:]


def cluster_scores(matrix: Matrix, clusters: Groups, gene_sets: list[np.ndarray], log_base: float) -> np.ndarray:
    """Score clusters × gene sets from 0 to 1, by the mean of the genes' min–max scaled cluster means.

    A gene that differs little between clusters counts for little, so the markers of an absent type score low.
    """
    genes = np.unique(np.concatenate(gene_sets))
    means = grouped_sums(matrix.take(genes=genes), clusters) / clusters.sizes()[:, None] * np.log(log_base)
    levels = (means - means.min(axis=0)) / np.maximum(np.ptp(means, axis=0), CLEAR_DIFFERENCE)
    return np.column_stack([levels[:, np.searchsorted(genes, each)].mean(axis=1) for each in gene_sets])
