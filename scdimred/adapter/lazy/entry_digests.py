"""Digests of the columns, arrays and records of an AnnData, which tell whether they have changed since it was read."""

import weakref
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData, Raw

from ...io.input_digests import hash_of
from ...io.matrix_digests import names_digest
from ...io.storage.zarr_format import checksum
from .cell_index import NamesArray, NamesDtype

_remembered: dict[int, str] = {}  # the digests of objects that cannot change, by their id


def _remember(value: object, digest: str) -> str:
    _remembered[id(value)] = digest
    weakref.finalize(value, _remembered.pop, id(value), None)
    return digest


def index_digest(index: pd.Index) -> str:
    """Return the `names_digest` of an index, reading its names if they are on disk."""
    if id(index) in _remembered:
        return _remembered[id(index)]
    is_text = isinstance(index.dtype, NamesDtype) or (index.inferred_type == "string" and not index.hasnans)
    return _remember(index, names_digest(index if is_text else index.map(repr)))


def _array_digest(values: np.ndarray) -> str:
    if values.dtype.names:
        return digest_of({name: values[name] for name in values.dtype.names})
    if values.dtype.kind in "OT":
        flat = values.reshape(-1)
        is_text = pd.api.types.infer_dtype(flat, skipna=False) == "string"
        return hash_of([values.shape, names_digest(flat if is_text else np.array(list(map(repr, flat)), object))])
    content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return hash_of([values.shape, values.dtype.str, checksum(content).hex()])


def _parts_of(value: Any) -> list[Any] | None:
    """Return the parts of a compound value, or None if it is of no known kind."""
    if isinstance(value, pd.Series):
        return [value.array]
    if isinstance(value, pd.DataFrame):
        return [value.index, value.columns, *(column for _, column in value.items())]
    if isinstance(value, pd.Categorical):
        return [value.codes, value.categories, value.ordered]
    if isinstance(value, pd.arrays.IntegerArray | pd.arrays.BooleanArray | pd.arrays.FloatingArray):
        return [value.isna(), value.to_numpy(value.dtype.numpy_dtype, na_value=value.dtype.type(0))]
    if isinstance(value, NamesArray):  # the reader stands for the text, which stays on disk
        return [id(value.dtype.read), value.rows]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return [np.asarray(value)]
    if isinstance(value, Raw):
        return [value.X, value.var, value.varm]
    if isinstance(value, AnnData):
        parts = ("X", "layers", "raw", "obs", "var", "obsm", "varm", "obsp", "varp", "uns")
        return [getattr(value, part) for part in parts]
    return list(value) if isinstance(value, list | tuple) else None


def digest_of(value: Any) -> str:
    """Return a digest that changes when the value does. Nothing is read from disk."""
    if isinstance(value, np.ndarray):
        return _array_digest(value)
    if isinstance(value, pd.Index):
        is_quick = isinstance(value.dtype, NamesDtype) or value.dtype.kind in "biuf"
        return digest_of(value.array) if is_quick else index_digest(value)
    if hasattr(value, "__dask_graph__"):
        return str(value.name)
    if sp.issparse(value):
        value = value if value.format in ("csr", "csc") else value.tocsr()
        arrays = [digest_of(each) for each in (value.data, value.indices, value.indptr)]
        return hash_of([value.format, str(value.shape), arrays])
    if isinstance(value, Mapping):
        return hash_of(sorted((repr(name), digest_of(each)) for name, each in value.items()))
    if value is None or isinstance(value, str | bytes | int | float | complex | range | np.generic):
        return hash_of(repr(value))
    parts = _parts_of(value)
    return uuid4().hex if parts is None else hash_of([digest_of(part) for part in parts])
