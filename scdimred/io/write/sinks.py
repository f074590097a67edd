"""The interface through which an AnnData is written: groups and arrays, in a zarr store or an HDF5 file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.threads import spans

Append = Callable[[np.ndarray], None]
Attributes = dict[str, Any]


class OutputArray(ABC):
    """An array that is written in parts of `part_rows` rows. Each part has one writer, and all may run at once."""

    length: int
    part_rows: int

    def parts(self) -> list[slice]:
        return spans(self.length, self.part_rows)

    @abstractmethod
    def open(self, part: slice) -> AbstractContextManager[Append]:
        """Yield `append(rows)`, to be called until the part is full. Values are cast to the array's type."""


class Sink(ABC):
    """An output file or store. Keys are paths such as "obs/batch", and text has dtype object."""

    path: Path
    shared: bool  # whether processes on several machines may write its parts

    @abstractmethod
    def group(self, key: str, attributes: Attributes) -> None: ...

    @abstractmethod
    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, attributes: Attributes, like: OutputArray | None = None
    ) -> OutputArray:
        """Create or replace an array. With `like`, it gets the same parts as that array."""

    @abstractmethod
    def size_of(self, values: np.ndarray) -> int:
        """Return the bytes that these numbers would take on disk."""

    @abstractmethod
    def repeat(self, key: str, written: str) -> None:
        """Make the finished array `written` appear under `key` too, without encoding it again."""

    def holds_records(self, dtype: np.dtype) -> bool:
        """Return whether an array can have this structured type."""
        return not any(dtype[name].shape for name in dtype.names or ())  # zarr has no fields that are arrays


class _NoArray(OutputArray):
    length, part_rows = 0, 1

    def open(self, part: slice) -> AbstractContextManager[Append]:
        return nullcontext(lambda rows: None)


class DryRun(Sink):
    """A sink that asks for no values and stores nothing. Writing to it finds what a zarr store could not hold."""

    def group(self, key: str, attributes: Attributes) -> None:
        pass

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype, attributes: Attributes, like: OutputArray | None = None
    ) -> OutputArray:
        return _NoArray()

    def size_of(self, values: np.ndarray) -> int:
        return 0

    def repeat(self, key: str, written: str) -> None:
        pass
