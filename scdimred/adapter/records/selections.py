"""The stored form of selections and rankings: writing it to an AnnData, and reading it to repeat them."""

import json
import re
from collections.abc import Collection, Mapping
from fnmatch import translate
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...errors import InputError
from ...matrix.matrix import Matrix
from ...selection.classifiers.models import Classifier, describe_estimator
from ...selection.evaluation.cross_validation import Validation
from ...selection.options import SelectionOptions
from ...selection.result import PanelNotes
from ...selection.selectors import GeneRanker, GeneSelector
from ..annotations import gene_mask
from ..genes import find_gene_set, gene_aliases, match_genes, with_symbols
from ..labelled import Labelled
from ..lazy.array import as_element
from ..values.expression import unscaled
from ..values.held import require_logged
from ..values.matrices import matrix_of

Arguments = Mapping[str, Any]  # of tl.select_features
Record = Mapping[str, Any]  # a selection or ranking as it is stored in uns
Genes = str | Collection[str] | Collection[bool]

GENE_LISTS = ("candidates", "keep", "exclude")
NEED_TRUE_ZERO = ("max_expression", "min_detection", "max_total_expression", "capture")
REMEMBERED = ("labels", "labels_digest", "classes", "n_cells", "genes", "n_genes", "n_eligible", "params", "groups")


def named_genes(adata: AnnData, genes: Genes) -> np.ndarray:
    """Return the positions of the genes in a boolean column of `var`, a mask, or symbols, ids and patterns."""
    if (isinstance(genes, str) and genes in adata.var) or np.asarray(genes).dtype == bool:
        return np.flatnonzero(gene_mask(adata, genes))
    names = [genes] if isinstance(genes, str) else [str(name) for name in genes]
    patterns = [name for name, at in zip(names, match_genes(adata.var, names), strict=True) if at < 0 and "*" in name]
    found = find_gene_set(adata.var, [name for name in names if name not in patterns]).tolist()
    for pattern in patterns:
        matches = re.compile(translate(pattern), re.IGNORECASE).match
        hits = [at for alias in gene_aliases(adata.var) for at, name in enumerate(alias.tolist()) if matches(str(name))]
        if not hits:
            log.warning(f"No gene matches {pattern!r}.")
        found += hits
    return np.array(list(dict.fromkeys(found)), np.int64)


def values_to_select_on(adata: AnnData, arguments: Arguments, has_labels: bool = True) -> tuple[Matrix, float | None]:
    """Return the matrix, and the base of its logarithm where that matters.

    Scaling a gene changes no score, but bins, limits on expression and the search for clusters need the true zero.
    """
    layer = arguments.get("layer")
    limited = any(arguments.get(name) is not None for name in NEED_TRUE_ZERO)
    needs_zero = limited or not has_labels or arguments["method"] == "mutual_info"
    if not needs_zero and arguments["method"] != "panel":
        return matrix_of(adata, layer), None
    try:
        values = unscaled(adata, layer)
    except InputError:  # scaling has clipped them away; a panel can do without thinning its counts
        if needs_zero:
            raise
        return matrix_of(adata, layer), None
    if not has_labels and values.held.kind in ("counts", "normalized"):
        require_logged(values.element, "select_features without labels")
    return values.matrix, values.held.base if values.held.kind == "log" else None


def options_for(
    adata: AnnData, found: Labelled | None, arguments: Arguments, log_base: float | None
) -> SelectionOptions:
    """Return the checked options for these arguments, with the names of genes turned into positions."""
    unset = {name for name in ("scoring", "ridge", *GENE_LISTS) if arguments.get(name) is None}
    options = {name: value for name, value in arguments.items() if name != "layer" and name not in unset}
    options |= {name: named_genes(adata, options[name]) for name in GENE_LISTS if name in options}
    if found is not None and "cv" in options:
        options["cv"] = found.per_cell(options["cv"])
    return SelectionOptions(**options, log_base=log_base)


def _stored_arguments(
    adata: AnnData, found: Labelled | None, options: SelectionOptions, arguments: Arguments
) -> Record:
    """Return the arguments in a form that anndata can write, without those that are None."""
    params = {**arguments, "cv": options.repeatable_cv, "scoring": options.scoring, "ridge": options.ridge}
    for name in GENE_LISTS:
        if arguments[name] is not None:
            params[name] = adata.var_names[getattr(options, name)].to_numpy(object)
    if found is not None:
        model = options.model(found.cells.names)
        if model.priors is not None:
            params["priors"] = json.dumps(dict(zip(found.record["classes"], model.priors.tolist(), strict=True)))
        if model.estimator is not None:
            params["estimator"] = json.dumps(describe_estimator(model.estimator) or repr(model.estimator))
        if options.positive is not None:
            params["positive"] = str(options.positive)
    return {name: value for name, value in params.items() if value is not None}


def arguments_from(params: Record, estimator: Classifier) -> dict[str, Any]:
    """Return the arguments that were stored. `estimator` replaces one that could only be stored as text."""
    arguments = {name: value.item() if isinstance(value, np.generic) else value for name, value in params.items()}
    arguments |= {name: json.loads(params[name]) for name in ("priors", "estimator") if name in params}
    if isinstance(arguments.get("estimator"), str):
        if repr(estimator) != arguments["estimator"]:
            raise InputError(
                f"These genes were selected with {arguments['estimator']}, and that must be repeated in each fold. "
                "Pass the same estimator= again."
            )
        arguments["estimator"] = estimator
    return arguments


