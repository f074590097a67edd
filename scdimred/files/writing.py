"""Saving an AnnData as a zarr store or an h5ad file."""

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
from ..adapter.lazy.opened import refuse_backed
from ..adapter.lazy.provenance import inputs_of
from ..adapter.steps.outdating import retire_outdated
from ..adapter.steps.rollback import shallow_copy
from ..adapter.values.held import write_note
from ..adapter.values.matrices import element_of
from ..errors import InputError
from ..io.storage.locations import is_url
from ..io.write.atomic import PathLike, atomic_output
from ..io.write.elements import Frame, Streamed, encoding, write_element, write_rows
from ..io.write.hdf5_sink import hdf5_sink
from ..io.write.matrix_writer import write_matrix
from ..io.write.sinks import DryRun
from ..io.write.zarr_sink import is_our_store, zarr_sink
from ..matrix.matrix import Matrix
from ..matrix.source import array_source

OTHER_FORMATS = (".csv", ".gz", ".h5", ".hdf5", ".loom", ".mtx", ".rds", ".tar", ".tsv", ".txt", ".zip")


def write(adata: AnnData, path: PathLike, overwrite: bool = False) -> None:
    """Save an AnnData as an h5ad file or a zarr store, with its filters and transforms applied.

    Matrices on disk are copied in pieces, so they need not fit in memory. An interrupted write leaves no partial
    output. Plain anndata opens the result.

    Parameters
    ----------
    adata
        On disk or in memory. It is left as it is.
    path
        A name that ends in `.h5ad` gives that format. Any other gives a zarr store, which is a folder.
    overwrite
        Replace an h5ad file, or a store that scdimred wrote. An input or any other folder is never replaced.
    """
    write_output(adata, elements_of(adata), path, overwrite)


def _is_h5ad(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix in OTHER_FORMATS:
        raise InputError(f"{path}: {suffix} files cannot be written. End the name in .zarr or .h5ad.")
    return suffix == ".h5ad"


def replaceable(path: PathLike) -> Callable[[Path], bool]:
    """Return the test that an existing output must pass to be overwritten."""
    return Path.is_file if _is_h5ad(path) else is_our_store


def write_output(
    adata: AnnData, elements: dict[str, Any], path: PathLike, overwrite: bool, kind: str = "store"
) -> None:
    """Write the `elements_of` an AnnData to a store or h5ad file, atomically."""
    inputs = [place for place in inputs_of(adata) if not is_url(place)]
    if _is_h5ad(path):
        elements = elements | {"uns": _without_unset_parameters(elements["uns"])}
    with (
        atomic_output(path, overwrite=overwrite, inputs=inputs, is_ours=replaceable(path)) as work,
        hdf5_sink(work, encoding("anndata")) if _is_h5ad(path) else zarr_sink(work, encoding("anndata"), kind) as sink,
    ):
        for key, element in elements.items():
            write_element(sink, key, element)


def _aligned(elements: Mapping[str, Any], index: Any = None) -> dict[str, Any]:
    """Prepare the entries of `obsm`, `varm`, `obsp` or `varp` for writing."""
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


def without_none(value: Any) -> Any:
    """Return a value without the entries that are None in its dicts, on which anndata 0.10 and 0.11 fail."""
    if not isinstance(value, Mapping):
        return value
    return {name: without_none(each) for name, each in value.items() if each is not None}


def _without_unset_parameters(uns: Mapping[str, Any]) -> dict[str, Any]:
    """Drop None from the records of steps, where a missing entry means the same. A user's own None is kept."""
    kept = {}
    for name, each in uns.items():
        if isinstance(each, Mapping):
            is_record = name == "log1p" or "params" in each
            each = without_none(each) if is_record else _without_unset_parameters(each)
        kept[name] = each
    return kept


def annotations_of(adata: AnnData) -> dict[str, Any]:
    """Return the elements to write, other than X, the layers and raw."""

    def text(column: str | None = None) -> Streamed:
        rows_at, shape = partial(cell_names, adata, column=column), (adata.n_obs,)
        return Streamed(partial(write_rows, shape=shape, dtype=np.dtype(object), rows_at=rows_at, kind="string-array"))

    def named(frame: pd.DataFrame, *stored: str) -> Frame:
        return Frame(frame, text(), adata.obs.index.name, {column: text(column) for column in stored})

    ours = {key: each for key, each in adata.uns.get("scdimred", {}).items() if key != "origin"}
    uns = {key: each for key, each in adata.uns.items() if key != "scdimred"} | ({"scdimred": ours} if ours else {})
    return {
        "uns": uns,
        "var": adata.var,
        "obs": named(adata.obs, *columns_on_disk(adata.obs)),
        **{part: _aligned(getattr(adata, part)) for part in ("varm", "varp", "obsp")},
        "obsm": _aligned(adata.obsm, named),
    }


def check_writable(adata: AnnData) -> None:
    """Raise the error that writing this AnnData's annotations to a store would raise. No matrix is read."""
    elements = annotations_of(adata)
    elements["layers"] = {name: {} for name in adata.layers if name is not None}
    if adata.raw is not None:
        elements["raw"] = {"var": adata.raw.var, "varm": _aligned(adata.raw.varm)}
    for key, element in elements.items():
        write_element(DryRun(), key, element)


def elements_of(adata: AnnData, sparsify: bool = False, unwritten: Collection[str] = ()) -> dict[str, Any]:
    """Return the elements to write, with the matrices last so that any other error shows early.

    Each matrix gets a note of what it holds, unless it is among the `unwritten`.
    """
    if not isinstance(adata, AnnData):
        raise InputError(f"write takes an AnnData, not {type(adata).__name__}. For files, use sd.convert.")
    refuse_backed(adata)
    adata, ours = shallow_copy(adata), adata.uns.get("scdimred", {})
    retire_outdated(adata)

    def streamed(finite: bool = False, **which: Any) -> Streamed:
        element = element_of(adata, **which)
        known = element.matrix.transforms or element.matrix.values or "values" in ours or "notes" in ours
        if known and element.name not in unwritten:
            write_note(adata.uns, element)  # so that no later step takes these for counts
        return Streamed(partial(write_matrix, matrix=element.matrix, finite=finite, sparsify=sparsify))

    matrices: dict[str, Any] = {} if adata.X is None else {"X": streamed(finite=True)}
    matrices["layers"] = {name: streamed(layer=name) for name in adata.layers if name is not None}
    if adata.raw is not None:
        matrices["raw"] = {"var": adata.raw.var, "varm": _aligned(adata.raw.varm), "X": streamed(use_raw=True)}
    return annotations_of(adata) | matrices
