"""Sorts matrix entries that come in any order into a CSR matrix in scratch, in bounded memory.

Entries that arrive in cell order go straight to their final file. Once the order breaks, the rest go to one bucket
file for each range of cells, and the buckets are then sorted one at a time.
"""

from contextlib import closing

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from ...engine import budget
from ...engine.jit import kernel
from ...engine.progress import Progress
from ...engine.scratch import scratch_folder
from ...engine.threads import thread_map
from ...errors import InputError, option
from ...matrix.block import Block
from ...matrix.source import ArrayVector, CsrSource, Source, Vector
from .input_file import InputFile, PlainVector

BATCH_ENTRIES = 2**21  # what a caller should add at once
BUCKET_ENTRIES = 2**21
MOST_BUCKETS = 2**13
SORTING_BYTES = 40  # for each entry of a bucket


class _ScratchFolder:
    """A scratch folder that is removed when nothing refers to this object any more."""

    def __init__(self, n_bytes: float) -> None:
        self.path = scratch_folder(n_bytes, self)


class _ScratchVector(PlainVector):
    def __init__(self, folder: _ScratchFolder, name: str, length: int, dtype: DTypeLike) -> None:
        super().__init__(InputFile(folder.path / name), length, np.dtype(dtype), [0], [0])
        self._folder = folder


@kernel
def _count_entries(cells: np.ndarray, last: int, counts: np.ndarray) -> bool:
    """Add each cell's number of entries to `counts`, and return whether the cells are still in order."""
    ordered = True
    for entry in range(len(cells)):
        cell = cells[entry]
        ordered &= cell >= last
        last = cell
        counts[cell] += 1
    return ordered


@kernel
def _group_by_bucket(
    cells: np.ndarray, genes: np.ndarray, words: np.ndarray, shift: int, ends: np.ndarray
) -> np.ndarray:
    """Return records of cell, gene and value (as 32-bit words) grouped by bucket, and fill `ends` with the bounds."""
    records = np.empty((len(cells), 2 + words.shape[1]), np.uint32)
    for entry in range(len(cells)):
        ends[(cells[entry] >> shift) + 1] += 1
    for number in range(1, len(ends)):
        ends[number] += ends[number - 1]
    for entry in range(len(cells)):
        bucket = np.uint64(cells[entry] >> shift)
        at = np.uint64(ends[bucket])
        ends[bucket] += 1
        records[at, 0], records[at, 1] = cells[entry], genes[entry]
        for word in range(words.shape[1]):
            records[at, 2 + word] = words[entry, word]
    return records


