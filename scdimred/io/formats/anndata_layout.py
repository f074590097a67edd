"""Reads AnnData from HDF5 or zarr, in every layout from before 0.7 on. anndata itself decodes the small elements."""

import re
import warnings
from math import prod
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import OldFormatWarning
from anndata.io import read_elem

from ...engine import budget
from ...engine.progress import log
from ...engine.scratch import IN_MEMORY_SHARE
from ...engine.shelves import shelved
from ...engine.threads import spans
from ...errors import InputError
from ...matrix.matrix import Matrix
from ..dataset import Column, Dataset, Names, as_text, frame_of, names_fit
from ..outline import N_FIRST_VALUES, Outline, outline_matrix
from ..storage.containers import Container, Node, StoredNames, is_array
from ..storage.hdf5_strings import read_text
from .anndata_members import AS_RECORDS, TRUE_NAMES, encoding_of, frame_keys, is_numbered, keys_of, members_of, text_of

ALIGNED = ("obsm", "obsp", "varm", "varp")
TEXT_ROWS = 2**16
ALWAYS_LOADED = 2**24  # bytes of obs, and of uns
SMALLEST_SHELVED = 2**16
_TOO_NEW = r"No Zarr data type found|No read method registered"
_NEEDED_IN_UNS = r"^log1p$|^scdimred|_categories$"


def layout_of(node: Node) -> tuple[str, tuple[int, int]] | None:
    """Return the layout ("csr", "csc" or "dense") and shape of a numeric matrix, or None for any other element."""
    if is_array(node):
        return ("dense", node.shape) if node.ndim == 2 and node.dtype.kind in "biuf" else None
    attrs = dict(node.attrs)
    layout = text_of(attrs.get("h5sparse_format", attrs.get("encoding-type"))).removesuffix("_matrix")
    if layout not in ("csr", "csc"):
        return None
    n_rows, n_columns = attrs["h5sparse_shape" if "h5sparse_shape" in attrs else "shape"]
    return layout, (int(n_rows), int(n_columns))


def _raw_part(root: Node, part: str) -> Node:
    raw = root.get("raw")
    return root.get(f"raw.{part}") if raw is None or is_array(raw) else raw.get(part)


def _matrix(container: Container, node: Node, now: bool = False) -> Matrix | None:
    """Return a stored matrix as a lazy one. Unless `now`, its arrays are not opened until first use."""
    if node is None or not (found := layout_of(node)):
        return None
    layout, shape = found
    if now and layout != "csc":
        return Matrix.of(container.stored_source(node, shape))
    return Matrix.of(container.deferred_source(node, shape, by_genes=layout == "csc"))


def _records(node: Node) -> dict[str, np.ndarray]:
    """Read the fields of a structured array, which held frames and embeddings before anndata 0.7."""
    records = node[...]
    return {name: records[name] for name in records.dtype.names}


class _Room:
    """The memory that the arrays of obs, or of uns, may take. Those that come after it is used up are shelved."""

    def __init__(self) -> None:
        self._left = max(IN_MEMORY_SHARE / 4 * budget.usable(), ALWAYS_LOADED)

    def shelve(self, node: Node) -> np.ndarray | None:
        """Return the element as a shelved array, or None if it is to be loaded."""
        if not is_array(node) or node.dtype.kind not in "biuf" or not node.shape or "categories" in node.attrs:
            return None
        if (n_bytes := _bytes_in(node)) > max(self._left, SMALLEST_SHELVED):
            return shelved(node.shape, node.dtype, node.__getitem__)
        self._left -= n_bytes
        return None


def _element(node: Node, room: _Room | None = None) -> Any:
    """Load any element. Mappings, and frames whose keys are not their names, are read here and not by anndata."""
    if room and (array := room.shelve(node)) is not None:
        return array
    if encoding_of(node)[0] == "dict":
        return {name: _element(member, room) for name, member in members_of(node).items()}
    if AS_RECORDS in node.attrs:
        columns = {name: _column(node[key]) for name, key in frame_keys(node)[2].items()}
        return np.rec.fromarrays(list(columns.values()), names=list(columns))
    if not (is_numbered(node) or TRUE_NAMES in node.attrs):
        return read_elem(node)
    index_name, index_key, keys = frame_keys(node)
    index_name = None if index_name == "_index" else index_name
    index = range(node.attrs["df:shape"][0]) if index_key is None else _column(node[index_key])
    return pd.DataFrame({name: _column(node[key]) for name, key in keys.items()}, pd.Index(index, name=index_name))


