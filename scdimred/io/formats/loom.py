"""Reads loom files. Their dense genes × cells matrices are transposed into scratch on first use."""

import html
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...matrix.matrix import Matrix
from ..combine.gene_alignment import ID_COLUMNS, SYMBOL_COLUMNS, unique_names
from ..dataset import Dataset, Names, as_text, frame_of
from ..delimited import find_column
from ..outline import Outline, outline_matrix
from ..storage.containers import Container, Node

CELL_NAMES = ("CellID", "obs_names", "cell_names", "cell_name", "barcode", "barcodes")
GENE_NAMES = ("Gene", "var_names", *SYMBOL_COLUMNS, *ID_COLUMNS)
_ENTITY = re.compile(r"&(?:#\d+|#x[\da-fA-F]+|amp|lt|gt|quot|apos);")

_Wide = dict[str, np.ndarray | pd.DataFrame]


def _unescaped(values: np.ndarray) -> np.ndarray:
    """Decode the XML entities that loompy writes for text outside ASCII. Numbers are returned as they are."""
    if values.dtype.kind not in "SO" or values.ndim > 1:
        return values
    texts = as_text(values)
    if "&" not in "".join(texts):
        return texts
    return np.array([_ENTITY.sub(lambda entity: html.unescape(entity[0]), text) for text in texts], object)


@dataclass(frozen=True)
class _LoomNames:
    stored: Names

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return _unescaped(self.stored[rows])


def _attributes(group: Node, length: int, skipped: str | None) -> tuple[pd.DataFrame, _Wide]:
    """Read a group of attributes except `skipped`. Return the plain columns, and the entries of obsm or varm."""
    columns, wide = {}, _Wide()
    for key in group:
        if key == skipped:
            continue
        values = group[key][:]
        if values.dtype.names:  # records, such as pySCENIC's Embedding and RegulonsAUC
            wide[key] = frame_of({name: _unescaped(values[name]) for name in values.dtype.names}, length)
        elif values.ndim == 1:
            columns[key] = _unescaped(values)
        elif values.dtype.kind in "biuf":
            wide[key] = values
    return frame_of(columns, length), wide


def read_loom(container: Container, root: Node) -> Dataset:
    n_genes, n_cells = root["matrix"].shape
    by_cell, by_gene = root["col_attrs"], root["row_attrs"]
    cell_key, gene_key = find_column(by_cell, CELL_NAMES), find_column(by_gene, GENE_NAMES)
    cells: Names = _LoomNames(container.stored_names(by_cell[cell_key])) if cell_key else as_text(np.arange(n_cells))
    (obs, obsm), (var, varm) = _attributes(by_cell, n_cells, cell_key), _attributes(by_gene, n_genes, gene_key)
    var.index = unique_names(as_text(_unescaped(by_gene[gene_key][:]) if gene_key else np.arange(n_genes)))

    def matrix(node: Node) -> Matrix:
        return Matrix.of(container.deferred_source(node, (n_cells, n_genes), by_genes=True))

    layers = {key: matrix(node) for key, node in root.get("layers", {}).items()}
    aligned = {"obsm": obsm, "varm": varm}
    return Dataset(str(container.location), matrix(root["matrix"]), cells, obs, var, layers, aligned=aligned)


def outline_loom(root: Node) -> Outline:
    nodes = {"X": root["matrix"]} | {f"layer {key}": node for key, node in root.get("layers", {}).items()}
    matrices = {name: outline_matrix(node, "dense by genes", node.shape[::-1]) for name, node in nodes.items()}
    outline = Outline("loom", matrices)
    by_cell = root["col_attrs"]
    outline.others["obsm"] = wide = [key for key, node in by_cell.items() if node.ndim > 1 or node.dtype.names]
    outline.add_columns({key: node for key, node in by_cell.items() if key not in wide})
    return outline
