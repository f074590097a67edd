"""Tasks over partitions, on threads or on a cluster whose workers share the scratch folder.

Workers read and write large arrays in scratch, so only small results pass through the driver. A task that holds an
array in this process's memory runs on a thread. A task may run twice, so it never writes to what it reads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..engine.cluster.client import active_client
from ..engine.merge_tree import Partial
from ..engine.progress import log
from ..engine.reduce import tree_reduce
from ..engine.scratch import scratch_folder
from ..engine.settings import settings
from ..engine.threads import thread_map
from ..errors import option

Item = TypeVar("Item")
Result = TypeVar("Result")

_sees_scratch: WeakKeyDictionary[object, dict[Path, bool]] = WeakKeyDictionary()  # by client and folder


def cluster_threads() -> int:
    """Return the threads of the active cluster, or 0 if there is none or its workers cannot see the scratch folder."""
    if (client := active_client()) is None:
        return 0
    known = _sees_scratch.setdefault(client, {})
    if settings.scratch not in known:
        probe = scratch_folder(0, owner := np.empty(0))
        known[settings.scratch] = all(client.run(probe.exists, on_error="ignore").values())
        del owner
        if not known[settings.scratch]:
            log.info(
                f"The workers cannot see {settings.scratch}, so the steps after the PCA run on this machine. To use "
                f"the cluster, point {option('scratch')} at storage that every node mounts."
            )
    planned = getattr(client.cluster, "planned_threads", 1)
    return max(sum(client.nthreads().values()), planned) if known[settings.scratch] else 0


def task_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, label: str = "", task_bytes: float = 0
) -> list[Result]:
    """Return `[function(item) for item in items]`. `function` may travel to a cluster, as a `functools.partial`."""
    if len(items) == 1:  # outside a task, so that it gets the threads
        return [function(items[0])]
    if active_client() is None:
        return thread_map(function, items, label=label, task_bytes=task_bytes)
    results: dict[int, Result] = {}
    for_each(function, items, results.__setitem__, label=label, task_bytes=task_bytes, resumable=False)
    return [results[number] for number in range(len(items))]


def for_each(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    deliver: Callable[[int, Result], None],
    *,
    label: str,
    task_bytes: float,
    resumable: bool,
) -> None:
    """Pass each result to `deliver` with its number. A run saves the results of `resumable` tasks in checkpoints."""

    def task(number: int) -> Callable[[], tuple[None, Result]]:
        return partial(_as_rows, function, items[number])

    tree_reduce(len(items), task, _nothing, deliver, label=label, task_bytes=task_bytes, resumable=resumable)


def task_reduce(
    function: Callable[[Item], Partial],
    items: Sequence[Item],
    merge: Callable[[Partial, Partial], Partial],
    *,
    label: str = "",
    task_bytes: float = 0,
) -> Partial:
    """Merge the results of `function` on each item, along the fixed tree."""
    if len(items) == 1:
        return function(items[0])

    def task(number: int) -> Callable[[], tuple[Partial, None]]:
        return partial(_as_partial, function, items[number])

    return tree_reduce(len(items), task, merge, _nothing, label=label, task_bytes=task_bytes, resumable=False)


def _as_rows(function: Callable[[Item], Result], item: Item) -> tuple[None, Result]:
    return None, function(item)


def _as_partial(function: Callable[[Item], Partial], item: Item) -> tuple[Partial, None]:
    return function(item), None


def _nothing(left: Any, right: Any) -> None:
    """Merge or deliver for tasks that have nothing of that kind."""
