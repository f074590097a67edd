"""Restoring an AnnData when a step fails or is interrupted.

Steps replace arrays and columns and never write into them, so a shallow copy is enough to restore the state.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine import budget
from ...engine.scratch import SMALL
from ...engine.shelves import is_shelved, shelved_copy
from ..memory import size_of


def _containers(adata: AnnData) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return value.copy(deep=False)
        return value.copy() if isinstance(value, dict) else value

    return {name: value if adata.is_view else copied(value) for name, value in vars(adata).items()}


def shallow_copy(adata: AnnData) -> AnnData:
    """Return a shallow copy: it shares all arrays and columns, but entries can be added and removed separately."""
    if adata.is_view:
        return adata.copy()
    copied = object.__new__(type(adata))
    copied.__dict__ = _containers(adata)
    return copied


def _on_shelves(obs: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of the frame with its numeric columns in scratch."""
    columns = {name: column.array for name, column in obs.items()}
    for name, column in obs.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf" and not is_shelved(column.to_numpy()):
            columns[name] = shelved_copy(column.to_numpy())
    spilled = type(obs)(columns, index=obs.index, copy=False)
    spilled.attrs = obs.attrs
    return spilled


def all_or_nothing(adata: AnnData, change: Callable[[], Any], drops_cells: bool = False) -> Any:
    """Call `change`. If it raises or is interrupted, restore the AnnData."""
    before = _containers(adata)
    if drops_cells and not adata.is_view and size_of(adata.obs) > max(SMALL, budget.free() / 2):
        before["_obs"] = _on_shelves(adata.obs)  # no room for the old columns beside the new
    try:
        return change()
    except BaseException:
        adata.__dict__ = before  # one assignment, which needs no memory and cannot be interrupted halfway
        raise
