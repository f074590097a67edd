"""Summaries of groups of cells, by genes or by an embedding, and tests of whether two groups differ.

Clustering splits even pure noise, so an ordinary test between clusters is always significant. The tests here allow for
the difference that the clustering itself can create.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from ..engine.threads import spans
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding, rows_at
from ..partitions.adjacency import CHUNK_NODES, slices_of
from ..partitions.shuffle import by_bucket
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups

FALSE_DISCOVERY_RATE = 0.05
FEWEST_GENES = 3  # that must differ, since cells with a chance count of one rare gene can form a community
CLEAR_DEVIATIONS = 3  # Poisson standard deviations; beyond this, one gene is enough
CLOUD_GAP = 4.0  # standard deviations: a cut through one normal cloud gives 2.6, and through a uniform one 3.5
COVARIANCE_CELLS, SAMPLE_CELLS = 4096, 2**18  # the most of one group, and of all
READ_ROWS = 2**14
TINY = 1e-12


@dataclass(frozen=True)
class Profiles:
    """Each group's size, mean and spread. The spread is the variances of genes, or an embedding's covariance."""

    sizes: np.ndarray
    means: np.ndarray
    spreads: np.ndarray

    def joined(self, children: np.ndarray) -> "Profiles":
        """Append the profile of the union of each pair in `children`, which may refer to earlier unions."""
        sizes, means, spreads = (
            np.concatenate([each, np.empty_like(each[: len(children)])])
            for each in (self.sizes, self.means, self.spreads)
        )
        for node, (left, right) in enumerate(children, len(self.sizes)):
            sizes[node] = sizes[left] + sizes[right]
            share, step = sizes[right] / sizes[node], means[right] - means[left]
            between = np.outer(step, step) if spreads.ndim == 3 else step**2
            means[node] = means[left] + share * step
            spreads[node] = (1 - share) * (spreads[left] + share * between) + share * spreads[right]
        return Profiles(sizes, means, spreads)


def embedding_profiles(embedding: Embedding, groups: Groups) -> Profiles:
    """Profile each group in an embedding, from a sample of its cells if it is large."""
    sizes, n_dims, rng = groups.sizes(), embedding.shape[1], np.random.default_rng(0)
    shares = np.append(min(COVARIANCE_CELLS, SAMPLE_CELLS / groups.count) / sizes, 0).astype(np.float32)
    drawn = (
        cells.start + np.flatnonzero(rng.random(cells.stop - cells.start, np.float32) < shares[groups.codes[cells]])
        for cells in spans(len(groups.codes), CHUNK_NODES)
    )
    sample = rows_at(embedding, rows := np.concatenate(list(drawn)), READ_ROWS)
    order, offsets = by_bucket(groups.codes[rows], groups.count)
    found = Profiles(sizes.astype(float), np.empty((groups.count, n_dims)), np.empty((groups.count, n_dims, n_dims)))
    for group, members in enumerate(slices_of(offsets)):
        points = sample[order[members]].astype(float)
        found.means[group] = points.mean(axis=0)
        points -= found.means[group]
        found.spreads[group] = points.T @ points / len(points)
    return found


def gap_evidence(nodes: Profiles, pairs: np.ndarray) -> np.ndarray:
    """Score the gap between each pair of groups in an embedding. Above 1, they are not two parts of one cloud.

    They must be `CLOUD_GAP` apart along the line between them, and further apart than two tails of the noise.
    """
    steps, spreads = nodes.means[pairs[:, 0]] - nodes.means[pairs[:, 1]], nodes.spreads[pairs].mean(axis=1)
    squares, tiny = np.square(steps).sum(axis=1), np.finfo(float).tiny
    gaps = squares / np.sqrt(np.einsum("ki,kij,kj->k", steps, spreads, steps).clip(tiny))
    noise = np.sqrt(np.median(np.einsum("kii->ki", spreads), axis=1).clip(tiny))
    reaches = _tail_means(nodes.sizes / nodes.sizes.max())[pairs].sum(axis=1) * noise
    return np.minimum(gaps / CLOUD_GAP, np.sqrt(squares) / reaches)


def _tail_means(shares: np.ndarray) -> np.ndarray:
    """Return the mean of a standard normal variable over each of these upper `shares` of its distribution."""
    return np.exp(-(ndtri(np.minimum(shares, 1 - TINY)) ** 2) / 2) / np.sqrt(2 * np.pi) / shares


@dataclass(frozen=True)
class GeneProfiles:
    """Profiles of groups in normalised counts. Unlike the mean of logarithms, their mean does not depend on depth."""

    groups: Profiles
    detected: np.ndarray  # groups × genes, as shares of the cells
    count_size: float  # the size of one count: the median gene's variance over its mean, within groups

    @classmethod
    def of(cls, expression: Matrix, groups: Groups) -> Self:
        found = grouped_moments(expression, groups, detected=True)
        assert found.detected is not None
        totals = (found.n * found.mean).sum(axis=0)
        dispersions = found.scatter.sum(axis=0)[totals > 0] / totals[totals > 0]
        profiles = Profiles(found.n[:, 0].astype(float), found.mean, found.scatter / found.n)
        return cls(profiles, found.detected / found.n, float(np.median(dispersions)) if len(dispersions) else 0.0)


class GeneTest:
    """A gene-by-gene test between clusters. `n_cells` is the number of cells that were clustered."""

    def __init__(self, groups: Profiles, count_size: float, n_cells: float) -> None:
        n_genes = groups.means.shape[1]
        self.sizes, self.means = groups.sizes.astype(np.float32), groups.means.astype(np.float32)
        self.variances = (np.maximum(groups.spreads, count_size * groups.means) + TINY).astype(np.float32)
        self.clear = CLEAR_DEVIATIONS**2 * count_size
        # A group with this share of the cells has its mean at most this far out along the noisiest direction, whose
        # variance is the Marchenko–Pastur edge. That distance is spread over the genes.
        tails = _tail_means(groups.sizes / n_cells)
        self.reaches = (tails * (1 + np.sqrt(n_genes / n_cells)) / np.sqrt(n_genes)).astype(np.float32)
        ranks = np.arange(n_genes, 0, -1)
        self.critical = -ndtri(FALSE_DISCOVERY_RATE / 2 * ranks / n_genes).astype(np.float32)  # Benjamini–Hochberg

    def scores(self, group: int, others: np.ndarray | slice) -> np.ndarray:
        """Return z-scores, others × genes, that are positive where `group` has the higher mean."""
        size, sizes = self.sizes[group], self.sizes[others, None]
        ours, theirs = self.variances[group], self.variances[others]
        # Welch's error, or the pooled one if it is larger: a small group may lack a rare gene by chance.
        sampling = np.maximum(ours / size + theirs / sizes, ours / sizes + theirs / size)
        selection = (ours + theirs) * ((self.reaches[group] + self.reaches[others, None]) ** 2 / 2)
        return (self.means[group] - self.means[others]) / np.sqrt(sampling + selection)

    def evidence(self, group: int, others: np.ndarray | slice) -> np.ndarray:
        """Return, for each other group, the best ratio of a score to its critical value. Above 1, the two differ."""
        scores = np.abs(self.scores(group, others))
        ours, theirs = self.means[group], self.means[others]
        clear = (ours - theirs) ** 2 > self.clear * np.maximum(ours, theirs)
        alone = (scores * clear).max(axis=1) / self.critical[-1]
        scores.sort(axis=1)
        return np.maximum((scores / self.critical)[:, : 1 - FEWEST_GENES].max(axis=1, initial=0), alone)
