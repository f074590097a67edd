"""How much memory an AnnData's annotations and results take, for the budget's account."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..engine.scratch import is_mapped
from ..engine.shelves import is_shelved

PARTS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")
SAMPLED_ROWS = 1000  # text is measured on a sample, since it costs a call for each string


def held_by(adata: AnnData) -> dict[str, int]:
    """Return the bytes in memory of each part. X, layers and raw are left out: the user chose to load any that are."""
    return {part: size_of(getattr(adata, part)) for part in PARTS}


def size_of(value: object) -> int:
    """Return the bytes that a value holds in memory. Lazy arrays hold none."""
    if isinstance(value, pd.DataFrame):
        return _column_size(value.index) + sum(_column_size(column) for _, column in value.items())
    if isinstance(value, np.ndarray):
        return 0 if is_mapped(value) or is_shelved(value) else value.nbytes
    if sp.issparse(value):
        return sum(size_of(array) for array in vars(value).values())
    if isinstance(value, AnnData):
        return size_of(value.X) + sum(held_by(value).values())
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    return len(value) if isinstance(value, str | bytes) else 0


def _column_size(column: pd.Series | pd.Index) -> int:
    if isinstance(column, pd.RangeIndex):
        return 0
    if len(column) and (column.dtype == object or getattr(column.dtype, "storage", None) == "python"):
        sample = pd.Series(column.array[:: len(column) // SAMPLED_ROWS + 1], dtype=object)
        return sample.memory_usage(index=False, deep=True) * len(column) // len(sample)
    return size_of(column.to_numpy()) if isinstance(column.dtype, np.dtype) else column.nbytes
