"""A classifier of doublets, trained on artificial doublets against the cells of their sample.

The idea is that of scDblFinder (Germain et al. 2021). Here the classifier is a small neural network on PCs and on
measures of a cell's size. It is trained on a bounded number of cells, and then scores all of them in one pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.threads import spans
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import BLOCK_ROWS
from ..matrix.transforms import Log1p
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups
from ..stats.totals import cell_totals
from . import network
from .by_sample import TASK_BYTES, LoadedPart, Part, map_parts, own_genes, parts_at_once, scorable_samples, together

N_GENES, N_COMPS = 1500, 24
FEWEST_COMPS, CELLS_PER_COMP = 3, 80  # further PCs would single out the cells that they were fitted on
TRAINING_CELLS, ARTIFICIAL_DOUBLETS = 6144, 8192  # of a sample
PCA_CELLS, PCA_ITERATIONS = 2048, 3  # and half as many artificial doublets
KEPT_SHARES = np.linspace(0.5, 1, 8)  # of two cells' counts: a real doublet yields less than their sum
SIZE_WEIGHT = 1.25  # of each measure of size, beside the average PC
HEAVIEST = 3  # a cell weighs in the PCA by its counts, up to this many times the median cell's
ROWS = 128  # that are dense at a time, so that they stay in cache
TOSSES = 2**16
RATE_PER_CELL, HIGHEST_RATE = 0.008 / 1000, 0.3
PRECISION = 0.6  # that further calls must have
TRUST, MOST_OVER_EXPECTED = 0.6, 0.05  # how far the rate goes from the expected towards the measured one


class SampleScores(NamedTuple):
    sample: int
    rows: np.ndarray
    scores: np.ndarray
    artificial: np.ndarray  # the scores of the artificial doublets


@dataclass(frozen=True)
class Description:
    """The map from a cell's counts to its PCs and its measures of size."""

    target: float  # the total that cells are scaled to
    center: np.ndarray
    axes: np.ndarray

    def of(self, counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Describe cells by their dense counts of the chosen genes, and their totals over all genes."""
        centered = _logged(counts, totals, self.target)
        centered -= self.center
        components = centered @ self.axes
        unexplained = np.vecdot(centered, centered) - np.vecdot(components, components)
        sizes = np.column_stack([totals, _sizes(counts), np.maximum(unexplained, 0)])
        return np.hstack([components, np.log1p(sizes)], dtype=np.float32)


@dataclass(frozen=True)
class Classifier:
    sample: int
    genes: np.ndarray  # a mask
    description: Description
    mean: np.ndarray  # with `mix`, it standardises a description
    mix: np.ndarray
    layers: network.Layers
    artificial: np.ndarray  # the scores of the artificial doublets

    def scores(self, described: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(network.log_odds(self.layers, (described - self.mean) @ self.mix) / 2)) / 2


def _logged(counts: np.ndarray, totals: np.ndarray, target: float) -> np.ndarray:
    scaled = counts * (target / np.maximum(totals, 1)).astype(np.float32)[:, None]
    scaled += 1  # numpy's log is much faster than its log1p
    return np.log(scaled, out=scaled)


@kernel(fast=True)
def _sizes(counts: np.ndarray) -> np.ndarray:
    """Return each cell's sum, its number of detected genes, and its number of genes with over two counts."""
    sizes = np.empty((len(counts), 3), np.float32)
    for row in range(len(counts)):
        total, detected, abundant = np.float32(0), np.int32(0), np.int32(0)
        for gene in range(counts.shape[1]):
            total += counts[row, gene]
            detected = np.int32(detected + (counts[row, gene] > 0))
            abundant = np.int32(abundant + (counts[row, gene] > 2))
        sizes[row, 0], sizes[row, 1], sizes[row, 2] = total, detected, abundant
    return sizes


@kernel
def _thinned_sums(cells: np.ndarray, pairs: np.ndarray, heads: np.ndarray, toss: int) -> np.ndarray:
    """Sum pairs of cells, and keep each count on the toss of a coin.

    `heads` is the running number of heads in a circle of TOSSES tosses, so a binomial draw is one difference.
    """
    sums, before = np.empty((len(pairs), cells.shape[1]), np.float32), heads[toss]
    for row in range(len(pairs)):
        first, second = cells[pairs[row, 0]], cells[pairs[row, 1]]
        for gene in range(len(first)):
            toss += int(first[gene] + second[gene] + np.float32(0.5))
            so_far = toss // TOSSES * heads[TOSSES] + heads[toss % TOSSES]
            sums[row, gene], before = so_far - before, so_far
    return sums


def _artificial_doublets(cells: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield blocks of thinned sums of two cells, without end."""
    circles = [np.r_[0, np.cumsum(rng.random(TOSSES) < share)] for share in KEPT_SHARES]
    while True:
        for heads in circles:
            yield _thinned_sums(cells, rng.integers(len(cells), size=(ROWS, 2)), heads, int(rng.integers(TOSSES)))


def _variable_genes(normalized_cells: Matrix, parts: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return each part's genes with the largest variance of logged values, and a bound on its entries among them."""
    scatter = grouped_moments(normalized_cells.then(Log1p()), parts).scatter
    chosen = np.zeros(scatter.shape, bool)
    np.put_along_axis(chosen, np.argsort(-scatter, axis=1, kind="stable")[:, :N_GENES], True, axis=1)
    chosen &= scatter > 0
    return chosen, parts.sizes() * chosen.sum(axis=1)


def _fit_description(cells: np.ndarray, doublets: Iterator[np.ndarray], rng: np.random.Generator) -> Description:
    """Find rough PCs of cells and doublets together, by subspace iteration."""
    some = cells[rng.permutation(len(cells))[:PCA_CELLS]]
    target = float(np.median(some.sum(axis=1)))
    both = np.vstack([some, *islice(doublets, len(some) // (2 * ROWS))])
    centered = _logged(both[:, :-1], totals := both.sum(axis=1), target)
    centered -= (center := centered.mean(axis=0))
    centered *= np.sqrt(np.minimum(totals / target, HEAVIEST))[:, None]
    n_comps = min(FEWEST_COMPS + len(some) // CELLS_PER_COMP, N_COMPS)
    basis = rng.standard_normal((len(center), n_comps + 8), np.float32)
    for _ in range(PCA_ITERATIONS):
        basis = np.linalg.qr(centered.T @ (centered @ basis))[0]
    scores = centered @ basis
    return Description(target, center, basis @ np.linalg.eigh(scores.T @ scores)[1][:, -n_comps:])


def _standardizer(described: np.ndarray, n_comps: int) -> np.ndarray:
    """Return a matrix that scales the PCs all alike, and whitens the measures of size, which are much alike."""
    mix = np.eye(described.shape[1]) / np.sqrt(described[:, :n_comps].var(axis=0).mean() + 1e-6)
    variances, directions = np.linalg.eigh(np.cov(described[:, n_comps:].T))
    mix[n_comps:, n_comps:] = SIZE_WEIGHT * directions / np.sqrt(variances + 1e-5)
    return mix.astype(np.float32)


def _train(totals: np.ndarray, seed: int, part: LoadedPart) -> Classifier | None:
    n_cells, n_genes = part.counts.shape
    if n_genes < 2:
        return None
    rng = np.random.default_rng(seed)
    part.counts.resize(n_cells, n_genes + 1)
    cells = part.counts.astype(np.float32, copy=False).toarray()
    cells[:, -1] = np.maximum(totals[part.rows] - cells.sum(axis=1), 0)  # all the other genes, as one
    doublets = _artificial_doublets(cells, rng)
    description = _fit_description(cells, doublets, rng)
    real, artificial = (
        np.vstack([description.of(block[:, :-1], block.sum(axis=1)) for block in blocks])
        for blocks in ((cells[rows] for rows in spans(n_cells, ROWS)), islice(doublets, ARTIFICIAL_DOUBLETS // ROWS))
    )
    mean, mix = real.mean(axis=0), _standardizer(np.vstack([real, artificial]), description.axes.shape[1])
    layers = network.train((real - mean) @ mix, (artificial - mean) @ mix, rng)
    classifier = Classifier(part.sample, part.genes, description, mean, mix, layers, np.empty(0))
    return replace(classifier, artificial=classifier.scores(artificial))


def _score(classifiers: list[Classifier], part: Matrix, codes: np.ndarray, totals: np.ndarray) -> tuple:
    scores = np.empty(part.shape[0], np.float32)
    for code, positions, block in own_genes(np.array([each.genes for each in classifiers]), part, codes):
        classifier = classifiers[code]
        counts = block.to_csr(len(classifier.description.center)).toarray()
        scores[positions] = classifier.scores(classifier.description.of(counts, totals[positions]))
    return None, scores


def classifier_bytes(n_cells: int) -> int:
    return TASK_BYTES + 8 * TRAINING_CELLS * N_GENES + 40 * n_cells


def classifier_scores(counts: Matrix, samples: Groups, seed: int) -> Iterator[SampleScores]:
    """Score the cells of each sample from 0 to 1. Samples that are too small are left out."""
    budget.require(classifier_bytes(counts.shape[0]), "Finding doublets")
    totals, rows = cell_totals(counts).total, dict(scorable_samples(counts, samples))
    draws = {sample: np.random.default_rng(seed).permutation(own)[:TRAINING_CELLS] for sample, own in rows.items()}
    parts = [Part(sample, np.sort(drawn)) for sample, drawn in draws.items()]
    trained = map_parts(counts, parts, _variable_genes, partial(_train, totals, seed))
    while classifiers := list(islice(trained, parts_at_once(counts.shape[1]))):
        matrix, numbers, groups = together(counts.astype(np.float32), [rows[each.sample] for each in classifiers])
        scores, per_cell = np.empty(len(numbers), np.float32), [groups.codes, totals[numbers]]
        score, dense_bytes = partial(_score, classifiers), 8 * BLOCK_ROWS * N_GENES
        scan(matrix, score, per_cell=per_cell, into=[scores], label="Scoring", work_bytes=dense_bytes)
        for code, each in enumerate(classifiers):
            yield SampleScores(each.sample, rows[each.sample], scores[groups.codes == code], each.artificial)


def rate_from_size(n_cells: int) -> float:
    """Return the share of doublets that 10x Genomics' chips give at this number of cells."""
    return min(RATE_PER_CELL * n_cells, HIGHEST_RATE)


def threshold_at(found: SampleScores, expected: float) -> float:
    """Return the score above which a cell is called a doublet.

    Half of all doublets score above the median artificial one, which gives an estimate of the sample's rate. Singlets
    there make it too high, so it is drawn towards the expected rate, and that share of the cells is called. More are
    called for as long as the artificial doublets' scores imply that most of the further cells are doublets.
    """
    measured = min(2 * float(np.mean(found.scores > np.median(found.artificial))), HIGHEST_RATE)
    rate = min(measured, expected + min(TRUST * (measured - expected), MOST_OVER_EXPECTED))
    ranked = np.sort(found.scores)[::-1]
    recall = 1 - np.searchsorted(np.sort(found.artificial), ranked, side="right") / len(found.artificial)
    gains = np.r_[0, measured * len(ranked) * recall - PRECISION * np.arange(1, len(ranked) + 1)]
    return max(float(ranked[max(int(rate * len(ranked)), gains.argmax())]), 0.5)
