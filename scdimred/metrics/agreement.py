"""How well two partitions of the same cells agree. Pairs are counted in Python integers, which cannot overflow."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np

from .labels import IGNORED, Contingency, IgnoreLabels, Labels, contingency


@dataclass(frozen=True)
class PairConfusion:
    """Counts of unordered pairs of cells, which sum to n(n − 1)/2. Unpacks as `a, b, c, d`.

    Attributes
    ----------
    a
        Pairs together in both partitions.
    b
        Pairs together in the truth only.
    c
        Pairs together in the prediction only.
    d
        Pairs apart in both.
    n_cells
        Cells compared.
    n_left_out
        Cells with a missing or ignored label.
    """

    a: int
    b: int
    c: int
    d: int
    n_cells: int
    n_left_out: int

    def __iter__(self) -> Iterator[int]:
        return iter((self.a, self.b, self.c, self.d))


def pair_confusion(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> PairConfusion:
    """Count the pairs of cells by whether each of two labellings puts them in one group.

    Parameters
    ----------
    true, predicted
        One label for each cell. Two Series are matched by their index, anything else by position.
    ignore_labels
        Cells with one of these labels on either side, in any letter case, are left out, as are cells with no label.

    Returns
    -------
    PairConfusion
        The number of pairs together in both (`a`), in `true` only (`b`), in `predicted` only (`c`) and in neither
        (`d`), with `n_cells` and `n_left_out`.
    """
    return _pairs(contingency(true, predicted, ignore_labels))


def rand_index(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> float:
    """Return the Rand index: the share of pairs of cells on which two labellings agree.

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.
    """
    return _rand(pair_confusion(true, predicted, ignore_labels))


def adjusted_rand_index(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> float:
    """Return the adjusted Rand index (ARI): 1 for the same grouping, and about 0 for unrelated ones.

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.
    """
    return _adjusted_rand(pair_confusion(true, predicted, ignore_labels))


def normalized_mutual_info(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> float:
    """Return the normalised mutual information (NMI) of two labellings, from 0 to 1.

    It is their mutual information over the arithmetic mean of their entropies.

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.
    """
    return _normalized_mutual_info(contingency(true, predicted, ignore_labels))


def clustering_scores(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> dict[str, Any]:
    """Return all the scores of a clustering against known labels.

    Parameters
    ----------
    true, predicted, ignore_labels
        As for `metrics.pair_confusion`.

    Returns
    -------
    dict
        `rand_index`, `adjusted_rand_index`, `normalized_mutual_info`, `pair_confusion` (a dictionary of `a`, `b`, `c`
        and `d`), `n_scored` and `n_left_out`.
    """
    return table_scores(contingency(true, predicted, ignore_labels))


def table_scores(table: Contingency) -> dict[str, Any]:
    """Return the `clustering_scores` of a contingency table."""
    pairs = _pairs(table)
    return {
        "rand_index": _rand(pairs),
        "adjusted_rand_index": _adjusted_rand(pairs),
        "normalized_mutual_info": _normalized_mutual_info(table),
        "pair_confusion": dict(zip("abcd", pairs, strict=True)),
        "n_scored": pairs.n_cells,
        "n_left_out": pairs.n_left_out,
    }


def _pairs(table: Contingency) -> PairConfusion:
    both, in_true, in_predicted = (sum(comb(size, 2) for size in sizes[sizes > 1].tolist()) for sizes in _sizes(table))
    apart = comb(table.n_cells, 2) - in_true - in_predicted + both
    return PairConfusion(both, in_true - both, in_predicted - both, apart, table.n_cells, table.n_left_out)


def _sizes(table: Contingency) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number of cells in each pair of labels, each true label and each predicted label."""
    return table.counts.data, table.counts.sum(axis=1), table.counts.sum(axis=0)


def _rand(pairs: PairConfusion) -> float:
    a, b, c, d = pairs
    return (a + d) / (a + b + c + d) if b or c else 1.0


def _adjusted_rand(pairs: PairConfusion) -> float:
    a, b, c, d = pairs
    return 2 * (a * d - b * c) / ((a + b) * (b + d) + (a + c) * (c + d)) if b or c else 1.0


def _normalized_mutual_info(table: Contingency) -> float:
    if table.counts.nnz == len(table.true_names) == len(table.predicted_names):  # the same partition
        return 1.0
    joint, true, predicted = (float(sizes @ np.log(table.n_cells / sizes)) for sizes in _sizes(table))
    return max(2 * (true + predicted - joint) / (true + predicted), 0.0)
