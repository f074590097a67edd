"""Writes the elements of an AnnData in its on-disk encodings.

anndata's `write_elem` goes through the zarr library, which makes saving a result ten times slower.
"""

import io
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from inspect import signature
from math import prod
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData, Raw
from anndata.io import write_elem
from numpy.typing import ArrayLike

from ...engine.scratch import ScratchArray
from ...engine.shelves import release_shelves
from ...engine.threads import spans, thread_map
from ...errors import InputError
from ..formats.anndata_members import AS_RECORDS
from .member_keys import folders_of, keys_for, true_names
from .sinks import Attributes, DryRun, Sink

PIECE_VALUES = 2**18
_VERSIONS = dict.fromkeys(("array", "string-array", "rec-array", "string", "numeric-scalar"), "0.2.0")
_VERSIONS |= dict.fromkeys(("dataframe", "categorical"), "0.2.0")
_ALL_TYPES: dict[str, Any] = {"compat": "0.14"} if "compat" in signature(write_elem).parameters else {}
_INDEX = "_index"  # the key of an index without a name


def encoding(kind: str, **more: Any) -> Attributes:
    """Return the attributes that name an element's encoding."""
    return {"encoding-type": kind, "encoding-version": _VERSIONS.get(kind, "0.1.0"), **more}


@dataclass(frozen=True)
class Streamed:
    """An element that is too large to load, and is written by calling `write(sink, key)`."""

    write: Callable[[Sink, str], None]


@dataclass(frozen=True)
class Frame:
    """A data frame whose index, and some of whose columns, may be streamed."""

    columns: pd.DataFrame  # with the index, even if that is streamed
    index: pd.Index | Streamed
    index_name: Hashable = None
    streamed: Mapping[str, Streamed] = field(default_factory=dict)  # more columns
    streamed_repeats_index: bool = False  # the streamed column with the name of the index is known to equal it


