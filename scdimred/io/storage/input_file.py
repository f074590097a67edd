"""Reads a local input file in place, and notices if it has changed since it was opened."""

import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...engine.read_meter import note_read
from ...errors import InputError
from ...matrix.block import Buffers
from ...matrix.source import Read, Vector

AHEAD_BYTES, REQUEST_BYTES = 2**23, 2**20  # Linux cuts a longer request to what the disk takes at once

ReadInto = Callable[[int, np.ndarray], None]


def start_fetching(file: BinaryIO, offset: int, length: int) -> None:
    """Have the disk fetch these bytes while we compute. A `length` of 0 means the rest of the file."""
    with suppress(OSError, AttributeError):  # macOS has no such call
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)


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
        """Yield `read_into(offset, out)`, which fills `out` without the GIL. Reading in order prefetches the next."""
        stop = asked = sys.maxsize  # the ends of the last read, and of what has been prefetched

        def read_into(offset: int, out: np.ndarray) -> None:
            nonlocal stop, asked
            rest = out.view(np.uint8)
            note_read(n_bytes=len(rest))
            in_order, stop = 0 <= offset - stop < len(rest), offset + len(rest)
            asked = max(asked, offset) if in_order else stop
            while in_order and asked < stop + AHEAD_BYTES:
                start_fetching(file, asked, REQUEST_BYTES)
                asked += REQUEST_BYTES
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
