"""What each cluster is: its markers, its labels, and how well each clustering matches the labels."""

from typing import Any

import numpy as np
import pandas as pd

from ...adapter.records.summaries import crosstab, top_markers
from ...drawing.count_tables import along_diagonal
from ...stats.grouped import cross_table
from ..encoding import count_table
from ..finished_run import FinishedRun, Grouping
from ..gene_values import GeneValues

LISTED_MARKERS = 8
MOST_DOT_ROWS, MOST_DOT_COLUMNS, MOST_DOTS_A_GROUP = 25, 50, 5
MOST_CROSSTABS = 4


def _majorities(clusters: Grouping, other: Grouping) -> list[tuple[str, float] | None]:
    """Return the group of `other` that most cells of each cluster are in, and their share."""
    counts = cross_table(clusters, other)
    pairs = zip(counts, clusters.cells, strict=True)
    return [(other.names[own.argmax()], own.max() / cells) if own.any() else None for own, cells in pairs]


def _dot_plot(clusters: Grouping, markers: dict[str, pd.DataFrame], values: GeneValues) -> dict[str, Any] | None:
    """Return, by cluster and top marker, the share of cells that express it, and its mean over the highest mean."""
    if clusters.n_groups > MOST_DOT_ROWS or values.by_cell.min() < 0:
        return None
    count = min(MOST_DOT_COLUMNS // clusters.count, MOST_DOTS_A_GROUP)
    genes = pd.Index([gene for rows in markers.values() for gene in rows["gene"][:count]]).unique()
    columns = values.names[: values.by_cell.shape[1]].get_indexer(genes)
    genes, columns = genes[columns >= 0], columns[columns >= 0]
    detected = pd.DataFrame(values.by_cell[:, columns] > 0).groupby(values.groups.codes).mean()
    shares, means = detected.reindex(range(clusters.count), fill_value=0).to_numpy(float), values.means[:, columns]
    dots = np.stack([shares, means / means.max(axis=0).clip(1e-12)], axis=-1)
    return {"genes": genes.tolist(), "rows": dots.round(2).tolist(), "cells": len(values.by_cell)}


def _crosstabs(run: FinishedRun) -> dict[str, dict[str, Any]]:
    labels, ignored = run.metrics["labels"], run.config.get("ignore_labels")
    scored = [key for key in run.clusterings if "rand_index" in run.metrics["clusterings"][key]][:MOST_CROSSTABS]
    return {key: count_table(along_diagonal(crosstab(run.adata, str(labels), key, ignored))) for key in scored}


def content(run: FinishedRun, values: GeneValues | None) -> dict[str, Any] | None:
    if (clusters := run.clusters) is None:
        return None
    markers = dict(list(top_markers(run.adata, LISTED_MARKERS).groupby("group", sort=False))) if run.markers else {}
    named = [key for key in run.clusterings if run.metrics["clusterings"][key]["step"] == "name_clusters"]
    others = (run.grouping(key) for key in [*named, run.metrics["labels"]] if key != clusters.key)
    return {
        "markers": {group: markers[group].to_dict("records") for group in clusters.names if group in markers},
        "majorities": {other.key: _majorities(clusters, other) for other in others if other},
        "dots": values and _dot_plot(clusters, markers, values),
        "crosstabs": _crosstabs(run),
    }
