"""What a sample holds, from its metadata and its first few values alone."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .dataset import Options, as_text
from .delimited import open_bytes, read_head
from .discover.folders import companions
from .discover.samples import Sample, files_of
from .formats.anndata_layout import ALIGNED, layout_of, matrix_nodes
from .formats.anndata_members import frame_keys, keys_of
from .formats.count_tables import first_fields, long_columns
from .formats.matrix_market import n_usa_genes, read_header
from .formats.name_lists import read_genes
from .formats.tenx import matrix_groups
from .readers import layout_in, read_sample
from .storage.containers import Container, is_array

GLIMPSE = 2000  # values
MOST_FILES = 50_000
LARGEST_TABLE = 2**22  # bytes; a table states no sizes, so only a small one is counted


@dataclass(frozen=True)
class MatrixOutline:
    shape: tuple[int, int] | None  # cells × features
    layout: str
    n_entries: int | None = None
    glimpse: np.ndarray | None = None


@dataclass
class Outline:
    format: str
    matrices: dict[str, MatrixOutline]
    labels: dict[str, tuple[int | None, list[str]]] = field(default_factory=dict)  # how many classes, and some
    others: dict[str, list[str]] = field(default_factory=dict)


def size_of(sample: Sample) -> tuple[int, bool] | None:
    """Bytes on disk, and whether that is all of them. None for a URL."""
    if isinstance(sample.location, str):
        return None
    files = islice(sample.location.rglob("*"), MOST_FILES) if sample.location.is_dir() else files_of(sample)
    sizes = [Path(each).stat().st_size if Path(each).is_file() else 0 for each in files]
    return sum(sizes), len(sizes) < MOST_FILES


def _stored(node: Any, layout: str, shape: tuple[int, int]) -> MatrixOutline:
    if is_array(node):
        return MatrixOutline(shape, f"{layout}, {node.dtype}", None, node[:1, :GLIMPSE].ravel())
    data = node["data"]
    return MatrixOutline(shape, f"{layout}, {data.dtype}", data.shape[0], data[:GLIMPSE])


def _with_columns(outline: Outline, columns: dict[str, Any]) -> Outline:
    """Sorts columns, stored or loaded, into labels and the rest."""
    for key, column in columns.items():
        if isinstance(column, pd.Categorical):
            outline.labels[key] = len(column.categories), list(map(str, column.categories[:5]))
        elif not is_array(column) and "categories" in column:
            outline.labels[key] = column["categories"].shape[0], list(as_text(column["categories"][:5]))
        else:
            values = (column if is_array(column) else column["values"])[:GLIMPSE]
            classes = [] if values.dtype.kind == "f" or values.ndim > 1 else list(dict.fromkeys(as_text(values)))
            if 0 < len(classes) <= min(len(values) / 2, 30 if values.dtype.kind in "iu" else GLIMPSE):
                outline.labels[key] = len(classes) if len(values) < GLIMPSE else None, classes[:5]
            else:
                outline.others.setdefault("other columns", []).append(key)
    return outline


def _anndata(container: Container, root: Any) -> Outline:
    matrices = {}
    for layer, node in matrix_nodes(root).items():
        if found := layout_of(node):
            matrices["X" if layer is None else layer if layer == "raw" else f"layer {layer}"] = _stored(node, *found)
    outline = Outline("h5ad" if container.kind == "hdf5" else "AnnData zarr", matrices)
    obs = root["obs"]
    if is_array(obs):
        records = obs[:GLIMPSE]
        _with_columns(outline, {key: records[key] for key in records.dtype.names[1:]})
    else:
        _, index_key, keys = frame_keys(obs)
        _with_columns(outline, {name: obs[key] for name, key in keys.items()})
        if not matrices and index_key is not None:
            index = obs[index_key]
            outline.others["cells"] = [f"{(index if is_array(index) else index['values']).shape[0]:,}"]
    outline.others |= {
        part: sorted(keys_of(root[part])) for part in ALIGNED if part in root and not is_array(root[part])
    }
    return outline


def _container(container: Container) -> Outline:
    with container.open() as root:
        layout = layout_in(container, root)
        if layout == "AnnData":
            return _anndata(container, root)
        if layout == "loom":
            nodes = {"X": root["matrix"]} | {f"layer {key}": node for key, node in root.get("layers", {}).items()}
            matrices = {key: _stored(node, "dense by genes", node.shape[::-1]) for key, node in nodes.items()}
            return _with_columns(Outline(layout, matrices), dict(root["col_attrs"]))
        groups = matrix_groups(root)
        matrices = {
            "X" if len(groups) == 1 else f"genome {key}": _stored(group, "csr", tuple(group["shape"][:][::-1].tolist()))
            for key, group in groups.items()
        }
        types = root.get("matrix/features/feature_type")
        return Outline(layout, matrices, others=_feature_types(() if types is None else as_text(types[:])))


def _feature_types(types: Any) -> dict[str, list[str]]:
    return {"features": [f"{count:,} {kind}" for kind, count in pd.Series(types).value_counts().items()]}


def _matrix_market(path: Path) -> Outline:
    with open_bytes(path) as file:
        header = read_header(path, file)
    symbols, columns = read_genes(companions(path)[1])
    n_cells = header.shape[1] if header.shape[0] == len(symbols) else header.shape[0]
    n_genes = n_usa_genes(columns.get("gene_ids", symbols)) or len(symbols)
    matrix = MatrixOutline((n_cells, n_genes), f"text, {header.field}", header.n_entries)
    return Outline("Matrix Market", {"X": matrix}, others=_feature_types(columns.get("feature_types", ())))


def _table(sample: Sample, options: Options) -> Outline:
    head = read_head(path := Path(sample.location))
    if path.stat().st_size <= LARGEST_TABLE:
        dataset = read_sample(sample, options)[1]
        n_entries = dataset.X.source.data.length if dataset.X.genes is None else None
        matrix = MatrixOutline(dataset.X.shape, "text", n_entries)
        columns = {
            key: each.array if each.dtype == "category" else each.to_numpy() for key, each in dataset.obs.items()
        }
        return _with_columns(Outline("table", {"X": matrix}), columns)
    if long_columns(head):
        return Outline("table", {"X": MatrixOutline(None, "text, a row for each cell and gene")})
    fields = first_fields(path, head, options)
    matrix = MatrixOutline(None, f"text, {len(fields.numbers):,} columns of values")
    return Outline(
        "table", {"X": matrix}, others={"other columns": [head.header[at] for at in fields.texts if at != fields.names]}
    )


def outline_of(sample: Sample, options: Options) -> Outline:
    if sample.kind == "archive":
        return Outline("archive, too large to look into at once", {})
    if sample.kind == "table":
        return _table(sample, options)
    if sample.kind == "mtx":
        return _matrix_market(Path(sample.location))
    return _container(Container(sample.location, sample.kind))
