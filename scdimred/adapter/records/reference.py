"""Matching new cells to a reference: its genes, and its normalisation and logarithm."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...errors import InputError
from ...matrix.matrix import Matrix
from ...preprocessing.normalization import Logarithm, Normalizer
from ..genes import aligned_genes, match_genes
from ..values.depth import earlier_target, unlogged
from ..values.expression import Expression, counts_of, find_counts, find_expression, unscaled
from ..values.held import Held, held_in, require_counts, traces_of
from ..values.matrices import element_of
from ..values.notes import sample_values
from ..values.preparation import Normalization, Preparation, stored_normalization

HARMONY, SIGMA = "X_pca_harmony", 0.1  # Harmony's usual key, and the width of its soft clusters


def _counted(var: pd.DataFrame, reference: AnnData, record: Normalization) -> np.ndarray | None:
    """Return a mask of the genes that made up the reference's totals; None for all."""
    names = pd.Index(record.genes, dtype=object)
    names = names[~names.isin(record.excluded)]
    kept = reference.var[reference.var_names.isin(names)]
    known = np.concatenate([aligned_genes(var, kept), match_genes(var, names[~names.isin(kept.index)])])
    counted = np.isin(np.arange(len(var)), known)
    # Genes that the reference has since dropped are known by one name only, which the new cells may not use.
    return (
        None if counted.all() or (len(kept) < len(names) and 2 * counted.sum() < min(len(names), len(var))) else counted
    )


def _coverage(var: pd.DataFrame, counted: np.ndarray | None, record: Normalization | None) -> float | None:
    """Return the share that the new cells have of the genes in the reference's totals, if those are on record."""
    if record is None:
        return None
    return (len(var) if counted is None else counted.sum()) / (len(record.genes) - len(record.excluded))


def values_to_map(adata: AnnData, steps: Preparation) -> Expression:
    """Return X if it holds counts, and otherwise the logged or normalised values, which in raw may have more genes."""
    if steps.target_sum is None:
        return (find_expression(adata) if steps.base else None) or unscaled(adata)
    if adata.X is not None and (held := held_in(element := element_of(adata))).kind == "counts":
        return Expression(element, held)
    found = find_expression(adata)
    if found and found.held.kind in ("counts", "normalized", "log"):
        return found
    return Expression(counts_of(adata, "ingest"), Held("counts", "values"))


def _kept_total(adata: AnnData, found: Expression, target: float, coverage: float | None) -> float | None:
    """Return the total that normalised cells had before genes were dropped, or None if they can be totalled again."""
    sample = sample_values(found.matrix)
    if coverage == 1 or traces_of(found.element, sample).total is not None:
        return None
    if (record := stored_normalization(adata)) and Preparation.of(adata).target_sum == record.target_sum:
        return record.target_sum
    if own := earlier_target(adata, normalized := unlogged(sample, found.held.base)):
        return own
    totals = normalized.sum(axis=1).A1
    if totals.max() <= 1.01 * target and (np.median(totals) > 0.8 * target or (coverage or 0) < 0.9):
        log.warning(
            f"The new cells were normalised and then cut to {len(found.var):,} genes, so their total is unknown. It is "
            f"taken to be the reference's, {target:g}. If it was not, pass them with all their genes."
        )
        return target
    if (coverage or 1) < 0.5:
        raise InputError(
            f"The new cells were cut to {len(found.var):,} genes after they were normalised, and not to the "
            f"reference's total of {target:g}. Pass them with all their genes, in X or in raw."
        )
    return None


def _as_given(found: Expression, base: float | None) -> Matrix:
    """Return the new cells unchanged, for a reference whose normalisation is unknown."""
    if base is not None and found.held.base != base:
        raise InputError(
            "The reference was logged, but does not record how it was normalised. Normalise and log the new cells "
            "in the same way first, or keep the reference's logged values of all genes in its raw."
        )
    if base is not None:
        log.warning("Nothing shows how the reference was normalised. The new cells are taken to be normalised alike.")
    return found.matrix


def prepared_like(adata: AnnData, found: Expression, reference: AnnData, steps: Preparation) -> Matrix:
    """Return the new cells' `values_to_map`, normalised and logged as the reference's were."""
    if (target := steps.target_sum) is None:
        return _as_given(found, steps.base)
    record = stored_normalization(reference)
    record = record if record and record.target_sum == target else None
    counted = _counted(found.var, reference, record) if record else None
    matrix, own, coverage = found.matrix, None, _coverage(found.var, counted, record)
    if found.held.kind == "counts":
        require_counts(found.element, "ingest")
    else:
        own = _kept_total(adata, found, target, coverage)
        matrix = matrix.unlogged(found.held.base) if found.held.kind == "log" else matrix
        if own is None and (counts := find_counts(adata)) and counts.var.index.equals(found.var.index):
            require_counts(counts, "ingest")
            matrix = counts.matrix
    if own is None and (coverage or 1) < 0.5:
        log.warning(
            f"The new cells have only {coverage:.0%} of the genes that the reference was normalised over. If genes "
            "that they express were dropped, their values come out too high: pass them with all their genes."
        )
    totals = None if own is None else np.full(adata.n_obs, own, matrix.dtype)
    matrix = Normalizer.of(target, counted).transform(matrix, totals)
    return matrix if steps.base is None else Logarithm(steps.base).transform(matrix)


def search_space(reference: AnnData) -> tuple[str, float]:
    """Return the key of the PCs in which new cells are placed, corrected if they were, and Harmony's `sigma`."""
    harmony = reference.uns.get("harmony", {}).get("params", {})
    if harmony.get("basis") == "X_pca" and harmony["adjusted_basis"] in reference.obsm:
        return harmony["adjusted_basis"], harmony["sigma"]
    used = reference.uns.get("neighbors", {}).get("params", {}).get("use_rep")  # scanpy's Harmony leaves no record
    corrected = used == HARMONY and HARMONY in reference.obsm
    return HARMONY if corrected and reference.obsm[used].shape == reference.obsm["X_pca"].shape else "X_pca", SIGMA
