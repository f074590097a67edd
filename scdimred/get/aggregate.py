"""Pseudobulk, and other summaries by group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.steps.declaration import Arguments, Cost
from ..adapter.steps.decorator import step
from ..adapter.values.expression import counts_of, counts_under, expression_of, find_counts, with_true_zeros
from ..adapter.values.held import held_in, refusal, require_counts
from ..adapter.values.matrices import element_of, embedding_of
from ..adapter.values.notes import Element
from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, counted
from ..matrix.matrix import Matrix
from ..matrix.source import array_source
from ..metrics.labels import encode_labels
from ..stats.grouped import crossed, grouped_moments, grouped_sums, sums_from
from ..stats.moments import Groups

FUNCTIONS = ("sum", "mean", "var", "count_nonzero")
VALUES = ("counts", "log", "current")


def _groups(adata: AnnData, by: list[str], mask: np.ndarray | str | None) -> tuple[Groups, pd.DataFrame]:
    """Return each cell's group, and an `obs` with one row per group."""
    encoded = [encode_labels(column_of(adata.obs, key), ignore_labels=None) for key in by]
    columns = [Groups(codes, len(names)) for codes, names in encoded]
    if missing := int(np.logical_or.reduce([column.codes < 0 for column in columns]).sum()):
        log.info(f"Left out {counted(missing, 'cell')} with no value in {' or '.join(map(repr, by))}.")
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


def _inputs(adata: AnnData, funcs: list[str], layer: str | None, values: str | None) -> tuple[Element | None, Matrix]:
    """Return the counts, if they are to be summed, and the matrix for the other functions."""
    if values == "counts":
        counts = counts_of(adata, "aggregate") if layer is None else counts_under(element_of(adata, layer))
        if counts is None:
            raise refusal(element_of(adata, layer), "values='counts'", "counts", "Leave out layer=, or values=.")
        return counts, counts.matrix
    if values == "log":
        found = expression_of(adata, "values='log'", layer, use_raw=False, any_kind=True)
        if found.held.kind != "log":
            raise refusal(found.element, "values='log'", "logged values", "Run pp.normalize_total and pp.log1p first.")
        return None, found.matrix
    element = element_of(adata, layer)
    if values == "current" or layer is not None or "sum" not in funcs or held_in(element).kind == "continuous":
        return None, element.matrix
    return counts_of(adata, "func='sum'", "To sum X as it is, pass values='current'."), element.matrix


def _with_true_zeros(adata: AnnData, layer: str | None, values: str | None) -> Matrix | None:
    """If the values are scaled or centred, return a matrix from before that, whose zeros are still zeros."""
    if values in ("counts", "log") or not held_in(element_of(adata, layer)).lost_zeros:
        return None
    counts = find_counts(adata) if layer is None else None
    if counts:
        return counts.matrix
    return with_true_zeros(adata, expression_of(adata, "func='count_nonzero'", layer, use_raw=False, any_kind=True))


def _are_counts(sums: np.ndarray) -> bool:
    return bool((np.abs(sums - np.abs(np.rint(sums))) <= 1e-4).all())


def _table_bytes(funcs: list[str], n_groups: int, n_genes: int) -> int:
    return 8 * (1 if funcs == ["sum"] else 3 + len(funcs)) * n_groups * n_genes


def _least_bytes(adata: AnnData, arguments: Arguments) -> float:
    if arguments["obsm"] is not None or arguments["mask"] is not None:
        return 0
    by, funcs = (np.ravel(arguments[name]).tolist() for name in ("by", "func"))
    return _table_bytes(funcs, len(adata.obs[by].dropna().drop_duplicates()), adata.n_vars)


@step(
    needs=["obs/{by}", "obs/{mask}", "obsm/{obsm}"],
    choices={"func": FUNCTIONS, "values": VALUES},
    cost=Cost(least_bytes=_least_bytes),
)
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
    """Sum or average every gene over groups of cells, as for pseudobulk.

    By default, sums are of the counts, even after X was normalised.

    Parameters
    ----------
    by
        One or more columns of `obs`. Each combination that occurs is a group; cells that lack a value are left out.
    func
        One or more of "sum", "mean", "var" and "count_nonzero".
    mask
        The cells to use: a mask, or a column of `obs`.
    dof
        Variances divide by the number of cells minus this.
    layer, obsm
        Summarise this layer or embedding, as it is, instead of X.
    values
        Apply every function to the "counts", to the "log" values from before `pp.scale`, or to the "current" X. By
        default "sum" uses the counts, and the other functions the current X.

    Returns
    -------
    AnnData
        Groups × genes, with a layer for each function. `obs` has the `by` columns, and the number of cells in
        `n_obs_aggregated`.
    """
    by, funcs = ([each] if isinstance(each, str) else list(dict.fromkeys(each)) for each in (by, func))
    if not by or not funcs or dof < 0:
        raise InputError("aggregate needs at least one column in by=, one function in func=, and a dof of 0 or more.")
    if obsm is None:
        (counts, matrix), var = _inputs(adata, funcs, layer, values), adata.var.copy()
    elif layer is None and values is None:
        counts = None
        matrix = Matrix.of(array_source(f"obsm[{obsm!r}]", embedding_of(adata, obsm)), "continuous")
        var = pd.DataFrame(index=pd.Index(getattr(adata.obsm[obsm], "columns", range(matrix.shape[1]))).astype(str))
    else:
        raise InputError("obsm= cannot be combined with layer= or values=.")
    groups, obs = _groups(adata, by, mask)
    purpose = f"Aggregating {len(var)} genes over {groups.count} groups"
    budget.require(_table_bytes(funcs, groups.count, len(var)), purpose)

    used = groups.codes >= 0
    groups, layers = Groups(groups.codes[used], groups.count), {}
    if funcs != ["sum"]:
        found = grouped_moments(matrix.take(used), groups, detected="count_nonzero" in funcs)
        layers = {"mean": found.mean, "count_nonzero": found.detected}
        if "var" in funcs:
            layers["var"] = found.variance(dof)
        if "sum" in funcs and (counts is None or counts.matrix is matrix):
            layers["sum"] = sums_from(found)
        if "count_nonzero" in funcs and obsm is None and (earlier := _with_true_zeros(adata, layer, values)):
            layers["count_nonzero"] = grouped_moments(earlier.take(used), groups, detected=True).detected
    if "sum" in funcs and "sum" not in layers:
        layers["sum"] = grouped_sums((counts.matrix if counts else matrix).take(used), groups)
    sums = np.asarray(layers.get("sum", []))
    if counts and not all(map(_are_counts, sums)):
        require_counts(counts, "func='sum'")  # only a sample of them has been looked at so far
    return AnnData(obs=obs, var=var, layers={name: layers[name] for name in funcs})
