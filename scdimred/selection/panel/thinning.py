"""Copies of the sampled cells with fewer counts, so that a panel also works in an assay that detects less.

Counts are recovered from normalised values by taking each cell's smallest value to be one count.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ...engine.jit import kernel
from .sample import CellSample

CHECKED_CELLS = 64
MOST_THINNED = 100  # a larger count hardly changes once it is normalised again


@kernel
def _uniform(seed: int, cell: int, gene: int) -> float:
    """Return a number from 0 to 1 by the SplitMix64 hash, so that no draw depends on which other genes there are."""
    bits = (np.uint64(cell) << np.uint64(32) | np.uint64(gene)) + np.uint64(seed + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))) / 2.0**64


@kernel
def _thin(
    indptr: np.ndarray,
    indices: np.ndarray,
    amounts: np.ndarray,
    one_count: np.ndarray,
    capture: float,
    seed: int,
) -> None:
    """Keep each count with the probability `capture`, and scale what is kept to the same expected amount."""
    chances_of_none, odds = (1 - capture) ** np.arange(MOST_THINNED + 1), capture / (1 - capture)
    for cell in range(len(one_count)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            count = round(min(amounts[entry] / one_count[cell], MOST_THINNED + 1))
            if 0 < count <= MOST_THINNED:
                kept, chance, left = 0, chances_of_none[count], _uniform(seed, cell, indices[entry])
                while left > chance and kept < count:  # invert the binomial distribution
                    left -= chance
                    chance *= odds * (count - kept) / (kept + 1)
                    kept += 1
                amounts[entry] = kept * one_count[cell] / capture


@kernel
def _smallest(indptr: np.ndarray, data: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each row's smallest value above zero, or infinity."""
    smallest = np.full(len(rows), np.inf)
    for number, row in enumerate(rows):
        for value in data[indptr[row] : indptr[row + 1]]:
            if 0 < value < smallest[number]:
                smallest[number] = value
    return smallest


def _unlogged(values: np.ndarray, log_base: float | None) -> np.ndarray:
    if not log_base:
        return values.copy()
    amounts = values * values.dtype.type(np.log(log_base))
    return np.expm1(amounts, out=amounts)


def holds_counts(sample: CellSample, log_base: float | None) -> bool:
    """Return whether the values of a cell, before the logarithm, are whole multiples of its smallest."""
    some = sample.values[sample.rows[:: -(-len(sample.rows) // CHECKED_CELLS)]]
    smallest = _smallest(some.indptr, some.data, np.arange(some.shape[0]))
    counts = _unlogged(some.data, log_base) / np.repeat(_unlogged(smallest, log_base), np.diff(some.indptr))
    counts = counts[(counts != 0) & (np.abs(counts - 1) > 1e-3) & (counts <= MOST_THINNED)]  # the others say nothing
    return bool(len(counts) and counts.min() > 0 and np.mean(np.abs(counts - np.rint(counts)) < 0.01) > 0.5)


def thinned(candidates: CellSample, whole: CellSample, capture: float, log_base: float | None, seed: int) -> CellSample:
    """Return the cells of `candidates` with that share of their counts. `whole` is the same cells with all genes."""
    values = candidates.values
    one_count = _unlogged(_smallest(whole.values.indptr, whole.values.data, whole.rows), log_base)
    amounts = _unlogged(values.data, log_base)
    _thin(values.indptr, values.indices, amounts, one_count, float(capture), int(seed))
    if log_base:
        np.log1p(amounts, out=amounts)
        amounts /= amounts.dtype.type(np.log(log_base))
    return replace(candidates, values=sp.csr_matrix((amounts, values.indices, values.indptr), values.shape))
