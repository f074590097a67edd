"""The default steps of a run. Each looks at the data as it then is, and is skipped where it does not apply."""

from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from ...adapter.memory import held_by
from ...adapter.modalities import ANTIBODIES, PEAKS, feature_types
from ...adapter.sample_columns import finer_key
from ...adapter.values.expression import find_counts, find_expression
from ...adapter.values.held import held_in
from ...adapter.values.matrices import element_of
from ...engine import budget
from ...engine.progress import log
from ...preprocessing.tfidf import LogTfidf
from ...stats.totals import MIN_GENES
from ...tl.rank_genes_groups import all_genes_fit
from .steps import Step, declared

N_TOP_GENES = 2000
N_NEIGHBORS = 15
SHALLOW = 0.25  # a cell with this share of the median cell's genes is kept, however few they are
MOST_DROPPED = 0.05  # of the cells: past that, few genes are the mark of a type or a sample, not of damage
CELLS_PER_PC, FEWEST_PCS = 100, 30  # for the graph: the later components of a small data set are mostly noise
SMALLEST_BATCH = 20  # that votes on variable genes
MARKERS = {"method": "wilcoxon", "pts": True, "use_raw": False}
FEW_MARKERS = 100, 50, 20, 10, 5, 2  # kept for each cluster, where a list of all genes would not fit the budget
MARKERS_SHARE = 0.5  # of the budget, for those few with all that is held; the rest is for reading, and for the report
# For peaks, the usual choices of Signac and ArchR: components 2 to 30 of a truncated SVD, compared by their angle.
LSI = {"zero_center": False, "max_depth_correlation": 0.75, "tol": 1e-2}
LSI_COMPONENTS, FEWEST_CELLS_A_PEAK, MARKER_PEAKS = 30, 10, 2000

Arguments = dict[str, Any] | None


def default_steps(
    batch: str | None, clusters: str = "leiden", corrected: bool = True, *, doublets: bool = False
) -> list[Step]:
    """Return the default steps, none of which sees the labels.

    UMAP comes before Leiden so that another resolution does not repeat it. Damaged cells go after the gene filter,
    which could otherwise not use the gene totals of the first pass.
    """
    if_counts, by_sample = partial(_if_holding, {"counts"}), partial(_counts_by_sample, batch)
    doublet_filter = [
        Step("doublets", adapt=partial(_by_sample, batch)),
        Step("subset", {"obs": {"predicted_doublet": {"not": [True]}}}, _if_doublets_found),
    ]
    return [
        Step("calculate_qc_metrics", {"percent_top": None}, if_counts),
        Step("call_cells", adapt=partial(_if_droplets, batch)),
        Step("calculate_qc_metrics", {"percent_top": None}, _if_droplets_dropped),  # of the genes, without them
        Step("filter_cells", adapt=_cell_limit),
        Step("filter_genes", adapt=_gene_limit),
        Step("filter_damaged", adapt=by_sample),
        *(doublet_filter if doublets else []),
        Step("tfidf", adapt=partial(_if_counts_of, PEAKS, "TF-IDF and a truncated SVD"), usual=False),
        Step("clr", adapt=partial(_if_counts_of, ANTIBODIES, "centred log ratios"), usual=False),
        Step("normalize_total", {"target_sum": 1e4}, if_counts),
        Step("log1p", adapt=partial(_if_holding, {"counts", "normalized"})),
        Step("highly_variable_genes", {"n_top_genes": N_TOP_GENES}, partial(_variable_genes, batch)),
        Step("pca", adapt=_components),
        *([Step("harmony_integrate", {"key": batch, "theta": "auto"}, partial(_if_several, batch))] if batch else []),
        Step("neighbors", adapt=partial(_neighbors, batch if corrected else None)),
        Step("umap"),
        Step("leiden", {"resolution": "auto"}),
        Step("rank_genes_groups", {"groupby": clusters, **MARKERS}, partial(_markers, clusters)),
    ]


def condition_steps(expression_by: str | None, abundance_by: str | None) -> list[Step]:
    """Return the tests that end the default steps when a condition is named, each on its own column of groups."""
    return [
        Step("differential_expression", {"groupby": expression_by}, _if_counts_remain),
        Step("differential_abundance", {"groupby": abundance_by}, partial(_unless_one_group, abundance_by)),
    ]


def _if_counts_remain(adata: AnnData) -> Arguments:
    if find_counts(adata) is None:
        log.warning("Expression is not compared between conditions, since that needs counts and the input has none.")
        return None
    return {}


def _unless_one_group(groupby: str | None, adata: AnnData) -> Arguments:
    if groupby in adata.obs and adata.obs[groupby].nunique() == 1:
        log.warning(f"Abundance is not compared between conditions, since {groupby} has only one group.")
        return None
    return {}


def _holds(adata: AnnData) -> str:
    return held_in(element_of(adata)).kind


