"""Estimating the cost of a run: its steps are measured on two samples, and extrapolated as each declares."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numba.core.event import install_recorder

from ..adapter.memory import size_of
from ..adapter.steps.declaration import Size
from ..engine import budget
from ..engine.progress import format_duration
from ..engine.scratch import IN_MEMORY_SHARE
from ..engine.settings import settings
from ..errors import counted
from ..partitions.adjacency import needs_partitions
from .config.model import Config
from .config.requirements import check_budget, check_input
from .config.steps import Step, declared
from .rehearsal import THREADS, Measurement, rehearse
from .runs.execution import open_input, take_step
from .runs.runner import Run, prepare
from .sweep import prepare_all

SMALL, LARGE = 2**11, 20 * 2**10  # cells; the larger is past the sizes at which neighbours and UMAP change method
MATRIX_BYTES = 24  # per cell: its row number, size factor and totals
STORED_BYTES = 2.3  # per entry of a written matrix
WRITE_RATE = 3e8  # bytes of results per second
REPORT_SECONDS = 1.5
CHECKSUM_RATE = 4e9  # bytes of input per second; a result stores its input's checksum


@dataclass(frozen=True)
class Estimate:
    """The expected cost of one step on all the cells."""

    name: str
    passes: int = 0
    seconds: float = 0
    peak_memory: int = 0
    result_bytes: int = 0
    scratch_bytes: int = 0
    written_bytes: int = 0
    note: str = ""
    fails: bool = False


def plan(config: Config) -> dict[str, Any]:
    """Estimate a run with no checkpoint. A sweep measures its first run on each input, and counts shared steps once."""
    runs = list(prepare_all(config)[0].values()) if config.sweep else [prepare(config, config.output, True)]
    compute, startup = config.compute, time.process_time()
    given = {"memory": compute.memory, "scratch": compute.scratch}
    workers = compute.workers or settings.workers
    threads = (workers, workers) if compute.cluster == "threads" else (workers * compute.threads, settings.workers)
    rehearsed: dict[Any, tuple[int, list[Estimate]]] = {}
    work: dict[str, Estimate] = {}  # by fingerprint
    disk, seconds = 0, startup
    with settings.override(**{name: value for name, value in given.items() if value is not None}):
        for run in runs:
            if (alike := (run.keys[0], *(step.name for step in run.config.steps))) not in rehearsed:
                rehearsed[alike] = _estimates(run, *threads)
            estimates = rehearsed[alike][1]
            work |= zip(run.keys, estimates, strict=True)
            disk += estimates[-1].result_bytes * run.with_result
        memory_budget = settings.memory
    seconds += sum(each.seconds for each in work.values()) + disk / WRITE_RATE
    seconds += REPORT_SECONDS * sum(run.with_result for run in runs)
    hashed = {place for run in runs if run.with_result for place in run.inputs if Path(place).is_file()}
    seconds += sum(Path(place).stat().st_size for place in hashed) / CHECKSUM_RATE
    disk += max(each.result_bytes for each in work.values()) * config.checkpoints
    n_cells, estimates = next(iter(rehearsed.values()))
    warnings = [
        f"The step {each.name} fails on a sample of the cells, and may fail in the run."
        for each in work.values()
        if each.fails
    ]
    if (largest := max(work.values(), key=lambda each: each.peak_memory)).peak_memory > memory_budget:
        enough = budget.format_size(budget.enough_for(largest.peak_memory - budget.RUNTIME))
        warnings.append(f"The run may be refused at {largest.name}, which would pass the budget. Give it {enough}.")
    return {
        "n_cells": n_cells,
        "sample_cells": min(LARGE, n_cells),
        "runs": len(runs),
        "threads": threads[0],
        "memory_budget": memory_budget,
        "passes": sum(each.passes for each in work.values()),
        "seconds": round(seconds, 1),
        "peak_memory": max(each.peak_memory for each in work.values()),
        "output_disk": disk + sum(each.written_bytes for each in work.values()),
        "scratch_disk": max(each.scratch_bytes for each in work.values()),
        "warnings": warnings,
        "steps": [
            {key: getattr(each, key) for key in ("name", "passes", "seconds", "peak_memory", "note")}
            for each in estimates
        ],
    }


def _subsets_by_columns(step: Step, columns: Collection[str]) -> bool:
    conditions = step.arguments.get("obs") if step.name == "subset" and step.arguments.keys() <= {"obs", "by"} else None
    return bool(conditions and all(name in columns for name in conditions))


def _estimates(run: Run, pass_threads: int, threads: int) -> tuple[int, list[Estimate]]:
    """Return the number of cells, and the estimates for reading them and for each step."""
    state = open_input(run.config)
    check_input(run.config, adata := state.adata)
    check_budget(run.config.steps, adata)
    n_read, read = adata.n_obs, state.records[0]
    # Subsets by the input's own columns are applied to all cells, since a sample might lack the cells they ask for.
    exact = [step for step in run.config.steps if _subsets_by_columns(step, adata.obs.columns)]
    for step in exact:
        take_step(step, state)
    steps = [replace(step, adapt=lambda _: None) if step in exact else step for step in run.config.steps]
    rehearse_on = partial(rehearse, steps, adata, batch=run.config.batch)
    first = rehearse_on(SMALL)  # loads the libraries and kernels, which would otherwise count as work
    bases = [each.resident - size_of(adata.obs) for each in first]
    small = large = rehearse_on(SMALL)
    if adata.n_obs > SMALL:
        with install_recorder("numba:compile") as compiled:
            large = rehearse_on(LARGE)
        large = rehearse_on(LARGE) if compiled.buffer else large
    scaled = _extrapolate(small, large, adata.n_obs / max(large[0].cells_before, 1), bases, pass_threads, threads)
    estimates = [
        replace(each, note="") if step in exact else each for step, each in zip(run.config.steps, scaled, strict=True)
    ]
    return n_read, [Estimate("read", 0, read["seconds"], read["peak_memory"]), *estimates]


def _extrapolate(
    small: list[Measurement], large: list[Measurement], factor: float, bases: list[int], pass_threads: int, threads: int
) -> Iterator[Estimate]:
    """Scale up to `factor` times the large sample. `bases` is the process's memory at each step, without results."""
    held, node_share = 0.0, 1.0  # bytes of results before the step; the share of the cells that are in the graph
    for on_small, cost, base in zip(small, large, bases, strict=True):
        n_cells, note = round(cost.cells * factor), "skipped" if cost.arguments is None else ""
        width = max((width for width, _ in cost.embeddings.values()), default=cost.genes)
        model, arguments = declared(cost.name).cost, declared(cost.name).with_defaults(cost.arguments or {})
        if model.nodes and not note:
            n_nodes = model.nodes(n_cells, arguments)
            node_share = n_nodes / max(n_cells, 1)
            note = f"on a sketch of about {n_nodes:,} cells" if n_nodes < n_cells else ""
        arrays = [n_cells * width * itemsize for width, itemsize in cost.embeddings.values()]
        arrays.append(round(factor * node_share * cost.graph_bytes))
        in_scratch = _in_scratch(arrays, factor * (cost.column_bytes - cost.shelved_bytes))
        result = factor * cost.column_bytes + sum(arrays)
        held_after = result - in_scratch - factor * cost.shelved_bytes + MATRIX_BYTES * n_cells
        nodes, edges = round(n_cells * node_share), cost.edges * factor * node_share
        sizes = Size(n_cells, nodes, edges, width, cost.pca_genes, cost.entries_a_cell, threads, held, held_after, base)
        work = model.peak_bytes(sizes, arguments)
        buffers = cost.work_bytes * (max(threads / THREADS, 1) if cost.passes else 1)
        peak = max(min(base + max(work, max(held, held_after) + buffers), settings.memory), base + held_after)
        on_workers = cost.passes >= 0.5 or (model.growth and needs_partitions(nodes))
        seconds = _seconds(on_small, cost, factor, node_share, pass_threads if on_workers else threads)
        yield Estimate(
            name=cost.name,
            passes=round(cost.passes),
            seconds=round(seconds, 2),
            peak_memory=int(peak),
            result_bytes=int(result),
            scratch_bytes=int(
                in_scratch + factor * cost.copy_bytes + (0 if note else model.scratch_bytes(sizes, arguments))
            ),
            written_bytes=int(result + STORED_BYTES * cost.entries_a_cell * n_cells) if cost.name == "write" else 0,
            note=f"not estimated, as the sample fails it: {cost.error}" if cost.error else note,
            fails=bool(cost.error),
        )
        held = held_after


