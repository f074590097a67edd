"""Mean and variance of every gene, over all cells or by group."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..matrix.block import Block, Buffers
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import Log1p, LowRank, Normalize, log1p

# Raw sums lose a variance that is this small beside the squared mean. Those genes are summed again about the mean.
ILL_CONDITIONED = 1e-6

Sums = dict[int, np.ndarray]  # genes × sums for each group present: a partition seldom holds every group


@dataclass(frozen=True)
class Groups:
    """Each cell's group, from 0 to `count` − 1. A cell with a negative code is left out."""

    codes: np.ndarray
    count: int

    def sizes(self) -> np.ndarray:
        sizes = np.zeros(self.count, np.int64)
        for start in range(0, len(self.codes), 2**22):  # bincount widens its input to int64
            codes = self.codes[start : start + 2**22]
            sizes += np.bincount(codes[codes >= 0], minlength=self.count)
        return sizes


@dataclass(frozen=True)
class Moments:
    """Means and scatters, zeros included. Genes are on the last axis, after the groups if there are any."""

    n: np.ndarray  # broadcasts against the others
    mean: np.ndarray
    scatter: np.ndarray  # Σ (x − mean)²; exactly 0 for a constant gene
    detected: np.ndarray | None = None  # how many values are not zero, where that was asked for

    def variance(self, ddof: int = 1) -> np.ndarray:
        """Return the variance, or NaN where the cells are too few."""
        return self.scatter / np.where(self.n > ddof, self.n - ddof, np.nan)


@kernel
def add_powers(
    indptr: np.ndarray,
    indices: np.ndarray,
    x: np.ndarray,
    slots: np.ndarray,
    sums: np.ndarray,
    ceiling: np.ndarray | None,
    order: np.ndarray,
) -> None:
    """Add each row's Σx and Σx² to the table of its slot, unless that is negative. `ceiling` is slots × genes."""
    for row in order:
        if slots[row] >= 0:
            start, stop = indptr[row], indptr[row + 1]
            table, genes, values = sums[slots[row]], indices[start:stop], x[start:stop]
            for entry in range(len(genes)):
                a = np.float64(values[entry])
                if ceiling is not None:
                    a = min(a, ceiling[slots[row], genes[entry]])
                add_lanes(table, genes[entry], (a, a * a))


@kernel
def _add_paired_powers(
    indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, y: np.ndarray, slots: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(slots)):
        if slots[row] >= 0:
            start, stop = indptr[row], indptr[row + 1]
            table, genes, first, second = sums[slots[row]], indices[start:stop], x[start:stop], y[start:stop]
            for entry in range(len(genes)):
                a, b = np.float64(first[entry]), np.float64(second[entry])
                add_lanes(table, genes[entry], (a, b, a * a, b * b))


@kernel
def _add_cross_terms(
    indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, slots: np.ndarray, term: LowRank, squares: np.ndarray
) -> None:
    """Add 2·x·t to `squares` (slots × genes) for each stored x, where t is the low-rank term at its place."""
    for row in range(len(slots)):
        if slots[row] >= 0:
            for entry in range(indptr[row], indptr[row + 1]):
                gene, t = indices[entry], 0.0
                for k in range(term.cells.shape[1]):
                    t += np.float64(term.cells[row, k]) * term.genes[gene, k]
                squares[slots[row], gene] += 2 * t * x[entry]


@kernel(fast=True)
def _normalize_rows(indptr: np.ndarray, data: np.ndarray, target: float, factors: np.ndarray) -> None:
    for row in range(len(factors)):
        values, total = data[indptr[row] : indptr[row + 1]], 0.0
        for entry in range(len(values)):
            total += values[entry]
        factors[row] = target / total if total > 0 else 1
        factor = factors[row]
        for entry in range(len(values)):
            values[entry] *= factor


