"""Differential expression in one group of cells: which genes to test, and the size of each sample."""

import numpy as np

from ..engine.threads import spans
from ..errors import counted
from .design import Comparison, Untestable
from .quasi_likelihood import CHUNK_ENTRIES, Effects, condition_effects

MIN_COUNT, MIN_TOTAL = 10, 15  # in a sample of the median depth, and in all samples
AMPLE_TOTAL = 200  # with this many counts over many donors, a gene can be tested though no sample has MIN_COUNT
MIN_SAMPLES, SHARE_OF_SAMPLES = 2, 0.25  # the share is of the condition with fewer donors
TRIMMED = 0.3  # of the genes at each end of the fold changes, which take no part in the sizes
SATURATION = 0.1  # a usual dispersion: past 1 / this many counts, a gene says little more about the size
MIN_GENES = 3  # to tell a change in one of them from a change in size


def _expressed(sums: np.ndarray, comparison: Comparison) -> np.ndarray:
    """Return the genes with enough counts to test. The rule does not look at which samples have them."""
    depths = sums.sum(axis=1, dtype=np.float64)[comparison.rows]
    totals, n_well_counted, n_detected = np.zeros((3, sums.shape[1]))
    for row, depth in zip(comparison.rows, depths / np.median(depths), strict=True):
        totals += sums[row]
        n_well_counted += sums[row] >= MIN_COUNT * depth
        n_detected += sums[row] > 0
    needed = max(MIN_SAMPLES, SHARE_OF_SAMPLES * np.bincount(comparison.treated).min())
    well_counted = (n_well_counted >= needed) & (totals >= MIN_TOTAL)
    return np.flatnonzero(well_counted | ((n_detected >= needed) & (totals >= AMPLE_TOTAL)))


def sample_sizes(counts: np.ndarray, treated: np.ndarray) -> np.ndarray:
    """Return each sample's size: a weighted sum of its counts of the genes that the condition changes least.

    Genes are trimmed by fold change as in TMM (Robinson and Oshlack 2010), but between the conditions' sums. The zeros
    of a small sample then stay in its size, where a mean of log ratios would drop them and overrate it.
    """
    before, after = (counts.sum(axis=1, where=side, dtype=np.float64) for side in (~treated, treated))
    totals, share = before + after, after.sum() / (before + after).sum()
    changes = np.log((after + share) / (before + 1 - share))
    low, high = np.quantile(changes, [TRIMMED, 1 - TRIMMED], method="nearest")
    weights = ((low <= changes) & (changes <= high)) / (1 + SATURATION * totals / len(treated))
    sizes = np.zeros(len(treated))
    for genes in spans(len(counts), max(CHUNK_ENTRIES // len(treated), 1)):
        sizes += weights[genes] @ counts[genes]
    return np.maximum(sizes, weights[weights > 0].min() / 2)  # half a count, for a sample with none of these genes


def gene_effects(sums: np.ndarray, comparison: Comparison) -> tuple[np.ndarray, np.ndarray, Effects]:
    """Test the genes of samples × genes. Return those tested, their mean counts in a sample, and the effects."""
    genes = _expressed(sums, comparison)
    if len(genes) < MIN_GENES:
        raise Untestable(f"only {counted(len(genes), 'gene')} had enough counts, and {MIN_GENES} are needed")
    counts = sums.T[np.ix_(genes, comparison.rows)]
    effects = condition_effects(counts, sample_sizes(counts, comparison.treated), comparison)
    return genes, counts.mean(axis=1, dtype=np.float64), effects
