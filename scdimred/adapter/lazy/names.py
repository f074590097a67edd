"""Helpers for an `obs` whose cell names, and other large text columns, stay on disk.

Any kind of string index costs over 100 bytes a cell. If that exceeds the budget, `obs` gets a `CellIndex`, which holds
each cell's row in the input. It survives slices and copies, and every writer streams the names.
"""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .cell_index import NamesArray, NamesDtype, ReadNames


def frame_of(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    """Build a frame without copying its columns."""
    return pd.DataFrame(columns, index=index, columns=None if columns else pd.Index([], str), copy=False)


def frame_without_names(
    columns: dict[str, Any], n_cells: int, read: ReadNames, text: dict[str, ReadNames]
) -> pd.DataFrame:
    """Build an `obs` whose names stay on disk. `read` and `text` are the readers of `NamesDtype`."""
    return frame_of(columns, pd.Index(NamesArray(NamesDtype(read, text), range(n_cells))))


def names_on_disk(obs: pd.DataFrame) -> bool:
    return isinstance(obs.index.dtype, NamesDtype)


def source_rows(obs: pd.DataFrame) -> range | np.ndarray:
    """Return each cell's row in the input. The names of `obs` must be on disk."""
    return obs.index.array.rows


def frame_at(columns: dict[str, Any], rows: range | np.ndarray, like: pd.DataFrame) -> pd.DataFrame:
    """Build an `obs` for these rows of the input that `like` was read from."""
    return frame_of(columns, pd.Index(NamesArray(like.index.dtype, rows), name=like.index.name))


def columns_on_disk(obs: pd.DataFrame) -> list[str]:
    return [column for column in obs.index.dtype.text if column not in obs] if names_on_disk(obs) else []


def text_on_disk(obs: pd.DataFrame) -> dict[str, NamesArray]:
    """Return the on-disk text columns as arrays that can be assigned to a DataFrame."""
    return {column: obs.index.array.column(column) for column in columns_on_disk(obs)}


def cell_names(adata: AnnData, rows: slice | np.ndarray = slice(None), column: str | None = None) -> np.ndarray:
    """Return the names of these cells, or an on-disk text `column`, as an object array. Names may be on disk."""
    if not names_on_disk(adata.obs):
        return adata.obs_names[rows].to_numpy(object)
    names = adata.obs_names.array[rows]
    return (names if column is None else names.column(column)).read()
