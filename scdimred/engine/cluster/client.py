"""Finds the dask.distributed client that a pass should use, without importing distributed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING
from weakref import WeakSet

from ..threads import in_task

if TYPE_CHECKING:
    from distributed import Client

RUN_CLIENT = "scdimred-run"  # the name of a client that a run makes for itself

_run_client: "ContextVar[Client | None]" = ContextVar("client", default=None)
_inherited: "WeakSet[Client]" = WeakSet()


def active_client() -> "Client | None":
    """Return the client of this run, or else the user's default client. Inside a task there is none."""
    if "distributed" not in sys.modules or in_task():
        return None
    try:
        client = _run_client.get() or sys.modules["distributed"].default_client()
    except ValueError:
        return None
    of_another_run = client.id.startswith(f"Client-{RUN_CLIENT}") and client is not _run_client.get()
    return None if of_another_run or client in _inherited else client


@contextmanager
def using(client: "Client | None") -> Iterator[None]:
    """Make a client named `RUN_CLIENT` the active one, on this thread only."""
    token = _run_client.set(client)
    try:
        yield
    finally:
        _run_client.reset(token)


def _ignore_parents_client() -> None:
    """Make a forked child compute on its own threads: it lacks the thread that serves its parent's client."""
    if client := active_client():
        _inherited.add(client)


os.register_at_fork(after_in_child=_ignore_parents_client)