class Spool:
    """A builder of a CSR matrix in scratch: `add` batches of entries, then call `source`.

    `most_cells` and `n_entries` may be estimates. They set the size of the buckets.
    """

    def __init__(self, name: str, most_cells: int, n_entries: float, dtype: DTypeLike) -> None:
        self._name = name
        self.dtype = np.dtype(dtype).newbyteorder("=") if np.dtype(dtype).itemsize >= 4 else np.dtype("f4")
        self._record = np.dtype([("cell", np.int32), ("gene", np.int32), ("value", self.dtype)])
        self._folder = _ScratchFolder(n_entries * self._record.itemsize)
        self._counts = np.zeros(most_cells, np.int64)
        height = max(BUCKET_ENTRIES * most_cells / max(n_entries, 1), 2 * most_cells / MOST_BUCKETS, 1)
        self._shift = min(int(height).bit_length() - 1, 31)
        self._last, self._n_in_order, self._in_order = 0, 0, True
        for part in ("indices", "data"):
            self._write(part, np.empty(0))

    def _write(self, name: str, values: np.ndarray, start: int | None = None) -> None:
        """Append to a scratch file, or write into it from element `start`."""
        try:
            with (self._folder.path / name).open("ab" if start is None else "r+b") as file:
                if start is not None:
                    file.seek(start * values.itemsize)
                file.write(values.data)
        except OSError as error:
            raise InputError(
                f"Cannot convert {self._name} in {self._folder.path.parent}: {error.strerror}. Choose a scratch folder "
                f"on another disk with {option('scratch')}."
            ) from error

    def add(self, cells: np.ndarray, genes: np.ndarray, values: np.ndarray) -> None:
        """Add entries whose cell and gene numbers have been checked. Repeated entries are summed on reading."""
        if not len(cells):
            return
        cells, genes = np.ascontiguousarray(cells, np.uint32), np.ascontiguousarray(genes, np.uint32)
        values = np.ascontiguousarray(values, self.dtype)
        if (beyond := int(cells.max()) + 1 - len(self._counts)) > 0:
            self._counts = np.pad(self._counts, (0, max(beyond, len(self._counts))))
        if self._in_order:
            self._in_order, self._last = _count_entries(cells, self._last, self._counts), int(cells[-1])
            if self._in_order:
                self._write("indices", genes)
                self._write("data", values)
                self._n_in_order += len(cells)
                return
            self._counts -= np.bincount(cells, minlength=len(self._counts))
        ends = np.zeros((len(self._counts) >> self._shift) + 2, np.int64)
        records = _group_by_bucket(cells, genes, values.view(np.uint32).reshape(len(values), -1), self._shift, ends)
        for bucket, group in enumerate(np.split(records, ends[:-2])):
            if len(group):
                self._write(f"bucket-{bucket}", group)

    def source(self, shape: tuple[int, int]) -> CsrSource:
        counts = np.pad(self._counts[: shape[0]], (1, max(shape[0] - len(self._counts), 0)))
        indptr = np.cumsum(counts)
        vectors = self._vectors("", self._n_in_order)
        if not self._in_order:
            indptr = self._sort_buckets(shape, indptr, *vectors)
            vectors = self._vectors("sorted ", int(indptr[-1]))
        source = CsrSource(self._name, shape, ArrayVector(indptr), *vectors)
        source.bound_to_process = True  # a cluster's workers may not see our scratch
        return source

    def _vectors(self, prefix: str, length: int) -> tuple[Vector, Vector]:
        indices = _ScratchVector(self._folder, f"{prefix}indices", length, np.int32)
        return indices, _ScratchVector(self._folder, f"{prefix}data", length, self.dtype)

    def _sort_buckets(self, shape: tuple[int, int], indptr: np.ndarray, indices: Vector, data: Vector) -> np.ndarray:
        """Merge each bucket with the entries that came in order into the final files, and return their `indptr`."""
        bounds = np.append(np.arange(0, shape[0], 1 << self._shift), shape[0])
        paths = [self._folder.path / f"bucket-{bucket}" for bucket in range(len(bounds) - 1)]
        n_bucketed = np.array([path.stat().st_size // self._record.itemsize if path.exists() else 0 for path in paths])
        sizes = n_bucketed + np.diff(indptr[bounds])
        starts, merged = np.cumsum(sizes) - sizes, np.zeros(shape[0] + 1, np.int64)
        budget.require(task_bytes := SORTING_BYTES * int(sizes.max()), f"Transposing {self._name}")

        def sort(bucket: int) -> None:
            low, high = bounds[bucket : bucket + 2].tolist()
            records = np.fromfile(paths[bucket], self._record) if n_bucketed[bucket] else np.empty(0, self._record)
            paths[bucket].unlink(missing_ok=True)
            with indices.open() as read_indices, data.open() as read_data:
                span = int(indptr[low]), int(indptr[high])
                earlier = np.repeat(np.arange(high - low, dtype=np.int32), np.diff(indptr[low : high + 1]))
                cells = np.concatenate([earlier, records["cell"] - low])
                genes = np.concatenate([read_indices(*span), records["gene"]])
                values = np.concatenate([read_data(*span), records["value"]])
            # An entry a row, transposed: scipy's stable counting sort, which keeps repeats and so the sizes.
            by_cell = sp.csr_matrix((values, cells, np.arange(len(cells) + 1)), (len(cells), high - low)).tocsc()
            merged[low + 1 : high + 1] = starts[bucket] + by_cell.indptr[1:]
            for part, array in (("indices", genes[by_cell.indices]), ("data", by_cell.data)):
                self._write(f"sorted {part}", array, int(starts[bucket]))

        for part in ("indices", "data"):
            self._write(f"sorted {part}", np.empty(0))
        thread_map(sort, range(len(paths)), label="Transposing", task_bytes=task_bytes)
        for part in ("indices", "data"):
            (self._folder.path / part).unlink()
        return merged


def entry_rows(block: Block | sp.csr_matrix, first: int) -> np.ndarray:
    """Return the row of each entry of a block that starts at row `first`."""
    return np.repeat(np.arange(first, first + len(block.indptr) - 1, dtype=np.uint32), np.diff(block.indptr))


def transposed(source: Source) -> Source:
    """Transpose a genes × cells source into scratch."""
    n_genes, n_cells = source.shape
    n_entries = source.data.length if isinstance(source, CsrSource) else n_genes * n_cells / 4
    spool, batch, held = Spool(source.name, n_cells, n_entries, source.dtype), [], 0
    with closing(Progress("Reading by genes", n_genes)) as progress:
        for first, block in source.blocks(np.arange(n_genes), spool.dtype) if n_genes else ():
            batch.append((block.indices.copy(), entry_rows(block, first), block.data.copy()))
            if (held := held + len(block.data)) >= BATCH_ENTRIES or first + block.n_rows == n_genes:
                spool.add(*map(np.concatenate, zip(*batch, strict=True)))
                batch, held = [], 0
            progress.advance(block.n_rows)
    return spool.source((n_cells, n_genes))
