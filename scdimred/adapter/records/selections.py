"""Selections as they are recorded in `uns`, so that a later score can repeat them or refuse to be fooled by them."""

import json
import re
from collections.abc import Mapping
from fnmatch import translate
from numbers import Real
from typing import Any

import numpy as np
from anndata import AnnData

from ...engine.progress import log
from ...errors import InputError, check_choice, check_count
from ...metrics.classification import Scoring
from ...selection.by_fold import METHODS, WRAPPERS, Recipe
from ...selection.classifiers.models import RIDGE, Model, describe_estimator
from ..annotations import find_genes, gene_aliases, gene_mask, match_genes
from ..labelled import Labelled

Options = Mapping[str, Any]  # the arguments of tl.select_features
REMEMBERED = ("labels", "labels_digest", "classes", "n_cells", "genes", "n_genes", "n_eligible", "params", "groups")


def named_genes(adata: AnnData, genes: Any) -> np.ndarray:
    """Positions, from a boolean column of `var`, a mask, or symbols and ids. "RPL*" is a pattern."""
    if genes is None:
        return np.empty(0, np.int64)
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


def needs_true_zero(options: Options) -> bool:
    return options["method"] == "mutual_info" or options.get("max_expression") is not None


def recipe_from(adata: AnnData, found: Labelled, options: Options) -> Recipe:
    """Checks the options, and turns names into positions."""
    method, size, names = options["method"], options.get("n_features"), found.cells.names
    check_choice("method", method, METHODS)
    for name in ("n_features", "max_candidates", "n_bins"):
        check_count(name, options.get(name))
    for name, methods in {"tol": WRAPPERS, "max_candidates": ("mrmr", *WRAPPERS), "n_bins": ("mutual_info",)}.items():
        if options.get(name) is not None and method not in methods:
            raise InputError(f"{name}= applies to method={' or '.join(map(repr, methods))}, not to {method!r}.")
    for name in ("tol", "max_expression"):
        if options.get(name) is not None and not (isinstance(options[name], Real) and np.isfinite(options[name])):
            raise InputError(f"{name}={options[name]!r} must be a number.")
    if size is not None and options.get("tol") is not None:
        raise InputError("n_features= and tol= are two ways to stop. Give one of them.")
    required, excluded = named_genes(adata, options.get("keep")), named_genes(adata, options.get("exclude"))
    if size is not None and size < len(required):
        raise InputError(f"n_features={size} is fewer than the {len(required)} genes of keep=, which count towards it.")
    allowed = np.full(adata.n_vars, options.get("candidates") is None)
    allowed[named_genes(adata, options.get("candidates"))] = True
    allowed[excluded], allowed[required] = False, True
    if not allowed.any():
        raise InputError("No gene is left to choose. Loosen candidates= or exclude=.")
    return Recipe(
        method,
        size,
        np.flatnonzero(allowed),
        required,
        options.get("max_expression"),
        options.get("max_candidates"),
        found.per_cell(options.get("cv", 5)),
        Scoring.of(options.get("scoring", "balanced_accuracy"), options.get("positive"), names),
        Model.of(options.get("priors"), options.get("ridge", RIDGE), options.get("estimator"), names),
        options.get("tol"),
        options.get("n_bins"),
        options.get("random_state", 0),
    )


def plain_params(adata: AnnData, found: Labelled, recipe: Recipe, options: Options) -> dict[str, Any]:
    """The options in a form that anndata writes and `options_from` reads. Those left out are absent."""
    names, params = found.record["classes"], dict(options)
    for name in ("candidates", "keep", "exclude"):
        if options[name] is not None:
            params[name] = adata.var_names[named_genes(adata, options[name])].to_numpy(object)
    if options["priors"] is not None:
        params["priors"] = json.dumps(dict(zip(names, np.asarray(recipe.model.priors).tolist(), strict=True)))
    if options["estimator"] is not None:
        params["estimator"] = json.dumps(describe_estimator(recipe.model.estimator) or repr(recipe.model.estimator))
    if options["positive"] is not None:
        params["positive"] = str(options["positive"])
    return {name: value for name, value in params.items() if value is not None}


