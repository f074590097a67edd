"""Subsetting an AnnData in place.

anndata would make a view and copy it, which holds every column twice and builds a hash table of the names.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, Raw
from numpy.typing import ArrayLike

from ..matrix.matrix import EVERYTHING
from ..stats.moments import Groups
from .lazy.array import cut
from .lazy.names import frame_of


def _cut(array: Any, *index: slice | np.ndarray) -> Any:
    """Subset an array, without copying it if nothing is dropped."""
    if all(each is EVERYTHING for each in index):
        return array
    return cut(array, *index)


def _cut_frame(adata: AnnData, axis: str, mask: np.ndarray) -> None:
    """Subset `obs` or `var` one column at a time, so that the old and new frames are never both in memory."""
    index = getattr(adata, axis).index[mask]
    columns = {name: column.array for name, column in getattr(adata, axis).items()}
    setattr(adata, f"_{axis}", None)
    for name in columns:
        column = columns[name] = columns[name][mask]
        if isinstance(column, pd.Categorical):
            used = Groups(column.codes, len(column.categories)).sizes() > 0
            if not used.all():
                columns[name] = column.set_categories(column.categories[used])
                if len(colors := adata.uns.pop(f"{name}_colors", ())) == len(used):
                    adata.uns[f"{name}_colors"] = np.asarray(colors)[used]
    setattr(adata, f"_{axis}", frame_of(columns, index))


def keep(adata: AnnData, *, cells: np.ndarray | None = None, genes: np.ndarray | None = None) -> None:
    """Keep the cells and genes under these masks. As in anndata, unused categories are dropped."""
    rows, columns = (EVERYTHING if mask is None or mask.all() else mask for mask in (cells, genes))
    indices = {"layers": (rows, columns), "obsm": (rows,), "obsp": (rows, rows), "varm": (columns,)}
    indices["varp"] = (columns, columns)
    parts = {
        part: {key: _cut(array, *index) for key, array in getattr(adata, part).items() if key is not None}
        for part, index in indices.items()
    }
    x = None if adata.X is None else _cut(adata.X, rows, columns)
    raw = adata.raw and {"X": _cut(adata.raw.X, rows), "var": adata.raw.var, "varm": dict(adata.raw.varm)}
    adata.X = None
    for axis, mask in (("obs", rows), ("var", columns)):
        if isinstance(mask, np.ndarray):
            _cut_frame(adata, axis, mask)
    for part, arrays in parts.items():
        setattr(adata, part, arrays)
    adata.X = x
    adata._raw = Raw(adata, **raw) if raw else None


def filter_entries(
    axis: str, column: str, mask: np.ndarray, limits: ArrayLike, samples: Sequence[object] = ("",)
) -> pd.DataFrame:
    """Return the rows of `uns["filters"]` for one condition. `limits` is (low, high), overall or per sample."""
    low, high = np.asarray(limits, float).reshape(-1, 2).T
    table = {"axis": axis, "column": column, "sample": list(map(str, samples)), "min": low, "max": high}
    return pd.DataFrame(table | {"failed": int((~mask).sum()), "tested": len(mask)})


def apply_filter(
    adata: AnnData, entries: list[pd.DataFrame], cells: np.ndarray | None = None, genes: np.ndarray | None = None
) -> None:
    """Keep these cells and genes, and append the `entries` to `uns["filters"]`."""
    keep(adata, cells=cells, genes=genes)
    table = pd.concat([adata.uns.get("filters"), *entries], ignore_index=True)
    adata.uns["filters"] = table.astype(dict.fromkeys(("axis", "column", "sample"), object))
