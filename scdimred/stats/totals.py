"""Totals and detections of every cell and gene, and what sort of numbers the matrix holds, in one pass."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..errors import InputError
from ..matrix.block import Buffers
from ..matrix.matrix import Matrix
from ..matrix.scan import add, load_sparse, scan
from .composition import Composition

MIN_GENES = 200  # the customary limit for a cell
LARGEST_LOG = 30.0  # above log2 of any count: larger values are not logarithms
MIN_CELLS = 3  # the customary limit for a gene
POOR_SHARE = 0.4  # of the usual cell's genes: a limit that is lowered for shallow data stays under this
OUTSIDE, INSIDE, POOR = range(3)  # the classes of cells whose genes are totalled apart
ENTRY = np.dtype([("row", "i8"), ("gene", "u4"), ("class", "u1"), ("value", "f8")])  # one that is set aside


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
    poor_below: float,
    cell_detected: np.ndarray,
    cell_total: np.ndarray,
    cell_class: np.ndarray,
    genes: np.ndarray,
    sorts: np.ndarray,
    aside: np.ndarray,
) -> int:
    """List in `aside` the entries of poor cells, and each gene's first few in each class. Return their number."""
    fractional, negative, large, n_aside = False, False, False, 0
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
        own = POOR if detected < poor_below else int(low <= (total if by_total else detected) <= high)
        cell_detected[row], cell_total[row], cell_class[row] = detected, total, own
        sums, few = genes[own], np.inf if own == POOR else MIN_CELLS - 1.0
        for entry in range(len(values)):
            gene, value = columns[entry], np.float64(values[entry])
            if detected == len(values) or value != 0:
                before = sums[gene, 0]
                add_lanes(sums, gene, (1.0, value))
                if before < few:
                    aside[n_aside] = indptr[row] + entry
                    n_aside += 1
    sorts[0] += fractional
    sorts[1] += negative
    sorts[2] += large
    return n_aside


def _still_needed(most_entries: int, genes: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return the entries of genes that are still rare, and those of poor cells unless they are too many."""
    poor = entries["class"] == POOR
    rare = genes[entries["class"], entries["gene"], 0] < MIN_CELLS
    return entries[rare | poor if poor.sum() <= most_entries else rare]


def _partition_totals(rule: tuple[Any, ...], most_entries: int, composition: Composition, part: Matrix) -> Any:
    n_rows, buffers, row_numbers = part.shape[0], Buffers(), part.row_numbers()
    detected, total, classes = np.empty(n_rows, np.int32), np.empty(n_rows), np.empty(n_rows, np.uint8)
    genes, sorts, set_aside = np.zeros((3, part.shape[1], 2)), np.zeros(3, np.int64), [np.empty(0, ENTRY)]
    parts = np.empty((len(composition), n_rows))
    for rows, block in part.blocks():
        aside = buffers.get("aside", len(block.data), np.int64)
        aside = aside[: _add_totals(*block, *rule, detected[rows], total[rows], classes[rows], genes, sorts, aside)]
        cells = rows.start + np.searchsorted(block.indptr, aside, side="right") - 1
        columns = row_numbers[cells], block.indices[aside], classes[cells], block.data[aside]
        set_aside.append(np.asarray(np.rec.fromarrays(columns, ENTRY)))
        composition.measure(block, [*parts[:, rows]])
    return (genes, sorts, _still_needed(most_entries, genes, np.concatenate(set_aside))), detected, total, *parts


def _merge_totals(most_entries: int, left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    genes, sorts = add(left[:2], right[:2])
    return genes, sorts, _still_needed(most_entries, genes, np.concatenate([left[2], right[2]]))


def usual_detections(matrix: Matrix) -> float:
    """Return the median number of values in a cell, from a sample."""
    if (key := matrix.key("usual detections")) not in matrix.stats.overall:
        lengths = load_sparse(matrix.pilot(16, 16)).getnnz(axis=1)
        matrix.stats.overall[key] = float(np.median(lengths)) if len(lengths) else 0.0
    return matrix.stats.overall[key]


def survey(
    matrix: Matrix, limits: Limits = NO_LIMITS, composition: Composition = NO_COMPOSITION, *, guessed: bool = False
) -> np.ndarray:
    """Compute and cache the totals of cells and genes, and return the sums of `composition`.

    It also keeps what the usual filters need to update the totals without a pass: the gene totals of the cells within
    `limits`, the counts of rare genes, and, if the lower limit on detections is `guessed`, those of the poorest cells.
    """
    if not matrix.keeps_zeros:
        raise InputError(
            "A scaled matrix has no counts to total. Do this step before pp.scale, pp.regress_out or other centring."
        )
    cells = Totals(np.empty(matrix.shape[0], np.int32), np.empty(matrix.shape[0]))
    parts = np.empty((len(composition), matrix.shape[0]), matrix.dtype)
    poor_below = min(limits.low, POOR_SHARE * usual_detections(matrix)) if guessed else 0
    rule = limits.field == "total", float(limits.low), float(limits.high), float(poor_below)
    most_entries = budget.usable() // (32 * ENTRY.itemsize)
    genes, sorts, entries = scan(
        matrix,
        partial(_partition_totals, rule, most_entries, composition),
        into=[*cells, *parts],
        merge=partial(_merge_totals, most_entries),
        label="Counting",
    )
    stats, key, numbers = matrix.stats, matrix.key("totals"), Numbers(*(sorts > 0).tolist())
    stats.per_cell.update({(*key, field): values for field, values in cells._asdict().items()})
    stats.per_gene[key] = genes.sum(axis=0).T
    stats.next_filter = None if limits is NO_LIMITS else (limits.mask(cells), {key: genes[INSIDE].T})
    # Any subset of counts is counts, but a subset of other values may lose the fractional or negative ones.
    (stats.overall if numbers.fractional or numbers.negative else stats.inherited)[key] = numbers
    stats.inherited[matrix.key("detections")] = matrix.shape[0], matrix.gene_numbers(), stats.per_gene[key][0]
    # Only whole numbers can be subtracted exactly.
    if not numbers.fractional and stats.keeps_cells and matrix.is_in_source_order:
        places = np.searchsorted(matrix.row_numbers(), entries["row"]), entries["gene"]
        stats.set_aside[key] = sp.csr_matrix((entries["value"], places), matrix.shape)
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


def detected_at_most(matrix: Matrix) -> np.ndarray:
    """Return each gene's detections, or without a pass those that it had before a minority of cells was dropped."""
    n_cells, genes, detected = matrix.stats.inherited.get(matrix.key("detections"), (0, None, None))
    if not matrix.shape[0] <= n_cells < 2 * matrix.shape[0] or not matrix.is_in_source_order:
        return gene_totals(matrix).detected
    by_source_gene = np.zeros(matrix.source.shape[1], np.int64)
    by_source_gene[genes] = detected
    return by_source_gene[matrix.gene_numbers()]


def known_numbers(matrix: Matrix) -> Numbers | None:
    return (matrix.stats.inherited | matrix.stats.overall).get(matrix.key("totals"))


def numbers_in(matrix: Matrix) -> Numbers:
    if known_numbers(matrix) is None:
        survey(matrix)
    return (matrix.stats.inherited | matrix.stats.overall)[matrix.key("totals")]
