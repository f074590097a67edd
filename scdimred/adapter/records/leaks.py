"""Recognising genes that were chosen with the same labels that are about to score them."""

import numpy as np
from anndata import AnnData

from ...errors import InputError, counted
from ..labelled import Labelled
from .selections import Record, stored_selections


def _same_labels(record: Record, found: Labelled) -> bool:
    ours = found.record
    if record["labels_digest"] == ours["labels_digest"] or (ours["labels"] and record["labels"] == ours["labels"]):
        return True
    # After cells were dropped, the classes' names are all that is left to tell by.
    return record["n_cells"] != ours["n_cells"] and set(ours["classes"]) <= set(record["classes"])


def _records(adata: AnnData, found: Labelled) -> list[Record]:
    """Return the stored selections and rankings that were made with these labels."""
    return [record for record in stored_selections(adata) if _same_labels(record, found)]


def _is_panel(record: Record) -> bool:
    return "by_class" not in record


def _are_first_genes(record: Record, names: set[str]) -> bool:
    """Return whether `names` are the first few of the record's genes, and not all that it could have chosen."""
    return len(names) < record["n_eligible"] and names == set(record["genes"][: len(names)])


def _within_panel(record: Record, names: set[str]) -> bool:
    return _is_panel(record) and len(record["genes"]) < record["n_eligible"] and names <= set(record["genes"])


def leak_reason(adata: AnnData, found: Labelled, pool: np.ndarray | None = None) -> str | None:
    """Return why no score is fair, if the genes or those in `pool` were already narrowed with these labels."""
    pools = [set(names.tolist()) for names in (adata.var_names, adata.var_names[slice(None) if pool is None else pool])]
    dropped_by = adata.uns.get("drop_correlated", {}).get("by")
    for record in _records(adata, found):
        method = record["params"]["method"]
        narrowed = any(_are_first_genes(record, names) or _within_panel(record, names) for names in pools if names)
        if narrowed or (dropped_by == method and not _is_panel(record)):
            return (
                f"The genes were already narrowed by {method!r} with the same labels, so a score would be too high: no "
                "cell is unseen. Start from all the genes. To narrow them inside each fold, give max_candidates= to "
                "tl.select_features."
            )
    return None


def selection_behind(adata: AnnData, found: Labelled, genes: np.ndarray) -> Record | None:
    """Return the record of how these genes were chosen with these labels, with the `params` that repeat it."""
    names, records = set(map(str, genes)), _records(adata, found)
    for record in records:
        whole = _is_panel(record) and names == set(record["genes"])
        if whole or _are_first_genes(record, names):
            if adata.n_vars < record["n_genes"]:
                raise InputError(
                    f"These genes were chosen from {record['n_genes']} with the same labels. A fair score repeats that "
                    f"choice in each fold, but the data is down to {counted(adata.n_vars, 'gene')}. Score on the "
                    "AnnData that has them all, or select again."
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
