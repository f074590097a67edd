"""Choosing a panel of genes that tell the classes apart."""

from typing import Any

from anndata import AnnData

from ..adapter.labelled import labelled, refuse_split_donors, values_for
from ..adapter.records.leaks import leak_reason
from ..adapter.records.selections import needs_true_zero, selector_for, store_selection
from ..adapter.steps.decorator import step
from ..engine.progress import log
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.classifiers.models import RIDGE
from ..selection.options import METHODS, WRAPPERS


@step(
    needs=["obs/{labels}", "obs/{groups}"],
    makes=["var/selected", "uns/select_features"],
    choices={"method": METHODS},
    describes="obs/{labels}",
)
def select_features(
    adata: AnnData,
    labels: Any,
    method: str = "forward",
    *,
    n_features: int | None = None,
    cv: Any = 5,
    scoring: str = "balanced_accuracy",
    positive: Any = None,
    groups: Any = None,
    candidates: Any = None,
    keep: Any = None,
    exclude: Any = None,
    max_expression: float | None = None,
    max_candidates: int | None = None,
    estimator: Any = None,
    priors: Any = None,
    ridge: float = RIDGE,
    tol: float | None = None,
    n_bins: int | None = None,
    held_out: bool = True,
    layer: str | None = None,
    ignore_labels: IgnoreLabels = IGNORED,
    random_state: int = 0,
) -> None:
    """Choose the few genes that best tell the classes apart, and score that choice on cells it never saw.

    Writes `var["selected"]`, and in `uns["select_features"]` the `genes` in the order chosen, the `scores` along the
    way and the `held_out_score`. The genes come from all the cells. The held-out score comes from repeating the whole
    selection without a fold and testing on that fold. Where it is absent, `held_out_note` says why.

    Parameters
    ----------
    labels
        A column of `obs`, or a class for each cell. Cells without one are left out.
    method
        "forward" or "backward" add or remove the gene that cross-validation likes best. "mrmr" trades relevance
        against redundancy. A method of :func:`rank_features` takes its top genes.
    n_features
        How many genes, those of `keep` included. By default "forward" and "backward" go on while the score does not
        suffer, and the other methods take 50.
    cv, scoring, positive, groups, estimator, priors, ridge
        As for :func:`cross_validate`.
    candidates, keep, exclude
        The genes to choose from, those that must be in the panel, and those that must not unless they are in `keep`.
        Each is a list of symbols, ids and patterns such as "RPL*", a mask, or a boolean column of `var`.
    max_expression
        Leave out the genes whose mean in any class is above this, in the units of X before scaling.
    max_candidates
        Narrow the candidates to this many, taking each class's best in turn. Default: 50 a class, between 500 and
        2,000, where there are over 2,000 genes and over 2²² values; and 200 for "backward" or an `estimator`.
    tol
        Without `n_features`, stop when the best move gains less than this. It may be negative.
    n_bins
        For "mutual_info", as for :func:`rank_features`.
    held_out
        If False, skip the held-out score.
    layer
        Read this layer instead of X.
    ignore_labels
        Labels that mean "no class".
    random_state
        Seed of the folds, and of the sample that is scored on large data.
    """
    arguments = {"method": method, "n_features": n_features, "cv": cv, "scoring": scoring, "positive": positive}
    arguments |= {"candidates": candidates, "keep": keep, "exclude": exclude, "max_expression": max_expression}
    arguments |= {"max_candidates": max_candidates, "estimator": estimator, "priors": priors, "ridge": ridge}
    arguments |= {"tol": tol, "n_bins": n_bins, "layer": layer, "random_state": random_state}
    found = labelled(adata, values_for(adata, layer, needs_true_zero(arguments)), labels, groups, ignore_labels)
    selector = selector_for(adata, found, arguments)
    if held_out or method in WRAPPERS:
        refuse_split_donors(adata, found, groups)
    allowed = selector.options.allowed_genes(adata.n_vars)
    why_unscored = leak_reason(adata, found, allowed) if held_out else "held_out=False was passed."
    selector.fit(found.cells.matrix, found.labels, found.donors, held_out=why_unscored is None)
    if n_features and (count := len(selector.selection.genes)) < n_features:
        log.warning(f"Only {count} candidates vary, so those were chosen in place of {n_features}.")
    store_selection(adata, found, selector, arguments, groups, why_unscored)
