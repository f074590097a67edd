"""Scoring a finished run for metrics.json, and summarising it for the terminal."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...adapter.lazy.array import from_element
from ...adapter.modalities import feature_noun
from ...adapter.records.graph import embedding_behind
from ...adapter.records.trees import level_of
from ...engine.progress import log
from ...errors import InputError, counted, out_of
from ...metrics.agreement import clustering_scores
from ...metrics.mixing import SPLIT_BY_BATCH, batch_mixing, mixing_by_cluster
from ...qc.damage import row_noun
from ...report.run_metrics import Metrics, StepRecord
from ..config.model import Config
from ..config.steps import declared
from ..resume.state import State
from .run_record import noting

SCORES = {"rand_index": "Rand index", "adjusted_rand_index": "adjusted Rand", "normalized_mutual_info": "NMI"}


def metrics_of(config: Config, state: State) -> Metrics:
    adata, clusterings = state.adata, {}
    with noting(state.notices, state.warnings):
        for key, number in state.clusterings.items():
            made = {"step": state.records[number]["name"], "n_clusters": int(adata.obs[key].nunique())}
            clusterings[key] = made | _scores(config, adata.obs, key)
            if (default := level_of(adata, key)) in state.clusterings:
                clusterings[key]["level_of"] = default
            elif informed := [each["name"] for each in state.records[:number] if _used_labels(config.labels, each)]:
                log.warning(f"{informed[0]} saw the labels before {key} was made, so its scores may be optimistic.")
        by_cluster = _cluster_mixing(config.batch, adata, clusterings)
    return {
        "n_cells": adata.n_obs,
        "n_genes": adata.n_vars,
        "n_cells_read": state.records[0]["n_cells"],
        "n_genes_read": state.records[0]["n_genes"],
        "rows": row_noun(state.records[0]["n_cells"], adata.obs.get("total_counts")),
        "features": feature_noun(adata.var),
        "labels": config.labels,
        "batch": config.batch,
        "clusterings": clusterings,
        "batch_mixing": _harmony_mixing(config.batch, state),
        "cluster_mixing": by_cluster,
        "panel": _panel(state),
        "notices": state.notices,
        "warnings": state.warnings,
    }


def _panel(state: State) -> dict[str, Any]:
    """Return the size and the held-out score of the gene panel, if this run chose one."""
    record = state.adata.uns.get("select_features")
    if not record or all(step["name"] != "select_features" for step in state.records):
        return {}
    found: dict[str, Any] = {"n_genes": len(record["genes"])}
    if "held_out_score" not in record:
        return found
    interval = record["held_out_interval"].tolist()
    return found | {"scoring": record["params"]["scoring"], "score": record["held_out_score"], "interval": interval}


def _used_labels(labels: str | None, record: StepRecord) -> bool:
    """Whether a step let the labels change the data. A step that returns its result only reports on them."""
    arguments = record.get("arguments", {})
    if labels is None or "returned" in record:
        return False
    columns = map(arguments.get, ("labels", "batch_key", "key", "keys"))
    return any(labels in (each if isinstance(each, list) else [each]) for each in columns)


def _harmony_mixing(batch: str | None, state: State) -> dict[str, float]:
    """Return the batch mixing of the embeddings before and after each Harmony step, by their keys."""
    mixing = {}
    for record in state.records:
        if record["name"] == "harmony_integrate" and (given := record.get("arguments")):
            given = declared(record["name"]).with_defaults(given)
            column = batch or np.ravel(given["key"])[0]
            keys = given["basis"], given["adjusted_basis"]
            for key in keys if set(keys) <= set(state.adata.obsm) else ():  # restore_counts drops them
                mixing[key] = batch_mixing(from_element(state.adata.obsm[key]), state.adata.obs[column].array)
    return mixing


def _cluster_mixing(batch: str | None, adata: AnnData, clusterings: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return the batch mixing of each cluster of each clustering, in the embedding that the graph was built on."""
    if not (batch and clusterings and "neighbors" in adata.uns) or adata.obs[batch].nunique() < 2:
        return {}
    try:
        embedding = embedding_behind(adata)
    except InputError:  # restore_counts has dropped it
        return {}
    found = mixing_by_cluster(embedding, adata.obs[batch].array, {key: adata.obs[key].array for key in clusterings})
    for key, mixing in found.items():
        apart = [cluster for cluster, value in mixing.items() if value < SPLIT_BY_BATCH]
        if apart and "level_of" not in clusterings[key]:
            log.warning(
                f"In {key}, these clusters hardly mix across {batch}: {', '.join(apart)}. Each is a type that some "
                "batches lack, or a type that is still split by batch. Compare their markers."
            )
    return found


def _scores(config: Config, obs: pd.DataFrame, key: str) -> dict[str, Any]:
    if config.labels is None:
        return {}
    try:
        return clustering_scores(obs[config.labels].array, obs[key].array, config.ignore_labels)
    except InputError as error:  # no labelled cell passed the filters; the clusters are still worth having
        log.warning(f"{key} cannot be scored. {error}")
        return {}


def _uncertainty(scored: dict[str, Any]) -> str:
    words = ", 95% interval {:.4f} to {:.4f}".format(*scored["interval"]) if "interval" in scored else ""
    return words + (f", p = {scored['pvalue']:.2g}" if scored.get("pvalue") else "")


def _classified(arguments: dict[str, Any], scored: dict[str, Any]) -> str:
    if arguments.get("use_rep") or arguments.get("n_pcs"):
        return arguments.get("use_rep") or "X_pca"
    return "the genes selected in each fold" if scored.get("fold_genes") else "genes"


def cross_validations(metrics: Metrics) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the result of each step that returned a cross-validated score."""
    for name, returned in metrics["returned"].items():
        if isinstance(returned, dict) and isinstance(returned.get("mean"), float):
            yield name, returned


def summary(metrics: Metrics) -> str:
    rows = out_of(metrics["n_cells"], metrics["n_cells_read"], metrics.get("rows", "cells"))
    features = out_of(metrics["n_genes"], metrics["n_genes_read"], metrics["features"])
    lines = [f"{rows} and {features} kept.".capitalize()]
    for key, found in metrics["clusterings"].items():
        scores = ", ".join(f"{words} {found[name]:.4f}" for name, words in SCORES.items() if name in found)
        against = f"; against {metrics['labels']}: {scores}" if scores else ""
        lines.append(f"{key}: {counted(found['n_clusters'], 'cluster')}{against}")
    if mixing := [f"{value:.3f} in {key}" for key, value in metrics["batch_mixing"].items() if value is not None]:
        lines.append(f"Batch mixing (0 is apart, about 1 is fully mixed): {', '.join(mixing)}")
    if panel := metrics.get("panel"):
        line = f"Panel: {counted(panel['n_genes'], 'gene')}"
        if "score" in panel:
            line += f"; held-out {panel['scoring'].replace('_', ' ')} {panel['score']:.4f}{_uncertainty(panel)}"
        lines.append(line)
    steps = {step["returned"]: step for step in metrics["provenance"]["steps"] if "returned" in step}
    for name, returned in cross_validations(metrics):
        score = f"{returned.get('scoring', 'score')} {returned['mean']:.4f}{_uncertainty(returned)}"
        lines.append(f"{name}: {score}, from {_classified(steps[name]['arguments'], returned)}")
    return "\n".join(lines)
