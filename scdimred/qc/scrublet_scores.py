"""Scrublet (Wolock et al. 2019): a cell is a doublet if its neighbours are mostly sums of two cells of its sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..decomposition.krylov import krylov_components
from ..engine import budget
from ..engine.jit import kernel
from ..engine.threads import spans, thread_map
from ..graph.knn import Index
from ..matrix.matrix import Matrix
from ..matrix.scan import load_dense
from ..matrix.source import csr_source
from ..preprocessing.normalization import Normalizer
from ..preprocessing.scaling import Scaler
from ..selection.variable_genes import Cutoffs, binned_dispersions
from ..stats.grouped import grouped_moments
from ..stats.matmul import project
from ..stats.moments import Groups
from ..stats.totals import cell_totals
from .by_sample import TASK_BYTES, LoadedPart, Part, map_parts, scorable_samples

FEWEST_CELLS = 3  # of a gene that is used
LARGEST_PART = 2**15  # a larger sample is scored in random parts, as the search grows faster than the cells
VARIABLE = Cutoffs(0.0125, 3, 0.5, np.inf)
GENES_PER_COMPONENT = 10  # at least, however few pass the cutoffs
PCA_TOLERANCE = 0.03
FEW_CELLS = 256  # whose PCs come more quickly, and exactly, from their own products
SEARCH_ROWS = 4096
# Scores level off near 0.5, as real doublets are among the neighbours. At this one, a third of cells are doublets.
CEILING, CEILING_RATE = 0.25, 0.05  # the highest default threshold, at this expected rate


@dataclass(frozen=True)
class ScrubletOptions:
    ratio: float  # simulated doublets a cell
    rate: float  # the expected share of doublets
    n_comps: int
    n_neighbors: int | None
    metric: str
    seed: int


class Scored(NamedTuple):
    """One sample, or part of one."""

    sample: int
    rows: np.ndarray
    scores: np.ndarray
    simulated: np.ndarray  # their scores
    parents: np.ndarray  # of the simulated doublets, as rows of the whole matrix
    n_neighbors: int


def _parts(counts: Matrix, samples: Groups, seed: int) -> Iterator[Part]:
    for sample, rows in scorable_samples(counts, samples):
        shuffled = np.random.default_rng(seed).permutation(rows)
        yield from (Part(sample, np.sort(part)) for part in np.array_split(shuffled, -(-len(rows) // LARGEST_PART)))


def _variable_genes(fewest: int, normalized_cells: Matrix, parts: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the genes to use as a mask of parts × genes, and how many entries each part has among them."""
    found = grouped_moments(normalized_cells, parts, detected=True)
    assert found.detected is not None
    chosen = (found.detected >= FEWEST_CELLS) & (found.scatter > 0)
    for mask, mean, variance in zip(chosen, found.mean, found.variance(), strict=True):
        if mask.sum() > fewest:
            means, _, scores = binned_dispersions(mean[mask], variance[mask], "seurat", 20)
            passed = VARIABLE.passed(means, scores)
            if passed.sum() < fewest:
                passed[np.argsort(-scores)[:fewest]] = True
            mask[mask.copy()] = passed
    return chosen, (found.detected * chosen).sum(axis=1)


def _principal_scores(matrix: Matrix, n_comps: int, seed: int) -> np.ndarray:
    """Return the PCs of a Matrix whose genes are centred."""
    if matrix.shape[0] <= FEW_CELLS:
        dense = load_dense(matrix)
        squares, directions = np.linalg.eigh(dense @ dense.T)
        return (directions * np.sqrt(squares.clip(0)))[:, -n_comps:]
    found = krylov_components(matrix := matrix.cached(TASK_BYTES / 2), n_comps, True, PCA_TOLERANCE, seed)
    return project(matrix, found.center, found.axes)[:]


