"""Locks that survive a fork."""

import os
import threading
from weakref import WeakSet


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, where the thread that held it no longer exists.

    Use it as `with each.lock:`. An `__enter__` written in Python would let Ctrl-C leave the lock held.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all.add(self)


_all: WeakSet[ForkSafeLock] = WeakSet()


def _renew() -> None:
    for each in _all:
        each.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
