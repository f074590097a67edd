"""Dropping cells and genes. Each filter adds its limits, and what it dropped, to `uns["filters"]`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from anndata import AnnData

from ..adapter.annotations import batches_of, column_of
from ..adapter.genes import find_gene_set
from ..adapter.steps.decorator import step
from ..adapter.subsetting import FILTER_RECORDS, apply_filter, filter_entries
from ..adapter.values.depth import counts_for_cell_totals
from ..adapter.values.expression import counts_of, find_counts, unscaled
from ..adapter.values.held import held_in, kinds_except, require, require_counts
from ..adapter.values.matrices import element_of, matrix_of
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..selection.column_conditions import in_words, meets
from ..stats.moments import moments
from ..stats.totals import Limits, Totals, cell_totals, gene_totals

Bounds = tuple[float | None, float | None]
Filtered: TypeAlias = AnnData | tuple[np.ndarray, np.ndarray] | None


def _refuse_empty(mask: np.ndarray, what: str, reason: str) -> None:
    if not mask.any():
        raise InputError(f"No {what} passes {reason}. Loosen the limits; nothing was changed.")


def _limits(detected: Bounds, total: Bounds) -> list[Limits]:
    limits = [
        Limits(field, -np.inf if low is None else low, np.inf if high is None else high)
        for field, (low, high) in zip(Totals._fields, (detected, total), strict=True)
        if (low, high) != (None, None)
    ]
    if not limits:
        raise InputError("Give at least one limit, such as min_counts=1.")
    return limits


def _tested(adata: AnnData, name: str, limits: list[Limits], totals_of: Callable[[Matrix], Totals]) -> Totals:
    """The totals of the counts. Detections can also be had from normalised or logged values, whose zeros are theirs."""
    element = element_of(adata)
    if (held := held_in(element)).kind == "continuous":
        return totals_of(element.matrix)
    if any(limit.field == "total" for limit in limits):
        element = (counts_for_cell_totals if name == "filter_cells" else counts_of)(adata, name)
        totals = totals_of(element.matrix)
        require_counts(element, name)
        return totals
    if held.lost_zeros or element.matrix.transforms:
        element = find_counts(adata) or unscaled(adata).element
    totals = totals_of(element.matrix)
    kinds = () if held_in(element).lost_zeros else kinds_except()
    require(element, kinds, name, "values that are zero where nothing was detected", "")
    return totals


def _filter(adata: AnnData, axis: str, totals: Totals, limits: list[Limits], inplace: bool) -> Filtered:
    what, names = ("cell", ("n_genes", "n_counts")) if axis == "obs" else ("gene", ("n_cells", "n_counts"))
    masks = [limit.mask(totals) for limit in limits]
    columns = {names[Totals._fields.index(limit.field)]: getattr(totals, limit.field) for limit in limits}
    mask = np.logical_and.reduce(masks)
    if not inplace:
        return mask, next(iter(columns.values())).copy()
    ranges = (f"{name} runs from {v.min():g} to {v.max():g}" for name, v in columns.items() if len(v))
    _refuse_empty(mask, what, f"this filter: {', '.join(ranges)}")
    for name, values in columns.items():
        getattr(adata, axis)[name] = values
    entries = [
        filter_entries(axis, name, own, limit[1:]) for name, own, limit in zip(columns, masks, limits, strict=True)
    ]
    apply_filter(adata, entries, **{f"{what}s": mask})
    return None


@step(makes=["obs/n_genes", "obs/n_counts", *FILTER_RECORDS], drops_cells=True)
def filter_cells(
    data: AnnData,
    *,
    min_counts: float | None = None,
    min_genes: int | None = None,
    max_counts: float | None = None,
    max_genes: int | None = None,
    inplace: bool = True,
    copy: bool = False,
) -> Filtered:
    """Keep the cells whose total counts and number of detected genes lie within the limits.

    The limits are inclusive, and several can be given at once. They apply to the counts, even after X was normalised.
    Writes `obs["n_genes"]` or `obs["n_counts"]`, and adds the limits and what they dropped to `uns["filters"]`.

    Parameters
    ----------
    inplace
        If False, drop nothing, and return the mask of cells to keep and the numbers tested.
    copy
        Return a filtered copy.
    """
    adata, limits = data.copy() if copy else data, _limits((min_genes, max_genes), (min_counts, max_counts))
    totals = _tested(adata, "filter_cells", limits, partial(cell_totals, filtering=limits[0]))
    result = _filter(adata, "obs", totals, limits, inplace)
    return adata if copy and inplace else result


@step(makes=["var/n_cells", "var/n_counts", "uns/filters"])
def filter_genes(
    data: AnnData,
    *,
    min_counts: float | None = None,
    min_cells: int | None = None,
    max_counts: float | None = None,
    max_cells: int | None = None,
    inplace: bool = True,
    copy: bool = False,
) -> Filtered:
    """Keep the genes whose total counts and number of expressing cells lie within the limits.

    The limits are inclusive, and several can be given at once. They apply to the counts, even after X was normalised.
    Writes `var["n_cells"]` or `var["n_counts"]`, and adds the limits and what they dropped to `uns["filters"]`.

    Parameters
    ----------
    inplace
        If False, drop nothing, and return the mask of genes to keep and the numbers tested.
    copy
        Return a filtered copy.
    """
    adata, limits = data.copy() if copy else data, _limits((min_cells, max_cells), (min_counts, max_counts))
    result = _filter(adata, "var", _tested(adata, "filter_genes", limits, gene_totals), limits, inplace)
    return adata if copy and inplace else result


@step(
    needs=["obs/{obs}", "obs/{by}"],
    makes=FILTER_RECORDS,
    drops_cells=True,
    picks_genes=lambda arguments: arguments["genes"] or arguments["var"],
)
def subset(
    adata: AnnData,
    *,
    obs: Mapping[str, Any] | None = None,
    var: Mapping[str, Any] | None = None,
    genes: Sequence[str] | None = None,
    by: str | None = None,
) -> None:
    """Keep the cells and genes that meet every condition, in place.

    Adds each condition, and what it dropped, to `uns["filters"]`.

    Parameters
    ----------
    obs, var
        A condition for each column: a value, a list of values, or a dict of rules. The rules `min` and `max` are
        inclusive limits. `in` and `not` take lists of values. `min_mads`, `max_mads` and `mads` (both sides) allow that
        many median absolute deviations, unscaled, from the median. A missing value fails every rule but `not`.
    genes
        Keep only these genes, by symbol or id.
    by
        A column of `obs`, such as the sample. Medians and deviations are then taken within each of its groups.

    Examples
    --------
    >>> sd.pp.subset(adata, obs={"tissue": ["lung"], "pct_counts_mt": {"max": 20, "max_mads": 5}}, by="sample")
    """
    genes = [] if genes is None else [genes] if isinstance(genes, str) else list(genes)
    if not (obs or var or genes):
        raise InputError("Give conditions in obs= or var=, or a list of genes=.")
    samples, sample_names = batches_of(adata, by) if by else (None, [""])
    masks = {"obs": np.ones(adata.n_obs, bool), "var": np.ones(adata.n_vars, bool)}
    entries = []
    if genes:
        masks["var"] = np.isin(np.arange(adata.n_vars), find_gene_set(adata.var, genes))
        entries.append(filter_entries("var", "genes", masks["var"], (-np.inf, np.inf), rule="the listed genes"))
    for axis, conditions, what in (("obs", obs, "cell"), ("var", var, "gene")):
        for name, condition in (conditions or {}).items():
            if str(name).endswith("_mt") and name not in adata.obs and "total_counts" in adata.obs:
                raise InputError(
                    f"There is no column {name!r}: no gene was recognised as mitochondrial. "
                    "Mark them in var['mt'] before pp.calculate_qc_metrics, or drop this condition."
                )
            column = column_of(getattr(adata, axis), name, axis)
            mask, limits = meets(column, condition, samples if axis == "obs" else None)
            masks[axis] &= mask
            _refuse_empty(masks[axis], what, f"the conditions up to {name}: {condition}")
            limited = sample_names if len(limits) > 1 else [""]
            entries.append(filter_entries(axis, name, mask, limits, limited, in_words(condition)))
    apply_filter(adata, entries, masks["obs"], masks["var"])


@step(makes=["uns/filters"], picks_genes=True)
def variance_threshold(adata: AnnData, threshold: float = 0.0, *, layer: str | None = None) -> None:
    """Keep the genes whose variance is above a threshold, in place.

    Adds what it dropped to `uns["filters"]`.

    Parameters
    ----------
    threshold
        The default drops exactly the constant genes. The variance divides by the number of cells, as in scikit-learn.
    layer
        Read this layer instead of X.
    """
    variance = moments(matrix_of(adata, layer)).variance(ddof=0)
    mask = variance > threshold
    _refuse_empty(mask, "gene", f"threshold={threshold:g}: the largest variance is {variance.max(initial=0):g}")
    apply_filter(adata, [filter_entries("var", "variance", mask, (threshold, np.inf))], genes=mask)
