"""Measure the serial share and the bytes per task of "file to 50 PCs", and print the scaling that they imply.

The table is a model, not a measurement. It cuts each pass as the product does, and takes the slower of the
workers and the driver. It assumes storage that keeps up, links as fast as TLS on loopback, and no time in a queue.
"""

import argparse
import heapq
import os
import pickle
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cases._recipes import scdimred_pcs

import scdimred as sd
from scdimred.engine import budget, reduce
from scdimred.engine.cluster.broadcast import Broadcast
from scdimred.engine.cluster.client import active_client
from scdimred.engine.cluster.subtrees import MOST_LEAVES, cut_into_subtrees, fetch_level
from scdimred.engine.merge_tree import MergeTree
from scdimred.engine.scratch import IN_MEMORY_SHARE
from scdimred.matrix import scan
from scdimred.matrix.source import PARTITION_ROWS
from scdimred.pipeline.config.compute import Compute

WORKERS = (1, 16, 32, 64, 128, 256)


def measure_run(source: Any) -> tuple[float, list[tuple[str, Counter[str]]]]:
    """On one thread: the seconds outside the passes, and the seconds and bytes of each pass."""
    passes = []

    def timed_reduce(n_tasks: int, task: Any, merge: Any, deliver: Any, *, label: str, **options: Any) -> Any:
        if label == "Loading":  # a sample of fixed size, which counts as serial
            return reduce.tree_reduce(n_tasks, task, merge, deliver, label=label, **options)
        found, entered = Counter[str](tasks=n_tasks), time.perf_counter()

        def clocked(name: str, function: Any, *arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            found[name] += time.perf_counter() - start
            return result

        def run(number: int) -> Any:
            own = clocked("driver", task, number)
            found["sent"] += len(clocked("driver", broadcast.dumps, own))
            total, rows = clocked("work", own)
            found["partial"] = found["partial"] or len(pickle.dumps(total, 5))
            found["rows"] += sum(array.nbytes for array in rows)
            return total, rows

        broadcast = Broadcast(task(0), task(n_tasks - 1))
        merging, delivering = partial(clocked, "merge", merge), partial(clocked, "driver", deliver)
        result = reduce.tree_reduce(
            n_tasks, lambda number: partial(run, number), merging, delivering, label="", **options
        )
        found.update(common=len(broadcast.pickled), declared=options["partial_bytes"])
        found["wall"] = time.perf_counter() - entered
        passes.append((label, found))
        return result

    scan.tree_reduce, start = timed_reduce, time.perf_counter()
    try:
        with sd.settings.override(workers=1):
            scdimred_pcs(source)
    finally:
        scan.tree_reduce = reduce.tree_reduce
    return time.perf_counter() - start - sum(found["wall"] for _, found in passes), passes


def measure_link() -> tuple[float, float]:
    """The seconds that a subtree costs the driver, and the bytes a second that reach it."""
    with tempfile.TemporaryDirectory() as folder, Compute(cluster="local", workers=1).apply(Path(folder)):
        active_client().wait_for_workers(1)
        start = time.process_time()
        reduce.tree_reduce(
            200 * MOST_LEAVES, lambda _: partial(tuple, (0, ())), max, lambda *_: None, label="", task_bytes=0
        )
        per_subtree = (time.process_time() - start) / 200
        (payload := active_client().submit(os.urandom, 2**27)).result()
        start = time.perf_counter()
        return per_subtree, len(payload.result()) / (time.perf_counter() - start)


def model_pass(
    found: Counter[str], growth: float, n_tasks: int, workers: int, per_subtree: float, rate: float
) -> float:
    """`growth` is the modelled cells over the measured ones."""
    work, merge = found["work"] * growth / n_tasks, found["merge"] / max(found["tasks"] - 1, 1)
    if workers == 1:  # a thread
        return n_tasks * (work + merge) + found["driver"] * growth
    tree, top = MergeTree(n_tasks, max), fetch_level(n_tasks, found["declared"])
    free, fetched, n_submitted = [found["common"] / rate] * workers, set(), 0
    passing_on = found["partial"] / rate + merge
    for level, index in cut_into_subtrees(tree, lambda: workers):
        merged_on_workers = level < top
        seconds = len(tree.leaves((level, index))) * (work + merge) + merged_on_workers * passing_on
        heapq.heapreplace(free, free[0] + seconds)  # dask gives it to the first free thread
        fetched.add((top, index >> top - level) if merged_on_workers else (level, index))
        n_submitted += 1 + merged_on_workers
    last_merges = passing_on * (1 + top)
    rows = found["rows"] if budget.fits(growth * found["rows"], IN_MEMORY_SHARE) else 0  # or else workers write them
    per_cell = growth * (found["driver"] + (found["sent"] + rows) / rate)
    return max(max(free) + last_merges, n_submitted * per_subtree + len(fetched) * passing_on + per_cell)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the larger the better: the serial part is fitted on it and its half")
    parser.add_argument("--cells", type=float, default=63.5e6, help="the size to model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", default="16GB", help="the driver's budget")
    options = parser.parse_args()
    sd.settings.memory = options.memory

    n_cells = sd.read(options.data).n_obs
    half = [measure_run(sd.read(options.data)[: n_cells // 2])[0] for _ in range(options.repeats + 1)]
    whole = [measure_run(sd.read(options.data)) for _ in range(options.repeats)]
    (serial, passes), (per_subtree, rate) = min(whole, key=lambda run: run[0]), measure_link()
    growth, n_tasks = options.cells / n_cells, int(np.ceil(options.cells / PARTITION_ROWS))
    modelled_serial = serial + max(2 * (serial - min(half)), 0) * (growth - 1)
    parallel = sum(found["work"] + found["merge"] for _, found in passes)
    on_driver = serial + sum(found["driver"] for _, found in passes)

    print(f"Measured on {n_cells:,} cells. Serial share: {on_driver / (on_driver + parallel):.1%} ({on_driver:.2f} s).")
    print(f"A subtree costs the driver {1e3 * per_subtree:.1f} ms, and it receives {rate / 1e6:.0f} MB/s.\n")
    print("| Pass | s a task | kB sent once a worker | kB sent a task | kB of rows a task | kB of partial a subtree |")
    print("| --- " * 6 + "|")
    for label, found in passes:
        sizes = found["common"], found["sent"] / found["tasks"], found["rows"] / found["tasks"], found["partial"]
        print(f"| {label} | {found['work'] / found['tasks']:.3f} |", *(f"{size / 1e3:,.0f} |" for size in sizes))
    print(f"\nModel for {options.cells:,.0f} cells, with {modelled_serial:.0f} s outside the passes:\n")
    print("| Workers | Modelled seconds | Speed-up | Efficiency |\n" + "| --- " * 4 + "|")
    seconds = {
        workers: modelled_serial
        + sum(model_pass(each, growth, n_tasks, workers, per_subtree, rate) for _, each in passes)
        for workers in WORKERS
    }
    for workers, each in seconds.items():
        print(f"| {workers} | {each:.0f} | {seconds[1] / each:.1f} | {seconds[1] / each / workers:.0%} |")


if __name__ == "__main__":
    main()