def _in_scratch(arrays: list[int], annotation_bytes: float) -> int:
    """Return the bytes of the results that a run would put in scratch, if it made them in this order."""
    kept = 0
    for n_bytes in arrays:
        with budget.holding({"results": annotation_bytes + kept}):
            kept += n_bytes * budget.keeps(n_bytes, IN_MEMORY_SHARE)
    return sum(arrays) - kept


def _seconds(small: Measurement, large: Measurement, factor: float, node_share: float, threads: int) -> float:
    """Extrapolate time by the step's declared power of the graph's size, or else linearly through both samples."""
    serial, parallel = large.serial, large.parallel / threads
    if (model := declared(large.name).cost).growth:
        on_graph = (factor * node_share) ** model.growth
        return (serial + parallel) * max(on_graph, factor if model.nodes or large.passes else 0)
    more = large.cells_before - small.cells_before
    per_cell = max(serial + parallel - small.serial - small.parallel / threads, 0) / more if more > 0 else 0
    return serial + parallel + per_cell * large.cells_before * (factor - 1)


def plan_summary(planned: dict[str, Any]) -> str:
    size = budget.format_size
    total: dict[str, Any] = {"name": "in all" if planned["runs"] == 1 else f"all {planned['runs']} runs", "note": ""}
    rows = [
        f"{each['name']:<24}{each['passes']:>7}{format_duration(each['seconds']):>11}{size(each['peak_memory']):>13}"
        f"  {each['note']}".rstrip()
        for each in [*planned["steps"], planned | total]
    ]
    return "\n".join(
        [
            f"{planned['n_cells']:,} cells on {counted(planned['threads'], 'thread')}, with a budget of "
            f"{size(planned['memory_budget'])}. Estimated from {planned['sample_cells']:,} cells on this machine.",
            f"{'step':<24}{'passes':>7}{'time':>11}{'peak memory':>13}",
            *rows,
            f"Disk: {size(planned['output_disk'])} of output, and {size(planned['scratch_disk'])} of scratch.",
            *(f"Warning: {warning}" for warning in planned["warnings"]),
        ]
    )
