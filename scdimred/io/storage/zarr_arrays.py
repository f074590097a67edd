"""Opens zarr arrays as vectors and sources."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import zarr

from ...engine.threads import spans
from ...errors import InputError
from ...matrix.source import CsrSource, DenseSource, Vector
from .chunks import ChunkedVector, Decode
from .decode_cache import with_decode_cache
from .locations import REQUESTS_IN_FLIGHT, ROOT_FILES, UrlLocation, is_url, store_location
from .zarr_chunks import Coordinates, ZarrChunks
from .zarr_format import damaged
from .zarr_store import CheckedStore


def open_group(source: str | os.PathLike[str]) -> zarr.Group:
    """Open the root of a store in a folder, in a zip file or at a URL, for reading."""
    location = store_location(source)
    if all(location.read(name) is None for name in ROOT_FILES):
        raise InputError(
            f"{location.name} is not a whole zarr store: it has no zarr.json or .zgroup. Check the path; if a write "
            "or a copy was interrupted, do it again." + " Only zarr can be read from a URL." * is_url(source)
        )
    location.refuse_later_changes()
    store = CheckedStore(location)
    try:
        # Consolidated metadata can be stale, so it is used only where each request is slow.
        return zarr.open_group(store, mode="r", use_consolidated=None if isinstance(location, UrlLocation) else False)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{location.name} does not open as a zarr group: {error}. Name the whole AnnData store, not an array in it."
        ) from error


def file_coordinates(array: zarr.Array) -> Iterator[Coordinates]:
    """Yield the coordinates of each file of an array: its shards, or its chunks if it has none."""
    steps = array.shards or array.chunks
    return product(*(range(-(-length // max(step, 1))) for length, step in zip(array.shape, steps, strict=True)))


def url_inventory(location: UrlLocation) -> dict[str, tuple[Any, ...]]:
    """Return the size and the ETag or date of every file of a store.

    If the server does not list files, each file that the consolidated metadata implies is asked for in turn.
    """
    if listed := location.inventory():
        return listed
    root = open_group(location.name)
    names = ["zarr.json"] if root.metadata.zarr_format == 3 else [".zgroup", ".zarray", ".zattrs"]
    keys = [*names, ".zmetadata"]
    for path, node in root.members(max_depth=None):
        files = map(node.metadata.encode_chunk_key, file_coordinates(node)) if isinstance(node, zarr.Array) else ()
        keys += [f"{path}/{name}" for name in (*names, *files)]
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        stamps = zip(keys, pool.map(location.stamp, keys), strict=True)
        return {key: (stamp[0], stamp[1] or str(stamp[2])) for key, stamp in stamps if stamp}


class _ZarrVector(ChunkedVector):
    def __init__(self, chunks: ZarrChunks) -> None:
        super().__init__(chunks.shape[0], chunks.dtype, chunks.chunk_shape[0])
        self._chunks = chunks

    @contextmanager
    def decoder(self) -> Iterator[Decode]:
        with self._chunks.decoder() as decode:
            yield lambda number, out: decode((number,), out)


def vector(array: zarr.Array, may_be_absent: Callable[[Coordinates], bool] | None = None) -> Vector:
    """Return a reader of a 1-D array."""
    return _ZarrVector(ZarrChunks(array, may_be_absent))


def _pieces(values: Vector, start: int = 0) -> Iterator[np.ndarray]:
    with values.open() as read:
        for span in spans(values.length - start, 2**20):
            yield read(start + span.start, start + span.stop)


# Other writers omit a chunk that is all zeros. In a sparse matrix, these tests tell such a chunk from a lost one.


def _only_empty_rows(indptr: Vector, step: int, n_columns: int, n_values: int, chunk: Coordinates) -> bool:
    """Return whether a chunk of `indptr` can be all zeros: the next offset must be at most one row's length."""
    later = (piece[piece > 0] for piece in _pieces(indptr, min((chunk[0] + 1) * step, indptr.length)))
    return next((bool(piece[0] <= n_columns) for piece in later if len(piece)), n_values == 0)


def _only_first_column(indptr: Vector, step: int, n_values: int, chunk: Coordinates) -> bool:
    """Return whether a chunk of `indices` can be all zeros: each of its entries must start a row."""
    low, high = chunk[0] * step, min((chunk[0] + 1) * step, n_values)
    starts = [piece[(low <= piece) & (piece < high)] for piece in _pieces(indptr)]
    return len(np.unique(np.concatenate(starts))) == high - low


def _never(chunk: Coordinates) -> bool:
    return False


def compressed_source(group: zarr.Group, shape: tuple[int, int]) -> CsrSource:
    """Open a group of `indptr`, `indices` and `data`, whose compressed axis is the first of `shape`."""
    location = group.store.location
    try:
        indptr, indices, data = (group[part] for part in ("indptr", "indices", "data"))
    except KeyError as error:
        raise damaged(location, f"{group.path} lacks the array {error}") from error
    offsets, n_values = vector(indptr), data.shape[0]
    entries = [vector(indices, partial(_only_first_column, offsets, indices.chunks[0], n_values)), vector(data, _never)]
    slow = any("blosc" not in str(codec).lower() for codec in data.compressors if "crc" not in str(codec).lower())
    return CsrSource(
        f"{location.name}: {group.path}",
        shape,
        vector(indptr, partial(_only_empty_rows, offsets, indptr.chunks[0], int(shape[1]), n_values)),
        *(map(with_decode_cache, entries) if slow else entries),
    )


class _DenseSlicer:
    """A reader of slices of a 2-D array. It keeps the last chunk, as the next slice often starts in it."""

    def __init__(self, chunks: ZarrChunks, decode: Callable[[Coordinates, np.ndarray], None]) -> None:
        self._chunks, self._decode = chunks, decode
        self._held, self._values = (-1, -1), np.empty(chunks.chunk_shape, chunks.dtype)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index, slice(None))
        wanted = [range(length)[part] for length, part in zip(self._chunks.shape, parts, strict=True)]
        out = np.empty([len(each) for each in wanted], self._chunks.dtype)
        for (i, rows, to_rows), (j, columns, to_columns) in product(*map(_overlaps, wanted, self._chunks.chunk_shape)):
            if (i, j) != self._held:
                self._decode((i, j), self._values)
                self._held = i, j
            out[to_rows, to_columns] = self._values[rows, columns]
        return out


def _overlaps(wanted: range, step: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield, along one axis, each chunk's number, the wanted part of it, and that part's place in the output."""
    for number in range(wanted.start // step, -(-wanted.stop // step)):
        low, high = max(wanted.start, number * step), min(wanted.stop, (number + 1) * step)
        yield number, slice(low - number * step, high - number * step), slice(low - wanted.start, high - wanted.start)


@contextmanager
def _open_slicer(chunks: ZarrChunks) -> Iterator[_DenseSlicer]:
    with chunks.decoder() as decode:
        yield _DenseSlicer(chunks, decode)


def dense_source(array: zarr.Array) -> DenseSource:
    name = f"{array.store.location.name}: {array.path}"
    return DenseSource(name, array.shape, array.dtype, partial(_open_slicer, ZarrChunks(array)), array.chunks)