def _column(node: Node) -> Column:
    """Load a column. Text and categories bypass anndata, whose overhead adds up over many files."""
    kind = text_of(node.attrs.get("encoding-type"))
    if kind == "categorical" and is_array(categories := node["categories"]) and categories.dtype.kind in "OT":
        return pd.Categorical.from_codes(node["codes"][:], read_text(categories), bool(node.attrs["ordered"]))
    return read_text(node) if kind == "string-array" else read_elem(node)


def _large_text(container: Container, node: Node) -> StoredNames | pd.Categorical:
    """Load a large text column as categories if it repeats or has missing values. Otherwise leave it on disk."""
    values, mask = (node, None) if is_array(node) else (node["values"], node["mask"][:])
    n, first = values.shape[0], read_text(values, slice(TEXT_ROWS))
    if 16 * len(pd.unique(first)) > len(first) and not np.any(mask):
        return container.stored_names(values)
    codes, numbers = np.empty(n, np.int32), dict[str, int]()
    for rows in spans(n, TEXT_ROWS):
        places, distinct = pd.factorize(read_text(values, rows))
        codes[rows] = np.array([numbers.setdefault(each, len(numbers)) for each in distinct])[places]
    if mask is not None:
        codes[mask] = -1
    return pd.Categorical.from_codes(codes, list(numbers)).remove_unused_categories()


def _frame(
    container: Container, node: Node, uns: dict[str, Any], n_samples: int = 0
) -> tuple[Names, pd.DataFrame, dict[str, Names]]:
    """Read obs or var. Return the row names (unread if possible), the columns, and the text left on disk."""
    text: dict[str, Names] = {}
    if is_array(node):
        columns = _records(node)
        index_name: str | None = next(iter(columns))
        names: Names = as_text(columns.pop(str(index_name)))
        for name, codes in columns.items():
            if (categories := uns.get(f"{name}_categories")) is not None and codes.max(initial=0) < np.size(categories):
                columns[name] = pd.Categorical.from_codes(codes, as_text(np.atleast_1d(categories)))
        frame = frame_of(columns, len(names))
    else:
        index_name, index_key, keys = frame_keys(node)
        index = None if index_key is None else node[index_key]
        index = index if index is None or is_array(index) else index.get("values")
        if index is None or encoding_of(node)[1] == "0.1.0":
            whole = _element(node)
            names, frame = as_text(whole.index.to_numpy()), whole.reset_index(drop=True)
        else:
            names = container.stored_names(index)
            members = {name: node[key] for name, key in keys.items()}
            texts = {name for name, member in members.items() if encoding_of(member)[0].endswith("string-array")}
            loaded, room, large = {}, _Room(), not names_fit(n_samples * len(names) * (1 + len(texts)))
            for name, member in members.items():
                if large and name in texts:
                    column = _large_text(container, member)
                elif n_samples != 1 or (column := room.shelve(member)) is None:
                    column = _column(member)
                if isinstance(column, StoredNames):
                    text[name] = column
                else:
                    loaded[name] = column
            frame = frame_of(loaded, len(names))
    frame.index.name = None if index_name in ("_index", "index") else index_name
    return names, frame, text


def _var(container: Container, node: Node, uns: dict[str, Any]) -> pd.DataFrame:
    names, frame, _ = _frame(container, node, uns)
    return frame.set_axis(pd.Index(names[:], dtype=object, name=frame.index.name))


def _bytes_in(node: Node) -> int:
    return prod(node.shape) * node.dtype.itemsize if is_array(node) else 2 * _bytes_in(node["data"])


