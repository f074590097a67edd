"""Deals the tasks of a fold out as jobs. Each job is a whole subtree of the merge, so any deal gives the same bits."""

from typing import NamedTuple

import numpy as np

MOST_TASKS_IN_A_JOB = 16
THREADS_A_DRIVER_FEEDS = 32  # with jobs of a single task
MOST_DELIVERIES = 32  # of heavy partials to the driver, in one fold


class Subtree(NamedTuple):
    first: int
    size: int
    level: int


class Backlog:
    """The tasks still `open`. `homes` names the worker that last ran each, whose caches may still hold its rows."""

    def __init__(self, open_tasks: np.ndarray, homes: np.ndarray, heavy: bool) -> None:
        self.open, self._homes = open_tasks, homes
        self._groups: dict[int, Subtree] = {}
        if heavy:
            largest = 1 << (-(-len(open_tasks) // MOST_DELIVERIES) - 1).bit_length()
            for first in np.flatnonzero(open_tasks).tolist():
                if first not in self._groups:
                    group = _grow(first, open_tasks, largest)
                    self._groups |= dict.fromkeys(range(first, first + group.size), group)

    def take(self, worker: str, n_threads: int) -> Subtree:
        """The worker's own tasks first. Jobs shrink towards the end, so that all `n_threads` finish together."""
        own = self.open & (self._homes == hash(worker))
        first = int((own if own.any() else self.open).argmax())
        smallest = min(n_threads // THREADS_A_DRIVER_FEEDS, len(self.open) // (2 * n_threads))
        largest = min(max(int(self.open.sum()) // n_threads, smallest), MOST_TASKS_IN_A_JOB)
        job = _grow(first, self.open & (self._homes == self._homes[first]), largest)
        self.open[first : first + job.size] = False
        self._homes[first : first + job.size] = hash(worker)
        return job

    def group_of(self, job: Subtree) -> Subtree:
        """The subtree that workers finish among themselves, before the driver gets this job's partial."""
        return max(job, self._groups.get(job.first, job), key=lambda subtree: subtree.level)


def _grow(first: int, allowed: np.ndarray, largest: int) -> Subtree:
    level = 0
    while (size := 2 << level) <= largest and first % size == 0 and allowed[first : first + size].all():
        level += 1
    return Subtree(first, min(1 << level, len(allowed) - first), level)
