"""Arrays with one row per cell that may be on disk, such as embeddings and lists of neighbours."""

from typing import Any, Protocol

import numpy as np

from ..engine.scratch import read_rows
from ..engine.threads import spans, thread_map


class RowArray(Protocol):
    """A numpy, scratch, zarr or dask array. Read it with `read_rows` or `rows_at`, which work on all four."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


Embedding = RowArray  # cells × dimensions


def rows_at(array: RowArray, rows: np.ndarray, block_rows: int) -> np.ndarray:
    """Read these sorted `rows` as float32, in one pass of `block_rows` at a time."""
    taken = np.empty((len(rows), array.shape[1]), np.float32)

    def pick(block: slice) -> None:
        first, last = np.searchsorted(rows, [block.start, block.stop])
        if last > first:
            taken[first:last] = read_rows(array, block)[rows[first:last] - block.start]

    thread_map(pick, spans(array.shape[0], block_rows))
    return taken
