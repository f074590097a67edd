"""Totals and detections of every cell and gene, and what sort of numbers the matrix holds, in one pass."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from .composition import Composition

MIN_GENES = 200  # the customary limit for a cell
LARGEST_LOG = 30.0  # above log2 of any count: larger values are not logarithms


class Totals(NamedTuple):
    detected: np.ndarray  # how many values are not zero
    total: np.ndarray


class Limits(NamedTuple):
    """Inclusive limits on one field of `Totals`."""

    field: str
    low: float = -np.inf
    high: float = np.inf

    def mask(self, totals: Totals) -> np.ndarray:
        values = getattr(totals, self.field)
        return (values >= self.low) & (values <= self.high)


class Numbers(NamedTuple):
    """Whether the matrix has any fractional, negative or large value."""

    fractional: bool
    negative: bool
    large: bool  # above LARGEST_LOG

    @classmethod
    def of(cls, values: np.ndarray) -> "Numbers":
        return cls(*(bool(each.any()) for each in (values > np.floor(values), values < 0, values > LARGEST_LOG)))


NO_LIMITS, NO_COMPOSITION = Limits("total"), Composition()


@kernel(fast=True)
def _add_totals(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    by_total: bool,
    low: float,
    high: float,
    cell_detected: np.ndarray,
    cell_total: np.ndarray,
    genes: np.ndarray,
    sorts: np.ndarray,
) -> None:
    fractional, negative, large = False, False, False
    for row in range(len(indptr) - 1):
        columns, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        detected, total = 0, 0.0
        for entry in range(len(values)):
            value = values[entry]
            detected += value != 0
            total += value
            fractional |= value != np.floor(value)
            negative |= value < 0
            large |= value > np.float32(LARGEST_LOG)
        cell_detected[row], cell_total[row] = detected, total
        sums = genes[int(low <= (total if by_total else detected) <= high)]
        if detected == len(values):
            for entry in range(len(values)):
                add_lanes(sums, columns[entry], (1.0, np.float64(values[entry])))
        else:
            for entry in range(len(values)):
                add_lanes(sums, columns[entry], (np.float64(values[entry] != 0), np.float64(values[entry])))
    sorts[0] += fractional
    sorts[1] += negative
    sorts[2] += large


def _partition_totals(limits: Limits, composition: Composition, part: Matrix) -> tuple[Any, ...]:
    detected, total = np.empty(part.shape[0], np.int32), np.empty(part.shape[0])
    genes, sorts = np.zeros((2, part.shape[1], 2)), np.zeros(3, np.int64)  # genes: cells outside, then inside, limits
    parts = np.empty((len(composition), part.shape[0]))
    rule = limits.field == "total", float(limits.low), float(limits.high)
    for rows, block in part.blocks():
        _add_totals(*block, *rule, detected[rows], total[rows], genes, sorts)
        composition.measure(block, [*parts[:, rows]])
    return (genes, sorts), detected, total, *parts


def survey(matrix: Matrix, limits: Limits = NO_LIMITS, composition: Composition = NO_COMPOSITION) -> np.ndarray:
    """Compute and cache the totals of cells and genes, and return the sums of `composition`.

    Gene totals are also kept for the cells within `limits`, so that a filter by those limits needs no new pass.
    """
    if not matrix.keeps_zeros:
        raise InputError(
            "A scaled matrix has no counts to total. Do this step before pp.scale, pp.regress_out or other centring."
        )
    cells = Totals(np.empty(matrix.shape[0], np.int32), np.empty(matrix.shape[0]))
    parts = np.empty((len(composition), matrix.shape[0]), matrix.dtype)
    function = partial(_partition_totals, limits, composition)
    genes, sorts = scan(matrix, function, into=[*cells, *parts], label="Counting")
    stats, key, numbers = matrix.stats, matrix.key("totals"), Numbers(*(sorts > 0).tolist())
    stats.per_cell.update({(*key, field): values for field, values in cells._asdict().items()})
    stats.per_gene[key] = genes.sum(axis=0).T
    stats.next_filter = None if limits is NO_LIMITS else (limits.mask(cells), {key: genes[1].T})
    # Any subset of counts is counts, but a subset of other values may lose the fractional or negative ones.
    (stats.overall if numbers.fractional or numbers.negative else stats.inherited)[key] = numbers
    return parts


def known_cell_totals(matrix: Matrix) -> np.ndarray | None:
    return matrix.stats.per_cell.get((*matrix.key("totals"), "total"))


def cell_totals(matrix: Matrix, filtering: Limits = NO_LIMITS) -> Totals:
    if known_cell_totals(matrix) is None:
        survey(matrix, filtering)
    return Totals(*(matrix.stats.per_cell[*matrix.key("totals"), field] for field in Totals._fields))


def gene_totals(matrix: Matrix) -> Totals:
    if matrix.key("totals") not in matrix.stats.per_gene:
        survey(matrix)
    detected, total = matrix.stats.per_gene[matrix.key("totals")]
    return Totals(detected.astype(np.int64), total.copy())


def known_numbers(matrix: Matrix) -> Numbers | None:
    return (matrix.stats.inherited | matrix.stats.overall).get(matrix.key("totals"))


def numbers_in(matrix: Matrix) -> Numbers:
    if known_numbers(matrix) is None:
        survey(matrix)
    return (matrix.stats.inherited | matrix.stats.overall)[matrix.key("totals")]
