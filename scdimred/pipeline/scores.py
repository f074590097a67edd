"""The figures of a finished run, as metrics.json holds them and as the terminal shows them."""

from typing import Any

import pandas as pd

from ..engine.progress import log
from ..errors import InputError
from ..metrics.agreement import clustering_scores
from .config import Config
from .provenance import noting
from .state import State

SCORES = {"rand_index": "Rand index", "adjusted_rand_index": "adjusted Rand", "normalized_mutual_info": "NMI"}


def metrics_of(config: Config, state: State) -> dict[str, Any]:
    adata, clusterings = state.adata, {}
    with noting(state.notices):
        for key, made in state.clusterings.items():
            clusterings[key] = {"n_clusters": int(adata.obs[key].nunique())} | _scores(config, adata.obs, key) | made
        if config.labels and any(made["after_supervised_step"] for made in state.clusterings.values()):
            log.warning("A step before the clustering saw the labels, so the scores against them are optimistic.")
    return {
        "n_cells": adata.n_obs,
        "n_genes": adata.n_vars,
        "n_cells_read": state.shape_read[0],
        "n_genes_read": state.shape_read[1],
        "labels": config.labels,
        "batch": config.batch,
        "clusterings": clusterings,
        "notices": state.notices,
    }


def _scores(config: Config, obs: pd.DataFrame, key: str) -> dict[str, Any]:
    if config.labels is None:
        return {}
    try:
        return clustering_scores(obs[config.labels].array, obs[key].array, config.ignore_labels)
    except InputError as error:  # no labelled cell passed the filters; the clusters are still worth having
        log.warning(f"{key} cannot be scored. {error}")
        return {}


def summary(metrics: dict[str, Any]) -> str:
    lines = [
        f"{metrics['n_cells']:,} of {metrics['n_cells_read']:,} cells and "
        f"{metrics['n_genes']:,} of {metrics['n_genes_read']:,} genes kept."
    ]
    for key, found in metrics["clusterings"].items():
        scores = ", ".join(f"{words} {found[name]:.4f}" for name, words in SCORES.items() if name in found)
        against = f"; against {metrics['labels']}: {scores}" if scores else ""
        lines.append(f"{key}: {found['n_clusters']} clusters{against}")
    return "\n".join(lines)
