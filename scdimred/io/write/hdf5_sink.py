"""Writes an uncompressed h5ad file. h5py lays out each array of numbers, and our threads fill it in place."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...errors import InputError
from .atomic import require_room
from .sinks import Append, Attributes, OutputArray, Sink

PART_VALUES = 2**22
TYPE_BYTES, FIELD_BYTES = 65_000, 26  # HDF5's limit on the description of a type, and what a field adds to its name


class _ErrorHoldingFile(io.FileIO):
    """A file that hides write errors from HDF5, which would crash the interpreter. `check` raises them."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.error = error
        return size or 0

    def check(self) -> None:
        if self.error:
            raise self.error


class _Hdf5Array(OutputArray):
    def __init__(self, file: _ErrorHoldingFile, dataset: h5py.Dataset) -> None:
        self._file, self._dataset, self._dtype = file, dataset, dataset.dtype
        shape = dataset.shape
        self._offset, self._row_bytes = dataset.id.get_offset(), prod(shape[1:]) * dataset.dtype.itemsize
        self.length = (shape[0] if shape else 1) if prod(shape) else 0
        self.part_rows = max(PART_VALUES // max(prod(shape[1:]), 1), 1)

    @contextmanager
    def open(self, part: slice) -> Iterator[Append]:
        at = part.start

        def append_through_h5py(rows: np.ndarray) -> None:
            nonlocal at
            try:
                if self._dataset.shape:
                    self._dataset[at : at + len(rows)] = rows.astype(self._dtype, copy=False)
                else:
                    self._dataset[()] = rows[0]
            except ValueError as error:  # text with a NUL character
                raise InputError(f"{self._dataset.name[1:]} cannot go into h5ad: {error}. Write zarr.") from error
            at += len(rows)
            self._file.check()

        def append(rows: np.ndarray) -> None:
            file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data)

        if self._dtype.hasobject or self._offset is None:
            yield append_through_h5py
            return
        with Path(self._file.name).open("r+b") as file:
            file.seek(self._offset + at * self._row_bytes)
            yield append


def _stored_type(dtype: np.dtype) -> np.dtype:
    if dtype.names:
        return np.dtype([(name, _stored_type(dtype[name])) for name in dtype.names])
    return h5py.string_dtype() if dtype.kind in "OU" else dtype


class Hdf5Sink(Sink):
    shared = False  # network file systems lose writes that several machines make to one page

    def __init__(self, file: _ErrorHoldingFile, root: h5py.File) -> None:
        self.path, self._file, self._root = Path(file.name), file, root

    def _remove(self, key: str) -> None:
        self._file.check()
        if key in self._root:
            del self._root[key]

    def group(self, key: str, attributes: Attributes) -> None:
        self._remove(key)
        self._root.create_group(key).attrs.update(attributes)

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, attributes: Attributes, like: OutputArray | None = None
    ) -> OutputArray:
        self._remove(key)
        require_room(self.path.parent, prod(shape) * dtype.itemsize, f"Writing {key}", "A zarr store is smaller.")
        dtype, layout = _stored_type(dtype), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if not dtype.hasobject:
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dataset = self._root.create_dataset(key, shape, dtype, dcpl=layout)
        dataset.attrs.update(attributes)
        return _Hdf5Array(self._file, dataset)

    def size_of(self, values: np.ndarray) -> int:
        return values.nbytes

    def repeat(self, key: str, written: str) -> None:
        self._remove(key)
        self._root[key] = self._root[written]  # a hard link, which readers cannot tell from a copy

    def holds_records(self, dtype: np.dtype) -> bool:
        return sum(len(name.encode()) + FIELD_BYTES for name in dtype.names or ()) <= TYPE_BYTES


@contextmanager
def hdf5_sink(path: Path, attributes: Attributes) -> Iterator[Hdf5Sink]:
    with _ErrorHoldingFile(path, "x+") as file:
        try:
            # h5py's default is an older format, which ends at 4,000 columns in a table and 800 groups of markers.
            with h5py.File(file, "w", libver=("v108", "v108")) as root:
                yield Hdf5Sink(file, root)
                root.attrs.update(attributes)
        finally:
            file.check()
