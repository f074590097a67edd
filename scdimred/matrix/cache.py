"""An in-memory cache of the transformed blocks of a Matrix."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from ..engine.cluster.worker import worker_cache
from .block import Block, Buffers

SLAB_BYTES = 2**25  # large enough for huge pages, and for malloc to give it back when freed


class BlockCache:
    """Holds whole partitions, up to `allowance` bytes. A cached partition gives the same blocks as a fresh read."""

    def __init__(self, allowance: float, n_genes: int) -> None:
        self._allowance, self._n_genes, self._name = allowance, n_genes, uuid4().hex
        self._index_dtype = np.uint16 if n_genes <= 2**16 else np.uint32
        self._partitions: dict[int, list[tuple[slice, Block]]] = {}
        self._slab = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return BlockCache, (0, 0)

    def reduce_for_worker(self) -> tuple[Any, ...]:
        return worker_cache, (self._name, partial(BlockCache, n_genes=self._n_genes))  # each worker fills its own

    def through(self, partition: int, blocks: Iterator[tuple[slice, Block]]) -> Iterator[tuple[slice, Block]]:
        if partition in self._partitions:
            buffers = Buffers()
            for rows, block in self._partitions[partition]:
                yield rows, block._replace(indices=buffers.cast("indices", block.indices, np.uint32))
            return
        kept: list[tuple[slice, Block]] | None = []
        for rows, block in blocks:
            if kept is not None:
                indices, data = self._copy(block.indices, self._index_dtype), self._copy(block.data, block.data.dtype)
                if indices is None or data is None:
                    kept = None
                else:
                    kept.append((rows, Block(block.indptr, indices, data)))
            yield rows, block
        if kept is not None:
            self._partitions[partition] = kept

    def _copy(self, values: np.ndarray, dtype: np.typing.DTypeLike) -> np.ndarray | None:
        n_bytes = len(values) * np.dtype(dtype).itemsize
        with self._lock:
            if n_bytes > len(self._slab):
                size = max(n_bytes, SLAB_BYTES)
                if size > self._allowance:
                    return None
                self._slab, self._allowance = np.empty(size, np.uint8), self._allowance - size
            copy, self._slab = self._slab[:n_bytes].view(dtype), self._slab[-(-n_bytes // 64) * 64 :]
        np.copyto(copy, values, casting="unsafe")
        return copy
