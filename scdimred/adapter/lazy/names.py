"""Cell names, and columns of text that are as large, that stay on disk.

Any kind of string index costs over 100 bytes a cell. Where that is too much for the budget, `obs` gets a `CellIndex`,
which holds each cell's row in the input. It follows slices and copies, and every output streams the names.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .cell_index import NamesArray, NamesDtype, ReadNames


def _frame(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(columns, index=index, columns=None if columns else pd.Index([], str), copy=False)


def frame_without_names(
    columns: dict[str, Any], n_cells: int, read: ReadNames, text: dict[str, ReadNames]
) -> pd.DataFrame:
    """An `obs` for the AnnData constructor. `read(start, stop)` gives those names, as `text` does its columns."""
    return _frame(columns, pd.Index(NamesArray(NamesDtype(read, text), range(n_cells))))


def names_on_disk(obs: pd.DataFrame) -> bool:
    return isinstance(obs.index.dtype, NamesDtype)


def source_rows(obs: pd.DataFrame) -> range | np.ndarray:
    """For an `obs` whose names are on disk, each cell's row in the input."""
    return obs.index.array.rows


def frame_at(columns: dict[str, Any], rows: range | np.ndarray, like: pd.DataFrame) -> pd.DataFrame:
    """An `obs` for these `source_rows` of the input that `like` was read from."""
    return _frame(columns, pd.Index(NamesArray(like.index.dtype, rows), name=like.index.name))


def columns_on_disk(obs: pd.DataFrame) -> list[str]:
    return [column for column in obs.index.dtype.text if column not in obs] if names_on_disk(obs) else []


def text_on_disk(obs: pd.DataFrame) -> dict[str, NamesArray]:
    """The `columns_on_disk`, as arrays that pandas takes for columns."""
    return {column: obs.index.array.column(column) for column in columns_on_disk(obs)}


def cell_names(adata: AnnData, rows: slice | np.ndarray = slice(None), column: str | None = None) -> np.ndarray:
    """The names of these cells, as an array of objects, wherever they are kept; or one of `columns_on_disk`."""
    if not names_on_disk(adata.obs):
        return adata.obs_names[rows].to_numpy(object)
    names = adata.obs_names.array[rows]
    return (names if column is None else names.column(column)).read()


def frame_maker(frame: pd.DataFrame, mask: np.ndarray) -> Callable[[dict[str, Any]], pd.DataFrame]:
    """Makes a frame, from columns, for the rows of `frame` under `mask`. It does not keep `frame` alive."""
    index = frame.index[mask]
    return lambda columns: _frame(columns, index)
