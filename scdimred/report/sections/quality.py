"""The quality of the cells: the filters, what they dropped, and the measures by sample and by cluster."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...adapter.subsetting import EMPTY_DROPLETS
from ...drawing.colors import FIRST
from ...engine.threads import spans
from ...qc.measures import CHUNK_CELLS, DOUBLET_SCORE, MEASURES, MITOCHONDRIAL, N_BINS, Measure
from ..encoding import Chart, numbers, series
from ..finished_run import MOST_GROUPS, FinishedRun, Grouping

KEPT, DROPPED, EMPTY = FIRST[0], FIRST[2], "#a3aab5"
FEW_KEPT = 0.5  # of a sample's cells
MOST_BARS = 60
MOST_LIMITS = 12  # drawn on one histogram
MOST_RANK_CHARTS = 12
SUMMARISED_CELLS, FEWEST_SUMMARISED = 100_000, 1000  # of all the groups together, and of one
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
FILTER_NAMES = {column: measure.name for measure in MEASURES for column in measure.columns}
FILTER_NAMES |= {"n_cells": "cells that express them", "predicted_doublet": "doublets"}


@dataclass(frozen=True)
class QualityByGroup:
    """The `QUANTILES` of each measure in each group, as groups × quantiles."""

    grouping: Grouping
    quantiles: dict[Measure, np.ndarray]
    doublet_shares: np.ndarray | None  # of the cells that were called doublets and kept
    most_cells: int | None  # that stand for a group, if some group has more

    def medians(self, measure: Measure) -> np.ndarray | None:
        return self.quantiles[measure][:, 2] if measure in self.quantiles else None

    def boxes(self) -> list[list[tuple[float, list[int]] | None]]:
        """Return, by group and measure, the median and the quantiles as percentages of an axis that groups share."""
        columns = []
        for measure, values in self.quantiles.items():
            places = np.log1p(values.clip(0)) if measure.log else values
            known = np.isfinite(values).all(axis=1)
            low = places[known].min(initial=np.inf) if measure.log else 0
            places = 100 * (places - low) / (places[known].max(initial=0) - low or 1)
            rows = zip(values[:, 2], np.nan_to_num(places).round().astype(int).tolist(), known, strict=True)
            columns.append([(median, box) if is_known else None for median, box, is_known in rows])
        return [[column[group] for column in columns] for group in range(self.grouping.count)]


@dataclass(frozen=True)
class Quality:
    filters: list[dict[str, Any]]
    histograms: list[Chart]
    ranks: list[Chart]
    n_unfiltered: int
    samples: list[dict[str, Any]]  # what became of each sample's cells; empty if there are no samples
    n_samples: int
    by_sample: QualityByGroup | None
    by_donor: QualityByGroup | None
    by_cluster: QualityByGroup | None

    @property
    def reasons(self) -> list[str]:
        """The reasons for dropping a cell that were counted by sample."""
        return [key for key in ("damaged", "doublets") if any(row[key] is not None for row in self.samples)]

    def dropped_by(self, column: str) -> int:
        return sum(each["dropped"] for each in self.filters if each["column"] == column)


def _by_group(run: FinishedRun, grouping: Grouping | None) -> QualityByGroup | None:
    obs = run.adata.obs
    columns = {measure: column for measure in MEASURES if (column := measure.column_in(obs))}
    if grouping is None or not grouping.count or not columns:
        return None
    most = max(SUMMARISED_CELLS // grouping.count, FEWEST_SUMMARISED) if len(obs) > SUMMARISED_CELLS else len(obs)
    chances, rng = np.append(most / grouping.cells, 0), np.random.default_rng(0)
    pieces = ((rows.start, chances[grouping.codes[rows]]) for rows in spans(len(obs), CHUNK_CELLS))
    cells = np.concatenate([start + np.flatnonzero(rng.random(len(own)) < own) for start, own in pieces])

    def grouped(column: str) -> Any:
        return pd.Series(np.asarray(obs[column].array[cells], float)).groupby(grouping.codes[cells])

    quantiles = {
        measure: grouped(column).quantile(QUANTILES).to_numpy().reshape(grouping.count, -1)
        for measure, column in columns.items()
    }
    doublets = grouped("predicted_doublet").mean().to_numpy() if "predicted_doublet" in obs else None
    return QualityByGroup(grouping, quantiles, doublets, most if grouping.cells.max() > most else None)


def _span(limits: pd.Series) -> str:
    low, high = (f"{limit:,.{6 if abs(limit) >= 1000 else 3}g}" for limit in (limits.min(), limits.max()))
    return low if low == high else f"{low} to {high}, by sample"


def _sample_table(run: FinishedRun, key: str) -> pd.DataFrame:
    return run.record(key).get("samples", pd.DataFrame(columns=["sample"]))


def _own_limits(run: FinishedRun, measure: Measure) -> pd.Series:
    """Return the limits on this measure that the search for damaged cells or for doublets set for each sample."""
    limits = []
    if measure is MITOCHONDRIAL:
        limits = _sample_table(run, "filter_damaged").get("pct_mt_limit", [])
    elif measure is DOUBLET_SCORE and (scrublet := run.record("scrublet")):
        limits = [each["threshold"] for each in scrublet.get("batches", {"": scrublet}).values()]
    elif measure is DOUBLET_SCORE:
        limits = _sample_table(run, "doublets").get("threshold", [])
    return pd.Series(limits, dtype=float).dropna()


def _rule(run: FinishedRun, rows: pd.DataFrame) -> str:
    """Return in words what one condition keeps, with its limits."""
    column, rule = rows["column"].iloc[0], rows["rule"].iloc[0]
    ends = {"at least": rows["min"][np.isfinite(rows["min"])], "at most": rows["max"][np.isfinite(rows["max"])]}
    limits = "; ".join(f"{words} {_span(own)}" for words, own in ends.items() if len(own))
    if column == "damaged cells":
        return f"cells with enough other RNA, or a mitochondrial % of at most {_span(_own_limits(run, MITOCHONDRIAL))}"
    if column == EMPTY_DROPLETS:
        return "barcodes above the knee, or unlike the ambient RNA"
    if column == "predicted_doublet" and rule in ("all but True", "only False"):
        thresholds = _own_limits(run, DOUBLET_SCORE)
        return "single cells" + (f": a doublet score of at most {_span(thresholds)}" if len(thresholds) else "")
    if "MADs" in rule and limits:
        return f"{rule}, that is {limits}"
    return rule or limits


def _filters(run: FinishedRun, table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a row for each condition, those on cells first, with what it dropped and what was then left."""
    left, found = {"obs": run.metrics["n_cells_read"], "var": run.metrics["n_genes_read"]}, []
    for _, rows in table.groupby("condition"):
        first = rows.iloc[0]
        left[first["axis"]] = min(left[first["axis"]], first["tested"]) - first["dropped"]
        row = {
            "axis": first["axis"],
            "column": first["column"],
            "name": FILTER_NAMES.get(first["column"], first["column"]),
            "rule": _rule(run, rows),
        }
        found.append(row | {"dropped": int(first["dropped"]), "left": int(left[first["axis"]])})
    return sorted(found, key=lambda row: row["axis"])


