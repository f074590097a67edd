"""Subsetting an AnnData in place.

anndata would make a view and copy it, which holds every column twice and builds a hash table of the names.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData, Raw
from numpy.typing import ArrayLike

from ..matrix.matrix import EVERYTHING
from ..qc.measures import MEASURES
from ..stats.moments import Groups
from .lazy.array import cut
from .lazy.names import frame_of

FILTER_RECORDS = ("uns/filters", "uns/dropped_cells")  # what a filter of cells writes
EMPTY_DROPLETS = "empty droplets"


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


class FilterCondition(NamedTuple):
    """One condition of a filter: which cells or genes meet it, and its rows for `uns["filters"]`."""

    axis: str
    mask: np.ndarray
    rows: pd.DataFrame


def filter_entries(
    axis: str, column: str, mask: np.ndarray, limits: ArrayLike, samples: Sequence[object] = ("",), rule: str = ""
) -> FilterCondition:
    """Describe one condition. `limits` is (low, high), overall or per sample, and `rule` says what they do not."""
    low, high = np.asarray(limits, float).reshape(-1, 2).T
    table = {"axis": axis, "column": column, "sample": list(map(str, samples)), "min": low, "max": high, "rule": rule}
    return FilterCondition(axis, mask, pd.DataFrame(table | {"failed": int((~mask).sum()), "tested": len(mask)}))


def _quality_of(obs: pd.DataFrame, cells: np.ndarray, condition: int) -> list[pd.DataFrame]:
    """Return the rows of `uns["dropped_cells"]` for these cells: the filled bins of each measure's histogram."""
    tables = []
    for measure in MEASURES:
        if column := measure.column_in(obs):
            bins = np.flatnonzero(counts := measure.histogram(obs[column], cells))
            table = pd.DataFrame({"condition": condition, "measure": measure.name, "bin": bins, "cells": counts[bins]})
            tables.append(table)
    return tables


def apply_filter(
    adata: AnnData, entries: list[FilterCondition], cells: np.ndarray | None = None, genes: np.ndarray | None = None
) -> None:
    """Keep these cells and genes. Record the conditions in `uns["filters"]`, and the quality of the dropped cells.

    The conditions are numbered on from those of earlier filters. A row counts as `dropped` by the first that it fails.
    """
    tables, histograms = [earlier] if (earlier := adata.uns.get("filters")) is not None else [], []
    first = 0 if earlier is None or "condition" not in earlier else int(earlier["condition"].max()) + 1
    left = {"obs": np.ones(adata.n_obs, bool), "var": np.ones(adata.n_vars, bool)}
    for number, (axis, mask, rows) in enumerate(entries, first):
        dropped = left[axis] & ~mask
        left[axis] &= mask
        tables.append(rows.assign(condition=number, dropped=int(dropped.sum())))
        if axis == "obs" and dropped.any() and rows["column"].iloc[0] != EMPTY_DROPLETS:
            histograms += _quality_of(adata.obs, dropped, number)
    keep(adata, cells=cells, genes=genes)
    table = pd.concat(tables, ignore_index=True).fillna({"rule": ""})  # older results have no rules
    adata.uns["filters"] = table.astype(dict.fromkeys(("axis", "column", "sample", "rule"), object))
    if histograms:
        table = pd.concat([adata.uns.get("dropped_cells"), *histograms], ignore_index=True)
        adata.uns["dropped_cells"] = table.astype({"measure": object})
