"""What a finished result records of how its PCs were made, and the same done to new cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..errors import InputError
from ..integration.projection import Projection, Scaling
from ..matrix.matrix import Matrix
from ..matrix.transforms import Expm1, Log1p
from ..stats.normalization import normalized
from ..stats.values import require_counts
from .annotations import gene_aliases, match_genes
from .expression import counts_of, find_counts, log_base, unscaled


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


def projection_of(reference: AnnData) -> tuple[Projection, pd.DataFrame]:
    """The reference's PCA, and the rows of its `var` that took part."""
    pca = reference.uns.get("pca", {})
    if "model" not in pca or "PCs" not in reference.varm or "X_pca" not in reference.obsm or "layer" in pca["params"]:
        raise InputError("The reference needs the result of sd.pp.pca on its X. Run that on it, or use a result.zarr.")
    if "X" in reference.uns.get("regress_out", ()):
        raise InputError("The reference's PCs are of residuals, which new cells lack. Fit them without pp.regress_out.")
    model, axes = pca["model"], np.asarray(reference.varm["PCs"])
    candidates = np.flatnonzero(axes.any(axis=1) | ~reference.var_names.duplicated(keep=False))
    genes = _numbered(reference.var_names[candidates]).get_indexer(_numbered(pd.Index(model["genes"])))
    if (genes < 0).any():
        raise InputError("Genes of the reference were dropped or renamed after its PCA. Run pp.pca on it again.")
    var, scalings = reference.var.iloc[candidates[genes]], []
    if scale := reference.uns.get("scale"):
        scalings.append(_scaling(var["mean"], var["std"], scale["zero_center"], scale["max_value"]))
    if "std" in model:
        scalings.append(_scaling(model["mean"], model["std"], pca["params"]["zero_center"], model["max_value"]))
    return Projection(scalings, np.asarray(model["center"]), axes[candidates[genes]]), var


def _recipe(adata: AnnData) -> tuple[float | None, float | None]:
    """The total that cells were scaled to, and the base of the logarithm."""
    logged = "log1p" in adata.uns or adata.uns.get("scdimred", {}).get("values", {}).get("X") == "log"
    base = float(adata.uns.get("log1p", {}).get("base") or np.e) if logged else None
    return adata.uns.get("normalize_total", {}).get("target_sum"), base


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


def prepared_like(adata: AnnData, reference: AnnData) -> Matrix:
    """The new cells, normalised and logged as the reference's were."""
    target, base = _recipe(reference)
    if target is not None and _recipe(adata) != (target, base):
        matrix = find_counts(adata)
        if matrix is not None:
            require_counts(matrix, "ingest")
        elif own_base := log_base(adata, logged := unscaled(adata, use_raw=False).matrix):
            matrix = logged.then(Expm1(own_base))
        else:
            matrix = counts_of(adata, "ingest") if logged.values != "normalized" else logged
        matrix = normalized(matrix, target, _counted(adata.var, reference, reference.uns["normalize_total"]))[0]
        return matrix if base is None else matrix.then(Log1p(reference.uns["log1p"].get("base")))
    matrix = unscaled(adata, use_raw=False).matrix
    if base is not None and log_base(adata, matrix) != base:
        raise InputError(
            "The reference was logged, but does not record how it was normalised. Normalise and log the new cells "
            "in the same way first."
        )
    return matrix
