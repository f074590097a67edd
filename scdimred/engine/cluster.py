"""Runs the tasks of a fold on the workers of a dask.distributed client."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from .merge_tree import MergeTree
from .progress import Progress
from .threads import in_task, thread_map

Task = Callable[[], tuple[Any, Any]]

MOST_TASKS_IN_A_JOB = 16


def active_client() -> Any:
    """The user's dask.distributed client, if there is one. Inside a task there never is."""
    if "distributed" not in sys.modules or in_task():
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def _fold_subtree(tasks: Sequence[Task], merge: Callable[[Any, Any], Any]) -> tuple[Any, list[Any]]:
    tree = MergeTree(len(tasks), merge)

    def run(number: int) -> Any:
        total, rows = tasks[number]()
        tree.add(number, total)
        return rows

    rows = [thread_map(run, [number])[0] for number in range(len(tasks))]  # one at a time, in this thread
    return tree.root(), rows


def fold_on_cluster(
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
