"""The file format of checkpoints: raw arrays, then one JSON text, then a checksum.

It holds data only. Reading builds plain Python values, and the types in the table of `Kind`s that the caller gives.
Nothing in a file can name a module, a class or a function.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from isal.isal_zlib import crc32

MAGIC = b"scdimred checkpoint 1\n"
TEXTS_AT_ONCE = 2**16
_RAW_KINDS = "biufcmMSU"  # of dtypes whose bytes hold no pointer
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {each.__name__: each for each in (list, tuple, set, frozenset)}


class Kind(NamedTuple):
    """A type that an archive can hold. `parts` takes a value apart, and `build(*parts)` checks them and rebuilds it."""

    name: str
    matches: Callable[[Any], bool]
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]


def instance_of(*classes: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, classes)


def expect(condition: object, problem: str) -> None:
    """Raise ValueError unless `condition` holds. `load` reports that as a damaged file."""
    if not condition:
        raise ValueError(problem)


def raw_dtype(name: str) -> np.dtype:
    """Return the dtype of this name, if raw bytes can safely be read into it."""
    expect(isinstance(name, str) and np.dtype(name).kind in _RAW_KINDS, f"{name} is not a plain type")
    return np.dtype(name)


def bytes_of(array: np.ndarray) -> memoryview:
    """Return a view of the bytes of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def _objects(shape: tuple[int, ...], items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _records(is_recarray: bool, shape: tuple[int, ...], columns: dict[str, np.ndarray]) -> np.ndarray:
    records = np.empty(shape, [(name, each.dtype, each.shape[len(shape) :]) for name, each in columns.items()])
    for name, each in columns.items():
        records[name] = each
    return records.view(np.recarray) if is_recarray else records


def _compressed(kind: type) -> Kind:
    def build(shape: tuple[int, int], data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Any:
        expect(indices.dtype.kind == indptr.dtype.kind == "i", "the indices of a sparse matrix are not integers")
        expect(indptr[-1] >= 0 and (indptr[1:] >= indptr[:-1]).all(), "the offsets of a sparse matrix fall")
        (matrix := kind((data, indices, indptr), shape=shape)).check_format(full_check=True)
        return matrix

    return Kind(kind.__name__, instance_of(kind), lambda m: (m.shape, m.data, m.indices, m.indptr), build)


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.recarray)


_COMMON = (
    Kind("dict", instance_of(dict), lambda d: (list(d), list(d.values())), lambda k, v: dict(zip(k, v, strict=True))),
    Kind("range", instance_of(range), lambda r: (r.start, r.stop, r.step), range),
    Kind("dtype", instance_of(np.dtype), lambda dtype: [dtype.str], raw_dtype),
    Kind("scalar", instance_of(np.generic), lambda scalar: [np.asarray(scalar)], lambda array: array[()]),
    Kind("bytes", instance_of(bytes), lambda text: [np.frombuffer(text, np.uint8)], np.ndarray.tobytes),
    # The order in memory is kept, as it can change the bits of a product.
    Kind("transposed", lambda a: _is_array(a) and a.flags.fnc, lambda a: [a.T], np.transpose),
    Kind("objects", lambda a: _is_array(a) and a.dtype.kind in "OT", lambda a: (a.shape, a.ravel().tolist()), _objects),
    Kind(
        "records",
        lambda a: _is_array(a) and a.dtype.names is not None,
        lambda a: (type(a) is np.recarray, a.shape, {name: np.asarray(a[name]) for name in a.dtype.names}),
        _records,
    ),
    *map(_compressed, (sp.csr_matrix, sp.csc_matrix, sp.csr_array, sp.csc_array)),
)


class _Writer:
    """Encodes each value as `[name, *parts]`, and a repeated one by its number, so that shared objects stay shared."""

    def __init__(self, file: IO[bytes], kinds: Sequence[Kind]) -> None:
        self._file, self._kinds, self.checksum = file, (*kinds, *_COMMON), 0
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that no other gets its id

    def write(self, data: bytes | memoryview) -> tuple[int, int]:
        """Append `data` to the file, and return its offset and length."""
        self.checksum = crc32(data, self.checksum)
        return self._file.tell(), self._file.write(data)

    def encode(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        node = self._node(value)
        self._seen[id(value)] = len(self._seen), value
        return node

    def _node(self, value: Any) -> list[Any]:
        if type(value) is list and len(value) > 64 and set(map(type, value)).issubset(_SCALARS):
            pieces = (value[start : start + TEXTS_AT_ONCE] for start in range(0, len(value), TEXTS_AT_ONCE))
            return ["long list", *(self.write(json.dumps(piece).encode()) for piece in pieces)]
        if type(value) in _COLLECTIONS.values():
            return [type(value).__name__, *map(self.encode, value)]
        for kind in self._kinds:
            if kind.matches(value):
                return [kind.name, *map(self.encode, kind.parts(value))]
        if _is_array(value) and value.dtype.kind in _RAW_KINDS:
            return ["array", value.dtype.str, value.shape, *self.write(bytes_of(np.ascontiguousarray(value)))]
        if isinstance(value, str):
            return ["text", str.__str__(value)]
        raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


class _Reader:
    def __init__(self, file: IO[bytes], size: int, kinds: Sequence[Kind]) -> None:
        self._file, self._size, self._builders = file, size, {kind.name: kind.build for kind in (*kinds, *_COMMON)}
        self._seen: list[Any] = []

    def _seek(self, start: int, length: int) -> None:
        expect(0 <= start <= start + length <= self._size, "it points past its end")
        self._file.seek(start)

    def json_at(self, start: int, length: int) -> Any:
        self._seek(start, length)
        return json.loads(self._file.read(length))

    def _array(self, dtype: str, shape: list[int], start: int, length: int) -> np.ndarray:
        self._seek(start, length)
        expect(prod(shape) * raw_dtype(dtype).itemsize == length, "an array does not have the size of its shape")
        array = np.empty(shape, dtype)
        expect(self._file.readinto(bytes_of(array)) == length, "it was cut short")  # type: ignore[attr-defined]
        return array

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        name, *parts = node
        if name == "same":
            return self._seen[parts[0]]
        if name == "array":
            value: Any = self._array(*parts)
        elif name == "long list":
            value = [item for place in parts for item in self.json_at(*place)]
        elif name == "text":
            value = str(*parts)
        elif name in _COLLECTIONS:
            value = _COLLECTIONS[name](map(self.decode, parts))
        else:
            value = self._builders[name](*map(self.decode, parts))
        self._seen.append(value)
        return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)  # it could be a link to another file
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, value: object, kinds: Sequence[Kind] = ()) -> None:
    """Write `value` to `path`. Raises TypeError for a value of no known kind.

    There is no fsync: the checksum detects a file that a crash left half written, and that work is done again.
    """
    with replacing(path) as partial, partial.open("xb") as file:
        writer = _Writer(file, kinds)
        writer.write(MAGIC)
        _, length = writer.write(json.dumps(writer.encode(value)).encode())
        writer.write(length.to_bytes(8))
        file.write(writer.checksum.to_bytes(4))


def load(path: Path, kinds: Sequence[Kind] = ()) -> Any:
    """Return the value saved at `path`. Raises OSError if the file is missing or damaged, or fails a check."""
    with path.open("rb") as file:
        try:
            expect(file.read(len(MAGIC)) == MAGIC, "it is not in this version's format")
            checksum, size = crc32(MAGIC), path.stat().st_size
            while piece := file.read(max(min(size - 4 - file.tell(), 2**22), 0)):
                checksum = crc32(piece, checksum)
            expect(file.read() == checksum.to_bytes(4), "it fails its checksum")
            file.seek(size - 12)
            length, reader = int.from_bytes(file.read(8)), _Reader(file, size, kinds)
            return reader.decode(reader.json_at(size - 12 - length, length))
        except MemoryError:
            raise
        except Exception as error:  # numpy, pandas and anndata each have their own ways to refuse
            raise OSError(f"{path} is damaged: {error}") from error
