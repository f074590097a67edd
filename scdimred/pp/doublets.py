"""Finding doublets."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import batches_of
from ..adapter.sample_columns import sample_key, samples_of
from ..adapter.steps.declaration import Cost
from ..adapter.steps.decorator import step
from ..adapter.values.expression import counts_of
from ..adapter.values.held import require_counts
from ..engine.progress import log
from ..errors import InputError
from ..graph.points import METRICS
from ..qc.by_sample import SMALLEST_SAMPLE
from ..qc.doublet_classifier import classifier_bytes, classifier_scores, rate_from_size, threshold_at
from ..qc.scrublet_scores import ScrubletOptions, scrublet_bytes, scrublet_scores, threshold_for
from ..stats.moments import Groups


def _report_unscored(method: str, batch_key: str | None, samples: Collection[str], scored: Collection[str]) -> None:
    if not scored:
        raise InputError(
            f"{method} needs a sample of {SMALLEST_SAMPLE} or more cells that are not identical. Check the data and "
            "batch_key."
        )
    if skipped := [name for name in samples if name not in scored]:
        log.warning(
            f"Samples with under {SMALLEST_SAMPLE} usable cells are not scored for doublets: {batch_key} "
            f"{', '.join(skipped)}."
        )


@step(
    needs=["obs/{batch_key}"],
    makes=["obs/doublet_score", "obs/predicted_doublet", "uns/doublets"],
    cost=Cost(least_for_cells=lambda n_cells, width, arguments: classifier_bytes(n_cells)),
)
def doublets(
    adata: AnnData, batch_key: str | None = None, *, expected_rate: float | None = None, random_state: int = 0
) -> None:
    """Find doublets in each sample, with a classifier trained on simulated doublets. No cell is dropped.

    Reads the counts. Writes `obs["doublet_score"]`, from 0 to 1, and `obs["predicted_doublet"]`.
    `uns["doublets"]["samples"]` has each sample's expected rate, threshold and number of doublets. Cells with under 3
    genes, and samples with under 30 cells, get the score NaN and are not called doublets.

    Parameters
    ----------
    batch_key
        The column of `obs` that names the samples, each one capture (such as a 10x lane). Default: `obs["sample"]`, if
        there is one.
    expected_rate
        The expected share of doublets. Default: 0.008 for every 1,000 cells of the sample. It guides the threshold, but
        no more doublets are called than the scores support.
    random_state
        Seed of the simulated doublets and of the training.
    """
    if expected_rate is not None and not 0 <= expected_rate < 1:
        raise InputError(f"expected_rate={expected_rate} must lie between 0 and 1.")
    samples, names = samples_of(adata, key := sample_key(adata, batch_key))
    counts = counts_of(adata, "doublets")
    require_counts(counts, "doublets")
    scores, called, records = np.full(adata.n_obs, np.nan, np.float32), np.zeros(adata.n_obs, bool), {}
    for found in classifier_scores(counts.matrix, samples, random_state):
        rate = rate_from_size(len(found.rows)) if expected_rate is None else expected_rate
        threshold = threshold_at(found, rate)
        scores[found.rows], called[found.rows] = found.scores, found.scores > threshold
        records[names[found.sample]] = names[found.sample], len(found.rows), called[found.rows].sum(), rate, threshold
    _report_unscored("pp.doublets", key, names, records)
    table = pd.DataFrame(records.values(), columns=["sample", "cells", "doublets", "expected_rate", "threshold"])
    adata.obs["doublet_score"], adata.obs["predicted_doublet"] = scores, called
    adata.uns["doublets"] = {"samples": table.astype({"sample": object}), "batch_key": key or ""}


@step(
    needs=["obs/{batch_key}"],
    makes=["obs/doublet_score", "obs/predicted_doublet", "uns/scrublet"],
    choices={"knn_dist_metric": METRICS},
    cost=Cost(least_for_cells=lambda n_cells, _, arguments: scrublet_bytes(n_cells, arguments["sim_doublet_ratio"])),
)
def scrublet(
    adata: AnnData,
    *,
    batch_key: str | None = None,
    sim_doublet_ratio: float = 2.0,
    expected_doublet_rate: float = 0.05,
    knn_dist_metric: str = "euclidean",
    n_prin_comps: int = 30,
    n_neighbors: int | None = None,
    threshold: float | None = None,
    copy: bool = False,
    random_state: int = 0,
) -> AnnData | None:
    """Find doublets with the Scrublet method. No cell is dropped.

    Reads the counts. Writes `obs["doublet_score"]` and `obs["predicted_doublet"]`. `uns["scrublet"]` holds the
    `threshold`, `doublet_scores_sim` and `doublet_parents`, under `batches` if there is a `batch_key`. Cells with under
    3 genes, and samples with under 30 cells, get the score NaN and are not called doublets.

    Parameters
    ----------
    batch_key
        The column of `obs` that names the samples. Each is scored on its own.
    sim_doublet_ratio
        How many doublets to simulate for each cell.
    expected_doublet_rate
        The expected share of doublets.
    knn_dist_metric, n_prin_comps
        Neighbours are found by this distance, "euclidean" or "cosine", in this many principal components.
    n_neighbors
        The number of neighbours, before it is scaled up for the simulated doublets. Default: half the square root of
        the sample's number of cells.
    threshold
        Cells that score above this are doublets. Default: for each sample, the valley between the two peaks of its
        simulated scores, or a ceiling if that is lower. The ceiling is 0.25 at an expected rate of 0.05. It rises with
        the rate, and never calls more cells than expected.
    copy
        Return a copy with the results.
    random_state
        Seed of the simulation.
    """
    if not (0 < expected_doublet_rate < 1 and 0 < sim_doublet_ratio <= 20 and 0 <= (threshold or 0) <= 1):
        raise InputError(
            "expected_doublet_rate and threshold must lie between 0 and 1, and sim_doublet_ratio between 0 and 20."
        )
    if n_prin_comps < 1 or (n_neighbors is not None and n_neighbors < 1):
        raise InputError(f"n_prin_comps={n_prin_comps} and n_neighbors={n_neighbors} must be 1 or more.")
    adata = adata.copy() if copy else adata
    samples, names = batches_of(adata, batch_key) if batch_key else (Groups(np.zeros(adata.n_obs, np.int8), 1), [""])
    keys = [str(name).replace("/", "|") for name in names]  # a file would take a slash for a folder
    counts = counts_of(adata, "scrublet")
    require_counts(counts, "scrublet")
    options = ScrubletOptions(
        sim_doublet_ratio, expected_doublet_rate, n_prin_comps, n_neighbors, knn_dist_metric, random_state
    )
    parameters = {"expected_doublet_rate": expected_doublet_rate, "sim_doublet_ratio": sim_doublet_ratio}
    scores, called = np.full(adata.n_obs, np.nan, np.float32), np.zeros(adata.n_obs, bool)
    records: dict[str, Any] = {}
    for sample, found in groupby(scrublet_scores(counts.matrix, samples, options), lambda part: part.sample):
        parts = list(found)
        simulated = np.concatenate([part.simulated for part in parts])
        observed = np.concatenate([part.scores for part in parts])
        limit = threshold_for(observed, simulated, expected_doublet_rate) if threshold is None else threshold
        for part in parts:
            scores[part.rows], called[part.rows] = part.scores, part.scores > limit
        records[keys[sample]] = {
            "doublet_scores_sim": simulated,
            "doublet_parents": np.concatenate([part.parents for part in parts]),
            "parameters": parameters | {"n_neighbors": parts[0].n_neighbors, "random_state": random_state},
            "threshold": limit,
        }
    _report_unscored("Scrublet", batch_key, keys, records)
    adata.obs["doublet_score"], adata.obs["predicted_doublet"] = scores, called
    adata.uns["scrublet"] = {"batches": records, "batched_by": batch_key} if batch_key else records[""]
    return adata if copy else None
