"""Getting and setting the matrices and embeddings of an AnnData."""

from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ...engine import budget
from ...errors import InputError, counted, suggest
from ...matrix.matrix import Matrix
from ...matrix.row_arrays import Embedding
from ...matrix.scan import load, load_dense
from ...matrix.source import array_source, working_dtype
from ..lazy.array import from_element, lazy_array, matrix_in
from ..lazy.names import cell_names
from ..steps.declaration import Key, hint_for
from ..witnesses import cell_ids
from .held import write_note
from .notes import Element, add_note, recognisable_part


def _element(adata: AnnData, layer: str | None, use_raw: bool) -> tuple[str, Any]:
    if use_raw:
        if layer is not None or adata.raw is None:
            raise InputError("use_raw=True needs an AnnData that has raw, and cannot be combined with layer=.")
        return "raw", adata.raw.X
    if layer is None:
        if adata.X is None:
            raise InputError(
                "This AnnData has no X. If it is a result whose input has moved, open it with sd.read(result, "
                "input=...). If the values are in a layer, open it with sd.read(adata, layer=...)."
            )
        return "X", adata.X
    layers = [name for name in adata.layers if name is not None]
    if layer not in layers:
        raise InputError(f"There is no layer {layer!r}. {suggest(layer, layers)}")
    return f"layer {layer}", adata.layers[layer]


def _describe(adata: AnnData, genes: pd.Index, matrix: Matrix, row: int, gene: int) -> str:
    cell = cell_names(adata, np.flatnonzero(matrix.row_numbers() == row))[0]
    return f"cell {cell!r}, gene {genes[int((matrix.gene_numbers() == gene).argmax())]!r}"


def element_of(adata: AnnData, layer: str | None = None, use_raw: bool = False) -> Element:
    """Return X, a layer or raw as an Element, whether it is lazy, dask-backed or in memory."""
    name, array = _element(adata, layer, use_raw)
    matrix, var = matrix_in(array) or Matrix.of(array_source(name, array)), (adata.raw if use_raw else adata).var
    matrix = replace(matrix, describe=partial(_describe, adata, var.index, matrix))
    return Element(name, matrix, var, adata.uns, lambda: cell_ids(adata.obs))


def obsm_element(adata: AnnData, key: str, layer: str | None = None) -> Element:
    """Return an entry of `obsm` that holds measurements, such as antibody counts, as an Element."""
    if layer is not None:
        raise InputError("Give either layer= or obsm=, not both.")
    if key not in adata.obsm:
        raise InputError(f"There is no obsm[{key!r}]. {suggest(key, adata.obsm)}")
    array, name = adata.obsm[key], f"obsm[{key!r}]"
    names = array.columns if isinstance(array, pd.DataFrame) else range(array.shape[1])
    array = array.to_numpy() if isinstance(array, pd.DataFrame) else array
    matrix = matrix_in(array) or Matrix.of(array_source(name, array))
    matrix = replace(matrix, values=None, dtype=working_dtype(matrix.dtype))  # it was read as an embedding
    return Element(
        name, matrix, pd.DataFrame(index=pd.Index(names).astype(str)), adata.uns, lambda: cell_ids(adata.obs)
    )


def set_obsm(adata: AnnData, key: str, element: Element, like: Any) -> None:
    """Store a transformed element in `obsm`, as an array or table like `like`, and note what it holds."""
    write_note(adata.uns, element._replace(name=f"obsm[{key!r}]"))
    new = array_like(like, element.matrix)
    adata.obsm[key] = pd.DataFrame(new, like.index, like.columns) if isinstance(like, pd.DataFrame) else new


def elements_in(adata: AnnData) -> list[Element]:
    """Return those of X, the layers and raw that exist."""
    layers = [*[None] * (adata.X is not None), *(name for name in adata.layers if name is not None)]
    raw = [element_of(adata, use_raw=True)] if adata.raw is not None and adata.raw.X is not None else []
    return [element_of(adata, layer) for layer in layers] + raw


def matrix_of(adata: AnnData, layer: str | None = None, use_raw: bool = False) -> Matrix:
    return element_of(adata, layer, use_raw).matrix


def array_like(old: Any, matrix: Matrix) -> Any:
    """Return the matrix as an array like `old`: lazy, or in memory and, if still sparse, in the same format."""
    if isinstance(old, da.Array):
        return lazy_array(matrix)
    loaded: Any = load(matrix)
    if not sp.issparse(loaded) or not sp.issparse(old):
        return loaded
    return (sp.csr_array(loaded) if isinstance(old, sp.sparray) else loaded).asformat(old.format)


def set_matrix(adata: AnnData, matrix: Matrix, layer: str | None = None) -> None:
    """Replace X or a layer by a transformed matrix. The old array is not modified."""
    name, old = _element(adata, layer, use_raw=False)
    new = array_like(old, matrix)
    if isinstance(new, da.Array) and not matrix.values and recognisable_part(matrix).transforms == matrix.transforms:
        add_note(adata.uns, name, None)  # nothing need be read: its transforms tell, and so do its values once loaded
    else:
        write_note(adata.uns, Element(name, matrix, adata.var, adata.uns, lambda: cell_ids(adata.obs)))
    if layer is None:
        adata.X = new
    else:
        adata.layers[layer] = new


def embedding_of(adata: AnnData, use_rep: str | None = None, n_pcs: int | None = None) -> Embedding:
    """Return `obsm[use_rep]`, or X as a dense array. By default the PCs; without them, X if it has up to 50 genes."""
    if use_rep is None:
        use_rep = "X" if n_pcs == 0 or ("X_pca" not in adata.obsm and adata.n_vars <= 50) else "X_pca"
    if use_rep == "X":
        budget.require(8 * adata.n_obs * adata.n_vars, "use_rep='X'")
        return load_dense(matrix_of(adata))
    if use_rep not in adata.obsm:
        raise InputError(f"There is no obsm[{use_rep!r}]. {hint_for(Key('obsm', use_rep), adata.obsm)}")
    array = adata.obsm[use_rep]
    array = array.toarray() if sp.issparse(array) else array.to_numpy() if isinstance(array, pd.DataFrame) else array
    if n_pcs and not 0 < n_pcs <= array.shape[1]:
        raise InputError(
            f"n_pcs={n_pcs}, but obsm[{use_rep!r}] has {counted(array.shape[1], 'dimension')}. Lower n_pcs."
        )
    return array[:, :n_pcs] if n_pcs and n_pcs < array.shape[1] else from_element(array)
