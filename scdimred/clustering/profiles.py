"""Summaries of groups of cells, by genes or by an embedding, and tests of whether two groups differ.

Clustering splits even pure noise, so an ordinary test between clusters is always significant. The tests here allow for
the difference that the clustering itself can create.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from ..engine import budget
from ..engine.scratch import IN_MEMORY_SHARE, allocate
from ..engine.threads import spans
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding, rows_at
from ..partitions.adjacency import CHUNK_NODES, slices_of
from ..partitions.shuffle import by_bucket
from ..stats.bands import scan_bands
from ..stats.group_table import GroupTable
from ..stats.moments import Groups, moments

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

    def __getitem__(self, groups: slice) -> "Profiles":
        return Profiles(self.sizes[groups], self.means[groups], self.spreads[groups])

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
    """Profiles of groups in normalised counts. Unlike the mean of logarithms, their mean does not depend on depth.

    They are gathered in bands of genes and read a few groups at a time, so they need not fit in memory.
    """

    sizes: np.ndarray
    table: GroupTable  # means, variances, and the shares of the cells in which a gene is detected
    median_logs: np.ndarray  # for each gene, the median over the groups of log1p(mean)
    count_size: float  # the size of one count: the median gene's variance over its mean, within groups

    @classmethod
    def of(cls, expression: Matrix, groups: Groups) -> Self:
        table = GroupTable(3, groups.count, n_genes := expression.shape[1])
        kept = min(24 * groups.count * n_genes, IN_MEMORY_SHARE * budget.usable())  # of the table, in memory
        totals, scatters, median_logs = np.empty((3, n_genes))
        for band in scan_bands(expression, 32 * groups.count, beside=kept):
            found = moments(expression.take(genes=band), groups, detected=True)
            assert found.detected is not None
            # Row by row: numpy adds in another order where a band has one gene.
            totals[band], scatters[band] = sum(found.n * found.mean), sum(found.scatter)
            median_logs[band] = np.median(np.log1p(found.mean), axis=0)
            table.append(np.stack([found.mean, found.scatter / found.n, found.detected / found.n]))
            del found
        dispersions = scatters[totals > 0] / totals[totals > 0]
        count_size = float(np.median(dispersions)) if len(dispersions) else 0.0
        return cls(groups.sizes().astype(float), table, median_logs, count_size)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sizes), len(self.median_logs)

    @property
    def share_detected(self) -> float:
        return float(self.table.overall[2].mean() / len(self.sizes))

    def pairs(self, children: np.ndarray) -> Iterator[Profiles]:
        """Yield the two profiles of each pair in `children`, which may refer to the unions of earlier pairs."""
        (n_groups, n_genes), sizes = self.shape, np.append(self.sizes, np.zeros(len(children)))
        unions = allocate((len(children), 2, n_genes), np.float64)

        def profile(node: int) -> np.ndarray:
            return self.table[node][:2] if node < n_groups else unions[node - n_groups : node - n_groups + 1][0]

        for split, pair in enumerate(children):
            yield (sides := Profiles(sizes[pair], *np.stack([profile(node) for node in pair], axis=1)))
            joined = sides.joined(np.array([[0, 1]]))
            sizes[n_groups + split] = joined.sizes[2]
            unions[split : split + 1] = np.stack([joined.means[2], joined.spreads[2]])


class GeneTest:
    """A gene-by-gene test between clusters of the cells that were profiled."""

    def __init__(self, genes: GeneProfiles) -> None:
        self.count_size, self.n_cells, n_genes = genes.count_size, genes.sizes.sum(), genes.shape[1]
        ranks = np.arange(n_genes, 0, -1)
        self.critical = -ndtri(FALSE_DISCOVERY_RATE / 2 * ranks / n_genes).astype(np.float32)  # Benjamini–Hochberg

    def prepared(self, groups: Profiles) -> Profiles:
        """Return the profiles as the test takes them: in float32, with at least the variance of counting."""
        variances = np.maximum(groups.spreads, self.count_size * groups.means) + TINY
        return Profiles(groups.sizes, groups.means.astype(np.float32), variances.astype(np.float32))

    def _reaches(self, groups: Profiles) -> np.ndarray:
        # A group with this share of the cells has its mean at most this far out along the noisiest direction, whose
        # variance is the Marchenko–Pastur edge. That distance is spread over the genes.
        tails, n_genes = _tail_means(groups.sizes[:, None] / self.n_cells), len(self.critical)
        return (tails * (1 + np.sqrt(n_genes / self.n_cells)) / np.sqrt(n_genes)).astype(np.float32)

    def scores(self, group: Profiles, others: Profiles) -> np.ndarray:
        """Return z-scores, others × genes, that are positive where the one `group` has the higher mean."""
        size, sizes = (each.sizes[:, None].astype(np.float32) for each in (group, others))
        ours, theirs = group.spreads, others.spreads
        # Welch's error, or the pooled one if it is larger: a small group may lack a rare gene by chance.
        sampling = np.maximum(ours / size + theirs / sizes, ours / sizes + theirs / size)
        selection = (ours + theirs) * ((self._reaches(group) + self._reaches(others)) ** 2 / 2)
        return (group.means - others.means) / np.sqrt(sampling + selection)

    def evidence(self, group: Profiles, others: Profiles) -> np.ndarray:
        """Return, for each other group, the best ratio of a score to its critical value. Above 1, the two differ."""
        scores, ours, theirs = np.abs(self.scores(group, others)), group.means, others.means
        clear = (ours - theirs) ** 2 > CLEAR_DEVIATIONS**2 * self.count_size * np.maximum(ours, theirs)
        alone = (scores * clear).max(axis=1) / self.critical[-1]
        scores.sort(axis=1)
        return np.maximum((scores / self.critical)[:, : 1 - FEWEST_GENES].max(axis=1, initial=0), alone)
