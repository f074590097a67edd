"""Writes zarr v3 directly. The zarr library has one event loop, and takes milliseconds for each small array."""

import base64
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import VLenUTF8, blosc

from ...errors import InputError
from ..storage.blosc_threads import without_blosc_threads
from ..storage.locations import FolderLocation
from ..storage.zarr_format import ABSENT, FORMAT_VERSION, OUR_ATTRIBUTE, checksum, mark_of, read_json, seal
from .sinks import Append, Attributes, OutputArray, Sink

CHUNK_BYTES = 2**20  # stays in cache while it is decoded and used
TEXT_CHUNK_ROWS = 2**16
ROOT_ENTRIES = {"zarr.json", "X", "layers", "obs", "obsm", "obsp", "raw", "uns", "var", "varm", "varp", ".DS_Store"}

_LEVEL = 5
_BYTES, _CRC32C = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}


def choose_shard_size(n_chunks: int) -> int:
    """Choose the shard size: small enough to share among workers, large enough to keep files few."""
    count = 16
    while n_chunks > count * (32 if count < 64 else 4096):
        count *= 2
    return min(count, n_chunks)


def _typesize(dtype: np.dtype) -> int:
    return dtype.itemsize if dtype.kind in "biufc" else 1


def _shuffle(dtype: np.dtype, ndim: int) -> str:
    """Choose blosc's shuffle. Counts stored as floats vary in few bits, so a bit shuffle is smaller and faster."""
    return "bitshuffle" if dtype.kind == "f" and ndim == 1 else "shuffle"


def _compress(values: np.ndarray, shuffle: str) -> bytes:
    flat = values.reshape(-1)
    content = VLenUTF8().encode(flat) if flat.dtype == object else flat.view(np.uint8)
    with without_blosc_threads():
        return blosc.compress(
            content, b"lz4", _LEVEL, getattr(blosc, shuffle.upper()), typesize=_typesize(values.dtype)
        )


def _data_type(dtype: np.dtype) -> Any:
    if dtype.names:  # in the form that every zarr 3 reads
        fields = [[name, _data_type(dtype[name])] for name in dtype.names]
        return {"name": "structured", "configuration": {"fields": fields}}
    if dtype.kind == "U":
        return {"name": "fixed_length_utf32", "configuration": {"length_bytes": dtype.itemsize}}
    return "string" if dtype.kind == "O" else dtype.name


