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
    ranker = GeneRanker(method, n_bins)
    matrix, _ = values_to_select_on(adata, {"method": method, "layer": layer})
    found = labelled(adata, matrix, labels, None, ignore_labels)
    store_ranking(adata, found, ranker.fit(found.cells.matrix, found.labels), layer)
