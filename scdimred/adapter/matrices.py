"""The matrices of an AnnData, as a Matrix and back."""

from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..engine import budget
from ..errors import InputError, suggest
from ..matrix.matrix import Matrix
from ..matrix.scan import load, load_dense
from ..matrix.source import array_source
from ..stats.values import values_in
from .lazy import from_element, lazy_array, matrix_in
from .names import cell_names


def _element(adata: AnnData, layer: str | None, use_raw: bool) -> tuple[str, Any]:
    if use_raw:
        if layer is not None or adata.raw is None:
            raise InputError("use_raw=True needs an AnnData that has raw, and cannot be combined with layer=.")
        return "raw", adata.raw.X
    if layer is None:
        if adata.X is None:
            raise InputError("This AnnData has no X. Read it with its input in place, or name a layer with layer=.")
        return "X", adata.X
    layers = [name for name in adata.layers if name is not None]
    if layer not in layers:
        raise InputError(f"There is no layer {layer!r}. {suggest(layer, layers)}")
    return f"layer {layer}", adata.layers[layer]


def _describe(adata: AnnData, genes: pd.Index, matrix: Matrix, row: int, gene: int) -> str:
    cell = cell_names(adata, np.flatnonzero(matrix.row_numbers() == row))[0]
    return f"cell {cell!r}, gene {genes[int((matrix.gene_numbers() == gene).argmax())]!r}"


def declared_values(adata: AnnData, element: str = "X") -> str | None:
    """What `uns` says that "X", "raw" or "layer NAME" holds."""
    logged_by_scanpy = element == "X" and "log1p" in adata.uns
    recorded = adata.uns.get("scdimred", {}).get("values", {}).get(element)
    return "log" if logged_by_scanpy and recorded in (None, "counts") else recorded


def declare_values(adata: AnnData, values: str, element: str = "X") -> None:
    ours = adata.uns.get("scdimred", {})
    adata.uns["scdimred"] = {**ours, "values": {**ours.get("values", {}), element: values}}


def matrix_of(adata: AnnData, layer: str | None = None, use_raw: bool = False) -> Matrix:
    """X, a layer or raw: lazy, dask-backed or in memory."""
    name, array = _element(adata, layer, use_raw)
    matrix = matrix_in(array) or Matrix.of(array_source(name, array))
    describe = partial(_describe, adata, (adata.raw if use_raw else adata).var_names, matrix)
    declared = None if matrix.transforms else declared_values(adata, name)  # `values` is of the source
    return replace(matrix, describe=describe, values=matrix.values or declared)


def array_like(old: Any, matrix: Matrix) -> Any:
    """Lazy where `old` was, and otherwise in memory, in its sparse format while the values are sparse."""
    if isinstance(old, da.Array):
        return lazy_array(matrix)
    loaded: Any = load(matrix)
    if not sp.issparse(loaded):
        return loaded
    return (sp.csr_array(loaded) if isinstance(old, sp.sparray) else loaded).asformat(old.format)


def set_matrix(adata: AnnData, matrix: Matrix, layer: str | None = None) -> None:
    """Replace X or a layer by its transformed self. The old array is left as it was."""
    name, old = _element(adata, layer, use_raw=False)
    new = array_like(old, matrix)
    if layer is None:
        adata.X = new
    else:
        adata.layers[layer] = new
    declare_values(adata, values_in(matrix), name)


def embedding_of(adata: AnnData, use_rep: str | None = None, n_pcs: int | None = None) -> Any:
    """Cells × dimensions, for `engine.scratch.read_rows`. By default the PCs, or X itself up to 50 genes."""
    if use_rep is None:
        use_rep = "X" if n_pcs == 0 or ("X_pca" not in adata.obsm and adata.n_vars <= 50) else "X_pca"
    if use_rep == "X":
        budget.require(8 * adata.n_obs * adata.n_vars, "use_rep='X'")
        return load_dense(matrix_of(adata))
    if use_rep not in adata.obsm:
        remedy = "Run pp.pca first." if use_rep == "X_pca" else suggest(use_rep, adata.obsm)
        raise InputError(f"There is no obsm[{use_rep!r}]. {remedy}")
    array = adata.obsm[use_rep]
    array = array.toarray() if sp.issparse(array) else array.to_numpy() if isinstance(array, pd.DataFrame) else array
    if n_pcs and not 0 < n_pcs <= array.shape[1]:
        raise InputError(f"n_pcs={n_pcs}, but obsm[{use_rep!r}] has {array.shape[1]} dimensions.")
    return array[:, :n_pcs] if n_pcs and n_pcs < array.shape[1] else from_element(array)