def _slots(codes: np.ndarray | None, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups present, and each row's index among them."""
    if codes is None:
        return np.zeros(1, np.int64), np.zeros(n_rows, np.int64)
    present = np.unique(codes[codes >= 0])
    return present, np.where(codes >= 0, np.searchsorted(present, codes), -1)


def _by_group(present: np.ndarray, sums: np.ndarray) -> Sums:
    return dict(zip(present.tolist(), sums, strict=True))


def _entry_groups(block: Block, codes: np.ndarray | None, rows: slice) -> np.ndarray | int:
    return 0 if codes is None else np.repeat(codes[rows], np.diff(block.indptr))


def _powers(ceiling: np.ndarray | None, part: Matrix, codes: np.ndarray | None) -> Sums:
    """Return Σx and Σx², after lowering the values to any `ceiling`."""
    present, slots = _slots(codes, part.shape[0])
    sums, ceiling = np.zeros((len(present), part.shape[1], 2)), None if ceiling is None else ceiling[present]
    term = part.low_rank if ceiling is None else None  # clipping needs the full values
    for rows, block in part.blocks() if term is None else part.sparse_blocks():
        order = np.argsort(slots[rows], kind="stable")  # a group's table stays in cache for all its rows
        add_powers(*block, slots[rows], sums, ceiling, order)
        if term is not None:
            _add_cross_terms(*block, slots[rows], term._replace(cells=term.cells[rows]), sums[..., 1])
    if term is not None:
        for slot, table in enumerate(sums):
            cells = term.cells[slots == slot].astype(np.float64)
            table[:, 0] += term.genes @ cells.sum(axis=0)
            table[:, 1] += (term.genes @ (cells.T @ cells) * term.genes).sum(axis=1)
    return _by_group(present, sums)


def _powers_and_detections(about: np.ndarray | None, part: Matrix, codes: np.ndarray | None) -> Sums:
    """Return Σd, the count, Σd² and the count again, over the values that are not zero, with d = x − `about`."""
    present, slots = _slots(codes, part.shape[0])
    sums = np.zeros((len(present), part.shape[1], 4))
    for rows, block in part.blocks():
        detected, x = block.data != 0, block.data
        if about is not None:
            x = (x - about[_entry_groups(block, codes, rows), block.indices]) * detected
        _add_paired_powers(block.indptr, block.indices, x, detected.astype(x.dtype), slots[rows], sums)
    return _by_group(present, sums)


def _plain_and_logged_powers(target: float | None, part: Matrix) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Return the sums of x, log1p(x) and their squares. With a `target`, scale the cells to it and add the factors."""
    _, slots = _slots(None, part.shape[0])
    sums, factors, buffers = np.zeros((1, part.shape[1], 4)), np.empty(part.shape[0], part.dtype), Buffers()
    for rows, block in part.blocks():
        if target is not None:
            _normalize_rows(block.indptr, block.data, float(target), factors[rows])
        logged = log1p(block.data, buffers.get("logged", len(block.data), part.dtype))
        _add_paired_powers(*block, logged, slots[rows], sums)
    return sums[0] if target is None else (sums[0], factors)


def _remember_plain_and_logged(matrix: Matrix, sums: np.ndarray) -> None:
    matrix.stats.per_gene[matrix.key("powers")] = sums[:, ::2].T
    matrix.stats.per_gene[matrix.then(Log1p()).key("powers")] = sums[:, 1::2].T


def normalized_with_moments(matrix: Matrix, target: float) -> Matrix:
    """Scale the cells to `target`. The same pass caches the moments that gene selection and scaling will need."""
    factors = np.empty(matrix.shape[0], matrix.dtype)
    sums = scan(matrix, partial(_plain_and_logged_powers, target), into=[factors], label="Normalising")
    result = matrix.then(Normalize(factors))
    _remember_plain_and_logged(result, sums)
    return result


def _overall_powers(matrix: Matrix) -> np.ndarray:
    """Return Σx and Σx², from the cache where known. Normalised values and their logarithms share one pass."""
    if matrix.key("powers") not in matrix.stats.per_gene:
        plain = matrix.before(lambda each: each.depth_factors() is None)
        if len(plain.transforms) == 1 and matrix.key("") in (plain.key(""), plain.then(Log1p()).key("")):
            sums = scan(plain, partial(_plain_and_logged_powers, None), label="Gene statistics")
            _remember_plain_and_logged(plain, sums)
        else:
            matrix.stats.per_gene[matrix.key("powers")] = _grouped(matrix, partial(_powers, None), None, 2)[:, 0]
    return matrix.stats.per_gene[matrix.key("powers")]


def _grouped(matrix: Matrix, function: partial, groups: Groups | None, n_sums: int) -> np.ndarray:
    """Scan with one of the functions above, and return sums × groups × genes."""
    count = 1 if groups is None else groups.count
    found = scan(
        matrix,
        function,
        per_cell=[None if groups is None else groups.codes],
        label="Gene statistics",
        partial_bytes=8 * n_sums * count * matrix.shape[1],
    )
    sums = np.zeros((n_sums, count, matrix.shape[1]))
    for group, table in found.items():
        sums[:, group] = table.T
    return sums


def moments(matrix: Matrix, groups: Groups | None = None, *, detected: bool = False) -> Moments:
    """Return each gene's moments: in one pass unless they are cached, and one more for ill-conditioned genes."""
    n = (np.array([matrix.shape[0]]) if groups is None else groups.sizes())[:, None]
    counts = None
    if detected:
        total, counts, squares, _ = _grouped(matrix, partial(_powers_and_detections, None), groups, 4)
    elif groups is None:
        total, squares = _overall_powers(matrix)[:, None]
    else:
        total, squares = _grouped(matrix, partial(_powers, None), groups, 2)
    mean = total / np.where(n > 0, n, np.nan)
    scatter = np.where(n > 1, squares - total * mean, 0)
    inexact = ((scatter < ILL_CONDITIONED * squares) & (n > 1)).any(axis=0)
    if inexact.any():
        mean[:, inexact], scatter[:, inexact] = _about_mean(matrix.take(genes=inexact), groups, n, mean[:, inexact])
    if matrix.offset is not None:
        mean += matrix.offset
    pick = slice(None) if groups else 0
    return Moments(n[pick], mean[pick], scatter[pick], None if counts is None else counts[pick].astype(np.int64))


def _about_mean(matrix: Matrix, groups: Groups | None, n: np.ndarray, rough: np.ndarray) -> tuple[np.ndarray, ...]:
    about = np.nan_to_num(rough).astype(matrix.dtype).astype(np.float64)
    total, detected, squares, _ = _grouped(matrix, partial(_powers_and_detections, about), groups, 4)
    total, squares = total - (n - detected) * about, squares + (n - detected) * about**2
    shift = total / np.maximum(n, 1)
    return np.where(n > 0, about + shift, np.nan), np.maximum(squares - total * shift, 0)


def clipped_sums(matrix: Matrix, groups: Groups | None, ceiling: np.ndarray) -> np.ndarray:
    """Return Σx and Σx², each groups × genes, after lowering every value to its group's and gene's `ceiling`."""
    return _grouped(matrix, partial(_powers, ceiling), groups, 2)
