"""What each cell's counts are made of: given sets of genes, and its most expressed genes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.jit import kernel
from ..matrix.block import Block


@kernel(fast=True)
def _sum_members(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, member: np.ndarray, low: int, high: int, out: np.ndarray
) -> None:
    """Members lie from gene `low` to gene `high`. Looking each gene up is slow, so find that part of a row first."""
    for row in range(len(out)):
        genes, values, total = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]], 0.0
        start, stop = np.uint32(len(genes)), np.uint32(0)
        for entry in range(len(genes)):
            inside = (genes[entry] >= low) & (genes[entry] <= high)
            start = min(start, np.uint32(entry) if inside else np.uint32(2**32 - 1))
            stop = max(stop, np.uint32(entry + 1) if inside else np.uint32(0))
        for entry in range(start, stop):
            total += values[entry] * member[genes[entry]]
        out[row] = total


@kernel(fast=True)
def _sum_largest(indptr: np.ndarray, data: np.ndarray, top: int, out: np.ndarray) -> None:
    """Quickselect by counting, not moving: counts have few distinct values, so a few vectorised sweeps find the cut."""
    for row in range(len(out)):
        values = data[indptr[row] : indptr[row + 1]]
        if len(values) == 0:
            out[row] = 0
            continue
        low, high, probe = -np.inf, np.inf, 0  # the cut lies strictly between low and high
        pivot = values[0]
        while True:
            above, at_least, total = np.int32(0), np.int32(0), 0.0
            for entry in range(len(values)):
                above = np.int32(above + (values[entry] > pivot))
                at_least = np.int32(at_least + (values[entry] >= pivot))
                total += values[entry] if values[entry] > pivot else 0
            wanted = min(top, len(values))
            if above <= wanted <= at_least:
                out[row] = total + (wanted - above) * np.float64(pivot)
                break
            low, high = (pivot, high) if above > wanted else (low, pivot)
            probe = (probe + 611) % len(values)  # a stride, so that sorted values are no worst case
            while not low < values[probe] < high:
                probe = probe + 1 if probe + 1 < len(values) else 0
            pivot = values[probe]


@dataclass(frozen=True)
class Composition:
    """Per-cell sums over each mask of `gene_sets`, then over each number of `tops` genes. No value may be negative."""

    gene_sets: Sequence[np.ndarray] = ()
    tops: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.gene_sets) + len(self.tops)

    def measure(self, block: Block, out: Sequence[np.ndarray]) -> None:
        for members, sums in zip(self.gene_sets, out, strict=False):
            low, high = np.uint32(members.argmax()), np.uint32(len(members) - 1 - members[::-1].argmax())
            _sum_members(*block, members.astype(np.uint8), low, high, sums)
        for top, sums in zip(self.tops, out[len(self.gene_sets) :], strict=True):
            _sum_largest(block.indptr, block.data, int(top), sums)
