"""Reads a local input file in place, and notices if it has changed since it was opened."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...engine.read_meter import note_read
from ...errors import InputError
from ...matrix.block import Buffers
from ...matrix.source import Read, Vector

ReadInto = Callable[[int, np.ndarray], None]


class InputFile:
    """A file with the size and date that it had at first. Old offsets into a rewritten file would give wrong values."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stamp() != self.stamp:
            raise InputError(f"{self.path} was changed or removed after it was opened. Read it again.")

    @contextmanager
    def open(self) -> Iterator[ReadInto]:
        """Yield `read_into(offset, out)`, which fills the array `out` without holding the GIL."""

        def read_into(offset: int, out: np.ndarray) -> None:
            rest = out.view(np.uint8)
            note_read(n_bytes=len(rest))
            while len(rest):
                count = os.preadv(file.fileno(), [rest.data], offset)
                if not count:
                    raise InputError(f"{self.path} is damaged: it ends at byte {offset}, early. Copy it again.")
                rest, offset = rest[count:], offset + count

        self.check_unchanged()
        with self.path.open("rb", buffering=0) as file:
            yield read_into


class PlainVector(Vector):
    """An uncompressed vector. Its contiguous extents begin at elements `starts` and at file `offsets`."""

    def __init__(self, file: InputFile, length: int, dtype: np.dtype, starts: list[int], offsets: list[int]) -> None:
        self.file, self.length, self.dtype = file, length, dtype
        self._starts, self._offsets = [*starts, self.length], offsets

    @contextmanager
    def open(self) -> Iterator[Read]:
        buffers = Buffers()

        def read(start: int, stop: int) -> np.ndarray:
            out, at = buffers.get("values", stop - start, self.dtype), start
            while at < stop:
                extent = bisect_right(self._starts, at) - 1
                end = min(stop, self._starts[extent + 1])
                offset = self._offsets[extent] + (at - self._starts[extent]) * self.dtype.itemsize
                read_into(offset, out[at - start : end - start])
                at = end
            return out

        with self.file.open() as read_into:
            yield read
