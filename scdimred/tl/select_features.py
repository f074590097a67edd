"""Choosing a panel of genes that tell the classes apart."""

from typing import Any

from anndata import AnnData

from ..adapter.labelled import donors_of, labelled, refuse_split_donors
from ..adapter.records.leaks import leak_reason
from ..adapter.records.selections import Record, options_for, store_selection, values_to_select_on
from ..adapter.steps.decorator import step
from ..engine.progress import log
from ..errors import InputError, check_numbers, counted
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.options import METHODS, WRAPPERS
from ..selection.selectors import GeneSelector

WRAPPER_ARGUMENTS = ("estimator", "scoring", "positive", "priors", "ridge", "tol")
NAMED_PAIRS = 5


@step(
    needs=["obs/{labels}", "obs/{groups}"],
    makes=["var/selected", "uns/select_features"],
    choices={"method": METHODS},
    describes="obs/{labels}",
)
def select_features(
    adata: AnnData,
    labels: Any = None,
    method: str | None = None,
    *,
    n_features: int | None = None,
    cv: Any = 5,
    scoring: str | None = None,
    positive: Any = None,
    groups: Any = None,
    candidates: Any = None,
    keep: Any = None,
    exclude: Any = None,
    max_expression: float | None = None,
    min_detection: float | None = None,
    max_total_expression: float | None = None,
    gene_loss: float | None = None,
    capture: float | None = None,
    max_candidates: int | None = None,
    estimator: Any = None,
    priors: Any = None,
    ridge: float | None = None,
    tol: float | None = None,
    n_bins: int | None = None,
    held_out: bool = True,
    curve: bool = False,
    n_permutations: int = 0,
    layer: str | None = None,
    ignore_labels: IgnoreLabels = IGNORED,
    random_state: int = 0,
) -> None:
    """Choose a panel of genes that tells the labels apart, and score it on held-out cells.

    Writes `var["selected"]`. `uns["select_features"]` holds the `genes` in the order chosen, the `scores` along the
    way, and the `held_out_score` with its `held_out_interval`. If there is no such score, `held_out_note` says why.

    The genes are chosen on all the cells. The held-out score is that of `tl.cross_validate`, which repeats the whole
    selection without each fold.

    The method "panel" also writes the table `panel`, with the classes that each gene separates and a spare gene to
    replace it. The table `unseparated` lists any pairs of classes that no genes tell apart.

    Parameters
    ----------
    labels
        A column of `obs`, or a class for each cell. Cells without one are left out. With None, the panel is the one
        that best keeps apart the neighbourhoods of the cells.
    method
        "panel" keeps adding the gene that best separates the pairs of classes that still overlap, so its first k genes
        are the panel of size k. "forward" and "backward" add or remove one gene at a time, by cross-validation. "mrmr"
        takes relevant genes that are not redundant. A method of `tl.rank_features` takes its top genes. Default:
        "panel", or "forward" if `estimator`, `scoring`, `positive`, `priors`, `ridge` or `tol` is given.
    n_features
        The number of genes, counting those of `keep`. By default "forward" and "backward" stop by `tol`, and the other
        methods take 50.
    cv, scoring, positive, groups, estimator, priors, ridge, n_permutations
        As for `tl.cross_validate`. With `groups`, "panel" also prefers genes that work in every donor.
    candidates, keep, exclude
        The genes to choose from, those that must be in the panel, and those that must not. `keep` wins over `exclude`.
        Each is a list of symbols, ids and patterns such as `"RPL*"`, a mask, or a boolean column of `var`.
    max_expression
        Leave out the genes whose mean in any class is above this, in the units of X before scaling.
    min_detection
        For "panel": a gene must be detected in this share of the cells of at least one class.
    max_total_expression
        For "panel": the most that the panel's genes may add up to in the average cell of any class. The units are
        those of X before the logarithm, such as counts per 10,000.
    gene_loss
        For "panel": the share of the genes that may fail in the assay. No pair of classes then depends on one gene.
    capture
        For "panel": the genes must also work with only this share of the counts, as in a less sensitive assay.
        Default: a third, if the values come from counts. 1 chooses for the full depth alone.
    max_candidates
        First narrow the candidates to this many, taking each class's best in turn. Default: 500 to 2,000, by the number
        of classes; and 200 for "backward" or a search with an `estimator`.
    tol
        Without `n_features`, stop when adding or removing a gene raises the score by less than this. It may be
        negative.
    n_bins
        For "mutual_info", as for `tl.rank_features`.
    held_out
        If False, skip the held-out score.
    curve
        Also write the table `curve`: the held-out score by panel size, beside that of as many plain markers. Those are
        each class's best genes by a t-test, taken in turn. It needs `held_out` and at most 30 folds. `scdimred run`
        sets it.
    layer
        Read this layer instead of X.
    ignore_labels
        Labels that mean "no class".
    random_state
        Seed of the folds, and of the sample that is scored on large data.
    """
    arguments = {"n_features": n_features, "cv": cv, "scoring": scoring, "positive": positive}
    arguments |= {"candidates": candidates, "keep": keep, "exclude": exclude, "max_expression": max_expression}
    arguments |= {"min_detection": min_detection, "max_total_expression": max_total_expression}
    arguments |= {"gene_loss": gene_loss, "capture": capture, "max_candidates": max_candidates}
    arguments |= {"estimator": estimator, "priors": priors, "ridge": ridge}
    arguments |= {"tol": tol, "n_bins": n_bins, "layer": layer, "random_state": random_state}
    if method is None:
        method = "forward" if any(arguments[name] is not None for name in WRAPPER_ARGUMENTS) else "panel"
    arguments["method"] = method
    check_numbers(0, whole=True, n_permutations=n_permutations)
    if n_permutations and (labels is None or not held_out):
        raise InputError("n_permutations= tests the held-out score, so it needs labels= and held_out=True.")
    if labels is None and (given := [name for name in WRAPPER_ARGUMENTS if arguments[name] is not None]):
        raise InputError(f"{given[0]}= is about predicting classes, so it needs labels=.")

    matrix, log_base = values_to_select_on(adata, arguments, has_labels=labels is not None)
    found = None if labels is None else labelled(adata, matrix, labels, groups, ignore_labels)
    selector = GeneSelector(options_for(adata, found, arguments, log_base))
    why_unscored: str | None
    if found is None:
        donors, why_unscored = donors_of(adata, groups)[0], "It was chosen without labels."
        selector.fit(matrix, None, None if donors is None else donors.codes)
    else:
        if held_out or method in WRAPPERS:
            refuse_split_donors(adata, found, groups)
        allowed = selector.options.allowed_genes(adata.n_vars)
        why_unscored = leak_reason(adata, found, allowed) if held_out else "held_out=False was passed."
        scores: dict[str, Any] = {"held_out": why_unscored is None, "n_permutations": n_permutations, "curve": curve}
        selector.fit(found.cells.matrix, found.labels, found.donors, **scores)
    store_selection(adata, found, selector, arguments, groups, why_unscored)
    _warn(adata.uns["select_features"])


def _warn(record: Record) -> None:
    params, count = record["params"], len(record["genes"])
    if count < params.get("n_features", 0):
        reason = "fits within max_total_expression" if "max_total_expression" in params else "varies"
        log.warning(f"Chose {counted(count, 'gene')}, not {params['n_features']}, as no other candidate {reason}.")
    if size := record.get("stopped_gaining_at"):
        if params["method"] == "forward":
            log.warning(f"The score stopped rising at {size} of {count} genes. For large panels, use method='panel'.")
        else:
            log.warning(f"The score fell when genes were removed below {size}, so a panel of {size} may do better.")
    if (pairs := record.get("unseparated")) is not None:
        named = "; ".join((pairs["first"] + " and " + pairs["second"])[:NAMED_PAIRS])
        more = f"; and {counted(len(pairs) - NAMED_PAIRS, 'more pair')}" if len(pairs) > NAMED_PAIRS else ""
        log.warning(f"No panel separates these classes well, even with genes chosen for them alone: {named}{more}.")
