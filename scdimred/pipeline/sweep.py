"""Sweeps: many runs that differ in their input or parameters. A step that several share is computed once."""

import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from ..engine.progress import progress_log
from ..errors import InputError
from ..io.delimited import write_csv
from ..io.discover.folders import RUNS, SCORES_TABLE
from .config.model import Config
from .config.requirements import check_order
from .resolutions import sharing_leiden
from .resume.fingerprints import Stamps, digest
from .runs.execution import Executor
from .runs.runner import Run, complete, executing, prepare
from .runs.scores import SCORES, cross_validations

MAX_NAME_LENGTH = 120


def run_names(config: Config) -> list[str]:
    """Return folder names that show each run's values, and stay the same when the sweep gains more."""

    def label(key: str, value: object) -> str:
        text = Path(value).name if key.lower() == "input" and isinstance(value, str | Path) else value
        return re.sub(r"[^\w.=+-]+", "_", f"{key.rpartition('.')[2]}={text}", flags=re.ASCII)

    names = [",".join(label(*each) for each in values.items())[:MAX_NAME_LENGTH] for values, _ in config.sweep]
    counts = Counter(name.lower() for name in names)
    return [
        name if counts[name.lower()] == 1 else f"{name},{digest(values)[:8]}"
        for name, (values, _) in zip(names, config.sweep, strict=True)
    ]


def branch_points(runs: Iterable[Run]) -> set[str]:
    """Return the fingerprints of the states from which runs continue differently."""
    successors = defaultdict(set)
    for run in runs:
        for key, following in zip(run.keys, [*run.keys[1:], str(run.folder)], strict=True):
            successors[key].add(following)
    return {key for key, following in successors.items() if len(following) > 1}


def prepare_all(config: Config) -> tuple[dict[str, Run], dict[str, str]]:
    """Return the runs that can start, and the errors of those that cannot, both by name."""
    of_inputs = all(key.lower() == "input" for key in config.sweep[0][0])
    with_result = of_inputs if config.keep_results is None else config.keep_results
    runs, errors, stamps = {}, {}, dict[str, Stamps]()
    for name, (_, each) in zip(run_names(config), config.sweep, strict=True):
        check_order(each)
        if any(step.name == "write" for step in each.steps):
            raise InputError("The runs of a sweep would all `write` to one path. Use keep_results: true instead.")
        source = digest(each.input, each.reading)
        try:
            runs[name] = prepare(each, config.output / RUNS / name, with_result, stamps.get(source))
            stamps[source] = runs[name].inputs
        except InputError as error:
            errors[name] = str(error)
    if not runs:
        raise InputError(next(iter(errors.values())))
    return runs, errors


def run_sweep(config: Config) -> pd.DataFrame:
    """Return a row for each clustering of each run. A failed run has a row with its `error`, and stops no other."""
    runs, errors = prepare_all(config)
    runs = sharing_leiden(runs)
    rows: dict[str, list[dict[str, Any]]] = {name: [{"error": error}] for name, error in errors.items()}
    with executing(config, runs.values(), branch_points(runs.values())) as executor:
        for number, name in enumerate(sorted(runs, key=lambda name: runs[name].keys), 1):  # by shared steps
            progress_log.info(f"Run {number} of {len(runs)}: {name}")
            rows[name] = _rows_of(executor, runs[name])
        named = zip(run_names(config), config.sweep, strict=True)
        table = pd.DataFrame([{"run": name} | values | row for name, (values, _) in named for row in rows[name]])
        table["error"] = table.pop("error").fillna("") if "error" in table else ""
        table = table.astype({name: "Int64" for name in ("n_cells", "n_genes", "n_clusters") if name in table})
        with executor.folder.publishing(config.output) as staging:
            old, new = config.output / SCORES_TABLE, staging / SCORES_TABLE
            write_csv(table, new, index=False)
            if old.exists() and old.read_bytes() == new.read_bytes():
                new.unlink()
    return table


def _rows_of(executor: Executor, run: Run) -> list[dict[str, Any]]:
    try:
        metrics, _ = complete(run, executor)
    except Exception as error:
        progress_log.error(f"It failed: {error if isinstance(error, InputError) else traceback.format_exc()}")
        return [{"error": str(error) or type(error).__name__}]
    of_run: dict[str, Any] = {"n_cells": metrics["n_cells"], "n_genes": metrics["n_genes"]}
    if "score" in (panel := metrics["panel"]):
        of_run[f"panel_{panel['scoring']}"] = panel["score"]
    of_run |= {f"{name}_{each.get('scoring', 'score')}": each["mean"] for name, each in cross_validations(metrics)}
    return [
        of_run | {"clustering": key} | {name: found[name] for name in ("n_clusters", *SCORES) if name in found}
        for key, found in metrics["clusterings"].items()
        if "level_of" not in found
    ] or [of_run]


def sweep_summary(table: pd.DataFrame) -> str:
    failed = table["error"] != ""
    shown = table[~failed].drop(columns=["run", "error"]).rename(columns=SCORES)
    lines = [shown.to_string(index=False, max_rows=60, float_format="{:.4f}".format)] if len(shown) else []
    return "\n".join(lines + [f"{row.run} failed: {row.error}" for row in table[failed].itertuples()])
