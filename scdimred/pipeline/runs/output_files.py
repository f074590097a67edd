"""Writing the files of a finished run: the result, the report, the tables, and whatever its steps returned."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path

import pandas as pd
from anndata import AnnData

from ...adapter.records.summaries import Symbols
from ...adapter.steps.declaration import entries_in, remove, usual_results
from ...adapter.steps.rollback import shallow_copy
from ...engine import budget
from ...files.results import write_result
from ...files.writing import write
from ...io.delimited import write_csv
from ...io.discover.folders import METRICS, RESULT
from ...report.page import write_report
from ...report.run_metrics import Metrics, StepRecord
from ...report.tables import for_readers, write_tables
from ..resume.state import State
from .run_record import json_safe, measured, noting


def write_outputs(state: State, metrics: Metrics, folder: Path, with_result: bool, with_report: bool = True) -> Metrics:
    """Fill the empty `folder`, and return `metrics` as they were saved."""
    symbols = Symbols(state.adata) if state.returned else {}
    returned = {name: _save_returned(value, folder, name, symbols) for name, value in state.returned.items()}
    metrics = json_safe(metrics | {"returned": returned})
    state.adata.uns["scdimred"] = {**state.adata.uns.get("scdimred", {}), "run": json.dumps(metrics)}
    saving: StepRecord = {}  # the fingerprint and the report may read the input
    if with_result:
        budget.give_back()
        with measured(saving), noting(list(state.notices), list(state.warnings)):  # so that none is printed again
            write_result(state.adata, folder / RESULT)
            if with_report:
                budget.give_back(collect=False)
                write_tables(own := _own_results(state, metrics), metrics, folder)
                budget.give_back(collect=False)
                write_report(own, metrics, folder)
    records = [*state.records, saving]
    metrics["peak_memory"] = max(metrics["peak_memory"], saving.get("peak_memory", 0))
    metrics["passes"] = round(sum(each.get("passes", 0) for each in records), 3)
    metrics["bytes_read"] = sum(each.get("bytes_read", 0) for each in records)
    metrics["files"] = sorted(each.name for each in folder.iterdir() if not each.name.startswith("."))
    (folder / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def _own_results(state: State, metrics: Metrics) -> AnnData:
    """Return the result without the embeddings, markers and the like that came with the input."""
    own = shallow_copy(state.adata)
    found = entries_in(own, [key for keys in usual_results().values() for key in keys])
    ours = {*state.made, *(f"obs/{column}" for column in (metrics["labels"], metrics["batch"]))}
    remove(own, [key for key in found if f"{key.part}/{key.name}" not in ours])
    return own


def _save_returned(value: object, folder: Path, name: str, symbols: Mapping[str, str]) -> object:
    """Save each AnnData and table in what a step returned. Return the value with file names in their places."""
    if isinstance(value, AnnData):
        write(value, folder / f"{name}.h5ad")
        return f"{name}.h5ad"
    if isinstance(value, pd.DataFrame | pd.Series):
        table = for_readers(pd.DataFrame(value), symbols)
        write_csv(table, folder / f"{name}.csv", index=not isinstance(value.index, pd.RangeIndex))
        return f"{name}.csv"
    if is_dataclass(value):
        properties = [key for key, each in vars(type(value)).items() if isinstance(each, property)]
        value = {key: getattr(value, key) for key in [*(each.name for each in fields(value)), *properties]}
    if isinstance(value, Mapping):
        return {key: _save_returned(each, folder, f"{name}_{key}", symbols) for key, each in value.items()}
    return value
