"""The values that X held at an earlier stage: before scaling, or before any transform."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.source import array_source
from ..matrix.transforms import CENTERING, Normalize
from ..stats.scaling_undone import unscaled_values
from ..stats.totals import numbers_in
from ..stats.values import values_in
from .matrices import matrix_of


class Expression(NamedTuple):
    matrix: Matrix
    var: pd.DataFrame  # of the matrix's genes, which in raw need not be those of X
    from_raw: bool


def is_scaled(matrix: Matrix) -> bool:
    return values_in(matrix) == "scaled" if matrix.transforms else matrix.values == "scaled"


def unscaled(adata: AnnData, layer: str | None = None, use_raw: bool | None = None) -> Expression:
    """The values before pp.scale or pp.regress_out. As in scanpy, raw is the default where there is one."""
    from_raw = adata.raw is not None and layer is None if use_raw is None else use_raw
    matrix = matrix_of(adata, layer, from_raw)
    if is_scaled(matrix):
        matrix = matrix.before(CENTERING) if matrix.transforms else _undo_scaling(adata, matrix)
    return Expression(matrix, (adata.raw if from_raw else adata).var, from_raw)


def _undo_scaling(adata: AnnData, matrix: Matrix) -> Matrix:
    if "regress_out" in adata.uns:
        raise InputError(
            f"{matrix.source.name} holds the residuals of pp.regress_out, and the values from before are gone. Set "
            "adata.raw = adata before that step, or open the file with sd.read."
        )
    recipe, restored = adata.uns.get("scale"), None
    if recipe is not None and {"mean", "std"} <= set(adata.var):
        center, std = adata.var["mean"].to_numpy() * recipe["zero_center"], adata.var["std"].to_numpy()
        restored = unscaled_values(matrix, center, std, recipe["max_value"])
    if restored is None:
        raise InputError(
            f"{matrix.source.name} was scaled and clipped in memory, so the values from before are gone. Set "
            "adata.raw = adata before pp.scale, or use pp.pca(scale=True) in its place, or open the file with sd.read."
        )
    return Matrix.of(array_source(matrix.source.name, restored), "log" if "log1p" in adata.uns else None)


def log_base(adata: AnnData, matrix: Matrix) -> float | None:
    """The base of the logarithm that these unscaled values are in, if any. Undeclared ones are judged by a pilot."""
    sample = matrix if matrix.transforms else matrix.pilot()
    values = values_in(sample)
    if values == "unknown" and numbers_in(sample).negative:
        raise InputError(
            f"{matrix.source.name} holds negative values, so it was probably scaled. Choose the logged values with "
            "layer= or use_raw=True, or declare values='continuous' in sd.read."
        )
    if values == "log" or (values == "unknown" and not numbers_in(sample).large):
        return float(adata.uns.get("log1p", {}).get("base") or np.e)
    return None


def find_counts(adata: AnnData) -> Matrix | None:
    """The counts of X's genes: from under its deferred transforms, else from the layer "counts" or from raw."""
    candidates = [matrix_of(adata)] if adata.X is not None else []
    if "counts" in adata.layers:
        candidates.append(matrix_of(adata, "counts"))
    if adata.raw is not None and adata.raw.var_names.is_unique:
        genes = adata.raw.var_names.get_indexer(adata.var_names)
        if (genes >= 0).all():
            candidates.append(matrix_of(adata, use_raw=True).take(genes=genes))
    for matrix in candidates:
        was_normalized = any(isinstance(each, Normalize) for each in matrix.transforms)  # as only counts can be
        if was_normalized or values_in(matrix.before().pilot()) == "counts":
            return replace(matrix.before(), values="counts")
    return None


def counts_of(adata: AnnData, purpose: str, remedy: str = "") -> Matrix:
    if (counts := find_counts(adata)) is None:
        raise InputError(
            f"{purpose} needs the counts, and they are in neither X, layers['counts'] nor raw. Start from the input "
            f"or a result.zarr with sd.read, or copy X to layers['counts'] before normalising. {remedy}".strip()
        )
    return counts
