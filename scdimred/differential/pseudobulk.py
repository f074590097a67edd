"""The sums of each sample's counts in each group, for as many groups at a time as the budget holds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..engine import budget
from ..matrix.matrix import Matrix
from ..stats.bands import cut_by_weight
from ..stats.grouped import crossed, grouped_sums
from ..stats.moments import Groups

HELD_SHARE = 0.25  # of the budget, for the sums of the groups that wait to be tested


class Pseudobulks(NamedTuple):
    samples: np.ndarray
    sums: np.ndarray  # those samples × genes


def pseudobulks(counts: Matrix, groups: Groups, samples: Groups, min_cells: int) -> Iterator[Pseudobulks]:
    """Yield the sums of each group in turn, without the samples that have under `min_cells` cells in it."""
    units, members = crossed([groups, samples])
    large = units.sizes() >= min_cells
    codes = np.append(np.where(large, large.cumsum() - 1, -1), -1).astype(np.int32)[units.codes]
    members = members[large]
    starts = members[:, 0].searchsorted(np.arange(groups.count + 1))
    n_bytes = 4 * counts.shape[1] * np.diff(starts)
    budget.require(2 * n_bytes.max(), f"Testing {counts.shape[1]} genes in {np.diff(starts).max()} samples")
    for batch in cut_by_weight(n_bytes, max(HELD_SHARE * budget.room(), 1)):
        first, last = starts[batch.start], starts[batch.stop]
        cells = (first <= codes) & (codes < last)
        sums = np.empty((0, counts.shape[1]), np.float32)  # which also lets go of the last batch
        if last > first:
            sums = grouped_sums(counts.take(cells), Groups(codes[cells] - first, last - first), np.float32)
        for group in range(batch.start, batch.stop):
            start, stop = starts[group : group + 2]
            yield Pseudobulks(members[start:stop, 1], sums[start - first : stop - first])