def options_from(params: Options, estimator: Any) -> dict[str, Any]:
    """`estimator` stands in for one that could only be recorded as text."""
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in params.items()}
    options |= {name: json.loads(params[name]) for name in ("priors", "estimator") if name in params}
    if isinstance(options.get("estimator"), str):
        if repr(estimator) != options["estimator"]:
            raise InputError(
                f"These genes were selected with {options['estimator']}, and that must be repeated in each fold. "
                "Pass the same estimator= again."
            )
        options["estimator"] = estimator
    return options


def _same_labels(record: Options, found: Labelled) -> bool:
    ours = found.record
    if record["labels_digest"] == ours["labels_digest"] or (ours["labels"] and record["labels"] == ours["labels"]):
        return True
    # After cells were dropped, the classes' names are all that is left to tell by.
    return record["n_cells"] != ours["n_cells"] and set(ours["classes"]) <= set(record["classes"])


def earlier_selections(adata: AnnData) -> dict[str, Options]:
    """What a new selection must remember of those that it replaces, whose genes may still be in use."""
    if (last := adata.uns.get("select_features")) is None:
        return {}
    same = ("labels_digest", "genes")
    others = [old for old in last["earlier"].values() if not all(np.array_equal(old[key], last[key]) for key in same)]
    records = [{key: value for key, value in last.items() if key in REMEMBERED}, *others]
    return {f"{age:04}": record for age, record in enumerate(records)}


def _records(adata: AnnData, found: Labelled) -> list[Options]:
    """What was selected, latest first, and then ranked, with these labels. Each has `genes`, best first."""
    last = adata.uns.get("select_features")
    records = [] if last is None else [last, *(last["earlier"][age] for age in sorted(last["earlier"]))]
    records += adata.uns.get("rank_features", {}).values()
    return [record for record in records if _same_labels(record, found)]


def _is_panel(record: Options) -> bool:
    return "by_class" not in record


def _leads(record: Options, names: set[str]) -> bool:
    """Whether `names` are the first few of the record's genes, and not simply all that it could have chosen."""
    return len(names) < record["n_eligible"] and names == set(record["genes"][: len(names)])


def _within_panel(record: Options, names: set[str]) -> bool:
    return _is_panel(record) and len(record["genes"]) < record["n_eligible"] and names <= set(record["genes"])


def leak_reason(adata: AnnData, found: Labelled, pool: np.ndarray | None = None) -> str | None:
    """Says so if the genes, or those in `pool`, were narrowed by their fit to these labels, which no fold can undo."""
    pools = [set(names.tolist()) for names in (adata.var_names, adata.var_names[slice(None) if pool is None else pool])]
    dropped_by = adata.uns.get("drop_correlated", {}).get("by")
    for record in _records(adata, found):
        method = record["params"]["method"]
        narrowed = any(_leads(record, names) or _within_panel(record, names) for names in pools if names)
        if narrowed or (dropped_by == method and not _is_panel(record)):
            return (
                f"The genes were already narrowed by {method!r} with the same labels, so no cell is unseen. "
                "Start from all the genes; max_candidates= narrows them inside each fold."
            )
    return None


def selection_behind(adata: AnnData, found: Labelled, genes: np.ndarray) -> Options | None:
    """If these genes were chosen with these labels, the record of that, with the `params` that choose them."""
    names, records = set(map(str, genes)), _records(adata, found)
    for record in records:
        whole = _is_panel(record) and names == set(record["genes"])
        if whole or _leads(record, names):
            if adata.n_vars < record["n_genes"]:
                raise InputError(
                    f"These genes were chosen from {record['n_genes']} with the same labels, and only {adata.n_vars} "
                    "are left to repeat that on. Score on the AnnData that has them all, or select again."
                )
            sized = {name: value for name, value in record["params"].items() if name != "tol"}
            return record if whole else {**record, "params": sized | {"n_features": len(names)}}
    if any(_within_panel(record, names) for record in records):
        raise InputError(
            "These genes are part of a panel that was selected with the same labels, in a way that cannot be "
            "repeated in each fold. Score the whole panel or its first genes; or, if you chose them without "
            "these cells, pass reselect=False."
        )
    return None
