"""Arrays that tasks share: in memory where they fit, and in scratch where they do not or a cluster needs them."""

import json
import mmap
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np
from numpy.typing import DTypeLike

from ..engine.saving.archive import bytes_of, raw_dtype
from ..engine.scratch import ScratchArray, allocate, read_rows, scratch_folder, stays_in_memory
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import RowArray
from .tasks import cluster_threads

FEWEST_CLUSTER_ROWS = 2**16  # with no more than this, threads finish before a cluster would start
COPY_VALUES = 2**21
HEADER_BYTES, ALIGNMENT = 512, 64


def _mapped(path: Path) -> mmap.mmap:
    """Map a file. Only the pages that are read become resident, until the arrays over them are released."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # kernels are compiled for writable arrays


def for_cluster(n_rows: int) -> bool:
    """Whether arrays with this many rows go to scratch so that a cluster can work on them."""
    return n_rows > FEWEST_CLUSTER_ROWS and cluster_threads() > 0


class SharedArray:
    """An array with a row for each cell, which tasks read and write by slices."""

    def __init__(self, array: RowArray, on_cluster: bool = False) -> None:
        self.array, self.shape, self.bound_to_process = array, array.shape, not on_cluster

    @classmethod
    def of(cls, array: RowArray, dtype: DTypeLike = np.float32) -> Self:
        """Share an array that tasks only read. For a cluster it is copied to scratch, unless it is there already."""
        if isinstance(array, cls):
            return array
        if not for_cluster(array.shape[0]):
            return cls(array)
        if isinstance(array, ScratchArray):
            return cls(array, on_cluster=True)
        copy = ScratchArray(array.shape, dtype)
        blocks = spans(len(copy), max(COPY_VALUES // prod(array.shape[1:]), 1))
        thread_map(lambda rows: copy.__setitem__(rows, read_rows(array, rows, dtype)), blocks)
        return cls(copy, on_cluster=True)

    def beside(self, shape: tuple[int, ...], dtype: DTypeLike, resident: bool = False) -> "SharedArray":
        """Make an array for this one's tasks to fill. A `resident` one goes to scratch only for a cluster."""
        if self.bound_to_process:
            return SharedArray(np.empty(shape, dtype) if resident else allocate(shape, dtype))
        return SharedArray(ScratchArray(shape, dtype), on_cluster=True)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.array[rows]

    def __setitem__(self, rows: slice, values: np.ndarray) -> None:
        self.array[rows] = values  # type: ignore[index]

    def whole(self) -> np.ndarray:
        """Return all rows, for reading in any order."""
        if isinstance(self.array, ScratchArray):
            return np.frombuffer(_mapped(self.array.path), self.array.dtype).reshape(self.shape)
        return np.asarray(self.array)

    def result(self) -> RowArray:
        """Return the array in memory if it fits there, and otherwise in scratch."""
        if isinstance(self.array, ScratchArray) and stays_in_memory(self.shape, self.array.dtype):
            return self.array[:]
        return self.array


class Parts(Sequence[tuple[np.ndarray, ...]]):
    """A tuple of arrays for each of `count` partitions. In scratch, each partition is a file that its task writes."""

    def __init__(self, count: int, n_bytes: float, n_rows: int) -> None:
        self._count, self._held = count, dict[int, tuple[np.ndarray, ...]]()
        self.bound_to_process = not for_cluster(n_rows)
        in_memory = self.bound_to_process and stays_in_memory((int(n_bytes), 1), np.uint8)
        self.folder = None if in_memory else scratch_folder(n_bytes, self)

    def __len__(self) -> int:
        return self._count

    def spill(self) -> None:
        """Move the partitions to scratch, if they are in memory."""
        if self.folder is None:
            self.folder = scratch_folder(sum(array.nbytes for part in self._held.values() for array in part), self)
            while self._held:
                self.__setitem__(*self._held.popitem())

    def files(self) -> list[Path]:
        """Return the file of each partition, or none if they are in memory."""
        return [self.folder / str(number) for number in range(self._count)] if self.folder else []

    def __setitem__(self, number: int, arrays: Sequence[np.ndarray]) -> None:
        if self.folder is None:
            self._held[number] = tuple(arrays)
            return
        header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode().ljust(HEADER_BYTES)
        unfinished = self.folder / uuid4().hex  # a worker that was given up may still be writing this partition
        with unfinished.open("wb") as file:
            file.write(header)
            for array in arrays:
                file.write(content := bytes_of(np.ascontiguousarray(array)))
                file.write(bytes(-len(content) % ALIGNMENT))
        unfinished.replace(self.folder / str(number))

    def __getitem__(self, number: int) -> tuple[np.ndarray, ...]:  # type: ignore[override]
        if not 0 <= number < self._count:
            raise IndexError(number)
        if self.folder is None:
            return self._held[number]
        content, start, arrays = _mapped(self.folder / str(number)), HEADER_BYTES, []
        for dtype, shape in json.loads(content[:HEADER_BYTES]):
            arrays.append(np.frombuffer(content, raw_dtype(dtype), prod(shape), start).reshape(shape))
            start += arrays[-1].nbytes + -arrays[-1].nbytes % ALIGNMENT
        return tuple(arrays)
