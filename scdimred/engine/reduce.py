"""Reduces numbered tasks to one result, on threads or on the active dask client, with the same bits on either."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

from .cluster.broadcast import BoundToProcess
from .cluster.client import active_client
from .merge_tree import MergeTree, Partial
from .saving.checkpoints import Rows, checkpointed
from .threads import thread_map

Task = Callable[[], tuple[Partial, Rows]]  # returns a partial result to merge, and rows to deliver


def tree_reduce(
    n_tasks: int,
    task: Callable[[int], Task[Partial, Rows]],
    merge: Callable[[Partial, Partial], Partial],
    deliver: Callable[[int, Rows], None],
    *,
    label: str,
    task_bytes: float,
    partial_bytes: float = 0,
    on_worker: Callable[[int], Callable[[Rows], Rows]] | None = None,
    fits: Callable[[Partial], bool] | None = None,
    resumable: bool = True,
) -> Partial:
    """Run `task(i)()` for each i, pass its rows to `deliver(i, rows)`, and return the merged partial results.

    On a cluster, `on_worker(i)(rows)` runs on the worker first, and returns what is left to deliver.
    `fits` says whether a partial result from a checkpoint has the shapes that kernels will rely on.
    Tasks that write their own outputs are not `resumable`, since a checkpoint holds only what tasks return.
    """
    tree = MergeTree(n_tasks, merge)
    client = active_client() if n_tasks > 1 else None
    resumable = resumable and not (client and on_worker)
    with checkpointed(tree, task, deliver, label, fits) if resumable else nullcontext(deliver) as deliver:
        if client:
            from .cluster.subtrees import reduce_on_cluster  # distributed is optional, and slow to import

            with suppress(BoundToProcess):
                reduce_on_cluster(client, tree, task, deliver, on_worker, label, task_bytes, partial_bytes)

        def run(number: int) -> None:
            total, rows = task(number)()
            deliver(number, rows)
            tree.add(number, total)

        thread_map(run, tree.missing(), label=label, task_bytes=task_bytes)
    return tree.root()
