"""Decodes the chunks of a zarr array into the caller's buffer.

zarr runs all its reads through one event loop, so it only parses the metadata. Our threads read and decode.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any

import numcodecs
import numpy as np
import zarr
from isal import igzip, isal_zlib

from ...errors import InputError
from .blosc_threads import without_blosc_threads
from .locations import WHOLE, FileReader
from .zarr_format import ABSENT, OUR_ATTRIBUTE, damaged, without_checksum

Coordinates = tuple[int, ...]
Decompress = Callable[[np.ndarray, np.ndarray | None], Any]  # undoes one codec, into the given array if it can
ShardIndexOf = Callable[[str], np.ndarray | None]

READ_AHEAD_BYTES = 2**23  # decoded size of a batch of chunks; two batches are fetched ahead
MOST_CHUNKS_AHEAD = 16
_SENTINEL = np.frombuffer(b"\x9e\x37\x79\xb9\x7f\x4a\x7c\x15", np.uint8)


def _blosc(packed: np.ndarray, out: np.ndarray | None) -> Any:
    if len(packed) < 16 or int.from_bytes(packed[12:16], "little") != len(packed):  # blosc would read past the end
        raise ValueError("its length is not what its header says")
    if out is not None and int.from_bytes(packed[4:8], "little") != len(out):
        raise ValueError("it has the wrong number of values")
    with without_blosc_threads():
        return numcodecs.blosc.decompress(packed, out)


def _zstd(packed: np.ndarray, out: np.ndarray | None) -> Any:
    if out is None or len(out) < len(_SENTINEL):
        return numcodecs.zstd.decompress(packed)
    out[-len(_SENTINEL) :] = _SENTINEL  # numcodecs doesn't say how much it wrote
    numcodecs.zstd.decompress(packed, out)
    return _zstd(packed, None) if out[-len(_SENTINEL) :].tobytes() == _SENTINEL.tobytes() else out


def _into_new_buffer(function: Callable[[Any], Any], packed: np.ndarray, out: np.ndarray | None) -> Any:
    return function(packed)


_DECOMPRESSORS: dict[str, Decompress] = {
    "blosc": _blosc,
    "zstd": _zstd,
    "gzip": partial(_into_new_buffer, igzip.decompress),
    "zlib": partial(_into_new_buffer, isal_zlib.decompress),
    "crc32c": partial(_into_new_buffer, without_checksum),
}


def _steps(codecs: list[dict[str, Any]]) -> list[Decompress] | None:
    """Return the functions that undo a list of zarr v3 codecs, or None if zarr itself must decode them."""
    first, *rest = codecs
    if first["name"] != "bytes" or first.get("configuration", {}).get("endian", "little") != "little":
        return None
    names = [each["name"] for each in reversed(rest)]
    return [_DECOMPRESSORS[name] for name in names] if set(names) <= _DECOMPRESSORS.keys() else None


def _unpack(steps: list[Decompress], packed: np.ndarray, out: np.ndarray) -> None:
    target = out.reshape(-1).view(np.uint8)
    for number, step in enumerate(steps, 1):
        unpacked = step(packed, target if number == len(steps) else None)
        if unpacked is target:
            return
        packed = np.frombuffer(unpacked, np.uint8)
    if len(packed) != len(target):
        raise ValueError("it has the wrong number of values")
    target[:] = packed


class ZarrChunks:
    """A decoder of the chunks of one array from `open_group`. In a sharded array, these are the inner chunks."""

    def __init__(self, array: zarr.Array, may_be_absent: Callable[[Coordinates], bool] | None = None) -> None:
        """`may_be_absent` tells whether another writer could have left that chunk out for being all zeros."""
        self.location, self.path = array.store.location, array.path
        self.shape, self.dtype, self.chunk_shape = array.shape, np.dtype(array.dtype), array.chunks
        self.grid = tuple(-(-length // step) for length, step in zip(self.shape, self.chunk_shape, strict=True))
        self.chunk_bytes = prod(self.chunk_shape) * self.dtype.itemsize
        self._metadata, self._may_be_absent, self._ours = array.metadata, may_be_absent, OUR_ATTRIBUTE in array.attrs
        self._chunks_per_file = tuple(a // b for a, b in zip(array.shards or array.chunks, array.chunks, strict=True))
        self._index_steps: list[Decompress] | None = None
        self._steps = self._read_codecs(array.metadata.to_dict()) if self.dtype.kind in "biuf" else None
        self._library_array = array if self._steps is None else None
        is_v3 = array.metadata.zarr_format == 3
        self._watched = [f"{self.path}/{name}" for name in (("zarr.json", "c/") if is_v3 else (".zarray", ""))]
        self._stamps = self._stamp()

    def _read_codecs(self, metadata: dict[str, Any]) -> list[Decompress] | None:
        if metadata["zarr_format"] == 2:
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
            plain = not metadata["filters"] and (metadata["order"] == "C" or len(self.shape) == 1)
            return _steps([{"name": name} for name in ("bytes", *names)]) if plain else None
        first, *rest = metadata["codecs"]
        if first["name"] != "sharding_indexed" or rest:
            return _steps([first, *rest])
        shard = first["configuration"]
        names = [each["name"] for each in shard["index_codecs"]]
        if names != ["bytes", "crc32c"] or (steps := _steps(shard["codecs"])) is None:
            return None
        self._index_steps, size = _steps(shard["index_codecs"]), 16 * prod(self._chunks_per_file) + 4
        self._index_part = slice(0, size) if shard["index_location"] == "start" else slice(-size, None)
        return self._index_steps and steps

    def _stamp(self) -> list[object]:
        return [self.location.stamp(key) for key in self._watched]

    def _check_unchanged(self) -> None:
        if self._stamp() != self._stamps:
            raise self.location.changed(self.path)

    def key(self, chunk: Coordinates) -> str:
        """Return the key of the file that holds a chunk."""
        file = tuple(place // count for place, count in zip(chunk, self._chunks_per_file, strict=True))
        return f"{self.path}/{self._metadata.encode_chunk_key(file)}"

    @contextmanager
    def decoder(self) -> Iterator[Callable[[Coordinates, np.ndarray], None]]:
        """Yield `decode(chunk, out)`, which fills the contiguous `out`. Reading in order prefetches what follows."""
        self._check_unchanged()
        with self.location.reader() as reader:
            index_of = lru_cache(8)(partial(self._index, reader))
            batch = int(np.clip(READ_AHEAD_BYTES // self.chunk_bytes, 1, MOST_CHUNKS_AHEAD))
            last, asked = -2, 0  # the chunk last decoded, and the first that has not been prefetched

            def decode(chunk: Coordinates, out: np.ndarray) -> None:
                nonlocal last, asked
                number = chunk[0] if len(chunk) == 1 else int(np.ravel_multi_index(chunk, self.grid))
                if number != last + 1:
                    asked = number + 1
                while number == last + 1 and self._steps is not None and asked <= number + batch:
                    self._prefetch(reader, index_of, range(asked, min(asked := asked + batch, prod(self.grid))))
                last = number
                try:
                    self._decode(reader, index_of, chunk, out)
                except (InputError, MemoryError):
                    self._check_unchanged()
                    raise
                except Exception as error:  # each codec has its own
                    self._check_unchanged()
                    raise damaged(self.location, f"{self.key(chunk)} is cut or altered: {error}") from error

            yield decode
        self._check_unchanged()

    def _index(self, reader: FileReader, key: str) -> np.ndarray | None:
        """Read the offset and size of each chunk of a shard."""
        if (packed := reader.read(key, self._index_part)) is None:
            return None
        _unpack(self._index_steps or [], packed, index := np.empty((*self._chunks_per_file, 2), "<u8"))
        return index

    def _byte_range(self, index_of: ShardIndexOf, chunk: Coordinates) -> tuple[str, slice | None]:
        """Return a chunk's file and its bytes there. The bytes are None if the shard has left the chunk out."""
        key = self.key(chunk)
        if self._index_steps is None or (index := index_of(key)) is None:
            return key, WHOLE
        start, size = index[
            tuple(place % count for place, count in zip(chunk, self._chunks_per_file, strict=True))
        ].tolist()
        return key, None if size == ABSENT else slice(start, start + size)

    def _prefetch(self, reader: FileReader, index_of: ShardIndexOf, numbers: range) -> None:
        spans: dict[str, list[slice]] = {}
        for chunk in zip(*(each.tolist() for each in np.unravel_index(np.array(numbers, int), self.grid)), strict=True):
            try:
                key, part = self._byte_range(index_of, chunk)
            except ValueError:  # reported if that chunk is ever needed
                break
            if part:
                spans.setdefault(key, []).append(part)
        for key, parts in spans.items():
            if parts[0] == WHOLE:
                reader.prefetch(key, WHOLE)
                continue
            start, stop = min(part.start for part in parts), max(part.stop for part in parts)
            if stop - start <= 2 * len(parts) * self.chunk_bytes + 4096:  # a shard may hold its chunks in any order
                reader.prefetch(key, slice(start, stop))

    def _decode(self, reader: FileReader, index_of: ShardIndexOf, chunk: Coordinates, out: np.ndarray) -> None:
        if self._steps is None:
            if reader.read(self.key(chunk), slice(0, 1)) is None:
                self._check_absence(chunk)
            where = tuple(slice(n * step, (n + 1) * step) for n, step in zip(chunk, self.chunk_shape, strict=True))
            values = self._library_array[where]  # type: ignore[index]
            out[tuple(map(slice, values.shape))] = values
            return
        key, part = self._byte_range(index_of, chunk)
        if part and (packed := reader.read(key, part)) is not None:
            _unpack(self._steps, packed, out)
            return
        if part:
            self._check_absence(chunk)
        out[...] = self._metadata.fill_value or 0

    def _check_absence(self, chunk: Coordinates) -> None:
        if self._ours:
            raise damaged(self.location, f"{self.key(chunk)} is missing")
        if self._may_be_absent and not self._may_be_absent(chunk):
            raise InputError(
                f"{self.location.name}: {self.key(chunk)} is missing. Copy the store again. If the sparse matrix "
                "stores zeros, zarr may have left the chunk out: call eliminate_zeros() and write it again."
            )
