"""Folds numbered tasks into one result, on threads or on the active dask client, with the same bits on either."""

from collections.abc import Callable
from typing import Any

from .cluster import active_client, fold_on_cluster
from .merge_tree import MergeTree
from .threads import thread_map

Task = Callable[[], tuple[Any, Any]]  # returns a partial to merge, and rows to deliver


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
        fold_on_cluster(client, tree, task, merge, deliver, label)
        return tree.root()

    def run(number: int) -> None:
        total, rows = task(number)()
        deliver(number, rows)
        tree.add(number, total)

    thread_map(run, range(n_tasks), label=label, task_bytes=task_bytes)
    return tree.root()
