"""CSV and TSV tables of expression: wide either way round, or long with a row for each gene and cell."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..engine.progress import log
from ..errors import InputError, suggest
from ..matrix.matrix import Matrix
from .dataset import Dataset, Options, as_text, frame_of
from .gene_alignment import distinct
from .orientation import Side, orientation_of
from .spool import Spool, transposed
from .tables import Head, find_column, read_head, table_chunks, typed
from .wide_tables import WideTable, fields_of

_LONG_COLUMNS = (
    ("cell", "barcode", "cell id", "cell barcode", "sample"),
    ("gene", "feature", "gene id", "gene name"),
    ("count", "counts", "umi", "umis", "value", "expression"),
)


def long_columns(head: Head) -> list[str] | None:
    """The columns of cells, genes and values, in a table that has no others."""
    found = [key for names in _LONG_COLUMNS if (key := find_column(head.header[:5], names))]
    return found if len(found) == 3 == sum(map(bool, head.header)) else None


def _read_long(path: Path, keys: list[str]) -> Dataset:
    spool, seen = Spool(str(path), 2**16, path.stat().st_size / 8, np.float32), [dict[str, int](), dict[str, int]()]
    for chunk in table_chunks(path):
        values = typed(chunk[keys[2]], f"Column {keys[2]!r} of {path}")
        if len(chunk) and (values.dtype.kind not in "iuf" or np.isnan(values).any()):
            cell, gene, value = chunk[keys].iloc[pd.to_numeric(chunk[keys[2]], "coerce").isna().argmax()]
            raise InputError(f"{path} has {value!r} for cell {cell!r} and gene {gene!r}, where a plain number belongs.")
        numbers = []
        for key, known in zip(keys, seen, strict=False):
            codes, names = pd.factorize(chunk[key])
            numbers.append(np.array([known.setdefault(name, len(known)) for name in names], np.uint32)[codes])
        spool.add(numbers[0], numbers[1], values)
    cells, genes = (np.array(list(known), object) for known in seen)
    matrix = Matrix.of(spool.source((len(cells), len(genes))))
    return Dataset(str(path), matrix, cells, frame_of({}, len(cells)), pd.DataFrame(index=distinct(genes)))


def _annotations(path: Path, texts: dict[str, list[str]], length: int) -> pd.DataFrame:
    return frame_of({key: typed(values, f"{key!r} in {path}") for key, values in texts.items() if key}, length)


def _read_wide(path: Path, head: Head, orientation: str | None, declared: Sequence[str]) -> Dataset:
    fields = fields_of(path, head, declared)
    source = (table := WideTable(path, head, fields, declared)).read()
    row_names = (
        table.texts.pop(fields.names) if fields.names is not None else as_text(np.arange(source.shape[0])).tolist()
    )
    of_rows, of_columns = {head.header[at]: values for at, values in table.texts.items()}, table.annotation_rows
    for name in set(declared) - {*of_rows, *of_columns}:
        raise InputError(
            f"annotations= names {name!r}, which {path} lacks. {suggest(name, [*head.header, *row_names])}"
        )
    if "" in row_names:
        raise InputError(f"Row {row_names.index('') + 1} of the values in {path} has no name. Name it, or delete it.")
    corner = [] if fields.names is None else [head.header[fields.names]]
    rows = Side(row_names, [*corner, *of_rows])
    columns = Side([head.header[at] for at in fields.numbers], list(of_columns))
    if orientation is None:
        orientation, reason = orientation_of(str(path), rows, columns)
        log.info(f"{path.name}: read as {orientation.replace('_', ' ')}, going by {reason}.")
    if found := [key for key in (*of_rows, *of_columns) if key]:
        log.info(f"{path.name}: {', '.join(found[:12])}{', …' * (len(found) > 12)} taken as annotations.")
    obs, var = _annotations(path, of_rows, len(rows.names)), _annotations(path, of_columns, len(columns.names))
    if orientation == "genes_by_cells":
        if fields.names is None:
            raise InputError(f"{path} has a row for each gene, but no column of their names. Put one first.")
        source, rows, columns, obs, var = transposed(source), columns, rows, var, obs
    return Dataset(
        str(path), Matrix.of(source), np.array(rows.names, object), obs, var.set_axis(distinct(columns.names))
    )


def read_count_table(path: Path, options: Options) -> Dataset:
    head = read_head(path)
    if keys := long_columns(head):
        return _read_long(path, keys)
    declared = [options.annotations] if isinstance(options.annotations, str) else options.annotations or []
    return _read_wide(path, head, options.orientation, declared)
