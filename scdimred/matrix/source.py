"""Sources: anything that yields checked blocks of rows. Every format and array type becomes one of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from ..engine.scratch import ScratchArray
from ..errors import InputError
from .block import Block, Buffers, has_repeats, sparsify, survey_indices
from .checksum import RunningChecksum

BLOCK_ENTRIES = 2**19  # large enough to hide Python's overhead, small enough to stay in cache
BLOCK_ROWS = 4096
SKIPPED_ENTRIES = 2**14  # between two wanted rows; reading past more than this costs more than starting a new block
PARTITION_ROWS = 2**14

Read = Callable[[int, int], np.ndarray]


def working_dtype(stored: DTypeLike) -> np.dtype:
    """Return the type that a stored type is computed in. Sums are float64 either way."""
    stored = np.dtype(stored)
    if stored.kind not in "biuf":
        raise InputError(f"The matrix holds {stored} values. It must hold real numbers.")
    return np.dtype(np.float64 if stored.kind == "f" and stored.itemsize >= 8 else np.float32)


class Source(ABC):
    """A reader of a cells × genes matrix. It is pickled to cluster workers, so it holds no open file."""

    name: str  # for error messages
    shape: tuple[int, int]
    dtype: np.dtype  # as stored
    sparse: bool = True
    reader_bytes: int = 48 * BLOCK_ENTRIES  # what one running `blocks` call and its consumer hold
    bound_to_process: bool = False  # its values live in this process, so its passes stay on local threads
    inputs: tuple[str, ...] = ()  # the files and stores of the `sd.read` that opened it, which no output may replace
    checksum: RunningChecksum | None = None  # if set, every Matrix adds the rows that it reads

    @abstractmethod
    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        """Yield runs of consecutive rows, in order and without overlap, that cover the sorted `rows` of one partition.

        Each comes with the number of its first row. Its indices have been checked, its values are of `dtype`,
        and the caller may overwrite them.
        """

    def partition_bounds(self) -> np.ndarray:
        """Return the rows at which tasks start, then the end. They depend on the data alone."""
        step = PARTITION_ROWS
        while step > BLOCK_ROWS and self.shape[0] < 8 * step:
            step //= 2
        return np.append(np.arange(0, self.shape[0], step), self.shape[0])


def runs(rows: np.ndarray, stop_after: Callable[[int], int]) -> Iterator[tuple[int, int]]:
    """Cover sorted `rows` with ranges that start and end on one of them, and end by `stop_after(start)`."""
    done = 0
    while done < len(rows):
        start = int(rows[done])
        done = int(np.searchsorted(rows, max(stop_after(start), start + 1)))
        yield start, int(rows[done - 1]) + 1


class Vector(ABC):
    """One of the three arrays of a CSR matrix."""

    dtype: np.dtype
    length: int
    reader_bytes: int = 0  # held by an open reader, beside the range asked for

    @abstractmethod
    def open(self) -> AbstractContextManager[Read]:
        """Open a `read(start, stop)` for ranges that move forward. A result is writable, and valid until the next."""


class ArrayVector(Vector):
    """A Vector over any array that can be sliced. Slices are copied, so the array is never modified."""

    def __init__(self, array: Any) -> None:
        self.array, self.dtype, self.length = array, np.dtype(array.dtype), array.shape[0]

    def open(self) -> AbstractContextManager[Read]:
        buffers = Buffers()

        def read(start: int, stop: int) -> np.ndarray:
            out = buffers.get("slice", stop - start, self.dtype)
            np.copyto(out, self.array[start:stop])
            return out

        return nullcontext(read)


class CsrSource(Source):
    block_entries: int | None = None  # in place of BLOCK_ENTRIES

    def __init__(self, name: str, shape: tuple[int, int], indptr: Vector, indices: Vector, data: Vector) -> None:
        self.name, self.shape, self.dtype = name, (int(shape[0]), int(shape[1])), data.dtype
        self.indptr, self.indices, self.data = indptr, indices, data
        self.reader_bytes = Source.reader_bytes + indptr.reader_bytes + indices.reader_bytes + data.reader_bytes
        self.bound_to_process = isinstance(data, ArrayVector) and isinstance(data.array, np.ndarray)
        if indptr.length != shape[0] + 1 or indices.length != data.length:
            raise self._damaged("the lengths of indptr, indices and data do not fit its shape")

    def _damaged(self, problem: str) -> InputError:
        return InputError(f"{self.name} is damaged: {problem}. Write it again from its origin.")

    def offsets(self, start: int, stop: int) -> np.ndarray:
        """Return the checked `indptr` of rows `start` to `stop`."""
        with self.indptr.open() as read:
            offsets = read(start, stop + 1).astype(np.int64)
        if (
            (offsets[0] != 0 if start == 0 else offsets[0] < 0)
            or (offsets[-1] != self.data.length if stop == self.shape[0] else offsets[-1] > self.data.length)
            or (np.diff(offsets) < 0).any()
        ):
            raise self._damaged(
                f"in rows {start} to {stop}, indptr does not rise from 0 to the {self.data.length} stored values "
                "(32-bit offsets wrap at 2^31)"
            )
        return offsets

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        first, buffers = int(rows[0]), Buffers()
        offsets = self.offsets(first, int(rows[-1]) + 1)
        gaps = offsets[rows[1:] - first] - offsets[rows[:-1] - first + 1]
        breaks = np.append(rows[:-1][gaps > SKIPPED_ENTRIES], rows[-1]) + 1

        def stop_after(row: int) -> int:
            last_entry = offsets[row - first] + (self.block_entries or BLOCK_ENTRIES)
            full = int(np.searchsorted(offsets, last_entry, side="right")) - 1
            return min(first + full, row + BLOCK_ROWS, int(breaks[np.searchsorted(breaks, row, side="right")]))

        with self.indices.open() as read_indices, self.data.open() as read_data:
            for start, stop in runs(rows, stop_after):
                indptr = offsets[start - first : stop - first + 1]
                low, high = int(indptr[0]), int(indptr[-1])
                indices = self._unsigned(read_indices(low, high), buffers)
                data = buffers.cast("data", read_data(low, high), dtype)
                yield start, self._checked(Block(indptr - low, indices, data), start)

    def _unsigned(self, indices: np.ndarray, buffers: Buffers) -> np.ndarray:
        """Convert to uint32. A negative or huge index stays out of range, for `_checked` to report."""
        if indices.dtype == np.int32:
            return indices.view(np.uint32)
        if indices.itemsize > 4:
            np.clip(indices, -1 if indices.dtype.kind != "u" else 0, 2**31, out=indices)
        return buffers.cast("indices", indices, np.uint32)

    def _checked(self, block: Block, start: int) -> Block:
        n_genes = self.shape[1]
        largest, rising = survey_indices(block.indptr, block.indices)
        if len(block.indices) and largest >= n_genes:
            row, _ = block.locate(int(block.indices.argmax()))
            raise self._damaged(f"indices in row {start + row} point outside its {n_genes} columns")
        if rising or not has_repeats(block.indptr, block.indices, n_genes):
            return block
        summed = block.to_csr(n_genes).copy()
        summed.sum_duplicates()
        return Block(summed.indptr.astype(np.int64), summed.indices.astype(np.uint32), summed.data)


def csr_source(name: str, matrix: sp.csr_matrix) -> CsrSource:
    """Return a Source for a scipy CSR matrix in memory."""
    return CsrSource(name, matrix.shape, *map(ArrayVector, (matrix.indptr, matrix.indices, matrix.data)))


class DenseSource(Source):
    """A dense 2-D array. A chunked one is read by whole chunks, and a band of them is held as a sparse matrix."""

    sparse = False

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        dtype: DTypeLike,
        open_array: Callable[[], AbstractContextManager[Any]],
        chunks: tuple[int, int] | None = None,
    ) -> None:
        self.name, self.shape, self.dtype, self._open = (
            name,
            (int(shape[0]), int(shape[1])),
            np.dtype(dtype),
            open_array,
        )
        self._block_rows = int(np.clip(BLOCK_ENTRIES // max(shape[1], 1), 1, BLOCK_ROWS))
        self._chunks = chunks if chunks and chunks[0] > self._block_rows else None
        if self._chunks:
            band = 2 * min(self._chunks[0], PARTITION_ROWS) * self.shape[1]  # twice over, at a tenth non-zeros or so
            self.reader_bytes = Source.reader_bytes + 16 * self._chunks[0] * self._chunks[1] + band

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        buffers = Buffers()
        with self._open() as array:
            if self._chunks is None:
                for start, stop in runs(rows, lambda row: row + self._block_rows):
                    yield start, sparsify(np.asarray(array[start:stop], dtype), buffers)
                return
            height, width = self._chunks
            for start, stop in runs(rows, lambda row: (row // height + 1) * height):
                pieces = []
                for left in range(0, self.shape[1], width):
                    chunk = np.asarray(array[start:stop, left : left + width], dtype)
                    pieces.append(sparsify(chunk, buffers).to_csr(chunk.shape[1]).copy())
                yield from band_blocks(self.name, sp.hstack(pieces, format="csr"), start, rows, dtype)


class ArraySource(DenseSource):
    """A dense array in memory or in scratch."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape, array.dtype, partial(nullcontext, array))
        self.array, self.bound_to_process = array, isinstance(array, np.ndarray)