def _limits(run: FinishedRun, filters: pd.DataFrame, measure: Measure) -> np.ndarray:
    def limits_on(*columns: str) -> np.ndarray:
        return filters[(filters["axis"] == "obs") & filters["column"].isin(columns)][["min", "max"]].to_numpy(float)

    logged = np.expm1(limits_on(f"log1p_{measure.columns[0]}"))
    limits = np.unique(np.r_[limits_on(*measure.columns).ravel(), logged.ravel(), _own_limits(run, measure)])
    limits = limits[(limits > 0) & (limits < measure.highest)]
    return limits[np.linspace(0, len(limits) - 1, min(len(limits), MOST_LIMITS)).round().astype(int)]


def _histogram(run: FinishedRun, filters: pd.DataFrame, measure: Measure, column: str) -> Chart | None:
    kept, dropped = measure.histogram(run.adata.obs[column]), np.zeros(N_BINS, np.int64)
    if (table := run.adata.uns.get("dropped_cells")) is not None:
        own = table[table["measure"] == measure.name]
        np.add.at(dropped, own["bin"].to_numpy(), own["cells"].to_numpy())
    if not len(filled := np.flatnonzero(kept + dropped)):
        return None
    edges, limits = measure.edges(), _limits(run, filters, measure)
    shown = np.r_[filled, (np.searchsorted(edges, limits) - 1).clip(0)]
    width = -(-(np.ptp(shown) + 1) // MOST_BARS)
    starts = np.arange(shown.min(), shown.max() + 1, width)
    bounds = edges[np.append(starts, min(starts[-1] + width, N_BINS))]
    bars = [
        series("bars", f"{counts.sum():,} {name}", color, bounds, np.add.reduceat(counts, starts))
        for name, color, counts in (("kept", KEPT, kept), ("dropped", DROPPED, dropped))
    ]
    rules = [{"x": limit, "name": f"limit: {_span(pd.Series(limits))}"} for limit in numbers(limits)]
    return {"x": {"name": measure.name, "log": measure.log}, "y": {"name": "cells"}, "series": bars, "rules": rules}


def _rank_charts(run: FinishedRun) -> list[Chart]:
    """Return the barcode ranks of the unfiltered samples; of those with the fewest cells, if there are many."""
    if "ranks" not in (record := run.record("call_cells")):
        return []
    charts = []
    for sample in record["samples"].nsmallest(MOST_RANK_CHARTS, "cells").sort_index().itertuples():
        curve = record["ranks"][record["ranks"]["sample"] == sample.sample]
        of_cells = curve["total"].where(curve["called"] >= 0.5)
        lines = [
            series("line", f"{sample.barcodes - sample.cells:,} empty", EMPTY, curve["rank"], curve["total"]),
            series("line", f"{sample.cells:,} cells", KEPT, curve["rank"], of_cells, width=3),
        ]
        axes = {"x": {"name": "barcode rank", "log": True}, "y": {"name": "total counts", "log": True}}
        knee = {"y": float(sample.knee), "name": f"knee: {sample.knee:,.0f}"}
        charts.append(axes | {"title": sample.sample, "series": lines, "rules": [knee]})
    return charts


def _rows_by_sample(run: FinishedRun, step: str, key: str) -> dict[str, dict[str, Any]]:
    """Return a step's row for each sample, if it worked within the samples of `obs[key]`."""
    is_by_key = run.record(step).get("batch_key") == key
    return _sample_table(run, step).set_index("sample").to_dict("index") if is_by_key else {}


def _samples(run: FinishedRun) -> list[dict[str, Any]]:
    """Return what became of the cells of each sample, those that lost every cell included."""
    if run.samples is None:
        return []
    kept = run.adata.obs[run.samples.key].value_counts(sort=False).rename(str).to_dict()
    read = run.steps[0]["samples"] if run.steps[0].get("sample_key") == run.samples.key else {}
    steps = ("call_cells", "filter_damaged", "doublets")
    called, judged, doublets = (_rows_by_sample(run, step, run.samples.key) for step in steps)
    has_limits = run.record("filter_damaged").get("mitochondrial")
    code_of = {name: code for code, name in enumerate(run.samples.names)}
    rows = [
        {
            "name": name,
            "code": code_of.get(name),
            "cells": called[name]["cells"] if name in called else read.get(name),
            "kept": kept.get(name, 0),
            "damaged": judged.get(name, {}).get("damaged") if has_limits else None,
            "doublets": doublets.get(name, {}).get("doublets"),
            "outlier": judged.get(name, {}).get("outlier", ""),
        }
        for name in read | kept
        if read.get(name) or kept.get(name)
    ]
    for row in rows:
        row["lost"] = row["cells"] is not None and row["kept"] <= FEW_KEPT * row["cells"]
        row["flags"] = [*filter(None, row["outlier"].split(", ")), *["most cells dropped"] * row["lost"]]
    return rows


def content(run: FinishedRun) -> Quality:
    filters = run.adata.uns.get("filters", pd.DataFrame())
    filters = filters.reindex(columns=["axis", "column", "min", "max", "rule", "tested", "dropped", "condition"])
    columns = ((measure, measure.column_in(run.adata.obs)) for measure in MEASURES)
    histograms = [_histogram(run, filters, measure, column) for measure, column in columns if column]
    samples, donors = _samples(run), run.grouping(run.config.get("donor"))
    if (n_samples := len(samples)) > MOST_GROUPS:  # the worst are the ones to see
        samples = sorted(samples, key=lambda row: not row["flags"])[:MOST_GROUPS]
    return Quality(
        _filters(run, filters),
        list(filter(None, histograms)),
        _rank_charts(run),
        len(_sample_table(run, "call_cells")),
        samples,
        n_samples,
        _by_group(run, run.samples),
        _by_group(run, None if donors is run.samples else donors),
        _by_group(run, run.clusters),
    )
