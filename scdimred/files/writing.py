"""Saving an AnnData as a zarr store or an h5ad file."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..adapter.lazy.array import from_element, matrix_in
from ..adapter.lazy.names import cell_names, columns_on_disk
from ..adapter.lazy.provenance import inputs_behind
from ..adapter.steps.outdating import retire_outdated
from ..adapter.steps.rollback import twin_of
from ..adapter.values.held import write_note
from ..adapter.values.matrices import element_of
from ..errors import InputError
from ..io.write.atomic import atomic_output
from ..io.write.elements import Frame, Streamed, encoding, write_element, write_rows
from ..io.write.hdf5_sink import hdf5_sink
from ..io.write.matrix_writer import write_matrix
from ..io.write.zarr_sink import is_our_store, zarr_sink
from ..matrix.matrix import Matrix
from ..matrix.source import array_source

PathLike = str | os.PathLike[str]

OTHER_FORMATS = (".csv", ".gz", ".h5", ".hdf5", ".loom", ".mtx", ".rds", ".tar", ".tsv", ".txt", ".zip")


def write(adata: AnnData, path: PathLike, overwrite: bool = False) -> None:
    """Save an AnnData, streaming its lazy matrices with their filters and transforms applied.

    The output appears whole or not at all, and plain anndata opens it.

    Parameters
    ----------
    adata
        Lazy, dask-backed or in memory. It is left as it is.
    path
        A name that ends in `.h5ad` gives that format. Any other gives a zarr store, which is a folder.
    overwrite
        Replace an h5ad file, or a store that scdimred wrote. An input or any other folder is never replaced.
    """
    save(adata, elements_of(adata), path, overwrite)


def _is_h5ad(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix in OTHER_FORMATS:
        raise InputError(f"{path}: {suffix} files cannot be written. End the name in .zarr or .h5ad.")
    return suffix == ".h5ad"


def replaceable(path: PathLike) -> Callable[[Path], bool]:
    return Path.is_file if _is_h5ad(path) else is_our_store


def save(adata: AnnData, elements: dict[str, Any], path: PathLike, overwrite: bool, kind: str = "store") -> None:
    inputs = inputs_behind(adata)
    with (
        atomic_output(path, overwrite=overwrite, inputs=inputs, is_ours=replaceable(path)) as work,
        hdf5_sink(work, encoding("anndata")) if _is_h5ad(path) else zarr_sink(work, encoding("anndata"), kind) as sink,
    ):
        for key, element in elements.items():
            write_element(sink, key, element)


def _aligned(elements: Mapping[str, Any], index: Any = None) -> dict[str, Any]:
    """obsm or the like."""
    found = {}
    for name, element in elements.items():
        element = from_element(element)
        if isinstance(element, pd.DataFrame) and index is not None:
            element = index(element)
        elif matrix := matrix_in(element):
            element = Streamed(partial(write_matrix, matrix=matrix, keep_type=True))
        elif sp.issparse(getattr(element, "_meta", None)):
            element = Streamed(partial(write_matrix, matrix=Matrix.of(array_source(name, element)), keep_type=True))
        found[name] = element
    return found


def elements_of(adata: AnnData, sparsify: bool = False, unwritten: Collection[str] = ()) -> dict[str, Any]:
    """Return the elements for `write_element`. The matrices come last, so that any other fault shows at once.

    Each gets a note of what it holds, unless the caller will leave it `unwritten`.
    """
    if not isinstance(adata, AnnData):
        raise InputError(f"write takes an AnnData, not {type(adata).__name__}. For files, use sd.convert.")
    if adata.isbacked:
        raise InputError(f"This AnnData is in backed mode. Open it with sd.read({str(adata.filename)!r}) instead.")
    adata, ours = twin_of(adata), adata.uns.get("scdimred", {})
    retire_outdated(adata)

    def streamed(finite: bool = False, **which: Any) -> Streamed:
        element = element_of(adata, **which)
        known = element.matrix.transforms or element.matrix.values or "values" in ours or "notes" in ours
        if known and element.name not in unwritten:
            write_note(adata.uns, element)  # so that no later step takes these for counts
        return Streamed(partial(write_matrix, matrix=element.matrix, finite=finite, sparsify=sparsify))

    def text(column: str | None = None) -> Streamed:
        rows_at, shape = partial(cell_names, adata, column=column), (adata.n_obs,)
        return Streamed(partial(write_rows, shape=shape, dtype=np.dtype(object), rows_at=rows_at, kind="string-array"))

    def named(frame: pd.DataFrame, *stored: str) -> Frame:
        return Frame(frame, text(), adata.obs.index.name, {column: text(column) for column in stored})

    matrices: dict[str, Any] = {} if adata.X is None else {"X": streamed(finite=True)}
    matrices["layers"] = {name: streamed(layer=name) for name in adata.layers if name is not None}
    if adata.raw is not None:
        matrices["raw"] = {"var": adata.raw.var, "varm": _aligned(adata.raw.varm), "X": streamed(use_raw=True)}
    ours = {key: each for key, each in adata.uns.get("scdimred", {}).items() if key != "origin"}
    uns = {key: each for key, each in adata.uns.items() if key != "scdimred"} | ({"scdimred": ours} if ours else {})
    aligned = {part: _aligned(getattr(adata, part)) for part in ("varm", "varp", "obsp")}
    return {
        "uns": uns,
        "var": adata.var,
        "obs": named(adata.obs, *columns_on_disk(adata.obs)),
        **aligned,
        "obsm": _aligned(adata.obsm, named),
    } | matrices