def write_rows(
    sink: Sink,
    key: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    rows_at: Callable[[slice], ArrayLike],
    kind: str = "array",
    **attributes: Any,
) -> None:
    """Write an array piece by piece. `rows_at` returns the rows of a slice."""
    array = sink.array(key, shape, dtype, encoding(kind, **attributes))
    step = max(PIECE_VALUES // max(prod(shape[1:]), 1), 1)

    def write(part: slice) -> None:
        with array.open(part) as append:
            for piece in spans(part.stop - part.start, step):
                append(np.asarray(rows_at(slice(part.start + piece.start, part.start + piece.stop))))
                release_shelves()

    if len(array.parts()) > 1 and dtype.kind != "O":  # text holds the GIL
        thread_map(write, array.parts(), label=f"Writing {key}", task_bytes=32 * PIECE_VALUES)
    else:
        for part in array.parts():
            write(part)


def _unsupported(key: str, what: str) -> InputError:
    return InputError(f"{key} holds {what}, which AnnData files cannot. Convert it to text or numbers, or remove it.")


def _as_objects(key: str, values: np.ndarray) -> np.ndarray:
    text = (np.char.decode(values) if values.dtype.kind == "S" else values).astype(object, copy=False)
    if text.size and pd.api.types.infer_dtype(text.reshape(-1), skipna=False) != "string":
        raise _unsupported(key, f"a mixture of {', '.join(sorted({type(each).__name__ for each in text.flat}))}")
    return text


def _write_records(sink: Sink, key: str, records: np.ndarray) -> None:
    """Write a structured array. One that the format cannot hold becomes a data frame, or else a dict of its fields."""
    fields = {name: records[name] for name in records.dtype.names or ()}
    if any(each.dtype.kind not in "biufcOSU" for each in fields.values()):
        raise _unsupported(key, f"records of {records.dtype}")
    # Only a data frame holds missing text, such as the names that scanpy's filter_rank_genes_groups drops.
    has_gaps = any(each.dtype.kind == "O" and each.ndim == 1 and pd.isna(each).any() for each in fields.values())
    if not (has_gaps and all(each.ndim == 1 for each in fields.values())):
        fields |= {name: _as_objects(key, each).astype(str) for name, each in fields.items() if each.dtype.kind in "OS"}
    dtype = np.dtype([(name, each.dtype, each.shape[records.ndim :]) for name, each in fields.items()])
    if sink.holds_records(dtype) and not has_gaps:
        packed = np.atleast_1d(np.rec.fromarrays(list(fields.values()), dtype))
        write_rows(sink, key, records.shape, dtype, packed.__getitem__, "rec-array")
    elif all(each.ndim == 1 for each in fields.values()):
        table = pd.DataFrame(fields)
        _write_frame(sink, key, Frame(table, table.index), **{AS_RECORDS: True})
    else:
        _write_group(sink, key, "dict", fields)


def _write_numpy(sink: Sink, key: str, values: np.ndarray) -> None:
    if values.dtype.names:
        _write_records(sink, key, values)
        return
    if values.dtype.kind in "OSUT":
        values, kind = _as_objects(key, values), "string-array" if values.ndim else "string"
    elif values.dtype.kind in "biufc":
        kind = "array" if values.ndim else "numeric-scalar"
    else:
        raise _unsupported(key, f"values of type {values.dtype}")
    write_rows(sink, key, values.shape, values.dtype, np.atleast_1d(values).__getitem__, kind)


def _write_column(sink: Sink, key: str, column: pd.api.extensions.ExtensionArray) -> None:
    """Write a pandas array."""
    if isinstance(column, pd.Categorical):
        members = {"codes": column.codes, "categories": column.categories}
        _write_group(sink, key, "categorical", members, ordered=bool(column.ordered))
    elif isinstance(column, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        kind = "nullable-boolean" if column.dtype.kind == "b" else "nullable-integer"
        values = column.to_numpy(column.dtype.numpy_dtype, na_value=column.dtype.type(0))
        _write_group(sink, key, kind, {"values": values, "mask": column.isna()})
    elif isinstance(column, pd.arrays.FloatingArray):
        _write_numpy(sink, key, column.to_numpy(column.dtype.numpy_dtype, na_value=np.nan))
    elif (values := np.asarray(column)).dtype.kind != "O":
        _write_numpy(sink, key, values)
    elif pd.api.types.infer_dtype(values, skipna=True) in ("boolean", "integer", "floating"):
        _write_column(sink, key, pd.array(values))
    elif pd.isna(values).any():  # every version of anndata reads missing text in this form
        _write_column(sink, key, pd.Categorical(values))
    else:
        _write_numpy(sink, key, values)


def _check_names(key: str, names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str) or name.startswith("../"):
            raise InputError(f"{key} has an entry named {name!r}, which a file cannot hold. Rename it.")


def _repeats_index(table: pd.DataFrame, name: str) -> bool:
    """Return whether there is a column of this name that one stored array can serve along with the index."""
    if name not in table or isinstance(table[name].dtype, pd.CategoricalDtype):
        return False
    column, pieces = table[name].array, spans(len(table), PIECE_VALUES)
    return all(pd.Index(column[rows], object).equals(table.index[rows].astype(object)) for rows in pieces)


def _write_frame(sink: Sink, key: str, frame: Frame, **attributes: Any) -> None:
    _check_names(key, names := [*frame.columns.columns, *frame.streamed])
    if (listed := pd.Index(names)).has_duplicates:
        raise InputError(f"{key} uses the name {listed[listed.duplicated()][0]!r} twice. Rename one of those columns.")
    index_name = frame.index_name if isinstance(frame.index_name, str) else _INDEX
    shared = frame.streamed_repeats_index or _repeats_index(frame.columns, index_name)
    if shared or index_name not in names:
        keys = keys_for(list(dict.fromkeys([*names, index_name])), nested=True)
        index_key = keys[index_name]
    else:  # a column has the name of the index, and other values
        keys, index_key = keys_for(names, reserved=[_INDEX], nested=True), _INDEX
    columns = {keys[name]: name for name in names}
    attributes |= {_INDEX: index_key, "column-order": list(columns)} | true_names(columns | {index_key: index_name})
    sink.group(key, encoding("dataframe", **attributes))
    for folder in dict.fromkeys(folder for each in keys.values() for folder in folders_of(each)):
        sink.group(f"{key}/{folder}", {})
    write_element(sink, f"{key}/{index_key}", frame.index)
    for name in names:
        if not (shared and name == index_name):
            write_element(sink, f"{key}/{keys[name]}", frame.streamed.get(name) or frame.columns[name])


def _write_group(sink: Sink, key: str, kind: str, members: Mapping[Any, Any], **attributes: Any) -> None:
    _check_names(key, members)
    keys = keys_for(list(members))
    sink.group(key, encoding(kind, **attributes, **true_names({keys[name]: name for name in members})))
    for name, value in members.items():
        write_element(sink, f"{key}/{keys[name]}", value)


def _write_anndata(sink: Sink, key: str, adata: AnnData) -> None:
    """Write an AnnData that lies inside another, as milopy keeps one in `uns`."""
    members = {part: getattr(adata, part) for part in ("X", "obs", "var", "obsm", "varm", "obsp", "varp", "uns", "raw")}
    members["layers"] = {name: layer for name, layer in adata.layers.items() if name is not None}
    _write_group(sink, key, "anndata", {part: each for part, each in members.items() if each is not None})


def _write_through_anndata(sink: Sink, key: str, value: object) -> None:
    """Let anndata encode a type that we do not know, such as an awkward array, in memory, and copy the result."""

    def copy(name: str, node: h5py.Group | h5py.Dataset) -> None:
        place = key + name.removeprefix("value")
        attributes = {name: np.asarray(each).tolist() for name, each in node.attrs.items()}
        if isinstance(node, h5py.Group):
            sink.group(place, attributes)
        else:
            values = np.atleast_1d((node.asstr() if node.dtype.hasobject else node)[...])
            write_rows(sink, place, node.shape, values.dtype, values.__getitem__, **attributes)

    with h5py.File(io.BytesIO(), "w") as file:
        try:
            write_elem(file, "value", value, **_ALL_TYPES)
        except Exception as error:  # anndata's error for an unknown type is not public
            raise _unsupported(key, f"an object of type {type(value).__name__}") from error
        file.visititems(copy)


def write_element(sink: Sink, key: str, value: Any) -> None:
    """Write any element under `key`, or raise an error that names what an AnnData file cannot hold."""
    if isinstance(value, Streamed):
        if not isinstance(sink, DryRun):
            value.write(sink, key)
    elif value is None:
        write_rows(sink, key, (), np.dtype(bool), lambda rows: [False], "null")
    elif isinstance(value, pd.DataFrame | Frame):
        _write_frame(sink, key, value if isinstance(value, Frame) else Frame(value, value.index, value.index.name))
    elif isinstance(value, AnnData):
        _write_anndata(sink, key, value)
    elif isinstance(value, Raw):
        _write_group(sink, key, "raw", {"X": value.X, "var": value.var, "varm": value.varm})
    elif isinstance(value, Mapping):
        _write_group(sink, key, "raw" if key == "raw" else "dict", value)
    elif isinstance(value, pd.MultiIndex):
        raise _unsupported(key, "an index of several levels")
    elif isinstance(value, pd.Index | pd.Series | pd.api.extensions.ExtensionArray):
        _write_column(sink, key, getattr(value, "array", value))
    elif sp.issparse(value):
        value = value if value.format == "csc" else value.tocsr()
        members = {"data": value.data, "indices": value.indices, "indptr": value.indptr}
        _write_group(sink, key, f"{value.format}_matrix", members, shape=list(map(int, value.shape)))
    elif isinstance(value, ScratchArray):
        write_rows(sink, key, value.shape, value.dtype, value.__getitem__)
    elif sp.issparse(getattr(value, "_meta", None)):  # inside uns; elsewhere a lazy matrix comes as Streamed
        write_element(sink, key, Streamed(lambda sink, key: write_element(sink, key, value.compute())))
    elif hasattr(value, "__dask_graph__"):
        write_rows(sink, key, value.shape, value.dtype, lambda rows: value[rows].compute(scheduler="synchronous"))
    elif isinstance(value, np.ndarray | np.generic | str | bytes | int | float | complex | list | tuple):
        try:
            values = np.asarray(value)
        except ValueError:
            raise _unsupported(key, "lists of unequal length") from None
        _write_numpy(sink, key, values)
    else:
        _write_through_anndata(sink, key, value)
