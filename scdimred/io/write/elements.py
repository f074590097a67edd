"""Writes the elements of an AnnData in its on-disk encodings.

anndata's `write_elem` goes through the zarr library, which makes saving a result ten times slower.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from ...engine.scratch import ScratchArray
from ...engine.threads import spans, thread_map
from ...errors import InputError
from .sinks import Attributes, Sink

PIECE_VALUES = 2**18
_VERSIONS = dict.fromkeys(("array", "string-array", "rec-array", "string", "numeric-scalar"), "0.2.0")
_VERSIONS |= dict.fromkeys(("dataframe", "categorical"), "0.2.0")
_RESERVED = {"", ".", "..", "zarr.json"}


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

    columns: pd.DataFrame
    index: pd.Index | Streamed
    index_name: Hashable = None
    streamed: Mapping[str, Streamed] = field(default_factory=dict)  # more columns


def write_rows(
    sink: Sink,
    key: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    rows_at: Callable[[slice], ArrayLike],
    kind: str = "array",
) -> None:
    """Write an array piece by piece. `rows_at` returns the rows of a slice."""
    array, step = sink.array(key, shape, dtype, encoding(kind)), max(PIECE_VALUES // max(prod(shape[1:]), 1), 1)

    def write(part: slice) -> None:
        with array.open(part) as append:
            for piece in spans(part.stop - part.start, step):
                append(np.asarray(rows_at(slice(part.start + piece.start, part.start + piece.stop))))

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


def _write_numpy(sink: Sink, key: str, values: np.ndarray) -> None:
    if values.dtype.names:
        fields = {name: values[name] for name in values.dtype.names}
        if any(each.ndim != values.ndim or each.dtype.kind not in "biufOSU" for each in fields.values()):
            raise _unsupported(key, f"records of {values.dtype}")
        fields |= {name: _as_objects(key, each).astype(str) for name, each in fields.items() if each.dtype.kind in "OS"}
        values, kind = np.asarray(np.rec.fromarrays(list(fields.values()), names=list(fields))), "rec-array"
    elif values.dtype.kind in "OSUT":
        values, kind = _as_objects(key, values), "string-array" if values.ndim else "string"
    elif values.dtype.kind in "biufc":
        kind = "array" if values.ndim else "numeric-scalar"
    else:
        raise _unsupported(key, f"values of type {values.dtype}")
    write_rows(sink, key, values.shape, values.dtype, np.atleast_1d(values).__getitem__, kind)


def _write_column(sink: Sink, key: str, column: pd.api.extensions.ExtensionArray) -> None:
    """Write a pandas array."""
    if isinstance(column, pd.Categorical):
        sink.group(key, encoding("categorical", ordered=bool(column.ordered)))
        _write_members(sink, key, {"codes": column.codes, "categories": column.categories})
    elif isinstance(column, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        sink.group(key, encoding("nullable-boolean" if column.dtype.kind == "b" else "nullable-integer"))
        values = column.to_numpy(column.dtype.numpy_dtype, na_value=column.dtype.type(0))
        _write_members(sink, key, {"values": values, "mask": column.isna()})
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


def _check_name(key: str, name: object, parts: Sequence[object]) -> None:
    if not all(isinstance(part, str) and part not in _RESERVED and not {"/", "\\", "\0"} & set(part) for part in parts):
        raise InputError(f"{key or 'The AnnData'} has an entry named {name!r}, which a file cannot hold. Rename it.")


def _write_frame(sink: Sink, key: str, frame: Frame) -> None:
    names = [*frame.columns.columns, *frame.streamed]
    index = frame.index_name if isinstance(frame.index_name, str) and frame.index_name not in names else "_index"
    folders: dict[str, None] = {}
    for name in (*names, index):
        _check_name(key, name, parts := name.split("/") if isinstance(name, str) else [name])
        folders |= {"/".join(parts[:depth]): None for depth in range(1, len(parts))}  # as anndata writes "NK/T"
    if (taken := pd.Index([*names, index, *folders])).has_duplicates:
        raise InputError(f"{key} uses the name {taken[taken.duplicated()][0]!r} twice. Rename one of those columns.")
    sink.group(key, encoding("dataframe", **{"_index": index, "column-order": names}))
    for folder in folders:
        sink.group(f"{key}/{folder}", {})
    write_element(sink, f"{key}/{index}", frame.index)
    for name in names:
        write_element(sink, f"{key}/{name}", frame.streamed.get(name) or frame.columns[name])


def _write_members(sink: Sink, key: str, members: Mapping[Any, Any]) -> None:
    for name, value in members.items():
        _check_name(key, name, [name])
        write_element(sink, f"{key}/{name}", value)


def write_element(sink: Sink, key: str, value: Any) -> None:
    """Write any element under `key`, or raise an error that names what an AnnData file cannot hold."""
    if isinstance(value, Streamed):
        value.write(sink, key)
    elif value is None:
        write_rows(sink, key, (), np.dtype(bool), lambda rows: [False], "null")
    elif isinstance(value, pd.DataFrame | Frame):
        _write_frame(sink, key, value if isinstance(value, Frame) else Frame(value, value.index, value.index.name))
    elif isinstance(value, Mapping):
        sink.group(key, encoding("raw" if key == "raw" else "dict"))
        _write_members(sink, key, value)
    elif isinstance(value, pd.MultiIndex):
        raise _unsupported(key, "an index of several levels")
    elif isinstance(value, pd.Index | pd.Series | pd.api.extensions.ExtensionArray):
        _write_column(sink, key, getattr(value, "array", value))
    elif sp.issparse(value):
        value = value if value.format == "csc" else value.tocsr()
        sink.group(key, encoding(f"{value.format}_matrix", shape=list(map(int, value.shape))))
        _write_members(sink, key, {"data": value.data, "indices": value.indices, "indptr": value.indptr})
    elif isinstance(value, ScratchArray):
        write_rows(sink, key, value.shape, value.dtype, value.__getitem__)
    elif hasattr(value, "__dask_graph__"):
        write_rows(sink, key, value.shape, value.dtype, lambda rows: value[rows].compute(scheduler="synchronous"))
    elif isinstance(value, np.ndarray | np.generic | str | bytes | int | float | complex | list | tuple):
        try:
            values = np.asarray(value)
        except ValueError:
            raise _unsupported(key, "lists of unequal length") from None
        _write_numpy(sink, key, values)
    else:
        raise _unsupported(key, f"an object of type {type(value).__name__}")
