"""How the values that went into a PCA were prepared, so that other cells can be prepared in the same way."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ...matrix.transforms import CENTERING, Normalize
from .held import held_in, traces_of
from .matrices import element_of

Recipe = Mapping[str, Any]


def recipe_of(adata: AnnData, layer: str | None = None, genes: Any = slice(None)) -> dict[str, Any]:
    """The steps that X or a layer has had, of `target_sum`, `base` and `scale`; `other` names any that can't be redone.

    The records in `uns` may be those of an earlier X, so they count only where the values bear them out.
    """
    element = element_of(adata, layer)
    held, recipe = held_in(element), dict[str, Any]()
    earlier = held.before or held
    target = adata.uns.get("normalize_total", {}).get("target_sum")
    if earlier.kind in ("normalized", "log"):
        deferred = target and any(isinstance(each, Normalize) for each in element.matrix.transforms)
        total = None if deferred else traces_of(element._replace(matrix=element.matrix.before(CENTERING))).total
        if target and (total is None or np.isclose(total, target, rtol=1e-3)):
            recipe["target_sum"] = float(target)
        elif total is not None and np.isfinite(total):  # another tool normalised them
            recipe["target_sum"] = float(f"{total:.5g}")
    if earlier.kind == "log":
        recipe["base"] = earlier.base
    if held.scaling and {"mean", "std"} <= set(adata.var):
        recipe["scale"] = _scale(adata, held.scaling, genes)
    elif held.kind == "scaled" and (keys := adata.uns.get("regress_out", {}).get(element.name)):
        recipe["other"] = f"regress_out({keys})"
    elif held.kind == "scaled":
        recipe["other"] = "a scaling that is not on record"
    return recipe


def _scale(adata: AnnData, scaling: Recipe, genes: Any) -> dict[str, Any]:
    return {**scaling, **{name: adata.var[name].to_numpy(np.float64)[genes] for name in ("mean", "std")}}


def recipe_behind_pca(adata: AnnData, genes: np.ndarray) -> Recipe:
    """That of `uns["pca"]`, whose genes these are. The first release did not store it, and left it to the records."""
    uns = adata.uns
    if "recipe" in uns["pca"]["model"]:
        return uns["pca"]["model"]["recipe"]
    recipe = {"target_sum": uns["normalize_total"]["target_sum"]} if "normalize_total" in uns else {}
    if "log1p" in uns or uns.get("scdimred", {}).get("values", {}).get("X") == "log":
        recipe["base"] = float(uns.get("log1p", {}).get("base") or np.e)
    if "X" in uns.get("regress_out", ()):
        recipe["other"] = f"regress_out({uns['regress_out']['X']})"
    return recipe | ({"scale": _scale(adata, uns["scale"], genes)} if "scale" in uns else {})
