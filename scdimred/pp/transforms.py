"""Normalising, logging and scaling. On data from disk these are deferred, and the file is never changed."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from ..adapter.steps.decorator import step
from ..adapter.values.depth import earlier_totals
from ..adapter.values.held import held_in, note_marked_base, require, require_counts
from ..adapter.values.matrices import array_like, element_of, elements_in, matrix_of, set_matrix
from ..errors import InputError
from ..matrix.transforms import Log1p
from ..preprocessing.normalization import dominant_genes, normalized
from ..preprocessing.scaling import scaled
from ..stats.totals import cell_totals

UNLOGGED = ("counts", "normalized", "unlogged")


@step(makes=["uns/normalize_total", "obs/{key_added}"], takes=["counts"], gives="normalized", computed=True)
def normalize_total(
    adata: AnnData,
    *,
    target_sum: float | None = None,
    exclude_highly_expressed: bool = False,
    max_fraction: float = 0.05,
    key_added: str | None = None,
    layer: str | None = None,
    inplace: bool = True,
    copy: bool = False,
) -> AnnData | dict[str, Any] | None:
    """Scale each cell's counts to one total. Dropping genes later does not change the factors.

    Parameters
    ----------
    target_sum
        The total; by default the median over the cells that have counts. It is kept in `uns["normalize_total"]`.
    exclude_highly_expressed, max_fraction
        Leave out of the totals any gene that is more than `max_fraction` of some cell.
    key_added
        A column of `obs` for what each cell was divided by.
    layer
        Normalise this layer instead of X.
    inplace
        If False, return the normalised `X` and each cell's `norm_factor` instead.
    copy
        Return a normalised copy.
    """
    adata = adata.copy() if copy else adata
    require_counts(element := element_of(adata, layer), "normalize_total")
    counts = replace(element.matrix, values="counts") if held_in(element).known_by == "record" else element.matrix
    counted = ~dominant_genes(counts, max_fraction) if exclude_highly_expressed else None
    totals, genes = earlier_totals(adata, element) or (None, adata.var_names.to_numpy(object))
    matrix, target = normalized(counts, target_sum, counted, totals)
    if key_added or not inplace:
        if totals is None:
            totals = cell_totals(counts if counted is None else counts.take(genes=counted)).total
        divisors = totals / target
        if not inplace:
            return {"X": array_like(adata.layers[layer] if layer else adata.X, matrix), "norm_factor": divisors}
        adata.obs[key_added] = divisors
    counts.stats.per_cell.clear()  # the factors now stand for the totals, which take 12 bytes a cell
    set_matrix(adata, matrix, layer)
    if layer is None:
        excluded = adata.var_names[:0] if counted is None else adata.var_names[~counted]
        adata.uns["normalize_total"] = {"target_sum": float(target), "excluded": excluded.to_numpy(object)}
        adata.uns["normalize_total"]["genes"] = genes  # for tl.ingest, as some may go
    return adata if copy else None


@step(makes=["uns/log1p"], takes=UNLOGGED, gives="log", computed=True)
def log1p(data: AnnData, *, base: float | None = None, copy: bool = False, layer: str | None = None) -> AnnData | None:
    """Replace each value x of X, or of `layer`, by log(1 + x), to `base` (by default e). Never done twice."""
    if base is not None and not 1 < base < np.inf:
        raise InputError(f"base={base!r} must be above 1, or None for the natural logarithm.")
    adata = data.copy() if copy else data
    element = element_of(adata, layer)
    require(element, (*UNLOGGED, "continuous"), "log1p", "counts or normalised values", "Skip this step.")
    if "log1p" in adata.uns and adata.uns["log1p"].get("base") != base:
        for other in elements_in(adata):
            note_marked_base(adata.uns, other)
    set_matrix(adata, element.matrix.then(Log1p(base)), layer)
    adata.uns["log1p"] = {"base": base}
    return adata if copy else None


@step(makes=["uns/scale", "var/mean", "var/std"], gives="scaled", computed=True)
def scale(
    data: AnnData,
    *,
    zero_center: bool = True,
    max_value: float | None = None,
    copy: bool = False,
    layer: str | None = None,
) -> AnnData | None:
    """Give each gene unit variance, and write the `mean` and `std` used to `var`.

    Parameters
    ----------
    zero_center
        Subtract each gene's mean. Data from disk stays sparse inside, so this costs no memory.
    max_value
        Clip to this size: on both sides when centring, otherwise above.
    copy
        Return a scaled copy.
    layer
        Scale this layer instead of X.
    """
    adata = data.copy() if copy else data
    matrix, mean, std = scaled(matrix_of(adata, layer), zero_center, max_value)
    set_matrix(adata, matrix, layer)
    adata.var["mean"], adata.var["std"] = mean, std
    if layer is None:
        adata.uns["scale"] = {"zero_center": zero_center, "max_value": max_value or np.inf}
    return adata if copy else None