def _fill_value(dtype: np.dtype) -> Any:
    if dtype.names:
        return base64.b64encode(bytes(dtype.itemsize)).decode()
    return {"O": "", "b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0)


class _ZarrArray(OutputArray):
    """An output array that is chunked along its first axis only. Each part is one file."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: np.dtype, like: OutputArray | None) -> None:
        self._folder, self._shape, self._dtype = folder, shape, dtype.newbyteorder("<")
        self._shuffle = _shuffle(dtype, len(shape))
        self.length = (shape[0] if shape else 1) if prod(shape) else 0
        fitting = (TEXT_CHUNK_ROWS if dtype.kind == "O" else CHUNK_BYTES // dtype.itemsize) // max(prod(shape[1:]), 1)
        self._chunk_rows: int = like._chunk_rows if isinstance(like, _ZarrArray) else max(min(fitting, self.length), 1)
        # zarr 3.1 cannot read records from a shard.
        self._n_chunks = 1 if dtype.names else choose_shard_size(max(-(-self.length // self._chunk_rows), 1))
        self.part_rows = self._chunk_rows * self._n_chunks

    def metadata(self, attributes: Attributes) -> dict[str, Any]:
        def shape_with(rows: int) -> list[int]:
            return [rows, *(max(length, 1) for length in self._shape[1:])] if self._shape else []

        settings = {"typesize": _typesize(self._dtype), "cname": "lz4", "clevel": _LEVEL, "shuffle": self._shuffle}
        serializer: dict[str, Any] = _BYTES if self._dtype.itemsize > 1 else {"name": "bytes"}
        codecs = [
            {"name": "vlen-utf8", "configuration": {}} if self._dtype.kind == "O" else serializer,
            {"name": "blosc", "configuration": settings | {"blocksize": 0}},
            _CRC32C,
        ]
        if self._n_chunks > 1:
            shard = {"chunk_shape": shape_with(self._chunk_rows), "codecs": codecs, "index_codecs": [_BYTES, _CRC32C]}
            codecs = [{"name": "sharding_indexed", "configuration": shard | {"index_location": "end"}}]
        return {
            "shape": list(self._shape),
            "data_type": _data_type(self._dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape_with(self.part_rows)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": _fill_value(self._dtype),
            "codecs": codecs,
            "attributes": attributes | {OUR_ATTRIBUTE: FORMAT_VERSION},
            "node_type": "array",
        }

    @contextmanager
    def open(self, part: slice) -> Iterator[Append]:
        coordinates = [part.start // self.part_rows, *[0] * len(self._shape)][: len(self._shape)]
        path = self._folder.joinpath("c", *map(str, coordinates))
        for folder in reversed(path.parents[: len(coordinates)]):  # never recreate an abandoned array's folder
            folder.mkdir(exist_ok=True)
        chunk, filled = np.empty((self._chunk_rows, *self._shape[1:]), self._dtype), 0
        index, checksums = np.full((self._n_chunks, 2), ABSENT, "<u8"), list[bytes]()

        def put(values: np.ndarray) -> None:
            packed = _compress(values, self._shuffle)
            index[len(checksums)] = file.tell(), len(packed) + 4
            checksums.append(checksum(packed))
            file.writelines((packed, checksums[-1]))

        def append(rows: np.ndarray) -> None:
            nonlocal filled
            while len(rows):
                piece, rows = rows[: len(chunk) - filled], rows[len(chunk) - filled :]
                if len(piece) == len(chunk):
                    put(np.ascontiguousarray(piece, self._dtype))
                    continue
                chunk[filled : (filled := filled + len(piece))] = piece
                if filled == len(chunk):
                    put(chunk)
                    filled = 0

        with path.open("wb") as file:
            yield append
            if filled:
                chunk[filled:] = "" if self._dtype.kind == "O" else np.zeros((), self._dtype)
                put(chunk)
            if self._n_chunks > 1:
                file.writelines((seal(str(path), checksums), index.tobytes(), checksum(index.tobytes())))


class ZarrSink(Sink):
    """A writer of a zarr store. The store cannot be opened until `finish` has written the root's metadata."""

    shared = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._nodes: dict[str, dict[str, Any]] = {}
        path.mkdir()

    def _add(self, key: str, node: dict[str, Any]) -> None:
        if key in self._nodes:
            shutil.rmtree(self.path / key)
            self._nodes = {path: each for path, each in self._nodes.items() if not path.startswith(f"{key}/")}
        try:
            (self.path / key).mkdir()
        except FileExistsError:
            raise InputError(f"This file system takes {key} for another element's name. Rename one of them.") from None
        self._nodes[key] = node | {"zarr_format": 3}
        (self.path / key / "zarr.json").write_text(json.dumps(self._nodes[key]))

    def group(self, key: str, attributes: Attributes) -> None:
        self._add(key, {"attributes": attributes, "node_type": "group"})

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, attributes: Attributes, like: OutputArray | None = None
    ) -> OutputArray:
        array = _ZarrArray(self.path / key, tuple(map(int, shape)), dtype, like)
        self._add(key, array.metadata(attributes))
        return array

    def size_of(self, values: np.ndarray) -> int:
        return len(_compress(np.ascontiguousarray(values), _shuffle(values.dtype, values.ndim)))

    def repeat(self, key: str, written: str) -> None:
        self._add(key, self._nodes[written])
        shutil.copytree(self.path / written, self.path / key, dirs_exist_ok=True)

    def finish(self, attributes: Attributes, kind: str) -> None:
        # zarr expects the children of a group to be adjacent in this list.
        nodes = dict(sorted(self._nodes.items(), key=lambda item: (item[0].count("/"), item[0].split("/"))))
        root = {
            "attributes": attributes | {OUR_ATTRIBUTE: {"format": FORMAT_VERSION, "kind": kind}},
            "zarr_format": 3,
            "node_type": "group",
            "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
        }
        (self.path / "zarr.json").write_text(json.dumps(root))


@contextmanager
def zarr_sink(path: Path, attributes: Attributes, kind: str) -> Iterator[ZarrSink]:
    yield (sink := ZarrSink(path))
    sink.finish(attributes, kind)


def is_our_store(path: Path) -> bool:
    """Return whether we wrote this folder, and nobody has added files of their own at its top."""
    with suppress(InputError, OSError):
        names = {each.name for each in path.iterdir()}
        return bool(mark_of(read_json(FolderLocation(path), "zarr.json"))) and names <= ROOT_ENTRIES
    return False
