"""Columns of `obs` and `var`, with errors that say how to get one that is missing."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..errors import InputError, counted, option
from ..stats.moments import Groups
from .lazy.names import columns_on_disk
from .steps.declaration import Key, hint_for


def column_of(frame: pd.DataFrame, key: str, where: str = "obs") -> pd.Series:
    """`frame[key]`, or an error that names the step that makes it, or the nearest column."""
    if key in columns_on_disk(frame):
        raise InputError(f"{where}[{key!r}] was too large to load. Raise the memory budget with {option('memory')}.")
    if key not in frame.columns:
        raise InputError(f"There is no column {key!r} in {where}. {hint_for(Key(where, str(key)), frame.columns)}")
    return frame[key]


def batches_of(adata: AnnData, key: str) -> tuple[Groups, pd.Index]:
    """A column that gives every cell a batch, and the batches' names."""
    column = column_of(adata.obs, key)
    if missing := int(column.isna().sum()):
        raise InputError(
            f"obs[{key!r}] is missing for {counted(missing, 'cell')}. Give every cell a batch, or drop those without."
        )
    if column.dtype.kind == "f" and (column % 1 != 0).any():
        raise InputError(f"obs[{key!r}] is continuous, so it cannot name batches. Choose another column.")
    batches = pd.Categorical(column).remove_unused_categories()
    return Groups(batches.codes, len(batches.categories)), batches.categories


def gene_mask(adata: AnnData, mask: str | np.ndarray | pd.Series) -> np.ndarray:
    """A boolean column of `var` by its name, or a mask itself."""
    values = np.asarray(column_of(adata.var, mask, "var") if isinstance(mask, str) else mask)
    if values.dtype != bool or values.shape != (adata.n_vars,):
        what = f"var[{mask!r}]" if isinstance(mask, str) else "A gene mask"
        raise InputError(f"{what} must hold True or False for each of the {adata.n_vars} genes.")
    return values
