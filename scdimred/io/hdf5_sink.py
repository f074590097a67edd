"""Writes h5ad. h5py lays out each array of numbers, uncompressed, and our threads fill it in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .atomic import require_room
from .sinks import Append, Attributes, OutputArray, Sink

PART_VALUES = 2**22


class _Hdf5Array(OutputArray):
    def __init__(self, path: Path, dataset: h5py.Dataset) -> None:
        self._path, self._dataset, self._dtype, shape = path, dataset, dataset.dtype, dataset.shape
        self._offset, self._row_bytes = dataset.id.get_offset(), prod(shape[1:]) * dataset.dtype.itemsize
        self.length = (shape[0] if shape else 1) if prod(shape) else 0
        self.part_rows = max(PART_VALUES // max(prod(shape[1:]), 1), 1)

    @contextmanager
    def open(self, part: slice) -> Iterator[Append]:
        at = part.start

        def append_text(rows: np.ndarray) -> None:
            nonlocal at
            if self._dataset.shape:
                self._dataset[at : (at := at + len(rows))] = rows.astype(self._dtype)
            else:
                self._dataset[()] = rows[0]

        if self._dtype.hasobject:
            yield append_text
            return
        with self._path.open("r+b") as file:
            file.seek(self._offset + at * self._row_bytes)
            yield lambda rows: file.writelines(
                [np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data]
            )


def _stored_type(dtype: np.dtype) -> np.dtype:
    if dtype.names:
        return np.dtype([(name, _stored_type(dtype[name])) for name in dtype.names])
    return h5py.string_dtype() if dtype.kind in "OU" else dtype


class Hdf5Sink(Sink):
    shared = False  # network file systems lose writes that several machines make to one page

    def __init__(self, path: Path, file: h5py.File) -> None:
        self.path, self._file = path, file

    def group(self, key: str, attributes: Attributes) -> None:
        if key in self._file:
            del self._file[key]
        self._file.create_group(key).attrs.update(attributes)

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, attributes: Attributes, like: Any = None
    ) -> OutputArray:
        require_room(
            self.path.parent, prod(shape) * dtype.itemsize, f"Writing {key} as h5ad", "A zarr store is smaller."
        )
        if key in self._file:
            del self._file[key]
        dtype, layout = _stored_type(dtype), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if not dtype.hasobject:
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dataset = self._file.create_dataset(key, shape, dtype, dcpl=layout)
        dataset.attrs.update(attributes)
        return _Hdf5Array(self.path, dataset)

    def size_of(self, values: np.ndarray) -> int:
        return values.nbytes


@contextmanager
def hdf5_sink(path: Path, attributes: Attributes) -> Iterator[Hdf5Sink]:
    with h5py.File(path, "w", locking=False) as file:
        yield Hdf5Sink(path, file)
        file.attrs.update(attributes)
