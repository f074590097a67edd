"""Writing the CSV files beside the report."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from anndata import AnnData

from ..adapter.genes import add_symbols
from ..adapter.records.summaries import top_markers
from ..io.delimited import write_csv
from .cell_table import write_cell_table
from .finished_run import FinishedRun
from .run_metrics import Metrics
from .sections.details import ranked_variable_genes

MARKERS_PER_GROUP = 100
SAMPLE_TABLES = {"call_cells": "droplets.csv", "filter_damaged": "sample_quality.csv", "doublets": "doublets.csv"}
# Quality control counts these before it drops cells, so they do not describe the cells of the result.
BEFORE_FILTERS = r"(log1p_)?(n_cells|n_counts|n_cells_by_counts|mean_counts|total_counts|pct_dropout_by_counts)"


def for_readers(table: pd.DataFrame, symbols: Mapping[str, str]) -> pd.DataFrame:
    """Return the table with symbols beside its columns of genes, if it has any and the genes are named otherwise."""
    columns = [column for column in ("gene", "spare") if column in table]
    return add_symbols(table, symbols, columns) if symbols and columns else table


def _annotations(var: pd.DataFrame) -> pd.DataFrame:
    """Return these rows of `var` with their names as the first column, `gene`."""
    unwanted = [name for name in var if name == "gene" or re.fullmatch(BEFORE_FILTERS, str(name))]
    return var.drop(columns=unwanted).rename_axis("gene").reset_index()


def _gene_tables(run: FinishedRun) -> dict[str, pd.DataFrame]:
    adata, tables = run.adata, {}
    if "call_cells" in adata.uns and "ambient" in adata.varm:
        samples = adata.uns["call_cells"]["samples"]["sample"].tolist()
        tables["ambient.csv"] = pd.DataFrame(adata.varm["ambient"], columns=samples)
        tables["ambient.csv"].insert(0, "gene", adata.var_names, allow_duplicates=True)
    if record := adata.uns.get("select_features"):
        genes = _annotations(adata.var.loc[adata.var_names.isin(record["genes"])]).drop_duplicates("gene")
        notes = record.get("panel", pd.DataFrame({"gene": record["genes"]})).drop_duplicates("gene")
        genes = genes.drop(columns=[*notes.columns.drop("gene"), "selected"], errors="ignore")
        tables["selected_genes.csv"] = notes.merge(genes, "left", "gene")
    if "highly_variable" in adata.var:
        genes = tables["variable_genes.csv"] = _annotations(ranked_variable_genes(run))
        genes.insert(1, "rank", range(1, len(genes) + 1), allow_duplicates=True)
    if run.markers:
        tables["markers.csv"] = top_markers(adata, MARKERS_PER_GROUP)
    return tables


def write_tables(adata: AnnData, metrics: Metrics, folder: Path) -> None:
    run = FinishedRun(adata, metrics)
    if metrics["clusterings"] or run.transferred:
        write_cell_table(run, folder / "clusters.csv")
    if clusterings := metrics["clusterings"]:
        scores = pd.json_normalize(list(clusterings.values()), sep="_").set_axis(list(clusterings))
        write_csv(scores.rename_axis("clustering"), folder / "scores.csv")
    for key, name in SAMPLE_TABLES.items():
        if key in adata.uns:
            write_csv(adata.uns[key]["samples"], folder / name, index=False)
    if "unseparated" in (record := adata.uns.get("select_features", {})):
        write_csv(record["unseparated"], folder / "unseparated_classes.csv", index=False)
    for name, table in _gene_tables(run).items():
        write_csv(for_readers(table, run.symbols), folder / name, index=False)
