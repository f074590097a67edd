"""Choosing a panel of genes that tell the classes apart."""

from typing import Any

import numpy as np
from anndata import AnnData

from ..adapter.labelled import labelled, refuse_split_donors, values_for
from ..adapter.records.selections import earlier_selections, leak_reason, needs_true_zero, plain_params, recipe_from
from ..adapter.steps.decorator import step
from ..engine.progress import log
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.by_fold import METHODS, WRAPPERS
from ..selection.classifiers.models import RIDGE
from ..selection.evaluation.held_out import repeatable_cv, select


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
    options = {"method": method, "n_features": n_features, "cv": cv, "scoring": scoring, "positive": positive}
    options |= {"candidates": candidates, "keep": keep, "exclude": exclude, "max_expression": max_expression}
    options |= {"max_candidates": max_candidates, "estimator": estimator, "priors": priors, "ridge": ridge, "tol": tol}
    options |= {"n_bins": n_bins, "layer": layer, "random_state": random_state}
    found = labelled(adata, values_for(adata, layer, needs_true_zero(options)), labels, groups, ignore_labels)
    recipe = recipe_from(adata, found, options)
    if held_out or method in WRAPPERS:
        refuse_split_donors(adata, found, groups)
    unscored = leak_reason(adata, found, recipe.pool) if held_out else "held_out=False was passed."
    panel, tested = select(found.cells, recipe, unscored)
    if n_features and len(panel.genes) < n_features:
        log.warning(f"Only {len(panel.genes)} candidates vary, so those were chosen in place of {n_features}.")

    names = adata.var_names.to_numpy(object)
    record = found.record | {
        "genes": names[panel.genes],
        "scores": panel.scores,
        "sizes": panel.sizes,
        "criterion": scoring if method in WRAPPERS else method,
        "removed": names[panel.removed],
        "n_genes": adata.n_vars,
        "n_eligible": panel.n_eligible,
        "n_candidates": panel.n_candidates,
        "n_scored_cells": panel.n_scored_cells,
        "earlier": earlier_selections(adata),
        "params": plain_params(adata, found, recipe, options | {"cv": repeatable_cv(recipe)}),
    }
    if groups is not None:
        record["groups"] = groups if isinstance(groups, str | bool) else ""
    if isinstance(tested, str):
        record["held_out_note"] = tested
    else:
        record |= {"held_out_score": tested.score, "held_out_confusion": tested.confusion}
        record |= {"held_out_model": tested.model}
        record |= {"n_held_out_cells": int(tested.confusion.sum()), "n_held_out_folds": tested.n_folds}
    adata.var["selected"] = np.isin(np.arange(adata.n_vars), panel.genes)
    adata.uns["select_features"] = record
