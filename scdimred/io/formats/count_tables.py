"""Reads CSV and TSV tables of expression: wide in either orientation, or long with a row for each gene and cell."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ...engine.progress import log
from ...errors import InputError, counted, option, suggest
from ...matrix.source import Source
from ..column_types import typed_columns
from ..dataset import Column, Dataset, FormatOptions, as_text, frame_of
from ..delimited import (
    COSMX_CELL,
    COSMX_FIELD,
    TableHead,
    cosmx_names,
    find_column,
    read_head,
    simplified,
    table_chunks,
)
from ..outline import MatrixOutline, Outline
from ..storage.spool import Spool, transposed
from .features import chosen_features, types_by_name, with_features
from .headings import LIKE_A_SAMPLE, coordinates_in
from .orientation import Side, orientation_of
from .table_fields import Axis, Fields, fields_of, holds_text, refuse_coordinate_list, refuse_unclear_columns
from .wide_tables import WideTable

LARGEST_OUTLINED = 2**22  # bytes; a table does not state its shape, so only a small one is read to find it

_LONG_COLUMNS = (
    ("cell", "barcode", "cell id", "cell barcode", "cell index", "sample"),
    ("gene", "feature", "gene id", "gene name", "bioproduct"),
    ("count", "counts", "umi", "umis", "value", "expression"),
)


def _long_columns(head: TableHead) -> list[str] | None:
    """Return the columns of cells, genes and values if the table is long, and otherwise None.

    A long table has just these three columns, or is BD's Expression_Data.st.
    """
    found = [key for names in _LONG_COLUMNS if (key := find_column(head.header[:5], names))]
    if len(found) == 2 and (molecules := find_column(head.header[:9], ["RSEC_Adjusted_Molecules"])):
        return [*found, molecules]
    return found if len(found) == 3 == sum(map(bool, head.header)) else None


def _dataset(
    path: Path,
    source: Source,
    cells: Sequence[str],
    genes: Sequence[str],
    options: FormatOptions,
    obs: dict[str, Column],
    var: dict[str, Column],
) -> Dataset:
    """Build the Dataset, leaving out control probes, blanks and antibodies unless they were asked for."""
    columns = var | types_by_name(genes)
    kept = chosen_features(str(path), columns, len(genes), options)
    matrix, frame = with_features(source, np.array(genes, object), columns, kept)
    return Dataset(str(path), matrix, np.array(cells, object), frame_of(obs, len(cells)), frame)


def _read_long(path: Path, head: TableHead, keys: list[str], options: FormatOptions) -> Dataset:
    spool, seen = Spool(str(path), 2**16, path.stat().st_size / 8, np.float32), [dict[str, int](), dict[str, int]()]
    for chunk in table_chunks(path):
        values = typed_columns({keys[2]: chunk[keys[2]]}, path, head.delimiter)[keys[2]]
        if len(chunk) and (values.dtype.kind not in "iuf" or np.isnan(values).any()):
            cell, gene, value = chunk[keys].iloc[pd.to_numeric(chunk[keys[2]], "coerce").isna().argmax()]
            raise InputError(f"{path} has {value!r} for cell {cell!r} and gene {gene!r}, where a plain number belongs.")
        numbers = []
        for key, known in zip(keys, seen, strict=False):
            codes, names = pd.factorize(chunk[key])
            numbers.append(np.array([known.setdefault(name, len(known)) for name in names], np.uint32)[codes])
        spool.add(numbers[0], numbers[1], values)
    cells, genes = map(list, seen)
    return _dataset(path, spool.source((len(cells), len(genes))), cells, genes, options, {}, {})


def _axes(orientation: str | None, declared: Sequence[str]) -> tuple[Axis, Axis]:
    """Return what the rows and the columns hold. With no orientation, both get the rules for genes, which are wider."""
    rows = "cells" if orientation == "cells_by_genes" else "genes"
    return Axis(rows, declared), Axis("cells" if orientation == "genes_by_cells" else "genes", declared)


def _require_values(path: Path, fields: Fields) -> Fields:
    if not fields.numbers:
        raise InputError(
            f"{path} holds no matrix: no column of it holds expression values. Give a table of labels with "
            f"{option('obs')}. A sample sheet needs a column named path."
        )
    return fields


def _initial_fields(path: Path, head: TableHead, options: FormatOptions) -> Fields:
    """Classify the columns before the rows are read. If all look like annotations, try them as samples."""
    declared = _declared(options)
    fields = fields_of(path, head, _axes(options.orientation, declared)[1])
    if not fields.numbers and options.orientation is None:
        fields = fields_of(path, head, Axis("cells", declared))
        if not any(LIKE_A_SAMPLE.fullmatch(simplified(head.header[at])) for at in fields.numbers):
            fields.numbers.clear()
    return _require_values(path, fields)


def _declared(options: FormatOptions) -> Sequence[str]:
    return [options.annotations] if isinstance(options.annotations, str) else options.annotations or []


def _side(names: Sequence[str], annotations: dict[str, list[str]], corner: Sequence[str] = ()) -> Side:
    """Collect the evidence of orientation on one side. Numbers headed Tumor count only if they form two classes."""
    texts = [key for key, values in annotations.items() if holds_text(values[:100])]
    hints = [
        key
        for key, values in annotations.items()
        if not LIKE_A_SAMPLE.fullmatch(simplified(key)) or (len(values) > 4 and len(set(values)) == 2)
    ]
    return Side(names, [*corner, *texts], hints)


def _row_names(table: WideTable, n_rows: int) -> tuple[list[str], dict[str, list[str]]]:
    """Return the name of each row, and the other columns that are not expression."""
    header, at = table.head.header, table.fields.names
    columns = {header[each]: values for each, values in table.texts.items()}
    names = as_text(np.arange(n_rows)).tolist() if at is None else table.texts[at]
    field, cell = (find_column(columns, [each]) for each in (COSMX_FIELD, COSMX_CELL))
    numbered = cell and (at is None or header[at] == cell) and not holds_text(columns[cell][:100])
    if field and cell and numbered and (cell == COSMX_CELL or len(set(columns[cell])) < n_rows):
        return cosmx_names(columns[cell], columns[field]), columns
    return names, {header[each]: values for each, values in table.texts.items() if each != at}


def _orientation(table: WideTable, n_rows: int) -> str:
    header, at = table.head.header, table.fields.names
    names, annotations = _row_names(table, n_rows)
    # A first column of numbers that is headed Patient may be a sample, if another column names the rows.
    doubtful = at is not None and not holds_text(names[:100]) and LIKE_A_SAMPLE.fullmatch(simplified(header[at]))
    named_apart = any(holds_text(values[:100]) and len(set(values)) == n_rows > 2 for values in annotations.values())
    rows = _side(names, annotations, [] if at is None or (doubtful and named_apart) else [header[at]])
    columns = _side([header[each] for each in table.fields.numbers], table.annotation_rows)
    orientation, reason = orientation_of(str(table.path), rows, columns)
    log.info(
        f"{table.path.name}: each row is read as a {'gene' if orientation == 'genes_by_cells' else 'cell or sample'}, "
        f"going by {reason}."
    )
    return orientation


def _read_oriented(path: Path, head: TableHead, options: FormatOptions) -> tuple[WideTable, Source, str]:
    """Read a wide table and find its orientation. It is read again if that changes which fields are annotations."""
    declared = _declared(options)
    table = WideTable(path, head, _initial_fields(path, head, options), _axes(options.orientation, declared)[0])
    source = table.read()
    orientation = options.orientation or _orientation(table, source.shape[0])
    rows, columns = _axes(orientation, declared)
    fields = table.fields if options.orientation else fields_of(path, head, columns)
    if options.annotations is None:
        refuse_coordinate_list(path, head, _require_values(path, fields), rows.holds == "cells")
        refuse_unclear_columns(path, head, fields, rows.holds == "cells")
    names = [] if table.fields.names is None else table.texts[table.fields.names]
    coordinates = coordinates_in([*names, *table.annotation_rows], rows.holds)
    rows, numeric = Axis(rows.holds, [*declared, *coordinates]), table.annotation_rows.items()
    mistaken = any(not rows.is_annotation(name) and not holds_text(values) for name, values in numeric)
    if fields != table.fields or mistaken or not set(coordinates) <= set(table.annotation_rows):
        source = (table := WideTable(path, head, _require_values(path, fields), rows)).read()
    return table, source, orientation


def _read_wide(path: Path, head: TableHead, options: FormatOptions) -> Dataset:
    table, source, orientation = _read_oriented(path, head, options)
    (rows, row_annotations), column_annotations = _row_names(table, source.shape[0]), table.annotation_rows
    columns = [head.header[at] for at in table.fields.numbers]
    for name in set(_declared(options)) - {*row_annotations, *column_annotations}:
        raise InputError(f"annotations= names {name!r}, which {path} lacks. {suggest(name, [*head.header, *rows])}")
    if "" in rows:
        raise InputError(f"Row {rows.index('') + 1} of the values in {path} has no name. Name it, or delete it.")
    if found := [key for key in (*row_annotations, *column_annotations) if key]:
        log.info(
            f"{path.name}: {', '.join(found[:12])}{', …' * (len(found) > 12)} taken as annotations, not as expression."
        )
    if table.n_background:
        log.info(
            f"{path.name}: left out {counted(table.n_background, 'row')} with {COSMX_CELL} 0, which marks the "
            "background."
        )
    obs, var = (
        typed_columns({key: values for key, values in texts.items() if key}, path, head.delimiter, table.marks)
        for texts in (row_annotations, column_annotations)
    )
    if orientation == "cells_by_genes":
        return _dataset(path, source, rows, columns, options, obs, var)
    if table.fields.names is None:
        raise InputError(f"{path} has a row for each gene, but no column of their names. Put one first, headed gene.")
    return _dataset(path, transposed(source), columns, rows, options, var, obs)


def read_count_table(path: Path, options: FormatOptions) -> Dataset:
    head = read_head(path)
    keys = _long_columns(head)
    return _read_long(path, head, keys, options) if keys else _read_wide(path, head, options)


def outline_count_table(path: Path, options: FormatOptions) -> Outline:
    if path.stat().st_size <= LARGEST_OUTLINED:
        dataset = read_count_table(path, options)
        n_entries = dataset.X.source.data.length if dataset.X.genes is None else None
        outline = Outline("table", {"X": MatrixOutline(dataset.X.shape, "text", n_entries)})
        for key, column in dataset.obs.items():
            outline.add_columns({key: column.array if column.dtype == "category" else column.to_numpy()})
        return outline
    if _long_columns(head := read_head(path)):
        return Outline("table", {"X": MatrixOutline(None, "text, a row for each cell and gene")})
    fields = _initial_fields(path, head, options)
    matrix = MatrixOutline(None, f"text, {len(fields.numbers):,} columns of values")
    annotations = [head.header[at] for at in fields.texts if at != fields.names]
    return Outline("table", {"X": matrix}, others={"other columns": annotations})
