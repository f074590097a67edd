"""Writing the CSV files beside the report."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from anndata import AnnData

from ..adapter.lazy.names import cell_names
from ..adapter.records.summaries import top_markers
from ..engine.threads import spans
from ..io.delimited import write_csv
from .run_metrics import Metrics

MARKERS_PER_GROUP = 100
CHUNK_CELLS = 2**18
SAMPLE_TABLES = {"call_cells": "droplets.csv", "filter_damaged": "sample_quality.csv", "doublets": "doublets.csv"}


def _cell_chunks(adata: AnnData, columns: list[str]) -> Iterator[pd.DataFrame]:
    for rows in spans(adata.n_obs, CHUNK_CELLS):
        index = pd.Index(cell_names(adata, rows), object, name="cell")
        yield pd.DataFrame({name: adata.obs[name].array[rows] for name in columns}, index)


def write_tables(adata: AnnData, metrics: Metrics, folder: Path) -> None:
    if clusterings := metrics["clusterings"]:
        write_csv(_cell_chunks(adata, list(clusterings)), folder / "clusters.csv")
        scores = pd.json_normalize(list(clusterings.values()), sep="_").set_axis(list(clusterings))
        write_csv(scores.rename_axis("clustering"), folder / "scores.csv")
    for key, name in SAMPLE_TABLES.items():
        if key in adata.uns:
            write_csv(adata.uns[key]["samples"], folder / name, index=False)
    if "call_cells" in adata.uns and "ambient" in adata.varm:
        samples = adata.uns["call_cells"]["samples"]["sample"].tolist()
        write_csv(pd.DataFrame(adata.varm["ambient"], adata.var_names.rename("gene"), samples), folder / "ambient.csv")
    if "select_features" in adata.uns:
        record = adata.uns["select_features"]
        genes = adata.var.loc[pd.Index(record["genes"]).unique()].rename_axis("gene")
        if "panel" in record:
            notes = record["panel"].drop_duplicates("gene").set_index("gene")
            genes = notes.join(genes.drop(columns=notes.columns, errors="ignore"))
        write_csv(genes, folder / "selected_genes.csv")
        if "unseparated" in record:
            write_csv(record["unseparated"], folder / "unseparated_classes.csv", index=False)
    if "highly_variable" in adata.var:
        write_csv(adata.var[adata.var["highly_variable"]].rename_axis("gene"), folder / "variable_genes.csv")
    if "names" in adata.uns.get("rank_genes_groups", {}):
        write_csv(top_markers(adata, MARKERS_PER_GROUP), folder / "markers.csv", index=False)