def band_blocks(
    name: str, band: np.ndarray | sp.spmatrix, start: int, rows: np.ndarray, dtype: np.dtype
) -> Iterator[tuple[int, Block]]:
    """Yield the blocks of a loaded band of rows that begins at row `start`."""
    inside = rows[np.searchsorted(rows, start) : np.searchsorted(rows, start + band.shape[0])]
    for first, block in array_source(name, band).blocks(inside - start, dtype):
        yield start + first, block


class DaskSource(Source):
    """A dask array from outside this package. Each band of its chunks is computed by the task that needs it."""

    bound_to_process = True  # its graph may hold the values

    def __init__(self, name: str, array: Any) -> None:
        if np.isnan(array.shape).any():
            raise InputError(f"{name} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        self.name, self.shape, self.dtype, self.array = name, array.shape, array.dtype, array
        self.sparse = sp.issparse(array._meta)
        self._bounds = np.cumsum((0, *array.chunks[0]))
        self.reader_bytes = Source.reader_bytes + max(array.chunks[0]) * array.shape[1] * (2 if self.sparse else 12)

    def partition_bounds(self) -> np.ndarray:
        return np.unique(self._bounds[np.searchsorted(self._bounds, super().partition_bounds())])

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        for number in np.unique(np.searchsorted(self._bounds, rows, side="right") - 1):
            band = self.array.blocks[int(number)].compute(scheduler="synchronous")
            yield from band_blocks(self.name, band, int(self._bounds[number]), rows, dtype)


def array_source(name: str, array: Any) -> Source:
    """Return a Source for a numpy, scipy, dask or scratch array."""
    if hasattr(array, "__dask_graph__"):
        return DaskSource(name, array)
    if sp.issparse(array):
        return csr_source(name, array.tocsr())
    return ArraySource(name, array if isinstance(array, ScratchArray) else np.asarray(array))
