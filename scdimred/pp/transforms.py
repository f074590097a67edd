"""Normalising, logging and scaling. On data from disk these are deferred, and the file is never changed."""

from typing import Any

from anndata import AnnData

from ..adapter.modalities import require_one_modality
from ..adapter.steps.decorator import step
from ..adapter.values.depth import earlier_totals
from ..adapter.values.held import checked_counts, note_marked_base, require
from ..adapter.values.matrices import array_like, element_of, elements_in, matrix_of, set_matrix
from ..adapter.values.preparation import store_normalizer, store_scaler
from ..preprocessing.normalization import Logarithm, Normalizer
from ..preprocessing.scaling import Scaler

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
    """Scale each cell's counts to the same total.

    Replaces X. A file on disk is never changed. Dropping genes later does not change the size factors.

    Parameters
    ----------
    target_sum
        The total, which is kept in `uns["normalize_total"]`. Default: the median total of the cells that have counts.
    exclude_highly_expressed, max_fraction
        Leave out of the totals any gene that is more than `max_fraction` of some cell.
    key_added
        Write each cell's size factor to this column of `obs`.
    layer
        Normalise this layer instead of X.
    inplace
        If False, change nothing, and return a dict of the normalised `X` and each cell's `norm_factor`.
    copy
        Return a normalised copy.
    """
    adata = adata.copy() if copy else adata
    require_one_modality(adata.var, "normalize_total")
    counts = checked_counts(element := element_of(adata, layer), "normalize_total")
    totals, genes = earlier_totals(adata, element) or (None, adata.var_names.to_numpy(object))
    normalizer = Normalizer(target_sum, max_fraction if exclude_highly_expressed else None).fit(counts, totals)
    matrix = normalizer.transform(counts, totals)
    if key_added or not inplace:
        divisors = normalizer.totals(counts, totals) / normalizer.target_sum_
        if not inplace:
            return {"X": array_like(adata.layers[layer] if layer else adata.X, matrix), "norm_factor": divisors}
        adata.obs[key_added] = divisors
    counts.stats.forget_cells()  # the factors now stand for the totals, which take 12 bytes a cell
    set_matrix(adata, matrix, layer)
    if layer is None:
        store_normalizer(adata, normalizer, genes)
    return adata if copy else None


@step(makes=["uns/log1p"], takes=UNLOGGED, gives="log", computed=True)
def log1p(data: AnnData, *, base: float | None = None, copy: bool = False, layer: str | None = None) -> AnnData | None:
    """Replace each value x by log(1 + x).

    Values that are already logged are refused. The base goes to `uns["log1p"]`.

    Parameters
    ----------
    base
        The base of the logarithm. Default: e.
    copy
        Return a logged copy.
    layer
        Log this layer instead of X.
    """
    adata = data.copy() if copy else data
    element = element_of(adata, layer)
    logarithm = Logarithm(base).fit(element.matrix)
    require(element, (*UNLOGGED, "continuous"), "log1p", "counts or normalised values", "Skip this step.")
    if "log1p" in adata.uns and adata.uns["log1p"].get("base") != base:
        for other in elements_in(adata):
            note_marked_base(adata.uns, other)
    set_matrix(adata, logarithm.transform(element.matrix), layer)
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
    """Scale each gene to unit variance, and by default to zero mean.

    Replaces X, and writes the `mean` and `std` used to `var`.

    Parameters
    ----------
    zero_center
        Subtract each gene's mean. On data from disk this takes no extra memory.
    max_value
        Clip the scaled values at this. With `zero_center`, also at its negative.
    copy
        Return a scaled copy.
    layer
        Scale this layer instead of X.
    """
    adata = data.copy() if copy else data
    scaler = Scaler(zero_center, max_value)
    set_matrix(adata, scaler.fit_transform(matrix_of(adata, layer)), layer)
    store_scaler(adata, scaler, layer)
    return adata if copy else None
