"""Matching new cells to a reference: its genes, and its normalisation and logarithm."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ...errors import InputError
from ...matrix.matrix import Matrix
from ...preprocessing.normalization import Logarithm, Normalizer
from ..genes import gene_aliases, match_genes
from ..values.expression import counts_of, find_counts, unscaled
from ..values.held import require_counts
from ..values.preparation import Normalization, Preparation, stored_normalization


def numbered(names: pd.Index) -> pd.Index:
    """Make repeated names unique by numbering them, so that the second of a name matches the second."""
    if names.is_unique:
        return names
    repeats = names.to_series().groupby(names, sort=False).cumcount()
    return pd.Index([f"{name}\n{number}" if number else name for name, number in zip(names, repeats, strict=True)])


def aligned_genes(var: pd.DataFrame, wanted: pd.DataFrame) -> np.ndarray:
    """Return the position in `var` of each gene of `wanted`, by symbol or id, or −1. No gene is used twice."""
    found = numbered(var.index).get_indexer(numbered(wanted.index))
    for alias in gene_aliases(wanted) if (found < 0).any() else ():
        matches = np.where((found < 0) & alias.notna() & ~alias.isin(["", "nan"]), match_genes(var, alias), -1)
        fresh = (matches >= 0) & ~np.isin(matches, found) & ~pd.Index(matches).duplicated()
        found[fresh] = matches[fresh]
    return found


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


def prepared_like(adata: AnnData, reference: AnnData, steps: Preparation) -> Matrix:
    """Return the new cells, normalised and logged as the reference's were."""
    target, base = steps.target_sum, steps.base
    own = Preparation() if adata.X is None else Preparation.of(adata)
    if target is not None and (own.target_sum, own.base) != (target, base):
        if (counts := find_counts(adata)) is not None:
            require_counts(counts, "ingest")
            matrix = counts.matrix
        elif (found := unscaled(adata)).held.kind in ("log", "normalized"):
            matrix = found.matrix.unlogged(found.held.base) if found.held.kind == "log" else found.matrix
        else:
            matrix = counts_of(adata, "ingest").matrix
        record = stored_normalization(reference)
        counted = _counted(adata.var, reference, record) if record and record.target_sum == target else None
        matrix = Normalizer.of(target, counted).transform(matrix)
        return matrix if base is None else Logarithm(base).transform(matrix)
    found = unscaled(adata)
    if base is not None and found.held.base != base:
        raise InputError(
            "The reference was logged, but does not record how it was normalised. Normalise and log the new cells "
            "in the same way first."
        )
    return found.matrix
