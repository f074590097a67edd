"""The content of each section of the report. A function returns None if its step did not run."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..adapter.modalities import ANTIBODIES, PEAKS, feature_types, main_modality
from ..adapter.records.summaries import crosstab, stored_confusion, top_markers
from ..adapter.records.trees import StoredTree
from ..adapter.steps.outdating import is_current
from ..drawing import charts, dendrogram
from ..errors import InputError
from .run_metrics import Metrics

MAX_TABLE_SIDE = 120  # rows or columns of a table of counts; the largest are shown
MAX_MARKER_GROUPS = 300
MAX_LIMITS = 12  # filter limits drawn on one histogram
MANY_DROPPED = 0.1
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9.5, "font.family": "DejaVu Sans"}
_VARIABILITY = {
    "dispersions_norm": "normalised dispersion",
    "variances_norm": "standardised variance",
    "residual_variances": "variance of Pearson residuals",
}
_RULES = {
    "empty droplets": "above the knee, or unlike the ambient RNA; see droplets.csv",
    "damaged cells": "a usual mitochondrial share, or enough other RNA; see sample_quality.csv",
    "predicted_doublet": "single cells",
}
_QC = {
    "genes detected": ("n_genes_by_counts", "n_genes"),
    "total counts": ("total_counts", "n_counts"),
    "mitochondrial counts, %": ("pct_counts_mt",),
    "doublet score": ("doublet_score",),
}


def chart(draw: Callable[..., None], *arguments: Any, size: tuple[float, float] = (5.2, 3.3)) -> str:
    """Draw a chart, and return it as an SVG data URL. The browser renders its text, so that any alphabet shows."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, layout="constrained")
        draw(figure.add_subplot(), *arguments)
        figure.savefig(file := BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    svg = file.getvalue().replace(b"'DejaVu Sans'", b"'DejaVu Sans', Arial, sans-serif")
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"


def _current(adata: AnnData, key: str) -> Mapping[str, Any]:
    """Return `uns[key]`, or an empty mapping if it is missing or outdated."""
    return adata.uns[key] if key in adata.uns and is_current(adata, key) else {}


def features_word(adata: AnnData) -> str:
    return {PEAKS: "peaks", ANTIBODIES: "antibodies"}.get(main_modality(feature_types(adata.var)), "genes")


def notices(adata: AnnData, metrics: Metrics) -> list[str]:
    messages = list(metrics["notices"])
    n_cells = metrics["n_cells_read"]
    if "filters" in adata.uns:
        n_cells -= adata.uns["filters"].query("column == 'empty droplets'")["failed"].sum()
    if (dropped := 1 - metrics["n_cells"] / n_cells) > MANY_DROPPED:
        messages.append(f"{dropped:.0%} of the cells were dropped. See the filters under Quality.")
    if adata.uns.get("neighbors", {}).get("route") == "sketch":
        messages.append(
            "A sketch was clustered and laid out, to fit the memory budget. Other cells were mapped onto it."
        )
    if metrics["clusterings"] and metrics["labels"] is None:
        messages.append("No labels were given, so the clusters are not scored. Name a column with --labels.")
    if left_out := max((each.get("n_left_out", 0) for each in metrics["clusterings"].values()), default=0):
        messages.append(f"{left_out:,} cells have no label and are left out of the scores.")
    if note := adata.uns.get("select_features", {}).get("held_out_note"):
        messages.append(f"The gene panel has no held-out score. {note}")
    return list(dict.fromkeys(messages))


def quality(adata: AnnData) -> dict[str, Any] | None:
    filters = adata.uns.get("filters", pd.DataFrame(columns=["axis", "column", "sample", "min", "max"]))
    images = {}
    for name, columns in _QC.items():
        if present := [column for column in columns if column in adata.obs]:
            of_cells = filters[filters["axis"] == "obs"]
            direct = of_cells[of_cells["column"].isin(columns)][["min", "max"]].to_numpy(float)
            logged = of_cells[of_cells["column"] == f"log1p_{columns[0]}"][["min", "max"]].to_numpy(float)
            limits = np.unique(np.append(direct, np.expm1(logged)))
            limits = limits[np.isfinite(limits) & (limits >= 0)]
            shown = limits[:: -(-len(limits) // MAX_LIMITS) or 1].tolist()
            images[name] = chart(charts.distribution, adata.obs[present[0]].to_numpy(), shown, name, size=(4.2, 2.8))
    rows = []
    for (axis, column, failed, tested), own in (
        filters.groupby(["axis", "column", "failed", "tested"], sort=False) if len(filters) else ()
    ):
        ends = (("at least", own["min"].iloc[0]), ("at most", own["max"].iloc[0]))
        rule = ", ".join(f"{words} {limit:,.5g}" for words, limit in ends if np.isfinite(limit)) or "listed values"
        rule = f"limits for each of {len(own)} samples" if len(own) > 1 else _RULES.get(column, rule)
        unit = "cells" if axis == "obs" else "genes"
        rows.append({"of": unit, "column": column, "rule": rule, "failed": failed, "tested": tested})
    return {"images": images, "filters": rows} if images or rows else None


def variable_genes(adata: AnnData) -> dict[str, Any] | None:
    column = next((name for name in _VARIABILITY if name in adata.var), None)
    if column is None or not {"highly_variable", "means"} <= set(adata.var):
        return None
    genes = adata.var[(adata.var["means"] > 1e-12) & np.isfinite(adata.var[column])]
    if genes.empty:
        return None
    axis = _VARIABILITY[column]
    image = chart(
        charts.mean_variance, *(genes[name].to_numpy() for name in ("means", column, "highly_variable")), axis
    )
    top = genes[genes["highly_variable"]].nlargest(15, column).index.tolist()
    return {"image": image, "count": int(adata.var["highly_variable"].sum()), "top": top}


def components(adata: AnnData) -> dict[str, Any] | None:
    if "pca" not in adata.uns or "PCs" not in adata.varm:
        return None
    ratios, drivers = np.asarray(adata.uns["pca"]["variance_ratio"]), []
    for ratio, loadings in zip(ratios[:10], np.asarray(adata.varm["PCs"]).T, strict=False):
        order = np.argsort(loadings)
        up, down = order[::-1][:5], order[:5]
        names = adata.var_names[up[loadings[up] > 0]], adata.var_names[down[loadings[down] < 0]]
        drivers.append({"share": ratio, "up": list(names[0]), "down": list(names[1])})
    return {
        "image": chart(charts.variance_ratio, ratios),
        "drivers": drivers,
        "count": len(ratios),
        "kept": ratios.sum(),
    }


def _heatmap(counts: pd.DataFrame) -> dict[str, Any]:
    totals = (counts.sum(axis=axis).to_numpy() for axis in (1, 0))
    rows, columns = (np.sort(np.argsort(-total, kind="stable")[:MAX_TABLE_SIDE]) for total in totals)
    shown, shares = counts.iloc[rows, columns], charts.row_shares(counts)[np.ix_(rows, columns)]
    cells = ([*zip(*each, strict=True)] for each in zip(shown.to_numpy().tolist(), shares.tolist(), strict=True))
    return {
        "columns": list(map(str, shown.columns)),
        "rows": list(zip(map(str, shown.index), cells, strict=True)),
        "of": counts.shape if shown.shape != counts.shape else None,
    }


def clusterings(adata: AnnData, metrics: Metrics) -> list[dict[str, Any]]:
    found, ignored = [], metrics["provenance"]["config"].get("ignore_labels")
    for key, scores in metrics["clusterings"].items():
        if "level_of" in scores:
            continue
        levels = {name: each for name, each in metrics["clusterings"].items() if each.get("level_of") == key}
        found.append({"key": key, **scores, "levels": levels, "mixing": metrics["cluster_mixing"].get(key)})
        if metrics["labels"] and "rand_index" in scores and len(found) <= 4:
            found[-1]["table"] = _heatmap(charts.along_diagonal(crosstab(adata, metrics["labels"], key, ignored)))
        with suppress(InputError):  # it has no tree, or a later step has changed its clusters
            stored = StoredTree.of(adata, key)
            rows = dendrogram.default_rows(stored.tree)
            parts = stored.tree, rows, stored.leaf_names(), stored.genes()
            found[-1]["tree"] = chart(dendrogram.draw, *parts, size=dendrogram.figure_size(rows))
    return found


def markers(adata: AnnData) -> dict[str, Any] | None:
    if "names" not in (record := adata.uns.get("rank_genes_groups", {})):
        return None
    groups = [(name, rows.to_dict("records")) for name, rows in top_markers(adata, 6).groupby("group", sort=False)]
    return {"groupby": record["params"]["groupby"], "groups": groups[:MAX_MARKER_GROUPS], "count": len(groups)}


def conditions(adata: AnnData) -> dict[str, Any] | None:
    expression, abundance = _current(adata, "differential_expression"), _current(adata, "differential_abundance")
    if not (expression or abundance):
        return None
    found: dict[str, Any] = {"params": (expression or abundance)["params"], "expression": [], "abundance": None}
    if expression:
        top = {key: rows.to_dict("records") for key, rows in expression["top"].groupby(["group", "condition"])}
        rows = expression["summary"].head(MAX_MARKER_GROUPS).to_dict("records")
        found["expression"] = [row | {"top": top.get((row["group"], row["condition"]), [])[:6]} for row in rows]
    if abundance:
        found["abundance"] = abundance["top"].to_dict("records")
    return found


def panel(adata: AnnData) -> dict[str, Any] | None:
    if not (record := _current(adata, "select_features")):
        return None
    return {"image": chart(charts.selection_curve, record, size=(6, 3.8)), **record}


def classification(adata: AnnData) -> dict[str, Any] | None:
    for key in ("cross_validate", "select_features"):
        if (counts := stored_confusion(record := _current(adata, key))) is not None:
            source = record.get("classified", "genes")
            classified = f"{record.get('dimensions')} {source if source == 'genes' else f'columns of {source}'}"
            return {**record, "table": _heatmap(counts), "mean": record.get("mean"), "classified": classified}
    return None


def comparison(adata: AnnData) -> dict[str, Any] | None:
    if "compare" not in adata.uns:
        return None
    table = adata.uns["compare"]["table"]
    return {
        "image": chart(charts.comparison, table, "balanced_accuracy", size=(6.4, 4)),
        "rows": table.to_dict("records"),
    }


def compression(adata: AnnData, metrics: Metrics) -> list[dict[str, Any]]:
    """Return the size of the data after each stage of its reduction."""
    stages = {"As read": (metrics["n_cells_read"], metrics["n_genes_read"]), "After filters": adata.shape}
    for name, column in (("Variable genes", "highly_variable"), ("Gene panel", "selected")):
        if column in adata.var:
            stages[name] = adata.n_obs, int(adata.var[column].sum())
    if "X_pca" in adata.obsm:
        stages["Principal components"] = adata.obsm["X_pca"].shape
    whole = np.prod(stages["As read"], dtype=float)
    return [
        {"name": name, "cells": n, "dimensions": width, "bytes": 4 * n * width, "factor": whole / max(n * width, 1)}
        for name, (n, width) in stages.items()
    ]
