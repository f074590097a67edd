"""Pseudobulk, and other summaries by group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.expression import counts_of, find_counts, is_scaled, unscaled
from ..adapter.matrices import embedding_of, matrix_of
from ..adapter.step import step
from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, check_choice
from ..matrix.matrix import Matrix
from ..matrix.source import array_source
from ..metrics.labels import encode_labels
from ..stats.grouped import crossed, grouped_moments, grouped_sums, sums_from
from ..stats.moments import Groups

FUNCTIONS = ("sum", "mean", "var", "count_nonzero")


def _groups(adata: AnnData, by: list[str], mask: np.ndarray | str | None) -> tuple[Groups, pd.DataFrame]:
    """Each cell's group, and a row for each group."""
    encoded = [encode_labels(column_of(adata.obs, key), ignore_labels=None) for key in by]
    columns = [Groups(codes, len(names)) for codes, names in encoded]
    if missing := int(np.logical_or.reduce([column.codes < 0 for column in columns]).sum()):
        log.info(f"{missing} cells have no value in {' or '.join(map(repr, by))}, and are left out.")
    if mask is not None:
        mask = np.asarray(column_of(adata.obs, mask) if isinstance(mask, str) else mask)
        if mask.dtype != bool or mask.shape != (adata.n_obs,):
            raise InputError(f"mask must hold True or False for each of the {adata.n_obs} cells.")
        columns.append(Groups(mask.astype(np.int8) - 1, 1))
    groups, members = crossed(columns)
    if not groups.count:
        raise InputError(f"No cell is left to aggregate by {by}. Check the columns and the mask.")
    obs = pd.DataFrame(
        {
            key: pd.Categorical.from_codes(members[:, i], encoded[i][1]).remove_unused_categories()
            for i, key in enumerate(by)
        }
    )
    obs.index = pd.Index(["_".join(map(str, row)) for row in obs.itertuples(index=False)])
    return groups, obs.assign(n_obs_aggregated=groups.sizes())


def _inputs(adata: AnnData, funcs: list[str], layer: str | None, values: str | None) -> tuple[Matrix, Matrix]:
    """The values to sum, and those for the other functions."""
    if values == "counts" and layer is None:
        return (matrix := counts_of(adata, "aggregate")), matrix
    if values == "log":
        return (matrix := unscaled(adata, layer, use_raw=False).matrix), matrix
    matrix = matrix_of(adata, layer)
    if values == "counts":
        return (matrix := matrix.before()), matrix
    if values == "current" or layer is not None or "sum" not in funcs:
        return matrix, matrix
    if not matrix.transforms and matrix.values not in ("normalized", "log", "scaled"):
        counts = find_counts(adata)
        return (matrix if counts is None or counts.source.name == matrix.source.name else counts), matrix
    return counts_of(adata, "func='sum'", "To sum X as it is, pass values='current'."), matrix


@step
def aggregate(
    adata: AnnData,
    by: str | Sequence[str],
    func: str | Sequence[str],
    *,
    mask: np.ndarray | str | None = None,
    dof: int = 1,
    layer: str | None = None,
    obsm: str | None = None,
    values: str | None = None,
) -> AnnData:
    """Summarise every gene over groups of cells. Sums are of counts, whatever has been done to X since.

    Parameters
    ----------
    by
        One or more columns of `obs`. Each combination that occurs is a group; cells that lack a value are left out.
    func
        One or more of "sum", "mean", "var" and "count_nonzero".
    mask
        The cells to use: a mask, or a column of `obs`.
    dof
        Variances divide by the number of cells less this.
    layer, obsm
        Summarise this layer or embedding, as it is, instead of X.
    values
        Apply every function to the "counts", to the "log" values from before `pp.scale`, or to the "current" X.
        By default sums are of the counts and the rest of the current X.

    Returns
    -------
    Groups × genes, with a layer for each function, and in `obs` the `by` columns and `n_obs_aggregated`.
    """
    by, funcs = ([each] if isinstance(each, str) else list(dict.fromkeys(each)) for each in (by, func))
    check_choice("values", values, (None, "counts", "log", "current"))
    for name in funcs:
        check_choice("func", name, FUNCTIONS)
    if not by or not funcs or dof < 0:
        raise InputError("aggregate needs at least one column in by=, one function in func=, and a dof of 0 or more.")
    if obsm is None:
        (summed, matrix), var = _inputs(adata, funcs, layer, values), adata.var.copy()
    elif layer is None and values is None:
        summed = matrix = Matrix.of(array_source(f"obsm[{obsm!r}]", embedding_of(adata, obsm)), "continuous")
        var = pd.DataFrame(index=pd.Index(getattr(adata.obsm[obsm], "columns", range(matrix.shape[1]))).astype(str))
    else:
        raise InputError("obsm= cannot be combined with layer= or values=.")
    groups, obs = _groups(adata, by, mask)
    n_tables = 1 if funcs == ["sum"] else 3 + len(funcs)
    budget.require(8 * n_tables * groups.count * len(var), f"Aggregating {len(var)} genes over {groups.count} groups")

    used = groups.codes >= 0
    groups, layers = Groups(groups.codes[used], groups.count), {}
    if funcs != ["sum"]:
        found = grouped_moments(matrix.take(used), groups, detected="count_nonzero" in funcs)
        layers = {"mean": found.mean, "count_nonzero": found.detected}
        if "var" in funcs:
            layers["var"] = found.variance(dof)
        if "sum" in funcs and summed is matrix:
            layers["sum"] = sums_from(found)
        if "count_nonzero" in funcs and is_scaled(matrix):  # scaling has moved the zeros
            earlier = unscaled(adata, layer, use_raw=False).matrix
            layers["count_nonzero"] = grouped_moments(earlier.take(used), groups, detected=True).detected
    if "sum" in funcs and "sum" not in layers:
        layers["sum"] = grouped_sums(summed.take(used), groups)
    return AnnData(obs=obs, var=var, layers={name: layers[name] for name in funcs})
