"""Ranking genes by how well each alone tells the classes apart."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.labelled import labelled, values_for
from ..adapter.steps.decorator import step
from ..errors import InputError, check_count
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.ranking import RANKINGS, default_edges, f_test_pvalues, from_moments, mutual_info, top_columns
from ..selection.splits import Folds
from ..stats.pooling import pooled

LISTED_BY_CLASS = 100
MOST_BINS = 256


@step(
    needs=["obs/{labels}"],
    makes=["uns/rank_features", "var/{method}*", "varm/{method}*"],
    choices={"method": RANKINGS},
)
def rank_features(
    adata: AnnData,
    labels: Any,
    method: str = "fisher",
    *,
    n_bins: int | None = None,
    layer: str | None = None,
    ignore_labels: IgnoreLabels = IGNORED,
) -> None:
    """Score every gene against the labels, in one pass. Higher is better, and a constant gene scores 0.

    Writes `var[method]`; the scores of each class against the rest in `varm[method]`; and in
    `uns["rank_features"][method]` the `genes` from best to worst, the `classes`, and each class's best in `by_class`.

    Parameters
    ----------
    labels
        A column of `obs`, or a class for each cell. Cells without one are left out.
    method
        "correlation": the largest absolute Pearson correlation with belonging to a class; `varm` keeps the signs.
        "mutual_info": the information gain in nats, on binned values; writes `varm["mutual_info_edges"]` too.
        "fisher": the scatter between classes over the scatter within them.
        "f_test": the F statistic of a one-way ANOVA; writes `var["f_test_pvalue"]` too.
    n_bins
        For "mutual_info", the bins of about equal count beside the bin for zero. Default: 8, or fewer for few cells.
    layer
        Read this layer instead of X.
    ignore_labels
        Labels that mean "no class".
    """
    check_count("n_bins", n_bins)
    if n_bins is not None and (method != "mutual_info" or n_bins > MOST_BINS):
        raise InputError(f"n_bins= applies to method='mutual_info', and may be at most {MOST_BINS}.")
    found = labelled(adata, values_for(adata, layer, method == "mutual_info"), labels, None, ignore_labels)
    cells = found.cells
    if method == "mutual_info":
        edges = default_edges(cells, n_bins)
        ranking = mutual_info(cells, edges)
        adata.varm["mutual_info_edges"] = edges
    else:
        ranking = from_moments(pooled(cells.moments(Folds.whole(len(cells)))), method)
    adata.var[method], adata.varm[method] = ranking.overall, ranking.by_class.T
    if method == "f_test":
        adata.var["f_test_pvalue"] = f_test_pvalues(ranking.overall, cells.sizes)

    names, best = adata.var_names.to_numpy(object), top_columns(ranking.by_class, LISTED_BY_CLASS)
    by_class = pd.DataFrame({"class": found.record["classes"].repeat(best.shape[1]), "gene": names[best].ravel()})
    by_class = by_class.astype(object).assign(score=np.take_along_axis(ranking.by_class, best, axis=1).ravel())
    params = {name: value for name, value in {"method": method, "n_bins": n_bins, "layer": layer}.items() if value}
    record = {"genes": names[np.argsort(-ranking.overall, kind="stable")], "n_genes": adata.n_vars}
    record |= {"n_eligible": int(np.count_nonzero(ranking.overall))}
    record |= found.record | {"by_class": by_class, "params": params}
    adata.uns["rank_features"] = {**adata.uns.get("rank_features", {}), method: record}
