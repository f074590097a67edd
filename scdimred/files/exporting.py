"""`sd.export`: one file with a result's logged values, counts, annotations and embeddings, for other tools."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..adapter.lazy.opened import refuse_backed
from ..adapter.lazy.origin import input_paths
from ..adapter.steps.outdating import retire_outdated
from ..adapter.steps.rollback import shallow_copy
from ..adapter.values.all_genes import AllGenes, counts_of_all_genes, logged_of_all_genes
from ..adapter.values.expression import unscaled
from ..adapter.values.held import write_note
from ..adapter.values.notes import Element
from ..adapter.witnesses import cell_ids
from ..engine.progress import log
from ..errors import InputError, option
from ..io.discover.folders import RESULT, result_in
from ..io.write.atomic import PathLike, check_output
from ..io.write.elements import Streamed
from ..io.write.matrix_writer import write_matrix
from ..io.write.sinks import Sink
from ..matrix.matrix import Matrix
from . import cellxgene as schema
from .conversion import read_for_streaming
from .writing import annotations_of, replaceable, without_none, write_output

_RECORDS_OF_SCALING = ("scale", "regress_out")  # in uns


def export(
    result: AnnData | PathLike, path: PathLike, overwrite: bool = False, *, cellxgene: bool = False
) -> list[str]:
    """Write a result as one file for other tools. It needs neither the input nor scdimred.

    X holds the logged values and `layers["counts"]` the counts, of the result's cells and all the input's genes.
    Annotations, embeddings and graphs go with them; other layers and `raw` do not.

    Parameters
    ----------
    result
        A run's output folder or `result.zarr`, anything else that `sd.read` opens, or an AnnData. It is left as it is.
    path, overwrite
        As for `sd.write`. An `.h5ad` file opens in anndata from 0.10 on, and in R.
    cellxgene
        Lay the file out as CELLxGENE asks: the counts in `raw`, and genes named by their Ensembl ids.

    Returns
    -------
    list of str
        With `cellxgene`, a sentence for each thing that its schema still needs; they are logged too. Otherwise empty.
    """
    inputs = input_paths(result)
    # Refuse before any slow reading. But a result names its input only once it is read, and `path` may be that input.
    is_result = any(result_in(each).name == RESULT for each in inputs)
    check_output(path, overwrite=overwrite or is_result, inputs=inputs, is_ours=replaceable(path))
    if cellxgene and Path(path).suffix.lower() != ".h5ad":
        raise InputError(f"CELLxGENE takes only h5ad files, and {path} would be zarr. End the name in .h5ad.")
    adata = result if isinstance(result, AnnData) else read_for_streaming(result)
    refuse_backed(adata)
    retire_outdated(adata := shallow_copy(adata))
    x, counts = _values(adata)
    var, x_matrix = x.var, x.matrix
    if cellxgene:
        var, x_matrix, counts = schema.indexed_by_id(var), x_matrix.astype("f4"), counts and counts.astype("f4")
    _describe(adata, var, x_matrix, counts, "raw" if cellxgene else "layer counts")

    elements: dict[str, Any] = annotations_of(adata) | {"var": var, "layers": {}}
    elements["uns"] = without_none(elements["uns"])
    if len(var) > adata.n_vars:
        elements |= _for_all_genes(adata, x)
    if cellxgene:
        elements = schema.laid_out(elements, has_counts=counts is not None)
    counts_key = "raw/X" if cellxgene else "layers/counts"
    elements["X"] = Streamed(partial(_write_values, x=x_matrix, counts=counts, counts_key=counts_key))
    write_output(adata, elements, path, overwrite)

    if needs := list(schema.still_needed(elements)) if cellxgene else []:
        listed = "\n  ".join(needs)
        log.warning(f"For schema {schema.SCHEMA} of CELLxGENE, {path} still needs these changes:\n  {listed}")
    return needs


def _values(adata: AnnData) -> tuple[AllGenes, Matrix | None]:
    """Return what becomes X, and the counts if there are any. `uns["log1p"]` is made to agree with that X."""
    if adata.X is None:
        raise InputError(
            "There is no X to export. If this is a result whose input has moved, say where the input is with "
            f"{option('input')}."
        )
    counts = counts_of_all_genes(adata)
    if logged := logged_of_all_genes(adata, counts):
        x, base = logged
        adata.uns["log1p"] = {"base": base}
    else:
        found = unscaled(adata)
        log.warning(f"No logged values or counts were found, so X is exported as it is. It holds {found.held}.")
        x = AllGenes(found.matrix, adata.var, np.arange(adata.n_vars))
    if counts is None:
        log.warning("No counts were found in X, layers['counts'] or raw, so the export has none.")
    others = [name for name in adata.layers if name not in (None, "counts")]
    if others:
        log.info(f"An export leaves out the layers {', '.join(others)}. sd.write keeps them.")
    return x, counts and counts.matrix


def _describe(adata: AnnData, var: pd.DataFrame, x: Matrix, counts: Matrix | None, counts_name: str) -> None:
    """Replace what `uns` says about the AnnData's own matrices by notes on those that are exported."""
    x_element = Element("X", x, var, dict(adata.uns), partial(cell_ids, adata.obs))
    ours = {key: each for key, each in adata.uns.get("scdimred", {}).items() if key not in ("values", "notes")}
    adata.uns = {key: each for key, each in adata.uns.items() if key not in _RECORDS_OF_SCALING} | {"scdimred": ours}
    write_note(adata.uns, x_element)
    if counts is not None:
        write_note(adata.uns, x_element._replace(name=counts_name, matrix=counts), "counts")


def _for_all_genes(adata: AnnData, genes: AllGenes) -> dict[str, Any]:
    """Return `varm` and `varp` with rows for the dropped genes: zeros in loadings and sparse matrices, else NaN."""
    n, n_kept = len(genes.var), len(genes.kept)
    spread = sp.csr_matrix((np.ones(n_kept, bool), (genes.kept, np.arange(n_kept))), (n, n_kept))

    def with_all_rows(value: Any, fill: float = np.nan) -> Any:
        if isinstance(value, pd.DataFrame):
            return value.set_axis(genes.kept).reindex(range(n)).set_axis(genes.var.index)
        if sp.issparse(value):
            return spread @ value
        value = np.asarray(value)
        is_text = value.dtype.kind in "OSUT"
        dtype = value.dtype if is_text else np.result_type(value, np.float32)
        rows = np.full((n, *value.shape[1:]), "" if is_text else fill, dtype)
        rows[genes.kept] = value
        return rows

    def is_loadings(name: str) -> bool:
        return name == "PCs" or (isinstance(record := adata.uns.get(name), dict) and "variance_ratio" in record)

    return {
        "varm": {name: with_all_rows(each, 0 if is_loadings(name) else np.nan) for name, each in adata.varm.items()},
        "varp": {name: with_all_rows(with_all_rows(each).T).T for name, each in adata.varp.items()},
    }


def _write_values(sink: Sink, key: str, x: Matrix, counts: Matrix | None, counts_key: str) -> None:
    """Write X and the counts, reading the input once if X is a transform of those counts."""
    write = partial(write_matrix, sink, finite=True, sparsify=True)
    one_pass = (
        counts is not None
        and x.source is counts.source
        and np.array_equal(x.row_numbers(), counts.row_numbers())
        and np.array_equal(x.gene_numbers(), counts.gene_numbers())
    )
    write(key, x, untransformed_key=counts_key if one_pass else None)
    if counts is not None and not one_pass:
        write(counts_key, counts)