def _score(options: ScrubletOptions, part: LoadedPart) -> Scored | None:
    counts = Matrix.of(csr_source("the sample", part.counts))
    n, n_genes = counts.shape
    if n_genes < 2:
        return None
    totals = np.maximum(cell_totals(counts).total, 1e-9).astype(np.float32)
    scaled = Scaler().fit_transform(Normalizer(1e6).fit_transform(counts))
    cells = _principal_scores(scaled, min(options.n_comps, n - 1, n_genes), options.seed)
    # Normalising, scaling and projecting are linear, so a doublet lies between its parents, nearer the deeper one.
    parents = np.random.default_rng(options.seed).integers(n, size=(max(int(n * options.ratio), 1), 2))
    weights = totals[parents] / totals[parents].sum(axis=1, keepdims=True)
    points = np.vstack([cells, np.einsum("ij,ijk->ik", weights, cells[parents])])

    n_neighbors, ratio = options.n_neighbors or round(0.5 * np.sqrt(n)), len(parents) / n
    k = min(round(n_neighbors * (1 + ratio)), len(points))
    index = Index(points, metric=options.metric, seed=options.seed)
    effort = index.tune(points, k)
    hits = thread_map(
        lambda s: (index.search(points[s], effort).indices >= n).sum(axis=1), spans(len(points), SEARCH_ROWS)
    )
    share = (np.concatenate(hits) + 1) / (k + 2)
    doublet = share * options.rate / ratio
    scores = (doublet / (doublet + (1 - share) * (1 - options.rate))).astype(np.float32)
    return Scored(part.sample, part.rows, scores[:n], scores[n:], part.rows[parents], n_neighbors)


def scrublet_bytes(n_cells: int, ratio: float) -> float:
    return TASK_BYTES + (40 + 12 * ratio) * n_cells


def scrublet_scores(counts: Matrix, samples: Groups, options: ScrubletOptions) -> Iterator[Scored]:
    """Score the cells of each sample. Samples that are too small are left out."""
    budget.require(scrublet_bytes(counts.shape[0], options.ratio), "Scrublet")
    choose_genes = partial(_variable_genes, GENES_PER_COMPONENT * options.n_comps)
    return map_parts(counts, list(_parts(counts, samples, options.seed)), choose_genes, partial(_score, options))


def threshold_for(observed: np.ndarray, simulated: np.ndarray, rate: float) -> float:
    """The score above which a cell is called a doublet: the `valley`, or a ceiling where that is higher or absent.

    The odds of a score are proportional to those of the expected rate, so the ceiling's must rise in step. Among
    cells that are all alike, many singlets pass it even so, and it is raised until it calls no more than expected.
    """
    odds = _odds(CEILING) * max(_odds(rate) / _odds(CEILING_RATE), 1)
    ceiling = max(round(odds / (1 + odds), 6), float(np.quantile(observed, 1 - rate, method="higher")))
    return min(valley(simulated) or ceiling, ceiling)


def _odds(probability: float) -> float:
    return probability / (1 - probability)


def valley(simulated: np.ndarray) -> float | None:
    """The score between the two modes of simulated doublets: those of one cell type, and those of two."""
    heights, edges = np.histogram(simulated, 256)
    lowest = _between_two_peaks(heights.astype(np.float64))
    return None if lowest < 0 else float(edges[lowest : lowest + 2].mean())


@kernel
def _between_two_peaks(heights: np.ndarray) -> int:
    """Smooth until under three peaks are left. Returns the lowest bin between two, or −1."""
    last, n_peaks, lowest = len(heights) - 1, 3, 0
    while n_peaks > 2:
        before = heights[0]
        for at in range(len(heights)):
            before, heights[at] = heights[at], (before + heights[at] + heights[min(at + 1, last)]) / 3
        n_peaks, rising = 0, True
        for at in range(len(heights)):
            following = heights[at + 1] if at < last else -1.0
            if n_peaks == 1 and heights[at] < heights[lowest]:
                lowest = at
            if rising and following < heights[at]:
                n_peaks, lowest = n_peaks + 1, at if n_peaks == 0 else lowest
            rising = following > heights[at] or (rising and following == heights[at])
    return lowest if n_peaks == 2 else -1
