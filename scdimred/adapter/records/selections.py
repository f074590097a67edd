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
from ...selection.classifiers.models import Classifier, describe_estimator
from ...selection.evaluation.held_out import HeldOut, repeatable_cv
from ...selection.options import WRAPPERS, SelectionOptions
from ...selection.ranking import top_columns
from ...selection.selectors import GeneRanker, GeneSelector
from ..annotations import gene_mask
from ..genes import find_genes, gene_aliases, match_genes
from ..labelled import Labelled

Arguments = Mapping[str, Any]  # of tl.select_features
Record = Mapping[str, Any]  # a selection or ranking as it is stored in uns
Genes = str | Collection[str] | Collection[bool]

GENE_LISTS = ("candidates", "keep", "exclude")
LISTED_BY_CLASS = 100
REMEMBERED = ("labels", "labels_digest", "classes", "n_cells", "genes", "n_genes", "n_eligible", "params", "groups")


def named_genes(adata: AnnData, genes: Genes) -> np.ndarray:
    """Return the positions of the genes in a boolean column of `var`, a mask, or symbols, ids and patterns."""
    if (isinstance(genes, str) and genes in adata.var) or np.asarray(genes).dtype == bool:
        return np.flatnonzero(gene_mask(adata, genes))
    names = [genes] if isinstance(genes, str) else [str(name) for name in genes]
    patterns = [name for name, at in zip(names, match_genes(adata.var, names), strict=True) if at < 0 and "*" in name]
    found = find_genes(adata.var, [name for name in names if name not in patterns]).tolist()
    for pattern in patterns:
        matches = re.compile(translate(pattern), re.IGNORECASE).match
        hits = [at for alias in gene_aliases(adata.var) for at, name in enumerate(alias.tolist()) if matches(str(name))]
        if not hits:
            log.warning(f"No gene matches {pattern!r}.")
        found += hits
    return np.array(list(dict.fromkeys(found)), np.int64)


def needs_true_zero(arguments: Arguments) -> bool:
    """Return whether the selection must read the values from before scaling."""
    return arguments["method"] == "mutual_info" or arguments.get("max_expression") is not None


def selector_for(adata: AnnData, found: Labelled, arguments: Arguments) -> GeneSelector:
    """Return the selector for these arguments, with the names of genes turned into positions."""
    options = {name: value for name, value in arguments.items() if name != "layer"}
    for name in GENE_LISTS:
        if (genes := options.pop(name, None)) is not None:
            options[name] = named_genes(adata, genes)
    return GeneSelector(SelectionOptions(**options | {"cv": found.per_cell(options.get("cv", 5))}))


def _stored_arguments(adata: AnnData, found: Labelled, options: SelectionOptions, arguments: Arguments) -> Record:
    """Return the arguments in a form that anndata can write, without those that are None."""
    params, model = {**arguments, "cv": repeatable_cv(options)}, options.model(found.cells.names)
    for name in GENE_LISTS:
        if arguments[name] is not None:
            params[name] = adata.var_names[getattr(options, name)].to_numpy(object)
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
    adata: AnnData, found: Labelled, fitted: GeneSelector, arguments: Arguments, groups: object, note: str | None
) -> None:
    """Write `var["selected"]` and `uns["select_features"]`. `note` says why no held-out score was asked for."""
    names, selection, options = adata.var_names.to_numpy(object), fitted.selection, fitted.options
    record = found.record | {
        "genes": names[selection.genes],
        "scores": selection.scores,
        "sizes": selection.sizes,
        "criterion": options.scoring if options.method in WRAPPERS else options.method,
        "removed": names[selection.removed],
        "n_genes": adata.n_vars,
        "n_eligible": selection.n_eligible,
        "n_candidates": selection.n_candidates,
        "n_scored_cells": selection.n_scored_cells,
        "earlier": _earlier_selections(adata),
        "params": _stored_arguments(adata, found, options, arguments),
    }
    if groups is not None:
        record["groups"] = groups if isinstance(groups, str | bool) else ""
    if isinstance(tested := fitted.held_out, HeldOut):
        record |= {"held_out_score": tested.score, "held_out_confusion": tested.confusion}
        record |= {"held_out_model": tested.model}
        record |= {"n_held_out_cells": int(tested.confusion.sum()), "n_held_out_folds": tested.n_folds}
    else:
        record["held_out_note"] = note or tested
    adata.var["selected"] = np.isin(np.arange(adata.n_vars), selection.genes)
    adata.uns["select_features"] = record


def store_ranking(adata: AnnData, found: Labelled, fitted: GeneRanker, layer: str | None) -> None:
    """Write the scores to `var` and `varm`, and the order of the genes to `uns["rank_features"]`."""
    method, scores = fitted.method, fitted.scores
    adata.var[method], adata.varm[method] = scores.overall, scores.by_class.T
    if fitted.edges is not None:
        adata.varm["mutual_info_edges"] = fitted.edges
    if fitted.pvalues is not None:
        adata.var["f_test_pvalue"] = fitted.pvalues

    names, best = adata.var_names.to_numpy(object), top_columns(scores.by_class, LISTED_BY_CLASS)
    by_class = pd.DataFrame({"class": found.record["classes"].repeat(best.shape[1]), "gene": names[best].ravel()})
    by_class = by_class.astype(object).assign(score=np.take_along_axis(scores.by_class, best, axis=1).ravel())
    arguments = {"method": method, "n_bins": fitted.n_bins, "layer": layer}
    record = found.record | {
        "genes": names[fitted.order],
        "n_genes": adata.n_vars,
        "n_eligible": int(np.count_nonzero(scores.overall)),
        "by_class": by_class,
        "params": {name: value for name, value in arguments.items() if value},
    }
    adata.uns["rank_features"] = {**adata.uns.get("rank_features", {}), method: record}


def stored_selections(adata: AnnData) -> list[Record]:
    """Return the records of the selections, latest first, and then of the rankings. Each has `genes`, best first."""
    last = adata.uns.get("select_features")
    selections = [] if last is None else [last, *(last["earlier"][age] for age in sorted(last["earlier"]))]
    return [*selections, *adata.uns.get("rank_features", {}).values()]
