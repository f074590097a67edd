"""Reads the files beside a Matrix Market file that name its cells and its genes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from ...errors import InputError
from ..column_types import typed_columns
from ..combine.gene_alignment import ID_COLUMNS, SYMBOL_COLUMNS
from ..combine.obs_table import KEY_COLUMNS
from ..dataset import PackedNames, frame_of
from ..delimited import find_column, open_text, read_head, split_line, table_chunks
from ..discover.folders import suffix_of
from .features import FEATURE_TYPES

_UNNAMED = ("x", "V1")  # what R calls a vector
_HEADINGS = (*KEY_COLUMNS[1:], *ID_COLUMNS, *SYMBOL_COLUMNS, *_UNNAMED, "id", "cells", "genes", "features", "sample")


def _chunks(path: Path) -> Iterator[pd.DataFrame]:
    """Yield a list in frames of text. Most lists have no header, and their columns are then numbered."""
    with open_text(path) as file:
        line = file.readline()
        delimiter = "," if suffix_of(path) == ".csv" else "\t"
        fields = split_line(line, delimiter)
        if not line:
            return
        if not fields or (fields[0] and not find_column(fields[:2], _HEADINGS)):
            file.seek(0)
            try:
                options = {"header": None, "dtype": object, "na_filter": False, "chunksize": 2**18}
                yield from pd.read_csv(file, sep=delimiter, **options)
            except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
                raise InputError(f"{path} is not a regular list of names: {str(error).strip()}.") from error
            return
    numbered = all(row[0].isdigit() for row in read_head(path).rows)
    for chunk in table_chunks(path):
        yield chunk.drop(columns="") if numbered and "" in chunk and chunk.shape[1] > 1 else chunk


def read_cells(path: Path) -> tuple[PackedNames, pd.DataFrame]:
    """Read the cell names from the first column, and annotations from any others that have a heading."""
    names, columns = [], dict[str, list[pd.Series]]()
    for chunk in _chunks(path):
        names.append(PackedNames.pack(chunk.iloc[:, 0]))
        for key in chunk.columns[1:]:
            if isinstance(key, str):
                columns.setdefault(key, []).append(chunk[key].astype("category"))
    cells = PackedNames(np.concatenate([np.empty(0, "S1"), *names]))
    texts = {key: union_categoricals(pieces) for key, pieces in columns.items()}
    found = typed_columns(texts, path, read_head(path).delimiter) if texts else {}
    return cells, frame_of(found, len(cells))


def _alevin_symbols(path: Path) -> dict[str, str]:
    """Map ids to symbols, from the table that simpleaf leaves beside alevin-fry's matrix or one folder up."""
    for folder in path.parents[:2]:
        if (table := folder / "gene_id_to_name.tsv").exists():
            symbols, columns = read_genes(table)
            return dict(zip(columns["gene_ids"], symbols, strict=True))
    return {}


def read_genes(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Read the gene symbols, and the other columns under scanpy's names for them."""
    table = pd.concat([*_chunks(path)] or [pd.DataFrame({0: []})])
    columns = {key: table[key].to_numpy(object) for key in table}
    if 0 not in columns:
        ids = find_column(table.columns, (*ID_COLUMNS, "id", ""))
        symbols = columns.pop(find_column(table.columns, (*SYMBOL_COLUMNS, "name")) or ids or table.columns[0])
        renamed = {ids: "gene_ids", find_column(table.columns, ["feature type"]): "feature_types"}
        return symbols, {renamed.get(key, key): values for key, values in columns.items()}
    symbols, found = columns.get(1, columns[0]), {"gene_ids": columns[0]}
    beside = path.with_name(path.name.replace(".genes.txt", ".genes.names.txt"))  # kallisto's symbols
    if beside != path and beside.exists() and len(named := read_genes(beside)[0]) == len(symbols):
        symbols = named
    if "quants_mat_cols" in path.name and (names := _alevin_symbols(path)):
        symbols = np.array([names.get(gene, gene) for gene in columns[0]], object)
    if 2 in columns and table[2].isin(FEATURE_TYPES).any():
        found["feature_types"] = columns[2]
    return np.where(symbols == "", columns[0], symbols), found