def _if_holding(values: set[str], adata: AnnData) -> Arguments:
    return {} if _holds(adata) in values else None


def _by_sample(batch: str | None, adata: AnnData) -> Arguments:
    return {"batch_key": key} if (key := finer_key(adata, batch)) else {}


def _counts_by_sample(batch: str | None, adata: AnnData) -> Arguments:
    return _by_sample(batch, adata) if _holds(adata) == "counts" else None


def _if_droplets(batch: str | None, adata: AnnData) -> Arguments:
    """Spatial data has no droplets, however many of its spots or cells are nearly empty."""
    return None if "spatial" in adata.obsm else _counts_by_sample(batch, adata)


def _are_all(modality: str, adata: AnnData) -> bool:
    return bool((feature_types(adata.var) == modality).all())


def _if_counts_of(modality: str, route: str, adata: AnnData) -> Arguments:
    if not _are_all(modality, adata) or _holds(adata) != "counts":
        return None
    log.info(f"The features are of the type {modality}, so the run uses {route}.")
    return {}


def _components(adata: AnnData) -> Arguments:
    if (held := held_in(element_of(adata))).kind == LogTfidf.yields:
        return LSI | {"n_comps": LSI_COMPONENTS if min(adata.shape) > 2 * LSI_COMPONENTS else None}
    return {} if held.is_new_kind else {"scale": True, "max_value": 10}


def _if_droplets_dropped(adata: AnnData) -> Arguments:
    return _if_holding({"counts"}, adata) if "call_cells" in adata.uns else None


def _if_doublets_found(adata: AnnData) -> Arguments:
    return {} if "doublets" in adata.uns and adata.obs["predicted_doublet"].any() else None


def _if_several(batch: str, adata: AnnData) -> Arguments:
    return {} if adata.obs[batch].nunique() > 1 else None


def _gene_limit(adata: AnnData) -> Arguments:
    usual = FEWEST_CELLS_A_PEAK if adata.n_obs >= 1000 and _are_all(PEAKS, adata) else 3
    return {"min_cells": usual if adata.n_obs >= 30 else 1} if _holds(adata) == "counts" else None


def _cell_limit(adata: AnnData) -> Arguments:
    if _holds(adata) != "counts" or "n_genes_by_counts" not in adata.obs:
        return None
    detected = adata.obs["n_genes_by_counts"].to_numpy()
    low, median = np.quantile(detected, [MOST_DROPPED, 0.5], method="lower")
    return {"min_genes": int(max(min(MIN_GENES, SHALLOW * median, low), 1))}


def _variable_genes(batch: str | None, adata: AnnData) -> Arguments:
    if _holds(adata) != "log":
        return None
    voting = batch and (adata.obs[batch].value_counts() >= SMALLEST_BATCH).sum() > 1
    return {"batch_key": batch, "min_batch_size": SMALLEST_BATCH} if voting else {}


def _neighbors(batch: str | None, adata: AnnData) -> Arguments:
    corrected = batch and _if_several(batch, adata) is not None and "X_pca_harmony" in adata.obsm
    n_neighbors = min(N_NEIGHBORS, max(adata.n_obs // 4, 2))
    use_rep, n_pcs = "X_pca_harmony" if corrected else "X_pca", max(adata.n_obs // CELLS_PER_PC, FEWEST_PCS)
    fewer = use_rep in adata.obsm and n_pcs < adata.obsm[use_rep].shape[1]
    metric = {"metric": "cosine"} if _holds(adata) == LogTfidf.yields else {}
    return {"n_neighbors": n_neighbors, "use_rep": use_rep, **metric} | ({"n_pcs": n_pcs} if fewer else {})


def _markers(clusters: str, adata: AnnData) -> Arguments:
    testable = clusters in adata.obs and (adata.obs[clusters].value_counts() > 1).sum() > 1
    held = held_in(element_of(adata))
    if held.is_new_kind and (found := find_expression(adata, use_raw=False)):
        held = found.held  # for Pearson residuals, the logged counts
    if not testable or not (held.kind == "log" or held.logarithm):
        return None
    limit = {"n_genes": MARKER_PEAKS} if held.kind == LogTfidf.yields else {}
    if all_genes_fit(adata.obs[clusters].nunique(), limit.get("n_genes", adata.n_vars)):
        return limit
    declaration, annotations = declared("rank_genes_groups"), sum(held_by(adata).values())
    for n_genes in FEW_MARKERS:
        arguments = declaration.with_defaults({"groupby": clusters, "n_genes": n_genes, **MARKERS})
        if budget.fits(declaration.cost.least_bytes(adata, arguments) + annotations + budget.held(), MARKERS_SHARE):
            break
    log.info(f"Only the top {n_genes} markers of each cluster are kept, since more would not fit the memory budget.")
    return {"n_genes": n_genes}
