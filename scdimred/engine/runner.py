"""Folds numbered tasks into one result, on threads or on the active dask client, with the same bits on either."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from .progress import Progress
from .threads import in_task, thread_map

Partial = TypeVar("Partial")
Task = Callable[[], tuple[Any, Any]]  # returns a partial to merge, and rows to deliver

MOST_TASKS_IN_A_JOB = 16


class MergeTree(Generic[Partial]):
    """Merges partials along a fixed binary tree, in whatever order they arrive and from any thread."""

    def __init__(self, n_leaves: int, merge: Callable[[Partial, Partial], Partial]) -> None:
        self.n_leaves, self._merge = n_leaves, merge
        self.waiting: dict[tuple[int, int], Partial] = {}
        self._lock = threading.Lock()

    def add(self, index: int, partial: Partial, level: int = 0) -> None:
        """Add the node that covers leaves `index << level` up to `(index + 1) << level`."""
        while 1 << level < self.n_leaves:
            if (index ^ 1) << level < self.n_leaves:
                with self._lock:
                    if (level, index ^ 1) not in self.waiting:
                        self.waiting[level, index] = partial
                        return
                    sibling = self.waiting.pop((level, index ^ 1))
                partial = self._merge(sibling, partial) if index & 1 else self._merge(partial, sibling)
            level, index = level + 1, index >> 1
        self.waiting[level, index] = partial

    def root(self) -> Partial:
        (root,) = self.waiting.values()
        return root


def active_client() -> Any:
    """The user's dask.distributed client, if there is one. Inside a task there never is."""
    if "distributed" not in sys.modules or in_task():
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def fold(
    n_tasks: int,
    task: Callable[[int], Task],
    merge: Callable[[Any, Any], Any],
    deliver: Callable[[int, Any], None],
    *,
    label: str,
    task_bytes: float,
) -> Any:
    """Run `task(i)()` for each i. Its partials are merged and returned; its rows go to `deliver(i, rows)`."""
    tree = MergeTree(n_tasks, merge)
    if client := active_client():
        _fold_on_cluster(client, tree, task, merge, deliver, label)
        return tree.root()

    def run(number: int) -> None:
        total, rows = task(number)()
        deliver(number, rows)
        tree.add(number, total)

    thread_map(run, range(n_tasks), label=label, task_bytes=task_bytes)
    return tree.root()


def _fold_subtree(tasks: Sequence[Task], merge: Callable[[Any, Any], Any]) -> tuple[Any, list[Any]]:
    tree = MergeTree(len(tasks), merge)

    def run(number: int) -> Any:
        total, rows = tasks[number]()
        tree.add(number, total)
        return rows

    rows = [thread_map(run, [number])[0] for number in range(len(tasks))]  # one at a time, in this thread
    return tree.root(), rows


def _fold_on_cluster(
    client: Any,
    tree: MergeTree[Any],
    task: Callable[[int], Task],
    merge: Callable[[Any, Any], Any],
    deliver: Callable[[int, Any], None],
    label: str,
) -> None:
    """Each job folds a whole subtree, so that few partials travel, and only a few jobs a worker are in flight."""
    from distributed import as_completed

    n_threads = max(sum(client.nthreads().values()), 1)
    level = min(max(tree.n_leaves // (4 * n_threads), 1), MOST_TASKS_IN_A_JOB).bit_length() - 1
    firsts = iter(range(0, tree.n_leaves, 1 << level))
    first_of, running = {}, as_completed()

    def submit(count: int) -> None:
        for first in islice(firsts, count):
            tasks = [task(number) for number in range(first, min(first + (1 << level), tree.n_leaves))]
            future = client.submit(partial(_fold_subtree, tasks, merge), pure=False)
            first_of[future] = first
            running.add(future)

    submit(2 * n_threads)
    with closing(Progress(label, tree.n_leaves)) as progress:
        for future in running:
            submit(1)
            first, (total, rows) = first_of.pop(future), future.result()
            future.release()
            for number, each in enumerate(rows, first):
                deliver(number, each)
            tree.add(first >> level, total, level)
            progress.advance(len(rows))
