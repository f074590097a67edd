"""The stored form of a fitted PCA, in `uns["pca"]` and `varm["PCs"]`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ...decomposition.pca import PCA
from ...decomposition.projection import Projection
from ...errors import InputError
from ...preprocessing.scaling import Scaler
from ...stats.gram import Scatter
from ..genes import find_genes, numbered
from ..values.held import held_in
from ..values.matrices import element_of
from ..values.preparation import Preparation, stored_normalization


def store_pca(
    adata: AnnData, pca: PCA, genes: np.ndarray, layer: str | None, mask_var: np.ndarray | str | None, key: str | None
) -> None:
    """Store a PCA that was fitted to these `genes` of X or a layer."""
    found, names = pca.components_, adata.var_names[genes].to_numpy(object)
    preparation = Preparation.of(adata, layer, genes)
    params = {
        "zero_center": pca.zero_center,
        "mask_var": mask_var,
        "use_highly_variable": isinstance(mask_var, str),
        "scale": pca.scale,
        "svd_solver": pca.solver_,
        "random_state": pca.seed,
    }
    model = {"genes": names, "center": found.center, "recipe": preparation.record()}
    if scaler := pca.scaler_:
        model |= {"mean": scaler.mean_, "std": scaler.std_, "max_value": scaler.limit}
    record = {
        "params": params if layer is None else params | {"layer": layer},
        "variance": found.variance,
        "variance_ratio": found.variance_ratio,
        "reconstruction_error": found.reconstruction_error,
        "residual": found.residual,
        "passes": found.passes,
        "model": model,
    }
    if pca.max_depth_correlation is not None:
        record |= {"depth_correlation": pca.depth_correlation_, "max_depth_correlation": pca.max_depth_correlation}
    if pca.state_:
        record["state"] = vars(pca.state_) | {"genes": names, "recipe": str(preparation)}
    loadings = np.zeros((adata.n_vars, found.axes.shape[1]))
    loadings[genes] = found.axes
    adata.varm[key or "PCs"], adata.uns[key or "pca"] = loadings, record


def stored_loadings(reference: AnnData) -> np.ndarray:
    """Return `varm["PCs"]`, which `get.reference` stores as a sparse matrix."""
    loadings = reference.varm["PCs"]
    return loadings.toarray() if sp.issparse(loadings) else np.asarray(loadings)


def stored_projection(reference: AnnData) -> tuple[Projection, pd.DataFrame, Preparation]:
    """Return the reference's PCA, the rows of its `var` that took part, and how their values were prepared."""
    pca = reference.uns["pca"]
    model, axes = pca["model"], stored_loadings(reference)
    candidates = np.flatnonzero(axes.any(axis=1) | ~reference.var_names.duplicated(keep=False))
    found = numbered(reference.var_names[candidates]).get_indexer(numbered(pd.Index(model["genes"])))
    if (found < 0).any():
        raise InputError("Genes of the reference were dropped or renamed after its PCA. Run pp.pca on it again.")
    genes = candidates[found]
    steps = Preparation.from_record(model["recipe"]) if "recipe" in model else Preparation.from_uns(reference, genes)
    if steps.other:
        raise InputError(
            f"The reference's PCs were fitted after {steps.other}, which cannot be repeated for new cells. Fit them "
            "after pp.normalize_total and pp.log1p alone, with pp.pca(scale=True); or analyse both sets together."
        )
    scalers = [steps.scaler] if steps.scaler else []
    if "std" in model:
        scalers.append(Scaler.of(model["mean"], model["std"], pca["params"]["zero_center"], model["max_value"]))
    return Projection(scalers, np.asarray(model["center"]), axes[genes]), reference.var.iloc[genes], steps


def stored_states(
    sources: Sequence[AnnData | Mapping[str, Any]], adata: AnnData, layer: str | None
) -> tuple[list[Scatter], np.ndarray]:
    """Return the states of earlier incremental fits in one gene order, and where those genes are in `adata`."""
    saved = [each.uns.get("pca", {}).get("state", {}) if isinstance(each, AnnData) else each for each in sources]
    if not all(isinstance(each, Mapping) and "scatter" in each for each in saved):
        raise InputError("state= needs the result of an earlier pp.pca(svd_solver='incremental').")
    if (held := held_in(element_of(adata, layer))).is_new_kind:
        raise InputError(
            f"state= cannot pool {held}, since those depend on all the cells at once. Read the samples together with "
            "sd.read, and fit one PCA."
        )
    genes, states = np.sort(find_genes(adata.var, saved[0]["genes"])), []
    for each in saved:
        own = find_genes(adata.var, each["genes"])
        order = np.argsort(own)
        if not np.array_equal(own[order], genes):
            raise InputError("These states were fitted on different genes. Fit each with the same mask_var.")
        accepted = [ours := str(Preparation.of(adata, layer, own))]
        if ours.startswith("normalize_total") and not stored_normalization(adata):
            accepted.append(ours.partition(", ")[2])  # the first release left out another tool's normalisation
        if each["recipe"] not in accepted:
            raise InputError(
                f"The state was fitted after {each['recipe']}, but these cells had {ours}. Give "
                "every sample one target_sum, and scale with pca(scale=True) in place of pp.scale."
            )
        states.append(Scatter(int(each["n"]), each["mean"][order], each["scatter"][np.ix_(order, order)]))
    return states, genes
