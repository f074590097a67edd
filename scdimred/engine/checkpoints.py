"""Saves the progress of long folds, so that a run that is killed repeats little of one, and ends with the same bits.

A fold's state is the waiting nodes of its MergeTree and the rows it has delivered. It is filed under a digest of
its tasks, so it can only ever be restored into the very same fold.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from dask.sizeof import sizeof

from .archive import expect, load, save
from .merge_tree import MergeTree
from .progress import progress_log
from .save_meter import Meter
from .threads import in_task

PATIENCE = 50.0  # a fold is saved once the work at risk is this many times the cost of saving it
LEAST_COST = 0.05  # seconds that a save is taken to cost, so that short folds leave the allowance to whole steps
MOST_UNSAVED_BYTES = 2**26  # of delivered rows, held until the next save

Deliver = Callable[[int, Any], None]
Fits = Callable[[Any], bool]  # whether a partial from a file has the shapes that kernels will rely on


@dataclass(frozen=True)
class Journal:
    """Where folds are saved. `digest` names a sequence of tasks, alike in any process, by all that they depend on."""

    folder: Path
    meter: Meter
    digest: Callable[[Iterable[Any]], str]
    shared: bool = False  # other runs of a sweep may make the same folds, so saving one pays for itself

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _journal.set(self)
        try:
            yield
        finally:
            _journal.reset(token)


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


class _Entry:
    """One fold in a journal."""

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

    def restore(self, deliver: Deliver, fits: Fits | None) -> None:
        if not any(self._journal.folder.glob(f"{self._prefix}-*.tree")):
            return
        # After any fault the whole fold is done again, which delivers every row anew.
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

    def note(self, number: int, rows: Any) -> None:
        with self._lock:
            if not self._given_up:
                self._rows[number], self._row_bytes = rows, self._row_bytes + sizeof(rows)
                self.save(0 if self._row_bytes > MOST_UNSAVED_BYTES else PATIENCE)
                if self._row_bytes > MOST_UNSAVED_BYTES:  # rows come faster than they can be saved
                    self._given_up, self._rows = True, {}

    def save(self, patience: float, metered: bool = True) -> None:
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
    tree: MergeTree[Any], task: Callable[[int], Any], deliver: Deliver, label: str, fits: Fits | None
) -> Iterator[Deliver]:
    """Restores what the active journal holds of this fold, and gives a `deliver` that saves now and then."""
    if (journal := _journal.get()) is None or in_task() or tree.n_leaves < 2:
        yield deliver
        return
    entry = _Entry(journal, tree, task, label)
    entry.restore(deliver, fits)

    def deliver_and_note(number: int, rows: Any) -> None:
        deliver(number, rows)
        entry.note(number, rows)

    try:
        yield deliver_and_note
    except BaseException:
        entry.save(0, metered=False)
        raise
    entry.save(PATIENCE / 10 if journal.shared else PATIENCE, metered=not journal.shared)
