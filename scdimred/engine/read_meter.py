"""Counts how much of the input is read, on this thread, in its tasks, and on a cluster's workers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Reads:
    passes: float = 0  # the rows that were decoded, over all the rows of their matrix
    n_bytes: int = 0  # as stored


_meters: ContextVar[tuple[tuple[Reads, threading.Lock], ...]] = ContextVar("read meters", default=())


@contextmanager
def counting_reads() -> Iterator[Reads]:
    """Count the reads inside a `with` block."""
    token = _meters.set((*_meters.get(), (reads := Reads(), threading.Lock())))
    try:
        yield reads
    finally:
        _meters.reset(token)


def note_read(passes: float = 0, n_bytes: int = 0) -> None:
    for reads, lock in _meters.get():
        with lock:
            reads.passes += passes
            reads.n_bytes += n_bytes
