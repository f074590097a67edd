"""What a finished result records of how its PCs were made, and the same done to new cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...errors import InputError
from ...integration.projection import Projection, Scaling
from ...matrix.matrix import Matrix
from ...matrix.transforms import Expm1, Log1p
from ...preprocessing.normalization import normalized
from ..annotations import gene_aliases, match_genes
from ..values.expression import counts_of, find_counts, unscaled
from ..values.held import require_counts
from ..values.preparation import Recipe, recipe_behind_pca, recipe_of


def _numbered(names: pd.Index) -> pd.Index:
    """So that the second gene of a name matches the second."""
    if names.is_unique:
        return names
    repeats = names.to_series().groupby(names, sort=False).cumcount()
    return pd.Index([f"{name}\n{number}" if number else name for name, number in zip(names, repeats, strict=True)])


def aligned_genes(var: pd.DataFrame, wanted: pd.DataFrame) -> np.ndarray:
    """Where each gene of `wanted` is in `var`, by any symbol or id of either, or −1. No gene is used twice."""
    found = _numbered(var.index).get_indexer(_numbered(wanted.index))
    for alias in gene_aliases(wanted) if (found < 0).any() else ():
        matches = np.where((found < 0) & alias.notna() & ~alias.isin(["", "nan"]), match_genes(var, alias), -1)
        fresh = (matches >= 0) & ~np.isin(matches, found) & ~pd.Index(matches).duplicated()
        found[fresh] = matches[fresh]
    return found


def _scaling(mean: Any, std: Any, zero_center: bool, limit: float) -> Scaling:
    return Scaling(np.asarray(mean) * zero_center, np.asarray(std), -limit if zero_center else -np.inf, limit)


def projection_of(reference: AnnData) -> tuple[Projection, pd.DataFrame, Recipe]:
    """The reference's PCA, the rows of its `var` that took part, and how their values were prepared."""
    pca = reference.uns.get("pca", {})
    if "model" not in pca or "PCs" not in reference.varm or "X_pca" not in reference.obsm or "layer" in pca["params"]:
        raise InputError("The reference needs the result of sd.pp.pca on its X. Run that on it, or use a result.zarr.")
    model, axes = pca["model"], np.asarray(reference.varm["PCs"])
    candidates = np.flatnonzero(axes.any(axis=1) | ~reference.var_names.duplicated(keep=False))
    genes = _numbered(reference.var_names[candidates]).get_indexer(_numbered(pd.Index(model["genes"])))
    if (genes < 0).any():
        raise InputError("Genes of the reference were dropped or renamed after its PCA. Run pp.pca on it again.")
    var, scalings = reference.var.iloc[candidates[genes]], []
    recipe = recipe_behind_pca(reference, candidates[genes])
    if "other" in recipe:
        raise InputError(
            f"The reference's PCs are of residuals or scaled values, after {recipe['other']}, which cannot be repeated "
            "for new cells. Fit them on the logged values, with pp.pca(scale=True) and without pp.regress_out."
        )
    if scale := recipe.get("scale"):
        scalings.append(_scaling(scale["mean"], scale["std"], scale["zero_center"], scale["max_value"]))
    if "std" in model:
        scalings.append(_scaling(model["mean"], model["std"], pca["params"]["zero_center"], model["max_value"]))
    return Projection(scalings, np.asarray(model["center"]), axes[candidates[genes]]), var, recipe


def _counted(var: pd.DataFrame, reference: AnnData, record: Mapping[str, Any]) -> np.ndarray | None:
    """A mask of the genes that made up the reference's totals; None for all."""
    names = pd.Index(record["genes"], dtype=object)
    names = names[~names.isin(record["excluded"])]
    kept = reference.var[reference.var_names.isin(names)]
    known = np.concatenate([aligned_genes(var, kept), match_genes(var, names[~names.isin(kept.index)])])
    counted = np.isin(np.arange(len(var)), known)
    # Genes that the reference has since dropped are known by one name only, which the new cells may not use.
    return (
        None if counted.all() or (len(kept) < len(names) and 2 * counted.sum() < min(len(names), len(var))) else counted
    )


def prepared_like(adata: AnnData, reference: AnnData, recipe: Recipe) -> Matrix:
    """The new cells, normalised and logged as the reference's were."""
    target, base = recipe.get("target_sum"), recipe.get("base")
    own = recipe_of(adata) if adata.X is not None else {}
    if target is not None and (own.get("target_sum"), own.get("base")) != (target, base):
        if (counts := find_counts(adata)) is not None:
            require_counts(counts, "ingest")
            matrix = counts.matrix
        elif (found := unscaled(adata)).held.kind in ("log", "normalized"):
            matrix = found.matrix.then(Expm1(found.held.base)) if found.held.kind == "log" else found.matrix
        else:
            matrix = counts_of(adata, "ingest").matrix
        record = reference.uns.get("normalize_total", {})
        counted = _counted(adata.var, reference, record) if record.get("target_sum") == target else None
        matrix = normalized(matrix, target, counted)[0]
        return matrix if base is None else matrix.then(Log1p(None if base == np.e else base))
    found = unscaled(adata)
    if base is not None and found.held.base != base:
        raise InputError(
            "The reference was logged, but does not record how it was normalised. Normalise and log the new cells "
            "in the same way first."
        )
    return found.matrix
