"""Dropping genes that are highly correlated with others."""

from numbers import Real

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.genes import with_symbols
from ..adapter.steps.decorator import step
from ..adapter.subsetting import apply_filter, filter_entries
from ..adapter.values.matrices import matrix_of
from ..errors import InputError
from ..selection.redundancy import stand_ins
from ..stats.correlated_pairs import is_screened


@step(makes=["uns/drop_correlated", "uns/filters"], picks_genes=True)
def drop_correlated(
    adata: AnnData, threshold: float = 0.95, *, by: str | None = None, layer: str | None = None
) -> None:
    """Drop each gene that is highly correlated with a better one, in place.

    `uns["drop_correlated"]["dropped"]` lists each `gene` dropped, the gene `kept` in its place, and their
    `correlation`. Constant genes correlate with nothing, and stay.

    Parameters
    ----------
    threshold
        The absolute Pearson correlation, between 0 and 1, above which only one of two genes is kept.
    by
        A column of `var` that says which gene is better: the higher value wins. Default: the variance. If the column
        was computed from labels, `tl.cross_validate` can no longer give a fair score for those labels.
    layer
        Read this layer instead of X.
    """
    if not isinstance(threshold, Real) or not 0 < threshold < 1:
        raise InputError(f"threshold={threshold!r} must lie between 0 and 1. For exact copies, use 0.9999.")
    if by is not None and not pd.api.types.is_numeric_dtype(column_of(adata.var, by, "var")):
        raise InputError(f"var[{by!r}] must hold numbers, in which higher is better.")
    merit = None if by is None else adata.var[by].to_numpy(np.float64, na_value=np.nan)
    stand_in, correlation = stand_ins(matrix_of(adata, layer), threshold, merit)
    kept, names = stand_in < 0, adata.var_names.to_numpy(object)
    dropped = pd.DataFrame({"gene": names[~kept], "kept": names[stand_in[~kept]]}, dtype=object)
    dropped["correlation"] = correlation[~kept]
    record = {"dropped": with_symbols(dropped, adata.var, "gene", "kept"), "threshold": threshold}
    record |= {"by": by or "variance", "screened": is_screened(adata.shape)}
    apply_filter(adata, [filter_entries("var", "correlation", kept, (-threshold, threshold))], genes=kept)
    adata.uns["drop_correlated"] = record
