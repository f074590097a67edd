"""A source that is opened, or converted, only when a pass first needs it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...engine.locks import ForkSafeLock
from ...matrix.block import Block
from ...matrix.source import Source
from .spool import transposed


class DeferredSource(Source):
    """A source that calls `stored()` on first use, and transposes the result if that is `by_genes`."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        dtype: DTypeLike,
        sparse: bool,
        stored: Callable[[], Source],
        by_genes: bool,
    ) -> None:
        self.name, self.shape, self.dtype, self.sparse = name, (int(shape[0]), int(shape[1])), np.dtype(dtype), sparse
        self.stored, self._by_genes, self._lock = stored, by_genes, ForkSafeLock()
        self.bound_to_process = by_genes
        self._converted: Source | None = None

    def converted(self) -> Source:
        """Return the cells × genes source, making it on the first call."""
        with self._lock.lock:
            if self._converted is None:
                self._converted = transposed(self.stored()) if self._by_genes else self.stored()
                self.reader_bytes = self._converted.reader_bytes
                self.bound_to_process |= self._converted.bound_to_process
            return self._converted

    def __getstate__(self) -> dict[str, Any]:
        self.converted()  # once here, not once on every worker
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=ForkSafeLock())

    def partition_bounds(self) -> np.ndarray:
        return self.converted().partition_bounds()

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        return self.converted().blocks(rows, dtype)
