"""Measure the default run on worker processes, and print the scaling that its driver's share and its traffic imply.

The second table is a model, not a measurement. It cuts each pass as the product does, and takes the slower of the
workers and the driver. It assumes storage that keeps up, links as fast as TLS on loopback, and no time in a queue.
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil

import scdimred as sd
from scdimred.engine.cluster import subtrees
from scdimred.engine.cluster.client import active_client
from scdimred.engine.merge_tree import MergeTree
from scdimred.engine.reduce import tree_reduce
from scdimred.graph import layout
from scdimred.matrix.source import PARTITION_ROWS
from scdimred.partitions.adjacency import partition_bounds
from scdimred.pipeline.config.compute import Compute
from scdimred.pipeline.runs import execution, runner

WORKERS = (16, 32, 64, 128, 256)
COMPUTE = {"cluster": "local", "workers": 2, "memory": "6GB"}


def meters() -> pd.Series:
    """CPU seconds of the driver and of the workers, and the bytes sent among them and written by them, so far."""
    workers = psutil.Process().children(recursive=True)
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    written = sum(each.io_counters().write_chars for each in [psutil.Process(), *workers])
    work = sum(sum(each.cpu_times()[:2]) for each in workers)
    return pd.Series({"driver": time.process_time(), "workers": work, "sent": sent, "written": written})


def measure(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make the default run. Return the meters of each step, and of each pass that went to the workers."""
    readings, passes = [("start", meters())], []
    reduce_on_cluster, take_step, write_outputs = subtrees.reduce_on_cluster, execution.take_step, runner.write_outputs

    def metered_pass(client: Any, tree: MergeTree[Any], task: Callable[[int], Any], *arguments: Any) -> None:
        is_epoch = getattr(task(0).args[0], "func", None) is layout._move
        before = None if is_epoch else meters()  # measuring would cost as much as an epoch; they get the step's rest
        reduce_on_cluster(client, tree, task, *arguments)
        passes.append({"step": readings[-1][0], "leaves": tree.n_leaves, **({} if is_epoch else meters() - before)})

    def metered_step(step: Any, state: Any) -> None:
        readings.append((step.name, meters()))
        take_step(step, state)

    def metered_outputs(*arguments: Any) -> Any:
        readings.append(("outputs", meters()))
        metrics = write_outputs(*arguments)
        readings.append(("end", meters()))
        return metrics

    with (
        patch.object(subtrees, "reduce_on_cluster", metered_pass),
        patch.object(execution, "take_step", metered_step),
        patch.object(runner, "write_outputs", metered_outputs),
        patch.object(layout, "FEWEST_CLUSTER_NODES", 0),  # the smaller input must take the larger one's route
        tempfile.TemporaryDirectory() as folder,
    ):
        sd.run({"input": data, "output": Path(folder, "out"), "compute": COMPUTE})
    steps = pd.DataFrame([each for _, each in readings]).diff()[1:]
    return steps.groupby(np.array([name for name, _ in readings[:-1]]), sort=False).sum(), pd.DataFrame(passes)


def measure_link() -> tuple[float, float, float]:
    """The seconds that a subtree costs the driver, those of a pass without work, and the bytes a second it receives."""

    def idle(n_leaves: int) -> None:
        tree_reduce(n_leaves, lambda _: partial(tuple, (0, ())), max, lambda *_: None, label="", task_bytes=0)

    start = time.process_time()
    idle(200 * subtrees.MOST_LEAVES)
    per_subtree, start = (time.process_time() - start) / 200, time.perf_counter()
    for _ in range(20):
        idle(2)
    latency = (time.perf_counter() - start) / 20
    (payload := active_client().submit(os.urandom, 2**27)).result()
    start = time.perf_counter()
    return per_subtree, latency, len(payload.result()) / (time.perf_counter() - start)


def n_subtrees(n_leaves: int, workers: int) -> int:
    return len(list(subtrees.cut_into_subtrees(MergeTree(n_leaves, max), lambda: workers)))


def serial_seconds(steps: pd.DataFrame, passes: pd.DataFrame, per_subtree: float) -> pd.Series:
    """The driver's time in each step, outside the passes."""
    inside = passes["driver"].fillna(per_subtree * (passes["leaves"] + 1)).groupby(passes["step"]).sum()
    return steps["driver"].sub(inside, fill_value=0).clip(lower=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="of distinct cells; the more the better")
    parser.add_argument(
        "smaller", type=Path, help="of over 65,536 cells, to tell the driver's fixed costs from the rest"
    )
    parser.add_argument("--cells", type=float, default=63.5e6, help="the size to model")
    parser.add_argument("--search-growth", type=float, default=1.0, help="a cell's search at that size, over this one")
    options = parser.parse_args()
    n_cells, n_fewer = (sd.read(each).n_obs for each in (options.data, options.smaller))
    logging.getLogger("scdimred").setLevel(logging.ERROR)
    smaller, (steps, passes) = measure(options.smaller), measure(options.data)
    with tempfile.TemporaryDirectory() as folder, Compute(**COMPUTE).apply(Path(folder)):
        active_client().wait_for_workers(2)
        per_subtree, latency, rate = measure_link()

    table = steps.assign(sent=steps["sent"] / n_cells, written=steps["written"] / n_cells)
    table.loc["all"] = table.sum()
    print(f"{n_cells:,} cells: CPU seconds, and bytes a cell.\n{table.round(1).to_string()}")
    print(f"The driver does {table['driver']['all'] / table.loc['all', ['driver', 'workers']].sum():.1%} of the work.")
    print(f"A subtree: {1e3 * per_subtree:.1f} ms, a pass {1e3 * latency:.0f} ms. Link: {rate / 1e6:.0f} MB/s.")

    growth, serial = options.cells / n_cells, serial_seconds(steps, passes, per_subtree)
    per_cell = serial.sub(serial_seconds(*smaller, per_subtree), fill_value=0).clip(lower=0) / (n_cells - n_fewer)
    serial += per_cell * (options.cells - n_cells)
    epochs, measured = passes["workers"].isna(), passes.groupby("step")["workers"].sum()
    passes.loc[epochs, ["workers", "sent"]] = (steps["workers"]["umap"] - measured["umap"]) / epochs.sum(), 0
    work = passes["workers"] * growth * np.where(passes["step"] == "neighbors", options.search_growth, 1)
    of_matrix = passes["leaves"] >= n_cells / PARTITION_ROWS / 2
    leaves = np.where(of_matrix, ceil(options.cells / PARTITION_ROWS), len(partition_bounds(int(options.cells))) - 1)
    leaves = np.minimum(leaves, np.ceil(passes["leaves"] * growth)).astype(int)
    modelled = {1: work.groupby(passes["step"]).sum().add(serial, fill_value=0)}
    for workers in WORKERS:
        tasks = np.where(epochs, workers, leaves)
        submitted = np.array([n_subtrees(count, workers) for count in tasks.tolist()])
        # What a pass sends grows with the cells, or with its subtrees: this takes the larger.
        sent = passes["sent"] * np.maximum(growth, submitted / [n_subtrees(each, 2) for each in passes["leaves"]])
        slower = np.maximum(work * np.ceil(tasks / workers) / tasks, submitted * per_subtree + sent / rate)
        modelled[workers] = (slower + latency).groupby(passes["step"]).sum().add(serial, fill_value=0)
    table = pd.DataFrame(modelled).reindex(steps.index)
    table.loc["all"] = table.sum()
    print(f"\nModelled seconds for {options.cells:,.0f} cells, by workers:\n{table.round(0).to_string()}")


if __name__ == "__main__":
    main()
