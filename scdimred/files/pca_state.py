"""The saved state of an incremental PCA: the exact scatter of some cells, with the genes and transforms behind it."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeAlias

import numpy as np
from anndata import AnnData

from ..adapter.annotations import find_genes
from ..adapter.values.preparation import recipe_of
from ..errors import InputError
from ..stats.gram import Scatter
from .reading import read

StateSource: TypeAlias = AnnData | Mapping[str, Any] | str | os.PathLike[str]


def _in_words(adata: AnnData, layer: str | None, genes: np.ndarray) -> str:
    """What has been done to the values, in words that are equal exactly when two sets of cells can be pooled."""
    recipe, steps = recipe_of(adata, layer, genes), []
    if "target_sum" in recipe:
        steps.append(f"normalize_total(target_sum={recipe['target_sum']:.9g})")
    if "base" in recipe:
        steps.append(f"log1p(base={recipe['base']:.6g})")
    if "other" in recipe:
        steps.append(recipe["other"])
    if scale := recipe.get("scale"):
        used = np.append(np.c_[scale["mean"], scale["std"]], scale["max_value"])
        steps.append(f"scale(means and deviations {sha256(used.tobytes()).hexdigest()[:8]})")
    return ", ".join(steps) or "no transform"


def pack(state: Scatter, adata: AnnData, layer: str | None, genes: np.ndarray) -> dict[str, Any]:
    names = adata.var_names[genes].to_numpy(object)
    return {
        "n": state.n,
        "mean": state.mean,
        "scatter": state.scatter,
        "genes": names,
        "recipe": _in_words(adata, layer, genes),
    }


def _saved(source: StateSource) -> Mapping[str, Any]:
    if not isinstance(source, Mapping):
        source = (source if isinstance(source, AnnData) else read(source)).uns.get("pca", {}).get("state", {})
    if not isinstance(source, Mapping) or "scatter" not in source:
        raise InputError("state= needs the result of an earlier pp.pca(svd_solver='incremental').")
    return source


def unpack(
    sources: StateSource | Sequence[StateSource], adata: AnnData, layer: str | None
) -> tuple[list[Scatter], np.ndarray]:
    """The earlier states in one gene order, and where those genes are in `adata`."""
    saved = [_saved(each) for each in (sources if isinstance(sources, list | tuple) else [sources])]
    genes, states = np.sort(find_genes(adata.var, saved[0]["genes"])), []
    for each in saved:
        own = find_genes(adata.var, each["genes"])
        order = np.argsort(own)
        if not np.array_equal(own[order], genes):
            raise InputError("These states were fitted on different genes. Fit each with the same mask_var.")
        ours = _in_words(adata, layer, own)
        # The first release knew only the totals that it had set itself.
        alike = [
            ours,
            ours.partition(", ")[2] if ours.startswith("norm") and "normalize_total" not in adata.uns else ours,
        ]
        if each["recipe"] not in alike:
            raise InputError(
                f"The state was fitted after {each['recipe']}, but these cells had {ours}. Give "
                "every sample one target_sum, and scale with pca(scale=True) in place of pp.scale."
            )
        states.append(Scatter(int(each["n"]), each["mean"][order], each["scatter"][np.ix_(order, order)]))
    return states, genes
