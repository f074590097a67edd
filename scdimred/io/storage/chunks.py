"""Reads ranges of a 1-D array that is stored as separately compressed chunks."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from ...matrix.source import Read, Vector

Decode = Callable[[int, np.ndarray], None]


class ChunkedVector(Vector):
    """A vector that decodes each chunk once, straight into a reused buffer."""

    def __init__(self, length: int, dtype: np.dtype, chunk_length: int) -> None:
        self.length, self.dtype, self.chunk_length = length, np.dtype(dtype), chunk_length
        self.reader_bytes = 4 * chunk_length * self.dtype.itemsize

    @abstractmethod
    def decoder(self) -> AbstractContextManager[Decode]:
        """Yield `decode(number, out)`, which decodes that chunk into `out`, one whole chunk long."""

    @contextmanager
    def open(self) -> Iterator[Read]:
        size = self.chunk_length
        buffer, low, high = np.empty(0, self.dtype), 0, 0  # the buffer starts with elements low to high

        def read(start: int, stop: int) -> np.ndarray:
            nonlocal buffer, low, high
            if start == stop:
                return buffer[:0]
            if not low <= start < high:
                low = high = start // size * size
            if stop > high:
                end = -(-stop // size) * size
                if end - low > len(buffer):
                    left_over = buffer[min(start, high) - low : high - low]
                    low = min(start, high)
                    if end - low > len(buffer):
                        buffer = np.empty(end - low + size, self.dtype)
                    buffer[: len(left_over)] = left_over
                for at in range(high, end, size):
                    decode(at // size, buffer[at - low : at - low + size])
                high = end
            return buffer[start - low : stop - low]

        with self.decoder() as decode:
            yield read
