"""Riders: work for a later step that is done during an earlier step's pass, so that the input is read less often.

A rider only fills a cache. If it finds no pass to join, the later step reads the input itself, with the same result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..engine import budget
from ..engine.threads import in_task
from .block import ALL_GENES, Block, Buffers, take
from .gene_copy import NO_COPY, CopyWriter, GeneCopy
from .matrix import Matrix
from .offsets import chain_of

MOST_MEMORY = 0.6  # of the budget that is not held, for a rider's tables and buffers


class Gatherer(Protocol):
    """A statistic of one partition that is handed the blocks, and does not change them. Its results are added."""

    def add(self, rows: slice, block: Block) -> None: ...

    def result(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class Rider:
    """A statistic of a Matrix with sparse blocks. It joins the next pass that covers the same rows and its genes."""

    matrix: Matrix
    start: Callable[..., Gatherer]  # takes a partition, and its slices of `per_cell`
    finish: Callable[[Any], None]  # takes the merged result
    per_cell: Sequence[np.ndarray] = ()
    partial_bytes: float = 0
    work_bytes: float = 0


def _covers(whole: Matrix, some: Matrix) -> bool:
    """Return whether the two read the same rows in the same type, and `whole` has all the genes of `some`."""
    return (
        whole.source is some.source
        and (whole.dtype, whole.finite, len(whole.rows)) == (some.dtype, some.finite, len(some.rows))
        and (whole.rows is some.rows or np.array_equal(whole.row_numbers(), some.row_numbers()))
        and bool(np.isin(some.gene_numbers(), whole.gene_numbers()).all())
    )


@dataclass
class Lookahead:
    """The riders that wait for a pass, and the copies in scratch that riders have made."""

    for_report: bool = False  # whether the run ends in a report
    _make_riders: Callable[[], list[Rider]] = list
    _waiting: list[Rider] | None = None
    _copies: dict[str, tuple[Matrix, GeneCopy]] = field(default_factory=dict)  # of some "genes", and of some "cells"

    @property
    def copy(self) -> GeneCopy:
        """The copy of some genes."""
        return self._copies["genes"][1] if "genes" in self._copies else NO_COPY

    @contextmanager
    def offering(self, make_riders: Callable[[], list[Rider]] = list) -> Iterator[None]:
        """Let the passes inside a `with` block read from the copies, and take riders, which the first one makes."""
        self._make_riders, token = make_riders, _lookahead.set(self)
        try:
            yield
        finally:
            self._make_riders, self._waiting = list, None
            _lookahead.reset(token)

    def take_riders(self, matrix: Matrix, n_partials: int) -> list[Rider]:
        """Return the waiting riders that suit a pass and the budget."""
        if self._waiting is None:
            self._waiting = []  # making a rider may read a sample
            self._waiting = self._make_riders()
        room = MOST_MEMORY * (budget.usable() - budget.held())
        affordable = [each for each in self._waiting if n_partials * each.partial_bytes + each.work_bytes <= room]
        riders = [each for each in affordable if _covers(matrix, each.matrix)]
        self._waiting = [each for each in affordable if each not in riders]
        return riders

    def copy_of(self, matrix: Matrix) -> GeneCopy:
        return next((copy for copied, copy in self._copies.values() if _covers(copied, matrix)), NO_COPY)

    def copier(self, matrix: Matrix, cells: np.ndarray | None = None) -> Rider | None:
        """Return a rider that copies a Matrix's stored values to scratch, unless they are there or it is shuffled.

        With `cells`, which must rise, it copies only those. That copy is kept beside the one of all cells.
        """
        stored = matrix.before()
        copied = stored if cells is None else stored.take(cells)
        if self.copy_of(copied) is not NO_COPY or not matrix.is_in_source_order:
            return None
        copy = GeneCopy.for_matrix(copied)

        def keep(_: None) -> None:
            self._copies["genes" if cells is None else "cells"] = copied, copy

        if copied is stored:
            return Rider(stored, partial(CopyWriter, copy), keep)
        wanted = np.zeros(matrix.shape[0], bool)
        wanted[cells] = True
        return Rider(stored, partial(_SomeRows, partial(CopyWriter, copy)), keep, [wanted])


class _SomeRows:
    """Hands another gatherer the `wanted` rows of a partition, if there are any."""

    def __init__(self, start: Callable[[Matrix], Gatherer], part: Matrix, wanted: np.ndarray) -> None:
        self._gatherer = start(part.take(wanted)) if wanted.any() else None
        self._wanted, self._n_done, self._buffers = wanted, 0, Buffers()

    def add(self, rows: slice, block: Block) -> None:
        if self._gatherer and len(own := np.flatnonzero(self._wanted[rows])):
            first, self._n_done = self._n_done, self._n_done + len(own)
            self._gatherer.add(slice(first, self._n_done), take(block, own, ALL_GENES, self._buffers))

    def result(self) -> Any:
        return self._gatherer and self._gatherer.result()


_lookahead: ContextVar[Lookahead | None] = ContextVar("lookahead", default=None)


def join_pass(matrix: Matrix, n_partials: int) -> tuple[GeneCopy, list[Rider]]:
    """Return the copy that a pass may read from, and the riders that it takes along."""
    if (ahead := _lookahead.get()) is None or in_task():
        return NO_COPY, []
    return ahead.copy_of(matrix), ahead.take_riders(matrix, n_partials)


class Feed:
    """Hands a gatherer its own genes and transforms of the stored blocks that a pass reads, each block once."""

    def __init__(self, host: Matrix, start: Callable[..., Gatherer], part: Matrix, *per_cell: np.ndarray) -> None:
        self.gatherer, self.n_done = start(part, *per_cell), 0
        self._operations, self._buffers, self._new_index = chain_of(part.transforms).sparse, Buffers(), None
        if not np.array_equal(host.gene_numbers(), part.gene_numbers()):
            positions = np.full(part.source.shape[1], -1, np.int32)
            positions[part.gene_numbers()] = np.arange(part.shape[1])
            self._new_index = positions[host.gene_numbers()]

    def __call__(self, block: Block, rows: slice) -> None:
        if rows.start != self.n_done:
            return
        if self._new_index is not None:
            block = take(block, np.arange(block.n_rows), self._new_index, self._buffers)
        elif self._operations:
            np.copyto(data := self._buffers.get("data", len(block.data), block.data.dtype), block.data)
            block = block._replace(data=data)
        for operation in self._operations:
            operation(block, rows)
        self.gatherer.add(rows, block)
        self.n_done = rows.stop