def _earlier_selections(adata: AnnData) -> dict[str, Record]:
    """Return short records of the selections that a new one replaces, since their genes may still be in use."""
    if (last := adata.uns.get("select_features")) is None:
        return {}
    same = ("labels_digest", "genes")
    others = [old for old in last["earlier"].values() if not all(np.array_equal(old[key], last[key]) for key in same)]
    records = [{key: value for key, value in last.items() if key in REMEMBERED}, *others]
    return {f"{age:04}": record for age, record in enumerate(records)}


def store_selection(
    adata: AnnData, found: Labelled | None, fitted: GeneSelector, arguments: Arguments, groups: object, note: str | None
) -> None:
    """Write `var["selected"]` and `uns["select_features"]`. `note` says why no held-out score was asked for."""
    names, selection, options = adata.var_names.to_numpy(object), fitted.selection, fitted.options
    record = _without_labels(adata) if found is None else dict(found.record)
    record |= {
        "genes": names[selection.genes],
        "scores": selection.scores,
        "sizes": selection.sizes,
        "criterion": options.criterion,
        "removed": names[selection.removed],
        "n_genes": adata.n_vars,
        "n_eligible": selection.n_eligible,
        "n_candidates": selection.n_candidates,
        "n_scored_cells": selection.n_scored_cells,
        "stopped_gaining_at": selection.stopped_gaining_at,
        "neighbors_kept": selection.neighbors_kept,
        "curve": selection.curve,
        "earlier": _earlier_selections(adata),
        "params": _stored_arguments(adata, found, options, arguments),
    }
    if groups is not None:
        record["groups"] = groups if isinstance(groups, str | bool) else ""
    if selection.notes is not None:
        record |= _stored_notes(
            selection.notes, adata.var, selection.genes, None if found is None else record["classes"]
        )
    if isinstance(tested := fitted.held_out, Validation):
        record |= {
            "held_out_score": tested.score,
            "held_out_interval": np.array(tested.interval),
            "held_out_pvalue": tested.pvalue,
            "held_out_confusion": tested.confusion,
            "held_out_model": tested.model,
            "n_held_out_cells": int(tested.confusion.sum()),
            "n_held_out_folds": len(tested.fold_scores),
        }
    else:
        record["held_out_note"] = note or tested
    adata.var["selected"] = np.isin(np.arange(adata.n_vars), selection.genes)
    adata.uns["select_features"] = {key: value for key, value in record.items() if value is not None}


def _without_labels(adata: AnnData) -> dict[str, Any]:
    return {"labels": "", "labels_digest": "", "classes": np.array([], object), "n_cells": adata.n_obs, "n_left_out": 0}


def _stored_notes(notes: PanelNotes, var: pd.DataFrame, genes: np.ndarray, classes: np.ndarray | None) -> Record:
    """Return a panel's tables. Without labels, the classes were clusters that the user never sees."""
    names = var.index.to_numpy(object)
    columns = {"gene": names[genes]}
    if classes is not None:
        columns["high_in"] = np.array(["; ".join(classes[codes]) for codes in notes.high_in], object)
        columns["low_in"] = np.array(["; ".join(classes[codes]) for codes in notes.low_in], object)
    columns["spare"] = np.where(notes.spares < 0, "", names[notes.spares])
    panel = pd.DataFrame(columns, dtype=object).assign(spare_correlation=notes.spare_correlations)
    record = {"panel": with_symbols(panel, var, "gene", "spare")}
    if classes is not None and notes.unseparated:
        first, second, accuracy = map(list, zip(*notes.unseparated, strict=True))
        pairs = pd.DataFrame({"first": classes[first], "second": classes[second]}, dtype=object)
        record["unseparated"] = pairs.assign(accuracy=accuracy)
    return record | {"total_expression": notes.total_expression}


def store_ranking(adata: AnnData, found: Labelled, fitted: GeneRanker, layer: str | None) -> None:
    """Write the scores to `var` and `varm`, and the order of the genes to `uns["rank_features"]`."""
    method, best = fitted.method, fitted.best
    adata.var[method], adata.varm[method] = fitted.scores, as_element(fitted.by_class)
    if fitted.edges is not None:
        adata.varm["mutual_info_edges"] = fitted.edges
    if fitted.pvalues is not None:
        adata.var["f_test_pvalue"] = fitted.pvalues

    names, classes = adata.var_names.to_numpy(object), found.record["classes"].repeat(best.genes.shape[1])
    by_class = pd.DataFrame({"class": classes, "gene": names[best.genes].ravel()}, dtype=object)
    arguments = {"method": method, "n_bins": fitted.n_bins, "layer": layer}
    record = found.record | {
        "genes": names[fitted.order],
        "n_genes": adata.n_vars,
        "n_eligible": int(np.count_nonzero(fitted.scores)),
        "by_class": with_symbols(by_class.assign(score=best.scores.ravel()), adata.var, "gene"),
        "params": {name: value for name, value in arguments.items() if value},
    }
    adata.uns["rank_features"] = {**adata.uns.get("rank_features", {}), method: record}


def stored_selections(adata: AnnData) -> list[Record]:
    """Return the records of the selections, latest first, and then of the rankings. Each has `genes`, best first."""
    last = adata.uns.get("select_features")
    selections = [] if last is None else [last, *(last["earlier"][age] for age in sorted(last["earlier"]))]
    return [*selections, *adata.uns.get("rank_features", {}).values()]
