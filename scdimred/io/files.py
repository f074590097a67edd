"""A local input file that is read in place, long after it was first opened."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import InputError

ReadInto = Callable[[int, np.ndarray], None]


class InputFile:
    """Remembers the file's size and date, since offsets into a rewritten file would give wrong values."""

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
        """`read_into(offset, out)`, which fills the array `out` without the GIL."""

        def read_into(offset: int, out: np.ndarray) -> None:
            rest = out.view(np.uint8)
            while len(rest):
                count = os.preadv(file.fileno(), [rest.data], offset)
                if not count:
                    raise InputError(f"{self.path} is damaged: it ends at byte {offset}, early. Copy it again.")
                rest, offset = rest[count:], offset + count

        self.check_unchanged()
        with self.path.open("rb", buffering=0) as file:
            yield read_into
