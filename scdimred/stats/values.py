"""What a matrix holds, and the checks that stop a step from taking one kind of value for another."""

import numpy as np

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import CENTERING, Expm1, Log1p, Normalize
from .totals import cell_totals, numbers_in

DECLARABLE = ("counts", "normalized", "log", "continuous")

_MADE_BY = {Normalize: "normalized", Log1p: "log", Expm1: "normalized"} | dict.fromkeys(CENTERING, "scaled")
_DESCRIPTIONS = {
    "counts": "counts (all values are whole numbers)",
    "normalized": "values that are already normalised",
    "log": "values that are already logged",
    "scaled": "scaled values",
    "continuous": "continuous values",
    "unknown": "values that are not whole numbers",
}


def values_in(matrix: Matrix) -> str:
    """One of `DECLARABLE`, "scaled", or "unknown" for fractional or negative values that nobody declared.

    Whole numbers that are not negative count as counts even when declared to be logged: no logarithms look so.
    """
    if matrix.transforms:
        return _MADE_BY[type(matrix.transforms[-1])]
    if matrix.values == "continuous":
        return matrix.values
    numbers = numbers_in(matrix)
    if not numbers.fractional and not numbers.negative:
        return "counts"
    return matrix.values or "unknown"


def _first_negative(part: Matrix) -> list[tuple[float, int, int]]:
    for rows, block in part.blocks():
        if (block.data < 0).any():
            row, gene = block.locate(entry := int((block.data < 0).argmax()))
            return [(float(block.data[entry]), int(part.rows[rows][row]), int(part.gene_numbers()[gene]))]
    return []


def refuse_negative(matrix: Matrix, step: str) -> None:
    if matrix.transforms:
        if values_in(matrix) == "scaled":
            raise InputError(f"{step} cannot work on scaled values. Run it before pp.scale and pp.regress_out.")
    elif numbers_in(matrix).negative:
        value, row, gene = scan(matrix, _first_negative, label="Searching")[0]
        raise InputError(
            f"{step} cannot work on negative values, and {matrix.source.name} holds {value:g} at "
            f"{matrix.name_entry(row, gene)}. Correct it; or, if the values are scaled or are ratios, read the "
            "counts with layer=, or skip this step."
        )


def _refusal(matrix: Matrix, step: str, needs: str, remedy: str) -> InputError:
    holds = _DESCRIPTIONS[values_in(matrix)]
    return InputError(f"{step} needs {needs}, but {matrix.source.name} holds {holds}. {remedy}")


def require_counts(matrix: Matrix, step: str) -> None:
    refuse_negative(matrix, step)
    if values_in(matrix) != "counts":
        remedy = (
            "These values are not counts. If the counts are in a layer or in raw, choose them with layer=. "
            "Declare fractional counts with values='counts', or logged values with values='log' and skip this step."
        )
        raise _refusal(matrix, step, "counts", remedy)


def require_unlogged(matrix: Matrix, step: str) -> None:
    refuse_negative(matrix, step)
    values = values_in(matrix)
    if values in ("log", "scaled"):
        raise _refusal(matrix, step, "counts or normalised values", "Skip this step.")
    if values == "unknown" and not numbers_in(matrix).large:
        totals = cell_totals(matrix).total
        if not np.allclose(totals[totals > 0], totals.max(), rtol=1e-3):  # equal totals: normalised elsewhere
            remedy = "They may be logged already. Say which, with values='log', 'normalized' or 'counts' in sd.read."
            raise _refusal(matrix, step, "counts or normalised values", remedy)


def require_logged(matrix: Matrix, step: str) -> None:
    refuse_negative(matrix, step)
    if values_in(matrix) not in ("log", "unknown") or (not matrix.transforms and numbers_in(matrix).large):
        raise _refusal(matrix, step, "logged values", "Run pp.normalize_total and pp.log1p first.")
