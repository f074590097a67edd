"""Sums of groups × genes that are computed a band of genes at a time, and then read a group at a time."""

import numpy as np

from ..engine import budget
from ..engine.scratch import IN_MEMORY_SHARE, ScratchArray


class GroupTable:
    """Several sums for each group and gene. They go to scratch if they would take much of the budget."""

    def __init__(self, n_sums: int, n_groups: int, n_genes: int) -> None:
        self._in_memory = 8 * n_sums * n_groups * n_genes <= IN_MEMORY_SHARE * (budget.usable() - budget.held())
        self._bands: list[np.ndarray | ScratchArray] = []
        self.overall = np.empty((n_sums, 0))  # sums × genes, over all groups

    def append(self, band: np.ndarray) -> None:
        """Add the next genes, as sums × groups × genes."""
        self.overall = np.hstack([self.overall, band.sum(axis=1)])
        by_group = band.swapaxes(0, 1)
        if self._in_memory:
            self._bands.append(by_group)
            return
        self._bands.append(stored := ScratchArray(by_group.shape, band.dtype))
        for group in range(len(by_group)):
            stored[group : group + 1] = by_group[group]

    def __getitem__(self, group: int) -> np.ndarray:
        """Return one group's sums × genes."""
        pieces = [band[group : group + 1][0] for band in self._bands]
        return pieces[0] if len(pieces) == 1 else np.hstack(pieces)
