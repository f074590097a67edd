"""The details behind the methods: variable genes, principal components, and the size of the data at each stage."""

from typing import Any

import numpy as np
import pandas as pd
import yaml

from ...drawing.colors import FIRST
from ..encoding import series
from ..finished_run import FinishedRun

VARIABILITY = {
    "dispersions_norm": "normalised dispersion",
    "variances_norm": "standardised variance",
    "residual_variances": "variance of Pearson residuals",
}
GRID = 120  # a chart of the genes has at most one dot in each square of a grid with this side


def ranked_variable_genes(run: FinishedRun) -> pd.DataFrame:
    """Return the rows of `var` of the variable genes, in the order in which their flavour chose them."""
    genes = run.adata.var[run.adata.var["highly_variable"]]
    keys = ["highly_variable_nbatches", "highly_variable_rank", *VARIABILITY]
    if run.record("hvg").get("flavor") == "seurat_v3":
        keys[:2] = keys[1::-1]
    keys = [key for key in keys if key in genes]
    return genes.sort_values(keys, ascending=[key == "highly_variable_rank" for key in keys], kind="stable")


def _variable_genes(run: FinishedRun) -> dict[str, Any] | None:
    var = run.adata.var
    column = next((name for name in VARIABILITY if name in var), None)
    if column is None or not {"highly_variable", "means"} <= set(var):
        return None
    genes = var[(var["means"] > 1e-12) & np.isfinite(var[column])]
    if genes.empty:
        return None
    x, y, chosen = (genes[name].to_numpy() for name in ("means", column, "highly_variable"))
    across, up = ((GRID * (each - each.min()) / (np.ptp(each) or 1)).astype(int) for each in (np.log(x), y))
    dots = []
    for name, color, mask in (("other genes", "#b4b9c2", ~chosen), ("chosen", FIRST[0], chosen)):
        shown = np.unique((across * (GRID + 1) + up)[mask], return_index=True)[1]
        dots.append(series("dots", name, color, x[mask][shown], y[mask][shown], width=3))
    chart = {"x": {"name": "mean expression", "log": True}, "y": {"name": VARIABILITY[column]}, "series": dots}
    ranked = ranked_variable_genes(run).index
    return {"chart": chart, "count": len(ranked), "top": ranked[:20].tolist()}


def _components(run: FinishedRun) -> dict[str, Any] | None:
    adata = run.adata
    if "pca" not in adata.uns or "PCs" not in adata.varm:
        return None
    ratios, drivers = np.asarray(adata.uns["pca"]["variance_ratio"]), []
    for ratio, loadings in zip(ratios[:10], np.asarray(adata.varm["PCs"]).T, strict=False):
        order = np.argsort(loadings)
        up, down = order[::-1][:5], order[:5]
        names = adata.var_names[up[loadings[up] > 0]], adata.var_names[down[loadings[down] < 0]]
        drivers.append({"share": ratio, "up": list(names[0]), "down": list(names[1])})
    chart = {
        "x": {"name": "principal component", "whole": True},
        "y": {"name": "share of the variance", "percent": True, "zero": True},
        "series": [series("points", "", FIRST[0], np.arange(1, len(ratios) + 1), ratios)],
    }
    return {"chart": chart, "drivers": drivers, "count": len(ratios), "kept": ratios.sum()}


def _compression(run: FinishedRun) -> list[dict[str, Any]]:
    """Return the size of the data after each stage of its reduction."""
    adata = run.adata
    stages = {"As read": (run.metrics["n_cells_read"], run.metrics["n_genes_read"]), "After filters": adata.shape}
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


def content(run: FinishedRun) -> dict[str, Any]:
    return {
        "variable_genes": _variable_genes(run),
        "components": _components(run),
        "compression": _compression(run),
        "config": yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True, default_flow_style=None),
    }
