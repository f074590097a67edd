"""Batches and conditions: the cells before and after integration, each cluster's make-up, and the tests by donor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import pp, tl
from ...drawing.raster import View
from ...metrics.mixing import POORLY_MIXED, SPLIT_BY_BATCH
from ...stats.grouped import cross_table, crossed
from ..encoding import Chart, packed, packed_points, series
from ..finished_run import MOST_GROUPS, FinishedRun, Grouping

LAID_OUT_CELLS, FEWEST_LAID_OUT, EPOCHS = 3000, 20, 150
MOST_PARTS, MOST_BARS = 12, 3  # of one bar of a cluster's make-up, and its bars
MOST_DONOR_CHARTS, MOST_DONOR_SAMPLES, MOST_CONDITIONS = 24, 400, 8
LISTED_GENES = 8
MIXING_LIMITS = {"well_mixed": 0.75, "poorly_mixed": POORLY_MIXED, "split_by_batch": SPLIT_BY_BATCH}


def _in_unit_square(layout: np.ndarray) -> str:
    view = View.of(layout, (0, 1))
    return packed_points(view.unit(layout.T[:2]))


def _layout(run: FinishedRun, key: str, cells: np.ndarray) -> np.ndarray:
    """Return a UMAP of these cells alone, from as many dimensions of `obsm[key]` as the run's graph used."""
    params = run.record("neighbors").get("params", {})
    points = run.embedding_at(key, cells)[:, : params.get("n_pcs")]
    sample = AnnData(obs=pd.DataFrame(index=np.arange(len(cells)).astype(str)), obsm={"X_pca": points})
    pp.neighbors(sample, metric=params.get("metric", "euclidean"))
    tl.umap(sample, maxiter=EPOCHS)
    return np.asarray(sample.obsm["X_umap"])


def _integration(run: FinishedRun, drawn: np.ndarray) -> dict[str, Any] | None:
    """Return the data of scripts/integration.js: the same cells, laid out before and after Harmony."""
    if not (params := run.record("harmony").get("params")):
        return None
    before, after = params["basis"], params["adjusted_basis"]
    if len(drawn) < FEWEST_LAID_OUT or not {before, after} <= set(run.adata.obsm):
        return None
    cells = np.sort(np.random.default_rng(0).permutation(drawn)[:LAID_OUT_CELLS])
    has_umap = "X_umap" in run.adata.obsm and run.adata.obsm["X_umap"].shape[1] > 1
    if has_umap and run.record("neighbors").get("params", {}).get("use_rep") == after:
        corrected = run.embedding_at("X_umap", cells)
    else:
        corrected = _layout(run, after, cells)
    groupings = {each.key: each for each in [*run.design, run.clusters, run.grouping(run.metrics["labels"])] if each}
    return {
        "cells": len(cells),
        "mixing": [run.metrics["batch_mixing"].get(key) for key in (before, after)],
        "layouts": [_in_unit_square(_layout(run, before, cells)), _in_unit_square(corrected)],
        "colorings": [
            {"key": key, "names": each.names, "colors": each.colors, "codes": packed(each.codes[cells], "<i2")}
            for key, each in groupings.items()
        ],
    }


def _make_up(clusters: Grouping, column: Grouping) -> dict[str, Any]:
    """Return the share of each cluster, and of all cells, that each of a column's largest groups has."""
    parts = np.sort(np.argsort(-column.cells, kind="stable")[:MOST_PARTS])
    counts = cross_table(clusters, column)
    shares = counts / clusters.cells[:, None]
    return {
        "key": column.key,
        "parts": [(column.names[at], column.colors[at]) for at in parts],
        "others": column.n_groups - len(parts),
        "overall": (column.cells[parts] / len(column.codes)).tolist(),
        "shares": shares[:, parts].tolist(),
        "largest": [(column.names[own.argmax()], own.max()) for own in shares],
    }


def _donor_charts(run: FinishedRun, record: Mapping[str, Any]) -> list[Chart]:
    """Return, for each group, its share of every donor's cells in each condition. The groups that change are first."""
    groups, conditions, donors = (run.grouping(record["params"][key]) for key in ("groupby", "condition", "donor"))
    if not (groups and conditions and donors) or conditions.n_groups > MOST_CONDITIONS or donors.n_groups > MOST_GROUPS:
        return []
    samples, members = crossed([donors, conditions])
    if samples.count > MOST_DONOR_SAMPLES:
        return []
    shares = cross_table(groups, samples) / samples.sizes()
    names = sorted(conditions.names, key=lambda name: name != record["params"]["reference"])
    places = np.array([names.index(name) for name in conditions.names])[members[:, 1]]
    x = places + 0.3 * (members[:, 0] / max(donors.count - 1, 1) - 0.5)
    # One line joins the conditions of each donor, and breaks between donors.
    order = np.lexsort((places, members[:, 0]))
    breaks = np.flatnonzero(np.diff(members[order, 0])) + 1
    changed = set(record["top"]["group"])

    def chart(group: int) -> Chart:
        own = shares[group]
        drawn = [series("line", "", "#c3c9d2", *(np.insert(each[order], breaks, np.nan) for each in (x, own)), width=1)]
        for code, color in enumerate(conditions.colors):
            drawn.append(series("dots", "", color, x[members[:, 1] == code], own[members[:, 1] == code], width=8))
        axes = {"x": {"categories": names}, "y": {"percent": True, "zero": True}}
        name = groups.names[group]
        return axes | {"title": f"{groups.key} {name}", "badge": "changes" * (name in changed), "series": drawn}

    first = sorted(range(groups.count), key=lambda group: (groups.names[group] not in changed, -groups.cells[group]))
    return list(map(chart, first[:MOST_DONOR_CHARTS]))


def _expression(record: Mapping[str, Any]) -> dict[str, Any]:
    top = {
        key: rows.head(LISTED_GENES).to_dict("records") for key, rows in record["top"].groupby(["group", "condition"])
    }
    summary = record["summary"]
    return {
        "params": record["params"],
        "rows": [
            row | {"top": top.get((row["group"], row["condition"]), [])}
            for row in summary.head(MOST_GROUPS).to_dict("records")
        ],
        "n_rows": len(summary),
        "n_tested": summary["group"][summary["n_tested"] > 0].nunique(),
        "n_changed": summary["group"][summary["n_significant"] > 0].nunique(),
    }


def _abundance(run: FinishedRun, record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "params": record["params"],
        "rows": record["top"].head(MOST_GROUPS).to_dict("records"),
        "n_changed": record["top"]["group"].nunique(),
        "charts": _donor_charts(run, record),
    }


def content(run: FinishedRun, drawn: np.ndarray) -> dict[str, Any] | None:
    expression, abundance = run.record("differential_expression"), run.record("differential_abundance")
    clusters = run.clusters
    found = {
        "integration": _integration(run, drawn),
        "make_up": clusters and [_make_up(clusters, each) for each in run.design[:MOST_BARS]],
        "mixing": clusters and run.metrics["cluster_mixing"].get(clusters.key),
        "expression": expression and _expression(expression),
        "abundance": abundance and _abundance(run, abundance),
    }
    return found | MIXING_LIMITS if any(found.values()) else None
