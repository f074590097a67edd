"""Checkpoints inside a pass, so that a run that is killed repeats little of the pass, and ends with the same bits.

A checkpoint holds the waiting nodes of the pass's MergeTree, and the rows that it has delivered. Its files are named
by a digest of the tasks, so it can only be restored into an identical pass.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from dask.sizeof import sizeof

from ..merge_tree import MergeTree, Partial
from ..progress import progress_log
from ..threads import in_task
from .archive import expect, load, save
from .save_meter import Meter

PATIENCE = 50.0  # a pass is saved once its unsaved work has taken this many times the cost of saving it
LEAST_COST = 0.05  # seconds assumed for any save, so that short passes leave the meter's allowance to whole steps
MOST_UNSAVED_BYTES = 2**26  # of delivered rows, held until the next save

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Journal:
    """A folder for the checkpoints of passes. `digest` hashes all that tasks depend on, alike in any process."""

    folder: Path
    meter: Meter
    digest: Callable[[Iterable[object]], str]
    shared: bool = False  # other runs of a sweep may make the same passes, so saving one is always worth it

    @contextmanager
    def active(self) -> Iterator[None]:
        """Save and restore the passes inside a `with` block."""
        token = _journal.set(self)
        try:
            yield
        finally:
            _journal.reset(token)


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


class _Checkpoint:
    """The files of one pass: one for its tree, and one for the new rows of each save."""

    def __init__(self, journal: Journal, tree: MergeTree[Any], task: Callable[[int], Any], label: str) -> None:
        self._journal, self._tree, self._task, self._label = journal, tree, task, label
        self._prefix = sha256(f"{label} {tree.n_leaves}".encode()).hexdigest()[:12]
        self._name = ""
        self._rows: dict[int, Any] = {}
        self._row_bytes = self._n_row_files = self._n_saved = 0
        self._since, self._last_cost, self._given_up = time.monotonic(), 0.0, False
        self._lock = threading.Lock()

    def _path(self, part: object) -> Path:
        self._name = self._name or self._journal.digest(map(self._task, range(self._tree.n_leaves)))
        return self._journal.folder / f"{self._prefix}-{self._name}.{part}"

    def restore(self, deliver: Callable[[int, Any], None], fits: Callable[[Any], bool] | None) -> None:
        if not any(self._journal.folder.glob(f"{self._prefix}-*.tree")):
            return
        # If anything is wrong with the files, the whole pass runs again and delivers every row again.
        with suppress(OSError, TypeError, ValueError, LookupError, AttributeError):
            waiting, n_row_files = load(self._path("tree"))
            expect(fits is None or all(map(fits, waiting.values())), "a partial has another shape")
            undelivered = self._tree.leaves_under(waiting)
            n_saved = len(undelivered)
            for part in range(n_row_files):
                for number, rows in load(self._path(part)).items():
                    if number in undelivered:
                        undelivered.remove(number)
                        deliver(number, rows)
            expect(not undelivered, "rows are missing")
            self._tree.waiting, self._n_row_files, self._n_saved = waiting, n_row_files, n_saved
        if self._n_saved and not self._journal.shared:
            progress_log.info(f"{self._label}: {self._n_saved} of {self._tree.n_leaves} parts come from a checkpoint.")

    def record(self, number: int, rows: object) -> None:
        """Keep the rows of a finished task, and save if it is time to."""
        with self._lock:
            if not self._given_up:
                self._rows[number], self._row_bytes = rows, self._row_bytes + sizeof(rows)
                self.save(0 if self._row_bytes > MOST_UNSAVED_BYTES else PATIENCE)
                if self._row_bytes > MOST_UNSAVED_BYTES:  # rows come faster than they can be saved
                    self._given_up, self._rows = True, {}

    def save(self, patience: float, metered: bool = True) -> None:
        """Save, if the unsaved work took `patience` times the cost of saving. `metered` also asks the meter."""
        meter, started = self._journal.meter, time.monotonic()
        if self._given_up or started - self._since < patience * max(LEAST_COST, self._last_cost):
            return
        with self._tree.lock:  # nodes are merged in place, but only after they have left `waiting`
            n_bytes = self._row_bytes + sum(map(sizeof, self._tree.waiting.values()))
            cost = max(meter.cost(n_bytes), self._last_cost)
            if started - self._since < patience * cost or (metered and not meter.affords(cost)):
                return
            if (n_done := self._tree.n_leaves - len(self._tree.missing())) <= self._n_saved:
                return
            try:
                with meter.saving(n_bytes):
                    self._journal.folder.mkdir(exist_ok=True)
                    save(self._path(self._n_row_files), self._rows)
                    save(self._path("tree"), (self._tree.waiting, self._n_row_files + 1))
            except (OSError, TypeError) as error:
                self._given_up = True
                progress_log.debug(f"{self._label} cannot be saved: {error}")
                return
        self._n_row_files, self._rows, self._row_bytes, self._n_saved = self._n_row_files + 1, {}, 0, n_done
        self._since = time.monotonic()
        self._last_cost = self._since - started


@contextmanager
def checkpointed(
    tree: MergeTree[Partial],
    task: Callable[[int], object],
    deliver: Callable[[int, Rows], None],
    label: str,
    fits: Callable[[Partial], bool] | None,
) -> Iterator[Callable[[int, Rows], None]]:
    """Restore this pass from the active journal, if any, and yield a `deliver` that also saves from time to time."""
    if (journal := _journal.get()) is None or in_task() or tree.n_leaves < 2:
        yield deliver
        return
    checkpoint = _Checkpoint(journal, tree, task, label)
    checkpoint.restore(deliver, fits)

    def deliver_and_record(number: int, rows: Rows) -> None:
        deliver(number, rows)
        checkpoint.record(number, rows)

    try:
        yield deliver_and_record
    except BaseException:
        checkpoint.save(0, metered=False)
        raise
    checkpoint.save(PATIENCE / 10 if journal.shared else PATIENCE, metered=not journal.shared)


class Loop:
    """The checkpoint of a loop whose whole state is one float32 array: the rounds that are done, and that `state`."""

    def __init__(self, journal: Journal | None, label: str, inputs: object, shape: tuple[int, ...]) -> None:
        self.n_done, self.state = 0, np.empty(0, np.float32)
        self._latest: tuple[int, Callable[[], np.ndarray]] | None = None
        self._journal, self._since, self._n_bytes = journal, time.monotonic(), 4 * prod(shape)
        if journal is None:
            return
        self._path = journal.folder / f"loop-{journal.digest([label, inputs])}"
        with suppress(OSError, TypeError, ValueError, AttributeError):
            n_done, state = load(self._path)
            expect(
                type(n_done) is int and n_done > 0 and (state.shape, state.dtype) == (shape, "f4"), "it does not fit"
            )
            self.n_done, self.state = n_done, state
            progress_log.info(f"{label}: {n_done} rounds come from a checkpoint.")

    def record(self, n_done: int, state: Callable[[], np.ndarray]) -> None:
        """Note that a round has ended, and save if it is time to. `state()` must hold until the next round ends."""
        self._latest, self.state = (n_done, state), np.empty(0, np.float32)
        if self._journal:
            cost = max(self._journal.meter.cost(self._n_bytes), LEAST_COST)
            if time.monotonic() - self._since >= PATIENCE * cost and self._journal.meter.affords(cost):
                self.save()

    def save(self) -> None:
        if self._journal and self._latest:
            with suppress(OSError), self._journal.meter.saving(self._n_bytes):
                self._journal.folder.mkdir(exist_ok=True)
                save(self._path, (self._latest[0], self._latest[1]()))
            self._since = time.monotonic()


@contextmanager
def resumable_loop(label: str, inputs: object, shape: tuple[int, ...]) -> Iterator[Loop]:
    """Restore a loop over these `inputs` from the active journal, if any. It is saved if the block is interrupted."""
    loop = Loop(None if in_task() else _journal.get(), label, inputs, shape)
    try:
        yield loop
    except BaseException:
        loop.save()
        raise
