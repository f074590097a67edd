"""Opens HDF5 datasets as vectors and sources.

h5py holds one lock over all its calls, so it is asked only for file offsets. Our threads read and inflate the bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from isal import isal_zlib

from ...engine.read_meter import note_read
from ...errors import InputError
from ...matrix.block import Buffers
from ...matrix.source import BLOCK_ENTRIES, CsrSource, DenseSource, Vector
from .chunks import ChunkedVector, Decode
from .decode_cache import with_decode_cache
from .hdf5_links import Hdf5File, filters_of, name_in_its_file
from .input_file import InputFile, PlainVector

SHUFFLE, DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE


class _MeteredDataset:
    """A dataset whose slices count as reads, at its mean compression, since h5py does not say what it read."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._ratio = dataset, dataset.id.get_storage_size() / max(dataset.nbytes, 1)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        values = self._dataset[index]
        note_read(n_bytes=int(values.nbytes * self._ratio))
        return values


@contextmanager
def _open_dataset(file: Hdf5File, name: str) -> Iterator[_MeteredDataset]:
    with file.open_root() as opened:
        try:
            yield _MeteredDataset(opened[name])
        except OSError as error:
            raise InputError(f"{file.path}: {name} cannot be read: {error}. Copy or write it again.") from error


class _DeflatedVector(ChunkedVector):
    def __init__(self, file: InputFile, dataset: h5py.Dataset, places: np.ndarray, shuffled: bool) -> None:
        super().__init__(len(dataset), dataset.dtype, dataset.chunks[0])
        self.file, self._name, self._places, self._shuffled = file, name_in_its_file(dataset), places, shuffled

    @contextmanager
    def decoder(self) -> Iterator[Decode]:
        buffers = Buffers()

        def decode(number: int, out: np.ndarray) -> None:
            offset, size = self._places[number].tolist()
            read_into(offset, packed := buffers.get("packed", size, np.uint8))
            try:
                raw = np.frombuffer(isal_zlib.decompress(packed.data, bufsize=out.nbytes), np.uint8)
                planes = raw.reshape(out.itemsize if self._shuffled else 1, -1)
                for plane, column in zip(planes, out.view(np.uint8).reshape(-1, len(planes)).T, strict=True):
                    column[:] = plane
            except (isal_zlib.IsalError, ValueError) as error:  # type: ignore[misc]
                raise InputError(
                    f"{self.file.path} is damaged: chunk {number} of {self._name} does not inflate ({error}). "
                    "Copy or write it again."
                ) from error

        with self.file.open() as read_into:
            yield decode


class _H5pyVector(ChunkedVector):
    """A vector that h5py reads, for the layouts and filters that we do not read directly."""

    def __init__(self, file: Hdf5File, dataset: h5py.Dataset) -> None:
        chunk = (dataset.chunks or (1,))[0]
        super().__init__(len(dataset), dataset.dtype, chunk * max(min(2**18, len(dataset)) // chunk, 1))
        self.file, self._name = file, name_in_its_file(dataset)

    @contextmanager
    def decoder(self) -> Iterator[Decode]:
        def decode(number: int, out: np.ndarray) -> None:
            values = dataset[number * len(out) : (number + 1) * len(out)]
            out[: len(values)] = values

        with _open_dataset(self.file, self._name) as dataset:
            yield decode


def vector(dataset: h5py.Dataset) -> Vector:
    """Return the fastest reader of a 1-D dataset."""
    opened, form = dataset.file, (len(dataset), dataset.dtype)
    file, shifted = Hdf5File(Path(opened.filename)), opened.userblock_size > 0
    if dataset.chunks is None:
        offset = None if dataset.external or dataset.is_virtual else dataset.id.get_offset()
        return _H5pyVector(file, dataset) if offset is None or shifted else PlainVector(file, *form, [0], [offset])
    filters = filters_of(dataset.id.get_create_plist())
    chunks: list[h5py.h5d.StoreInfo] = []
    dataset.id.chunk_iter(chunks.append)
    chunks.sort(key=lambda chunk: chunk.chunk_offset)
    length = dataset.chunks[0]
    complete = len(chunks) == -(-len(dataset) // length) and not any(chunk.filter_mask for chunk in chunks)
    if not chunks or not complete or shifted or filters not in ([], [DEFLATE], [SHUFFLE, DEFLATE]):
        return _H5pyVector(file, dataset)
    places = np.array([(chunk.byte_offset, chunk.size) for chunk in chunks], np.int64)
    if filters:
        return _DeflatedVector(file, dataset, places, SHUFFLE in filters)
    firsts = np.flatnonzero(np.r_[True, places[1:, 0] != places[:-1].sum(axis=1)])  # join chunks that touch
    return PlainVector(file, *form, (firsts * length).tolist(), places[firsts, 0].tolist())


def compressed_source(group: h5py.Group, shape: tuple[int, int]) -> CsrSource:
    """Open a group of `indptr`, `indices` and `data`, whose compressed axis is the first of `shape`."""
    name = f"{group.file.filename}: {group.name.lstrip('/')}"
    indptr, *entries = (vector(group[part]) for part in ("indptr", "indices", "data"))
    return CsrSource(
        name, shape, indptr, *(each if isinstance(each, PlainVector) else with_decode_cache(each) for each in entries)
    )


def dense_source(dataset: h5py.Dataset) -> DenseSource:
    file, name = Hdf5File(Path(dataset.file.filename)), f"{dataset.file.filename}: {dataset.name.lstrip('/')}"
    chunks = dataset.chunks
    if chunks:  # small chunks, such as loom's 64 × 64, are read many at a time
        chunks = chunks[0], chunks[1] * max(BLOCK_ENTRIES // (chunks[0] * chunks[1]), 1)
    reopen = partial(_open_dataset, file, name_in_its_file(dataset))
    return DenseSource(name, dataset.shape, dataset.dtype, reopen, chunks)
