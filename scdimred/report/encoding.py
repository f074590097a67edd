"""Turning arrays and tables into the compact forms that the page reads."""

import zlib
from base64 import b64encode
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..drawing.count_tables import row_shares

MOST_ROWS = 120
MOST_COLUMNS, LONGEST_HEADING = 20, 28  # of a grid that fits on a sheet of A4
LISTED_COLUMNS = 6

Chart = dict[str, Any]  # axes, series and rules, as scripts/charts.js describes them


def packed(values: ArrayLike, dtype: str) -> str:
    """Return the bytes of an array of this type, deflated and in base 64."""
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # several times faster, and as small for such values
    return b64encode(deflater.compress(np.ascontiguousarray(values, dtype).tobytes()) + deflater.flush()).decode()


def packed_points(points: np.ndarray) -> str:
    """Pack dimensions × cells, each from 0 to 1."""
    return packed(65535 * np.nan_to_num(points).clip(0, 1).T, "<u2")


def numbers(values: ArrayLike) -> list[float | None]:
    """Return values for JSON, to 4 significant digits. Those that are not finite become None."""
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in np.asarray(values, float).tolist()]


def series(kind: str, name: str, color: str, x: ArrayLike, y: ArrayLike, **more: Any) -> dict[str, Any]:
    return {"kind": kind, "name": name, "color": color, "x": numbers(x), "y": numbers(y), **more}


def count_table(counts: pd.DataFrame) -> dict[str, Any]:
    """Lay out cells by class and cluster: as a grid if that fits a page, or else as each row's largest entries."""
    rows = np.sort(np.argsort(-counts.sum(axis=1).to_numpy(), kind="stable")[:MOST_ROWS])
    columns, values, shares = list(map(str, counts.columns)), counts.to_numpy(), row_shares(counts)
    is_grid = len(columns) <= MOST_COLUMNS and max(map(len, columns)) <= LONGEST_HEADING

    def row(number: int) -> dict[str, Any]:
        own = values[number]
        largest = np.argsort(-own, kind="stable")[: min(LISTED_COLUMNS, np.count_nonzero(own))]
        shown = np.arange(len(columns)) if is_grid else largest
        entries = [(columns[at], int(own[at]), round(float(shares[number, at]), 2)) for at in shown]
        return {"name": str(counts.index[number]), "entries": entries, "rest": int(own.sum() - own[shown].sum())}

    return {"columns": columns if is_grid else None, "rows": list(map(row, rows)), "n_rows": len(counts)}
