"""Keeps the time spent on saving checkpoints to a small share of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.04  # of a run's time, the most that saving may take
FIXED_SECONDS = 2.5  # that any run takes beside its steps: imports, and writing the result and its report


class Meter:
    """Measures how fast checkpoints are saved, and how many seconds have been `spent` on them."""

    def __init__(self) -> None:
        self.spent = 0.0
        self._started = time.monotonic() - FIXED_SECONDS
        self._seconds, self._bytes = 0.2, 2e8  # a first guess, which large saves soon outweigh

    def cost(self, n_bytes: float) -> float:
        """Return the seconds that saving this many bytes is expected to take."""
        return 0.001 + n_bytes * self._seconds / self._bytes

    def affords(self, seconds: float) -> bool:
        """Return whether a save this long keeps saving within `SHARE` of the time since the run began."""
        return self.spent + seconds <= SHARE * (time.monotonic() - self._started)

    @contextmanager
    def saving(self, n_bytes: float) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            took = time.monotonic() - started
            self.spent, self._seconds, self._bytes = self.spent + took, self._seconds + took, self._bytes + n_bytes
