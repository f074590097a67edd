"""Joins a table of annotations to the cells by name, never by position."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from ...engine.progress import log
from ...errors import InputError, counted
from ..column_types import typed_columns
from ..dataset import Column, Dataset, add_columns, as_text
from ..delimited import COSMX_CELL, COSMX_FIELD, cosmx_names, find_column, read_head, table_chunks
from ..discover.samples import NAME_COLUMNS
from .concat import JoinedNames, hashes_of

KEY_COLUMNS = ("", "barcode", "barcodes", "cell", "cell id", "cell barcode", "cell name", "obs names", "index", "name")
VENDOR_KEYS = ("cell index", "entity id")  # of BD and Vizgen


def _frame_chunks(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield a data frame as one chunk. Its index becomes a column, unless it holds only integers."""
    named = table.index.dtype.kind not in "iu"
    yield table.reset_index(drop=not named, names="" if named else None)


def _with_cosmx_names(chunk: pd.DataFrame) -> pd.DataFrame:
    """Combine the two columns by which CosMx identifies a cell into one unnamed column."""
    if COSMX_CELL in chunk and COSMX_FIELD in chunk and "" not in chunk:
        return chunk.assign(**{"": cosmx_names(chunk[COSMX_CELL], chunk[COSMX_FIELD])})
    return chunk


def _keys(chunk: pd.DataFrame, key: str, sample: str | None) -> np.ndarray:
    """Return the cell name that each row gives: its `key`, followed by its `sample` if there is one."""
    names = as_text(chunk[key].to_numpy(object).astype(str))
    return names if sample is None else names + "-" + as_text(chunk[sample].to_numpy(object).astype(str))


def _positions(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the position of each wanted hash among the sorted known ones, or −1."""
    at = np.searchsorted(known, wanted).clip(max=max(len(known) - 1, 0))
    return np.where(known[at] == wanted, at, -1) if len(known) else np.full(len(wanted), -1)


def _suffixes(dataset: Dataset) -> Sequence[str]:
    """Return the "-SAMPLE" endings that joining added to the names of the cells, if any."""
    return dataset.cells.suffixes if isinstance(dataset.cells, JoinedNames) else ()


def _choose_key(chunk: pd.DataFrame, dataset: Dataset, known: np.ndarray) -> tuple[str, str | None]:
    """Choose the column that names most cells, and the column of samples to pair it with, if any."""
    named = find_column(chunk.columns, (*VENDOR_KEYS, *KEY_COLUMNS[1:]))
    # Numbers can match by chance, so they only count in the first column or under a heading such as cell_id.
    columns = [key for key in chunk if key in (chunk.columns[0], named) or not _keys(chunk[:1], key, None)[0].isdigit()]
    columns.sort(key=lambda key: key != named)
    candidates: list[tuple[str, str | None]] = [(key, None) for key in columns]
    if samples := [suffix.removeprefix("-") for suffix in _suffixes(dataset)]:
        sample_columns = [key for key in chunk if chunk[key].astype(str).isin(samples).any()]
        sample_columns.sort(key=lambda key: key != find_column(sample_columns, NAME_COLUMNS))
        candidates += [(key, sample) for sample in sample_columns for key in columns if key != sample]

    def n_matched(candidate: tuple[str, str | None]) -> int:
        at = _positions(known, np.unique(hashes_of(_keys(chunk, *candidate))))
        return int((at >= 0).sum())

    return max(candidates, key=n_matched)


def _first_name_where(dataset: Dataset, mask: np.ndarray) -> str:
    row = int(mask.argmax())
    return dataset.cells[row : row + 1][0]


def with_labels(dataset: Dataset, table: Path | pd.DataFrame) -> Dataset:
    """Return the data set with the table's columns added to obs."""
    name = "The obs table" if isinstance(table, pd.DataFrame) else str(table)
    chunks = _frame_chunks(table) if isinstance(table, pd.DataFrame) else table_chunks(table)
    chunks = map(_with_cosmx_names, chunks)
    first = next(chunks, pd.DataFrame())
    if first.empty or first.shape[1] < 2:
        raise InputError(f"{name} needs a column of cell names, a column of labels, and a row for each cell.")
    known, cell_of = np.unique(hashes_of(dataset.cells), return_inverse=True)
    key, sample = _choose_key(first, dataset, known)
    if isinstance(table, Path) and _positions(known, hashes_of(np.array([key], object)))[0] >= 0:
        raise InputError(f"{name} starts with the cell {key!r}. Add a first row that names the columns.")
    places, n_rows = [], 0
    pieces: dict[str, list[pd.Series]] = {column: [] for column in first if column not in (key, sample, "")}
    for chunk in chain([first], chunks):
        at = _positions(known, hashes_of(_keys(chunk, key, sample)))
        places.append(at[at >= 0])
        n_rows += len(chunk)
        for column, held in pieces.items():
            piece = chunk[column][at >= 0]
            held.append(piece.astype("category") if isinstance(table, Path) else piece)
    place, row_of = np.concatenate(places), np.full(len(known), -1)
    if not len(place):
        hint = " Barcodes repeat between samples, so add a column of sample names." if _suffixes(dataset) else ""
        raise InputError(
            f"No cell of {dataset.name} is named in {name}. The data has names such as {dataset.cells[:1][0]!r}, and "
            f"the table such as {_keys(first[:1], key, sample)[0]!r}. Make them agree.{hint}"
        )
    row_of[place] = np.arange(len(place))
    rows, columns = row_of[cell_of], {}
    if len(known) < len(cell_of) and (shared := (np.bincount(cell_of)[cell_of] > 1) & (rows >= 0)).any():
        cell = _first_name_where(dataset, shared)
        raise InputError(f"Several cells of {dataset.name} are named {cell!r}, so its label is ambiguous. Rename them.")
    if isinstance(table, Path):
        texts = {column: union_categoricals(held) for column, held in pieces.items()}
        matched = typed_columns(texts, table, read_head(table).delimiter)
    else:
        matched = {column: held[0].values for column, held in pieces.items()}
    for column, values in matched.items():
        codes = pd.factorize(values)[0]
        if (clash := codes != codes[row_of[place]]).any():
            cell = _first_name_where(dataset, cell_of == place[clash.argmax()])
            raise InputError(f"{name} gives the cell {cell!r} more than one {column!r}. Keep one row for each cell.")
        columns[column] = _values_per_cell(values, rows)
    n_matched = int((rows >= 0).sum())
    report = {"matched": n_matched, "unmatched_cells": len(rows) - n_matched, "unmatched_rows": n_rows - len(place)}
    log.info(
        f"{name}: {n_matched:,} of {len(rows):,} cells matched by name, leaving "
        f"{counted(report['unmatched_cells'], 'cell')} without a row and {counted(report['unmatched_rows'], 'row')} "
        "without a cell."
    )
    uns = dataset.uns | {"scdimred": {**dataset.uns.get("scdimred", {}), "obs_table": report}}
    return replace(dataset, obs=add_columns(dataset.obs, columns), uns=uns)


def _values_per_cell(values: Column, rows: np.ndarray) -> Column:
    """Return the value of each cell's row, or a missing value where it has none. Integers stay integers."""
    if (rows < 0).any() and isinstance(values, np.ndarray) and values.dtype.kind in "biu":
        values = pd.array(values)
    return pd.api.extensions.take(values, rows, allow_fill=True)
