"""Arrays with one row per cell that may be on disk, such as embeddings and lists of neighbours."""

from typing import Any, Protocol


class RowArray(Protocol):
    """A numpy, scratch, zarr or dask array. Read it with `read_rows`, which works on all four."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


Embedding = RowArray  # cells × dimensions
