"""Submits the merge tree of a reduction to dask.distributed, which queues, places, steals, retries and spills.

Each dask task is a whole subtree of the merge tree, so the result has the same bits however the tree is cut.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from math import ceil
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker

from ..merge_tree import MergeTree, Node
from ..progress import Progress, log
from .broadcast import Broadcast
from .worker import SharedObjects, merge_outcomes, reduce_subtree

MOST_LEAVES = 16  # in one dask task
TASKS_AHEAD = 3  # for each thread, submitted and not yet fetched: this bounds the memory of driver and workers
LARGE_PARTIAL = 2**22  # bytes, from which workers merge the subtrees among themselves
MOST_LARGE_RESULTS = 32  # that the driver fetches in one pass
MOST_PATHS_CHECKED = 32
REMIND_EVERY = 60.0  # seconds

_cached_on: WeakKeyDictionary[object, dict[int, str]] = WeakKeyDictionary()  # for each cache, the worker of each leaf


def cut_into_subtrees(tree: MergeTree[Any], n_threads: Callable[[], int]) -> Iterator[Node]:
    """Cover the missing leaves with subtrees, which shrink towards the end so that all threads finish together."""
    missing = set(tree.missing())
    for first in sorted(missing):
        if first in missing:
            node, largest = (0, first), min(len(missing) // n_threads(), MOST_LEAVES)
            while node[1] % 2 == 0 and 2 << node[0] <= largest:
                if not missing.issuperset(tree.leaves(parent := (node[0] + 1, node[1] // 2))):
                    break
                node = parent
            missing.difference_update(tree.leaves(node))
            yield node


def fetch_level(n_leaves: int, partial_bytes: float) -> int:
    """Return the level of the tree up to which workers merge. The driver merges the rest, and can checkpoint it."""
    return (ceil(n_leaves / MOST_LARGE_RESULTS) - 1).bit_length() if partial_bytes >= LARGE_PARTIAL else 0


def reduce_on_cluster(
    client: Client,
    tree: MergeTree[Any],
    task: Callable[[int], Callable[[], object]],
    deliver: Callable[[int, Any], None],
    on_worker: Callable[[int], Callable[[Any], object]] | None,
    label: str,
    task_bytes: float,
    partial_bytes: float,
) -> None:
    """Run the tasks that `tree` lacks, and add them to it. Raises `BoundToProcess`, before any work, if it cannot."""
    broadcast = Broadcast((tree.merge, task(0)), (tree.merge, task(tree.n_leaves - 1)))
    subtree_bytes = task_bytes + partial_bytes * (MOST_LEAVES - 1).bit_length()  # a partial may wait at each level
    shared = client.submit(
        SharedObjects, broadcast.pickled, broadcast.paths()[:MOST_PATHS_CHECKED], subtree_bytes, pure=False
    )
    last_worker = {} if broadcast.cache is None else _cached_on.setdefault(broadcast.cache, {})
    name, level, threads = f"subtree-{uuid4().hex}", fetch_level(tree.n_leaves, partial_bytes), client.nthreads()

    def n_threads() -> int:
        return max(sum(threads.values()), getattr(client.cluster, "planned_threads", 1))

    def submit(leaves: range) -> Future:
        pickled = broadcast.dumps((tree.merge, [(task(leaf), on_worker and on_worker(leaf)) for leaf in leaves]))
        key, worker = (name, leaves.start), last_worker.get(leaves.start)
        hint = {"workers": [worker], "allow_other_workers": True} if worker in threads else {}
        # dask queues a data producer for the next free thread. Others go to the worker that holds `shared`.
        graph = {key: Task(key, reduce_subtree, leaves, pickled, shared, _data_producer=True)}
        return client.get(graph, key, sync=False, priority=-leaves.start, **hint)

    def futures_to_fetch() -> Iterator[tuple[Future, Node]]:
        merge = partial(client.submit, merge_outcomes, tree.merge, pure=False, priority=1)
        futures = MergeTree(tree.n_leaves, merge)
        for node in cut_into_subtrees(tree, n_threads):
            futures.add(node[1], submit(tree.leaves(node)), node[0])
            for high in [each for each in futures.waiting if each[0] >= level]:
                yield futures.waiting.pop(high), high
        while futures.waiting:  # their siblings came from a checkpoint
            node, future = futures.waiting.popitem()
            yield future, node

    unsubmitted, pending, finished = futures_to_fetch(), dict[Future, Node](), SimpleQueue[Future]()
    try:
        with closing(Progress(label, len(tree.missing()))) as progress:
            while True:
                window = max(TASKS_AHEAD * n_threads() // max(2**level // MOST_LEAVES, 1), 2)
                for future, node in islice(unsubmitted, max(window - len(pending), 0)):
                    pending[future] = node
                    future.add_done_callback(finished.put)
                if not pending:
                    return
                future = _next_finished(client, finished)
                outcome, node = future.result(), pending.pop(future)
                future.release()
                for leaf, rows in outcome.rows.items():
                    deliver(leaf, rows)
                tree.add(node[1], outcome.total, node[0])
                progress.advance(len(outcome.rows))
                last_worker |= outcome.workers
                threads = client.nthreads()
    except KilledWorker as error:
        raise ChildProcessError(
            f"{label or 'A pass'} stopped, because one worker after another died on the same rows. Look for the cause "
            "in the workers' logs: usually they need more memory, or a longer wall time."
        ) from error
    finally:
        for future in (*pending, shared):  # cancels the tasks that have not started
            future.release()


def _next_finished(client: Client, finished: SimpleQueue[Future]) -> Future:
    while True:
        try:
            return finished.get(timeout=REMIND_EVERY)
        except Empty:
            if not client.nthreads():
                log.info(f"Waiting for a worker to join {client.scheduler.address}")
