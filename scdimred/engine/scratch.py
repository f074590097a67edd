"""Per-cell arrays: in memory where the budget allows, otherwise in a temporary file that is removed with the array."""

import mmap
import os
import shutil
import tempfile
import weakref
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import InputError, option
from . import budget
from .settings import settings

IN_MEMORY_SHARE = 0.25  # of the budget, for any one result
SMALL = 2**26  # bytes; a larger result must also fit well within what is free


def require_scratch(n_bytes: float) -> None:
    """Refuse, before any work, a step whose `n_bytes` do not fit in the scratch folder."""
    try:
        settings.scratch.mkdir(parents=True, exist_ok=True)
        if (room := shutil.disk_usage(settings.scratch).free) < n_bytes:
            raise OSError(f"it has {budget.format_size(room)} free")
        if not os.access(settings.scratch, os.W_OK):
            raise OSError("it cannot be written")
    except OSError as error:
        raise InputError(
            f"Cannot put {budget.format_size(n_bytes)} in the scratch folder {settings.scratch}: {error}. Choose a "
            f"folder on another disk with {option('scratch')}."
        ) from error


def scratch_folder(n_bytes: float, owner: object) -> Path:
    """Make a private folder with room for `n_bytes`. It is removed when `owner` is garbage collected, or at exit."""
    require_scratch(n_bytes)
    folder = Path(tempfile.mkdtemp(prefix="scdimred-", dir=settings.scratch))
    weakref.finalize(owner, _remove, folder, os.getpid())
    return folder


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # a forked child must leave its parent's files alone
        shutil.rmtree(folder, ignore_errors=True)


class ScratchArray:
    """An array in a file, read and written by rows. Unlike a memory map, it adds nothing to resident memory."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self._row_bytes = prod(shape[1:]) * self.dtype.itemsize
        self.path = scratch_folder(len(self) * self._row_bytes, self) / "array"
        with self.path.open("wb") as file:
            file.truncate(len(self) * self._row_bytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | tuple[Any, ...]) -> np.ndarray:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        start, stop, step = rows.indices(len(self))
        values = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        with self.path.open("rb") as file:
            file.seek(start * self._row_bytes)
            if file.readinto(values.data) != values.nbytes:
                raise OSError(f"The scratch file {self.path} was cut short.")
        return values[::step, *rest]

    def __setitem__(self, rows: slice | np.ndarray, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        if isinstance(rows, slice):
            runs = [(rows.indices(len(self))[0], values)]
        else:
            cuts = np.flatnonzero(np.diff(rows) != 1) + 1
            runs = list(zip(rows[np.r_[0, cuts]].tolist(), np.split(values, cuts), strict=True))
        # Write-only: otherwise NFS may write back whole pages, over the rows of a worker on another node.
        with os.fdopen(os.open(self.path, os.O_WRONLY), "wb") as file:
            for start, run in runs:
                file.seek(start * self._row_bytes)
                file.write(run.data)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray | ScratchArray:
    """Return an empty per-cell array, in memory if it fits and otherwise in scratch. A 1-D one is always in memory."""
    return np.empty(shape, dtype) if stays_in_memory(shape, dtype) else ScratchArray(shape, dtype)


def stays_in_memory(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    return len(shape) == 1 or (budget.keeps(n_bytes, IN_MEMORY_SHARE) and n_bytes <= max(budget.free() / 3, SMALL))


def is_mapped(array: object) -> bool:
    """Whether this is a read-only memory map of a file, as from `np.load(path, mmap_mode="r")`."""
    return isinstance(array, np.memmap) and array.mode == "r"


def read_rows(array: Any, rows: slice, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return consecutive rows of a numpy, scratch, zarr or dask array, as a contiguous numpy array."""
    piece = array[rows]
    if hasattr(piece, "compute"):
        piece = piece.compute(scheduler="synchronous")
    if is_mapped(piece):  # its pages would stay resident, and count against the budget
        values = np.array(piece, dtype, order="C")
        while not isinstance(piece, mmap.mmap):
            piece = piece.base
        piece.madvise(mmap.MADV_DONTNEED)
        return values
    return np.ascontiguousarray(piece, dtype)
