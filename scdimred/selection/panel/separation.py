"""The greedy search for genes that separate every pair of classes.

A pair at squared Mahalanobis distance d² has the overlap (1 + d² / SCALE)⁻², and each step adds the gene that most
lowers the sum of the overlaps. Unlike accuracy, this keeps rewarding genes after the classes have come apart.
Adding a gene is one step of Gaussian elimination, after which each candidate adds one square to each distance.
"""

from dataclasses import dataclass, field

import numpy as np

from ...engine.jit import kernel
from ..options import SelectionOptions
from .class_model import ClassProfiles
from .shortlist import candidates_at

SCALE = 9.0
RIDGE = 0.5  # added to each gene's variance of 1
MOST_PAIRS = 2048  # a step looks at this many of the closest pairs
NAMED_CLASSES = 5  # on each side of a gene


@kernel(fast=True)
def _add_gains(
    means: np.ndarray,
    noise: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    stretch: np.ndarray,
    saturation: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Add how far each candidate would lower each pair's overlap, which is now `stretch`⁻²."""
    for pair in range(len(first)):
        mean_a, mean_b = means[first[pair]], means[second[pair]]
        noise_a, noise_b = noise[first[pair]], noise[second[pair]]
        now, limit = stretch[pair], saturation[0]
        overlap = np.float32(1) / (now * now)
        for gene in range(len(gains)):
            gap = mean_a[gene] - mean_b[gene]
            square = gap * gap
            share = square / (now * (noise_a[gene] + noise_b[gene] + limit * square) + square)
            gains[gene] += overlap * share * (np.float32(2) - share)


@dataclass
class PanelPath:
    """The chosen candidates in order, and the classes in which each is high and low among those that it separates."""

    genes: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # 1 − the mean overlap
    high_in: list[list[int]] = field(default_factory=list)
    low_in: list[list[int]] = field(default_factory=list)
    closest_pairs: list[tuple[int, int]] = field(default_factory=list)  # at the end, the closest first


class _Separation:
    """The distances between the classes under the genes so far, and what is left of each candidate beside those."""

    def __init__(self, profiles: ClassProfiles, size: int, gene_loss: float) -> None:
        self._profiles, self._means = profiles, profiles.means.copy()
        self._first, self._second = np.triu_indices(len(self._means), 1)
        self._stretch = np.ones(len(self._first), np.float32)  # 1 + d² / SCALE
        self._left = np.full(self._means.shape[1], 1 + RIDGE, np.float32)  # each candidate's remaining variance
        self._factor = np.zeros((size, len(self._left)), np.float32)
        # A pair's variance lies halfway between that of its own two classes and that of all classes.
        self._noise_shares = SCALE / 2 * ((profiles.variances + 1) / 2 + RIDGE) / (1 + RIDGE)
        # A gene that is lost at random adds noise in proportion to its signal, which caps what it can add.
        self._saturation = np.array([SCALE * gene_loss / (1 - gene_loss) / 2], np.float32)
        self.path = PanelPath()

    def gains(self, count: int) -> np.ndarray:
        """Return how far each of the first `count` candidates would lower the overlaps."""
        pairs = np.arange(len(self._stretch))
        if len(pairs) > MOST_PAIRS:
            pairs = np.sort(np.argpartition(self._stretch, MOST_PAIRS)[:MOST_PAIRS])
        gains, noise = np.zeros(min(count, len(self._left)), np.float32), self._noise_shares * self._left
        first, second, stretch = self._first[pairs], self._second[pairs], self._stretch[pairs]
        _add_gains(self._means, noise, first, second, stretch, self._saturation, gains)
        return gains

    def add(self, gene: int) -> None:
        means, noise = self._means[:, gene], self._noise_shares[:, gene] * self._left[gene]
        squares = (means[self._first] - means[self._second]) ** 2
        before = self._stretch**-2
        self._stretch += squares / (noise[self._first] + noise[self._second] + self._saturation * squares)
        self._note(gene, before - self._stretch**-2)

        earlier, root = self._factor[: len(self.path.genes)], np.sqrt(self._left[gene])
        row = (self._profiles.covariance[gene] - earlier[:, gene] @ earlier) / root
        row[gene] = root
        self._means -= np.outer(means / root, row)
        self._left = np.maximum(self._left - row**2, RIDGE)
        self._factor[len(earlier)] = row
        self.path.genes.append(gene)
        self.path.scores.append(1 - float(np.mean(self._stretch**-2, dtype=np.float64)))

    def _note(self, gene: int, gains: np.ndarray) -> None:
        """Record the classes of the pairs that gained most from the gene."""
        pairs = np.flatnonzero(gains > gains.max() / 2)
        pairs = pairs[np.argsort(-gains[pairs], kind="stable")]
        first, second, means = self._first[pairs], self._second[pairs], self._profiles.means[:, gene]
        is_higher = means[first] > means[second]
        high = list(dict.fromkeys(np.where(is_higher, first, second).tolist()))
        low = [each for each in dict.fromkeys(np.where(is_higher, second, first).tolist()) if each not in high]
        self.path.high_in.append(high[:NAMED_CLASSES])
        self.path.low_in.append(low[:NAMED_CLASSES])

    def finish(self) -> PanelPath:
        pairs = np.argsort(self._stretch, kind="stable")[:MOST_PAIRS]
        self.path.closest_pairs = list(zip(self._first[pairs].tolist(), self._second[pairs].tolist(), strict=True))
        return self.path


def choose_genes(profiles: ClassProfiles, options: SelectionOptions, shares: np.ndarray | None = None) -> PanelPath:
    """Return the panel among the candidates, of which the first are those of `keep`.

    `shares` is classes × candidates: the part of the limit on a class's total expression that each would use.
    """
    n_classes, n_candidates = profiles.means.shape
    size = min(options.size, n_candidates)
    separation = _Separation(profiles, size, options.gene_loss or 0)
    taken = separation.path.genes
    for gene in range(len(options.keep)):
        separation.add(gene)
    while len(taken) < size:
        gains = separation.gains(candidates_at(options, n_classes, len(taken) + 1))
        if shares is not None:
            gains = _for_their_price(gains, shares, taken, size - len(taken))
        gains[taken] = -1
        if gains.max() < 0:
            break
        separation.add(int(gains.argmax()))
    return separation.finish()


def _for_their_price(gains: np.ndarray, shares: np.ndarray, taken: list[int], n_slots: int) -> np.ndarray:
    """Return the gains, each divided by how many slots' worth of the remaining limit its gene would use."""
    room = np.maximum(1 - shares[:, taken].sum(axis=1, keepdims=True), 1e-30)
    used = (shares[:, : len(gains)] / room).max(axis=0)
    return np.where(used <= 1, gains / np.maximum(used * n_slots, 1), -1)
