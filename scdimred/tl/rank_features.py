"""Ranking genes by how well each alone tells the classes apart."""

from typing import Any

from anndata import AnnData

from ..adapter.labelled import labelled
from ..adapter.records.selections import store_ranking, values_to_select_on
from ..adapter.steps.decorator import step
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.ranking import RANKINGS
from ..selection.selectors import GeneRanker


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
    """Score each gene by how well it alone tells the labels apart.

    Higher is better, and a constant gene scores 0. Writes `var[method]`, and in `varm[method]` the scores for each
    class against the rest. `uns["rank_features"][method]` holds the `genes` from best to worst, the `classes`, and each
    class's best genes in `by_class`.

    Parameters
    ----------
    labels
        A column of `obs`, or a class for each cell. Cells without one are left out.
    method
        "fisher" is the variance between classes over that within them. "f_test" is the F statistic of a one-way ANOVA,
        and also writes `var["f_test_pvalue"]`. "correlation" is the largest absolute Pearson correlation with
        membership of a class; `varm` keeps the signs. "mutual_info" is the mutual information in nats, on binned
        values, and also writes `varm["mutual_info_edges"]`.
    n_bins
        For "mutual_info", the number of bins of about equal count, not counting the bin for zero. Default: 8, or fewer
        for few cells.
    layer
        Read this layer instead of X.
    ignore_labels
        Labels that mean "no class".
    """
    ranker = GeneRanker(method, n_bins)
    matrix, _ = values_to_select_on(adata, {"method": method, "layer": layer})
    found = labelled(adata, matrix, labels, None, ignore_labels)
    store_ranking(adata, found, ranker.fit(found.cells.matrix, found.labels), layer)
