"""A copy of some genes of the input in scratch, so that later passes over those genes need not read the input."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..engine.scratch import scratch_folder
from .block import Block, Buffers
from .matrix import Matrix
from .source import Source

DISK_SHARE = 0.25  # of the free space in scratch


def _index_type(n_genes: int) -> type:
    return np.uint16 if n_genes <= 2**16 else np.uint32


@dataclass(eq=False)
class GeneCopy:
    """The stored values of some genes, in a file for each partition. Where a file is missing, the input is read.

    It gives the blocks that the input gave, cut at the same rows, so it changes no bit of a result.
    """

    genes: np.ndarray  # of the source, rising
    folder: str = ""  # not a Path, which every worker of a cluster would have to see
    allowance: float = 0  # bytes for each file

    @classmethod
    def for_matrix(cls, matrix: Matrix) -> "GeneCopy":
        """Return an empty copy for a Matrix whose rows and genes rise. Its files are removed with it."""
        copy = cls(matrix.gene_numbers())
        copy.folder = str(scratch_folder(0, copy))
        copy.allowance = DISK_SHARE * shutil.disk_usage(copy.folder).free / len(matrix.partitions())
        return copy

    @property
    def n_bytes(self) -> int:
        return sum(file.stat().st_size for file in Path(self.folder).iterdir()) if self.folder else 0

    def path(self, part: Matrix) -> Path:
        return Path(self.folder, str(part.rows[0]))

    def substitute(self, part: Matrix) -> Matrix:
        """Return a partition of the copied rows and genes that reads from the copy, if its file was written."""
        if not self.folder or not self.path(part).exists():
            return part
        source = _CopiedPartition(self.path(part), part, len(self.genes))
        genes = np.searchsorted(self.genes, part.gene_numbers())
        return replace(part, source=source, genes=None if np.array_equal(self.genes, part.gene_numbers()) else genes)


NO_COPY = GeneCopy(np.empty(0, np.int64))


class CopyWriter:
    """Writes the file of one partition. It gives up if the disk is full, or is not visible from this worker."""

    def __init__(self, copy: GeneCopy, part: Matrix) -> None:
        self._rows, self._index_type, self._path = part.row_numbers(), _index_type(part.shape[1]), copy.path(part)
        self._unfinished = self._path.with_suffix(f".{os.urandom(8).hex()}")  # dask may run a task twice
        self._room = copy.allowance

    def add(self, rows: slice, block: Block) -> None:
        numbers = self._rows[rows]
        if self._room < 0 or not len(numbers):
            return
        lengths = np.zeros(numbers[-1] - numbers[0] + 1, np.int64)  # rows that were filtered out are empty
        lengths[numbers - numbers[0]] = np.diff(block.indptr)
        with np.errstate(invalid="ignore"):
            narrow = block.data.astype(np.uint16)
        is_narrow = np.array_equal(narrow, block.data)
        header = np.array([numbers[0], len(lengths), is_narrow], np.int64)
        arrays: tuple[np.ndarray, ...] = (
            header,
            lengths,
            block.indices.astype(self._index_type),
            narrow if is_narrow else block.data,
        )
        try:
            with self._unfinished.open("ab") as file:
                self._room -= sum(file.write(array.data) for array in arrays)
        except OSError:
            self._room = -1

    def result(self) -> None:
        with suppress(OSError):
            if self._room < 0:
                self._unfinished.unlink()
            else:
                self._unfinished.replace(self._path)


class _CopiedPartition(Source):
    """A reader of one file of a GeneCopy. Its rows are numbered as in the input."""

    def __init__(self, path: Path, part: Matrix, n_genes: int) -> None:
        self.name, self.dtype, self.sparse = part.source.name, part.dtype, part.source.sparse
        self.shape, self._path = (part.source.shape[0], n_genes), path

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        buffers, first, n_rows = Buffers(), 0, 0
        with self._path.open("rb") as file:
            while first + n_rows <= rows[-1]:
                first, n_rows, is_narrow = self._read(file, np.empty(3, np.int64)).tolist()
                indptr = np.append(0, np.cumsum(self._read(file, np.empty(n_rows, np.int64))))
                indices = self._read(file, buffers.get("stored indices", indptr[-1], _index_type(self.shape[1])))
                data = self._read(file, buffers.get("stored data", indptr[-1], np.uint16 if is_narrow else self.dtype))
                yield (
                    first,
                    Block(indptr, buffers.cast("indices", indices, np.uint32), buffers.cast("data", data, dtype)),
                )

    def _read(self, file: BinaryIO, out: np.ndarray) -> np.ndarray:
        if file.readinto(out.data) != out.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"The scratch file {self._path} was cut short.")
        return out
