"""The traces that normalising, logging and scaling leave in the numbers themselves.

A cell's normalised values are whole multiples of its smallest one, and all cells have the same total. Both hold again
once a logarithm is undone in the right base. The first survives any subset of cells or genes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

TOLERANCE = 1e-5  # relative; ten times the rounding of a float32 logarithm
LARGEST_RATIO = 50  # above it, the nearest whole number is too near to be evidence
MOST_VALUES, FEWEST_CELLS = 2**16, 64  # that are examined
MANY = 0.2  # of the cells


class Traces(NamedTuple):
    """`kind` is "normalized", "log", "logged twice", "scaled", "mixed", "unlogged" (not by depth), or None."""

    kind: str | None = None
    base: float | None = None
    total: float | None = None  # that every cell has, before any logarithm; NaN where cells were not normalised


def traces_in(sample: sp.csr_matrix, bases: Sequence[float], std: np.ndarray | None = None) -> Traces:
    """Infer what was done to a sample of cells, whose stored values are positive and may be divided by `std`."""
    cells = sample[np.diff(sample.indptr) > 0]
    cells = cells[:: max(min(cells.nnz // MOST_VALUES, cells.shape[0] // FEWEST_CELLS), 1)].astype(np.float64)
    if not cells.nnz:
        return Traces()
    if (found := _by_cell(cells, bases)).kind:
        return found
    for base in dict.fromkeys(bases) if cells.data.max() < 5 else ():
        if _by_cell((cells * np.log(base)).expm1(), bases).kind == "log":
            return Traces("logged twice")
    if std is not None and _by_cell(sp.csr_matrix(cells.multiply(std)), bases).kind:
        return Traces("scaled")
    has_zeros = sample.nnz < 0.95 * np.prod(sample.shape)
    clipped = len(np.unique(cells.indices[cells.data == cells.data.max()])) > 4 and cells.data.min() < cells.data.max()
    scaled = (std is not None or has_zeros) and (clipped or _has_unit_variances(sample))
    return Traces("scaled" if scaled else None)


def _by_cell(cells: sp.csr_matrix, bases: Sequence[float]) -> Traces:
    candidates, starts = [None, *dict.fromkeys(bases)], cells.indptr[:-1]
    rounding = _rounding(cells.data)
    with np.errstate(all="ignore"):
        undone = np.array([cells.data if base is None else np.expm1(cells.data * np.log(base)) for base in candidates])
        totals = np.add.reduceat(undone, starts, axis=1)
        equal_totals = np.ptp(totals, axis=1) < max(TOLERANCE, min(3 * rounding, 0.05)) * totals.min(axis=1)
        units = np.minimum.reduceat(undone, starts, axis=1)
        ratios = undone / units.repeat(np.diff(cells.indptr), axis=1)
        telling = (ratios > 1.01) & (ratios < LARGEST_RATIO)
        errors = np.where(telling, np.abs(np.rint(ratios) / ratios - 1), 0)
        n_telling = np.add.reduceat(telling, starts, axis=1, dtype=np.int64)
        multiples = np.add.reduceat(errors, starts, axis=1) < TOLERANCE * n_telling

    if equal_totals.sum() == 1:
        base = candidates[best := int(equal_totals.argmax())]
        return Traces("log" if base else "normalized", base, float(totals[best].mean()))
    multiples[1:, np.logical_and.reduceat(cells.data % 1 == 0, starts)] = False  # 2ᵏ − 1 is whole too
    votes = multiples & (multiples.sum(axis=0) == 1)
    n_votes = votes.sum(axis=1)
    if rounding or n_votes.sum() <= MANY * n_telling.any(axis=0).sum():
        return Traces()
    if np.sort(n_votes)[-2] > 1:
        return Traces("mixed")
    base = candidates[best := int(n_votes.argmax())]
    _, n_alike = np.unique(np.log(units[best, votes[best]]).round(4), return_counts=True)
    if n_alike.max() > max(MANY * n_votes[best], 4):  # many cells share one unit, so it does not follow their depth
        return Traces("log" if base else "unlogged", base, np.nan if len(n_alike) == 1 else None)
    return Traces("log" if base else "normalized", base)


def _rounding(values: np.ndarray) -> float:
    """Return the step that the values were rounded to, or 0. After rounding, only the totals can be trusted."""
    for step in (0.1, 0.01, 0.001) if len(values) > 1000 and (values % 1 > 0).mean() > 0.6 else ():
        if np.abs(values / step - np.rint(values / step)).max() < 0.01:
            return step
    return 0


def _has_unit_variances(sample: sp.csr_matrix) -> bool:
    genes = sample[:, sample.getnnz(axis=0) >= max(sample.shape[0] // 10, 5)].astype(np.float64)
    variances = np.asarray(genes.power(2).mean(axis=0) - np.square(genes.mean(axis=0))).ravel()
    return len(variances) > 0 and float(np.mean((variances > 0.6) & (variances < 1.6))) > 1 - MANY