def _aligned(container: Container, group: Node, allowance: float) -> tuple[dict[str, Any], float]:
    """Load obsm or the like, leaving on disk the matrices beyond `allowance` bytes. Also return what remains of it."""
    if group is None or is_array(group):
        return {} if group is None else _records(group), allowance
    elements = {}
    for name, node in sorted(members_of(group).items()):
        found = layout_of(node)
        if found and _bytes_in(node) > allowance:
            source = container.deferred_source(node, found[1], by_genes=found[0] == "csc")
            elements[name] = Matrix.of(source, "continuous")
            continue
        elements[name] = element = _element(node)
        allowance -= _bytes_in(node) if found else 0
        if sp.issparse(element):
            element.check_format()
    return elements, allowance


def _uns(name: str, group: Node, everything: bool) -> dict[str, Any]:
    """Load uns, or only the entries that we need. Others are skipped if the installed libraries cannot decode them."""
    uns, room = {}, _Room()
    for key, stored in keys_of(group).items():
        try:
            if everything or re.search(_NEEDED_IN_UNS, key):
                uns[key] = _element(group[stored], room)
        except Exception as error:
            if not re.search(_TOO_NEW, str(error)) or re.search(_NEEDED_IN_UNS, key):
                raise
            log.warning(f"{name}: uns[{key!r}] is left out, as it needs a newer anndata or zarr.")
    return uns


def read_anndata(container: Container, root: Node, n_samples: int) -> Dataset:
    """Read an AnnData. One of several samples gets a share of the memory, and loads only what a join keeps."""
    with warnings.catch_warnings(action="ignore", category=OldFormatWarning):
        return _dataset(container, root, n_samples)


def _dataset(container: Container, root: Node, n_samples: int) -> Dataset:
    name = str(container.location)
    if "obs" not in root or "var" not in root:
        raise InputError(f"{name} is not AnnData: it lacks obs or var. Name the store itself, not a part of it.")
    uns = _uns(name, root.get("uns"), everything=n_samples == 1)
    (cells, obs, text), var = _frame(container, root["obs"], uns, n_samples), _var(container, root["var"], uns)
    aligned, allowance = {}, IN_MEMORY_SHARE * budget.usable() / n_samples
    for part in ALIGNED if n_samples == 1 else ["obsm"]:
        aligned[part], allowance = _aligned(container, root.get(part), allowance)
    raw = None
    if counts := _matrix(container, _raw_part(root, "X")):
        varm = {"varm": _aligned(container, _raw_part(root, "varm"), np.inf)[0]}
        raw = Dataset(name, counts, cells, obs, _var(container, _raw_part(root, "var"), uns), aligned=varm)
    if is_array(root["obs"]):
        uns = {key: value for key, value in uns.items() if key.removesuffix("_categories") not in (*obs, *var)}
    stored = members_of(root.get("layers"))
    layers = {key: matrix for key, node in stored.items() if (matrix := _matrix(container, node))}
    x = _matrix(container, root.get("X"), now=True)
    return Dataset(name, x, cells, obs, var, layers, raw, aligned, uns, text)


def outline_anndata(root: Node) -> Outline:
    nodes = {"X": root.get("X"), "raw": _raw_part(root, "X")}
    nodes |= {key if key == "raw" else f"layer {key}": node for key, node in members_of(root.get("layers")).items()}
    outline = Outline("h5ad" if isinstance(root, h5py.File) else "AnnData zarr", {})
    for name, node in nodes.items():
        if node is not None and (found := layout_of(node)):
            outline.matrices[name] = outline_matrix(node, *found)
    if is_array(obs := root["obs"]):
        records = obs[:N_FIRST_VALUES]
        outline.add_columns({key: records[key] for key in records.dtype.names[1:]})
    else:
        _, index_key, keys = frame_keys(obs)
        outline.add_columns({name: obs[key] for name, key in keys.items()})
        if not outline.matrices and index_key is not None:
            index = obs[index_key]
            outline.others["cells"] = [f"{(index if is_array(index) else index['values']).shape[0]:,}"]
    for part in ALIGNED:
        if part in root and not is_array(root[part]):
            outline.others[part] = sorted(keys_of(root[part]))
    return outline
