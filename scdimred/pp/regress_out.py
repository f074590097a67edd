"""Removing what a few columns of `obs` explain."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from ..adapter.annotations import batches_of, column_of
from ..adapter.steps.decorator import step
from ..adapter.values.held import held_in, kinds_except
from ..adapter.values.matrices import element_of, set_matrix
from ..errors import InputError, counted
from ..preprocessing.regression import residuals
from ..stats.moments import Groups


@step(
    needs=["obs/{keys}"],
    makes=["uns/regress_out"],
    takes=kinds_except("scaled"),
    gives="scaled",
    computed=True,
)
def regress_out(
    adata: AnnData, keys: str | Sequence[str], *, layer: str | None = None, copy: bool = False
) -> AnnData | None:
    """Regress columns of `obs`, such as total counts or cell-cycle scores, out of each gene.

    X becomes the residuals of a linear fit. On data from disk they are computed as they are read, and markers still
    test the values from before. Residuals are dense, so mark the variable genes first: `pp.pca` then computes only
    theirs.

    Parameters
    ----------
    keys
        Numeric columns, and at most one categorical column, for which each group's mean is subtracted.
    layer
        Change this layer instead of X.
    copy
        Return a changed copy.
    """
    keys = [keys] if isinstance(keys, str) else list(keys)
    numbers = {key: column for key in keys if (column := column_of(adata.obs, key)).dtype.kind in "biuf"}
    if len(categorical := [key for key in keys if key not in numbers]) > 1 or not keys or not adata.n_obs:
        raise InputError(
            f"regress_out needs cells, and keys={keys} must name one or more columns of obs, at most one of categories."
        )
    columns = [column.to_numpy(np.float64, na_value=np.nan) for column in numbers.values()]
    for key, values in zip(numbers, columns, strict=True):
        if missing := np.count_nonzero(~np.isfinite(values)):
            raise InputError(
                f"obs[{key!r}] is missing or infinite for {counted(missing, 'cell')}. Drop such cells first."
            )
    groups = batches_of(adata, categorical[0])[0] if categorical else Groups(np.zeros(adata.n_obs, np.int8), 1)
    adata = adata.copy() if copy else adata
    held = held_in(element := element_of(adata, layer))
    if held.kind == "scaled" and held.known_by == "record":
        raise InputError("regress_out cannot work on scaled values or residuals. Run it once, before pp.scale.")
    set_matrix(adata, residuals(element.matrix, columns, groups), layer)
    adata.uns["regress_out"] = {**adata.uns.get("regress_out", {}), element.name: ", ".join(keys)}
    return adata if copy else None
