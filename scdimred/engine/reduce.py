"""Folds numbered tasks into one result, on threads or on the active dask client, with the same bits on either."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from .checkpoints import Fits, checkpointed
from .cluster.dispatch import active_client, fold_on_cluster
from .cluster.parcel import BoundToProcess
from .merge_tree import MergeTree
from .threads import thread_map

Task = Callable[[], tuple[Any, Any]]  # returns a partial to merge, and rows to deliver


def tree_reduce(
    n_tasks: int,
    task: Callable[[int], Task],
    merge: Callable[[Any, Any], Any],
    deliver: Callable[[int, Any], None],
    *,
    label: str,
    task_bytes: float,
    partial_bytes: float = 0,
    on_worker: Callable[[int], Callable[[Any], Any]] | None = None,
    fits: Fits | None = None,
) -> Any:
    """Run `task(i)()` for each i. Its partials are merged and returned; its rows go to `deliver(i, rows)`.

    On a cluster, `on_worker(i)(rows)` runs on the worker first, and returns what is left to deliver.
    """
    tree = MergeTree(n_tasks, merge)
    client = active_client() if n_tasks > 1 else None
    # Rows that leave through an on_worker never come here, so a checkpoint could not give them back.
    with nullcontext(deliver) if client and on_worker else checkpointed(tree, task, deliver, label, fits) as deliver:
        if client:
            with suppress(BoundToProcess):
                fold_on_cluster(client, tree, task, deliver, on_worker, label, task_bytes, partial_bytes)

        def run(number: int) -> None:
            total, rows = task(number)()
            deliver(number, rows)
            tree.add(number, total)

        thread_map(run, tree.missing(), label=label, task_bytes=task_bytes)
    return tree.root()
