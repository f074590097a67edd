"""Submits the merge tree of a reduction to dask.distributed, which queues, places, steals, retries and spills.

Each dask task is a whole subtree of the merge tree, so the result has the same bits however the tree is cut.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from math import ceil
from queue import Empty, SimpleQueue
from uuid import uuid4
from weakref import WeakKeyDictionary

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker

from ..merge_tree import MergeTree, Node, Partial
from ..progress import Progress, log
from ..read_meter import note_read
from ..saving.checkpoints import Rows
from .broadcast import Broadcast
from .worker import SharedObjects, merge_outcomes, reduce_subtree

MOST_LEAVES = 16  # in one dask task
THREADS_A_DRIVER_FEEDS = 32  # with tasks of one leaf; more threads need larger tasks
TASKS_AHEAD = 3  # for each thread, submitted and not yet fetched: this bounds the memory of driver and workers
LARGE_PARTIAL = 2**22  # bytes, from which workers merge the subtrees among themselves
MOST_LARGE_RESULTS = 32  # that the driver fetches in one pass
MOST_PATHS_CHECKED = 32
REMIND_EVERY = 60.0  # seconds

_cached_on: WeakKeyDictionary[object, dict[int, str]] = WeakKeyDictionary()  # for each cache, the worker of each leaf


def cut_into_subtrees(tree: MergeTree[Partial], n_threads: Callable[[], int]) -> Iterator[Node]:
    """Cover the missing leaves with subtrees, which shrink towards the end so that all threads finish together."""
    missing = set(tree.missing())
    for first in sorted(missing):
        if first in missing:
            threads = n_threads()
            smallest = min(threads // THREADS_A_DRIVER_FEEDS, tree.n_leaves // (2 * threads))
            level, largest = 0, min(max(len(missing) // threads, smallest), MOST_LEAVES)
            while (size := 2 << level) <= largest and first % size == 0:
                if not missing.issuperset(tree.leaves((level + 1, first // size))):
                    break
                level += 1
            missing.difference_update(tree.leaves((level, first >> level)))
            yield level, first >> level


def fetch_level(n_leaves: int, partial_bytes: float) -> int:
    """Return the level of the tree up to which workers merge. The driver merges the rest, and can checkpoint it."""
    return (ceil(n_leaves / MOST_LARGE_RESULTS) - 1).bit_length() if partial_bytes >= LARGE_PARTIAL else 0


def reduce_on_cluster(
    client: Client,
    tree: MergeTree[Partial],
    task: Callable[[int], Callable[[], tuple[Partial, Rows]]],
    deliver: Callable[[int, Rows], None],
    on_worker: Callable[[int], Callable[[Rows], Rows]] | None,
    label: str,
    task_bytes: float,
    partial_bytes: float,
) -> None:
    """Run the tasks that `tree` lacks, and add them to it. Raises `BoundToProcess` if they cannot be sent."""
    broadcast = Broadcast((tree.merge, task(0)), (tree.merge, task(tree.n_leaves - 1)))
    subtree_bytes = task_bytes + partial_bytes * (MOST_LEAVES - 1).bit_length()  # a partial may wait at each level
    shared = client.submit(
        SharedObjects, broadcast.pickled, broadcast.paths()[:MOST_PATHS_CHECKED], subtree_bytes, pure=False
    )
    last_worker = {} if broadcast.cache is None else _cached_on.setdefault(broadcast.cache, {})
    name, top = f"subtree-{uuid4().hex}", fetch_level(tree.n_leaves, partial_bytes)
    threads = client.nthreads()  # by the worker's address

    def n_threads() -> int:
        return max(sum(threads.values()), getattr(client.cluster, "planned_threads", 1))

    def submit(leaves: range) -> Future:
        pickled = broadcast.dumps((tree.merge, [(task(leaf), on_worker and on_worker(leaf)) for leaf in leaves]))
        key, worker = (name, leaves.start), last_worker.get(leaves.start)
        hint = {"workers": [worker], "allow_other_workers": True} if worker in threads else {}
        # dask queues a data producer for the next free thread. Others go to the worker that holds `shared`.
        graph = {key: Task(key, reduce_subtree, leaves, pickled, shared, _data_producer=True)}
        return client.get(graph, key, sync=False, priority=-leaves.start, **hint)

    submit_merge = partial(client.submit, merge_outcomes, tree.merge, pure=False, priority=1)
    futures = MergeTree(tree.n_leaves, submit_merge)
    unsubmitted = _submit_lazily(futures, cut_into_subtrees(tree, n_threads), submit, top)
    tasks_in_a_result = ceil(2**top / MOST_LEAVES)
    pending: dict[Future, Node] = {}
    finished: SimpleQueue[Future] = SimpleQueue()
    try:
        with closing(Progress(label, len(tree.missing()))) as progress:
            while True:
                window = max(TASKS_AHEAD * n_threads() // tasks_in_a_result, 2)
                for node, future in islice(unsubmitted, max(window - len(pending), 0)):
                    pending[future] = node
                    future.add_done_callback(finished.put)
                if not pending:
                    return
                future = _next_finished(client, finished)
                outcome, (level, index) = future.result(), pending.pop(future)
                future.release()
                for leaf, rows in outcome.rows.items():
                    deliver(leaf, rows)
                for reads in outcome.reads:
                    note_read(reads.passes, reads.n_bytes)
                tree.add(index, outcome.total, level)
                progress.advance(len(outcome.rows))
                last_worker |= outcome.workers
                if finished.empty():  # otherwise the driver is behind, and more workers would not help
                    threads = client.nthreads()
    except KilledWorker as error:
        raise ChildProcessError(
            f"{label or 'A pass'} stopped, because one worker after another died on the same rows. Look for the cause "
            "in the workers' logs: usually they need more memory, or a longer wall time."
        ) from error
    finally:
        for future in (*pending, *futures.waiting.values(), shared):  # cancels the tasks that have not started
            future.release()


def _submit_lazily(
    futures: MergeTree[Future], subtrees: Iterator[Node], submit: Callable[[range], Future], top: int
) -> Iterator[tuple[Node, Future]]:
    """Submit the subtrees, and their merges up to the level `top`. Yield each future that the driver must fetch."""
    for level, index in subtrees:
        futures.add(index, submit(futures.leaves((level, index))), level)
        for node in [node for node in futures.waiting if node[0] >= top]:
            yield node, futures.waiting.pop(node)
    while futures.waiting:  # their siblings came from a checkpoint
        yield futures.waiting.popitem()


def _next_finished(client: Client, finished: SimpleQueue[Future]) -> Future:
    while True:
        try:
            return finished.get(timeout=REMIND_EVERY)
        except Empty:
            if not client.nthreads():
                log.info(f"Waiting for a worker to join {client.scheduler.address}")
