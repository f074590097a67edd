"""Joins the communities of a graph that nothing marks as different types."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from ..engine.jit import kernel

MARKER_SHARE = 0.3  # of the marker that typically parts two cells of different clusters
LEAST_KEPT = 1 / 3  # of the best gene's difference: in a small panel the other genes are markers too, not background
RARE_SHARE = 0.02  # of the cells: below it, a gap alone keeps a cluster
WIDE_GAP = 5.0  # standard deviations, at which two normal groups overlap by under 1%
CLOUD_GAP = 4.0  # a cut through one normal group gives 2.6, and through a uniform one 3.5
CLOUD_EFFECT = 1.0  # Cohen's d
STANDARD_ERRORS = 2.0  # taken off each d, as the best of many genes overstates it


@dataclass
class Moments:
    """For each cluster its size, mean, and spread: variances of genes, or the covariance matrix of an embedding."""

    sizes: np.ndarray
    means: np.ndarray
    spreads: np.ndarray

    def absorb(self, kept: int, other: int) -> None:
        share = self.sizes[other] / (self.sizes[kept] + self.sizes[other])
        step = self.means[other] - self.means[kept]
        between = np.outer(step, step) if self.spreads.ndim == 3 else step**2
        self.spreads[kept] = (1 - share) * (self.spreads[kept] + share * between) + share * self.spreads[other]
        self.means[kept] += share * step
        self.sizes[kept], self.sizes[other] = self.sizes[kept] + self.sizes[other], 0


def merge_alike(touching: np.ndarray, embedding: Moments, genes: Moments | None) -> tuple[np.ndarray, int]:
    """Join touching communities that are alike. Returns the cluster of each, and how many islands those form.

    A pair is alike if it is one cloud cut in two, with no gap in the embedding and no gene that parts it. It is also
    alike if its best marker is weak for these data, unless one side is rare and lies apart. The weakest marker
    goes first. An island is a group of clusters with a wide gap all round. The arguments are used up.
    """
    n_communities = len(touching)
    clusters, sizes = np.arange(n_communities), embedding.sizes
    gaps, markers, effects = np.zeros((3, n_communities, n_communities))

    def compare(cluster: int, others: np.ndarray) -> None:
        near = others[touching[cluster, others]]
        gaps[cluster, near] = gaps[near, cluster] = _gaps(embedding, cluster, near)
        if genes is not None:
            markers[cluster, others] = markers[others, cluster] = _best_markers(genes.means, cluster, others)
            effects[cluster, near] = effects[near, cluster] = _largest_effects(genes, cluster, near)

    for cluster in range(n_communities):
        compare(cluster, np.arange(cluster))
    while True:
        first, second = pairs = np.nonzero(np.triu(touching, 1))
        typical = sizes @ markers @ sizes / max(sizes.sum() ** 2 - sizes @ sizes, 1)
        one_cloud = (gaps[pairs] < CLOUD_GAP) & (effects[pairs] < CLOUD_EFFECT)
        rare = np.minimum(sizes[first], sizes[second]) < RARE_SHARE * sizes.sum()
        alike = one_cloud | ((markers[pairs] < MARKER_SHARE * typical) & ~(rare & (gaps[pairs] >= WIDE_GAP)))
        if not alike.any():
            n_parts = connected_components(touching & (gaps < WIDE_GAP))[0]
            return clusters, n_parts - np.count_nonzero(sizes == 0)
        pair = np.lexsort((gaps[pairs], markers[pairs], ~alike))[0]
        kept, other = first[pair], second[pair]
        clusters[clusters == other] = kept
        touching[kept] = touching[:, kept] = touching[kept] | touching[other]
        touching[other] = touching[:, other] = False
        embedding.absorb(kept, other)
        if genes is not None:
            genes.absorb(kept, other)
        compare(kept, np.setdiff1d(clusters, kept))


def _gaps(embedding: Moments, cluster: int, others: np.ndarray) -> np.ndarray:
    """Distances between centroids, in standard deviations along the line that joins them."""
    steps = embedding.means[others] - embedding.means[cluster]
    spread = np.einsum("ki,kij,kj->k", steps, embedding.spreads[others] + embedding.spreads[cluster], steps) / 2
    return np.square(steps).sum(axis=1) / np.sqrt(np.maximum(spread, np.finfo(float).tiny))


def _largest_effects(genes: Moments, cluster: int, others: np.ndarray) -> np.ndarray:
    """Against each other cluster, the largest Cohen's d of any gene."""
    ours, theirs = genes.spreads[cluster], genes.spreads[others]
    error = np.sqrt(ours / genes.sizes[cluster] + theirs / genes.sizes[others, None])
    sure = np.abs(genes.means[cluster] - genes.means[others]) - STANDARD_ERRORS * error
    with np.errstate(divide="ignore"):
        return np.divide(sure, np.sqrt((ours + theirs) / 2), out=np.zeros_like(sure), where=sure > 0).max(axis=1)


@kernel(fast=True)
def _best_markers(means: np.ndarray, cluster: int, others: np.ndarray) -> np.ndarray:
    """Against each other cluster, the strength of the best marker.

    That is its difference of means beyond the largest that a shift of all genes would give by chance. Depth, donor and
    protocol move many genes a little; a type moves a few genes far.
    """
    n_genes, markers = means.shape[1], np.zeros(len(others))
    for place, other in enumerate(others):
        largest = squares = 0.0
        for gene in range(n_genes):
            step = abs(means[cluster, gene] - means[other, gene])
            largest, squares = max(largest, step), squares + step**2
        markers[place] = max(largest - np.sqrt(2 * np.log(n_genes) * squares / n_genes), LEAST_KEPT * largest)
    return markers
