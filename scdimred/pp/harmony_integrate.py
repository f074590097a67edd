"""Batch correction of an embedding."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from ..adapter.annotations import batches_of
from ..adapter.lazy.array import as_element
from ..adapter.records.clusters import normalized_expression
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..engine.progress import log
from ..errors import InputError
from ..integration.harmony import Harmonized, harmonize
from ..integration.soft_clusters import SMALLEST_SIGMA
from ..integration.strength import harmonize_as_needed
from ..matrix.row_arrays import Embedding
from ..metrics.mixing import POORLY_MIXED


def _per_column(name: str, value: Any, keys: list[str]) -> np.ndarray:
    values = np.asarray(np.nan if isinstance(value, str) else value, float).ravel()
    if len(values) not in (1, len(keys)) or not ((values >= 0) & (values < np.inf)).all():
        raise InputError(f"{name}={value!r} must be a number, 0 or more, or one for each of {keys}.")
    return np.resize(values, len(keys))


@step(
    needs=["obs/{key}", "obsm/{basis}"],
    makes=["obsm/{adjusted_basis}", "uns/harmony"],
    describes="obsm/{basis}",
    computed=True,
)
def harmony_integrate(
    adata: AnnData,
    key: str | Sequence[str],
    *,
    basis: str = "X_pca",
    adjusted_basis: str = "X_pca_harmony",
    theta: float | Sequence[float] | Literal["auto"] = 2.0,
    lamb: float | Sequence[float] | None = None,
    alpha: float = 0.2,
    sigma: float = 0.1,
    nclust: int | None = None,
    max_iter_harmony: int = 10,
    epsilon_harmony: float = 0.01,
    random_state: int = 0,
) -> None:
    """Remove batch effects from an embedding with Harmony.

    Writes `obsm["X_pca_harmony"]`, and `uns["harmony"]` with `params`, the `objective` by round and `converged`.
    Pass `use_rep="X_pca_harmony"` to the steps that follow.

    Parameters
    ----------
    key
        One or more columns of `obs` that name batches.
    basis, adjusted_basis
        The keys in `obsm` to read and to write.
    theta
        How strongly batches are mixed: a number, or one for each column. "auto" starts at 2. If the batches stay apart,
        it aligns them on their shared cell types and raises theta up to 8, and warns if that fails. It keeps cell types
        that only one batch has.
    lamb, alpha
        `lamb` is the ridge penalty: higher gives smaller corrections. It is a number, or one for each column. Default:
        `alpha` times the number of cells that a batch would have in a cluster if all were mixed.
    sigma
        The width of Harmony's soft clusters. Higher spreads a cell over more of them.
    nclust
        The number of soft clusters. Default: one for every 30 cells, up to 100.
    max_iter_harmony, epsilon_harmony
        Stop after this many rounds, or when one changes the objective by less than this share.
    random_state
        Seed of the first clusters.
    """
    keys = [key] if isinstance(key, str) else list(dict.fromkeys(key))
    if not keys or not adata.n_obs:
        raise InputError(f"Harmony needs cells and a column of batches, and got {adata.n_obs} cells and key={key!r}.")
    if not (SMALLEST_SIGMA <= sigma < np.inf and alpha > 0 and max_iter_harmony >= 1):
        raise InputError(f"Harmony needs sigma ≥ {SMALLEST_SIGMA}, alpha > 0 and max_iter_harmony ≥ 1.")
    if nclust is not None and not 1 <= nclust <= adata.n_obs:
        raise InputError(f"nclust={nclust!r} must lie between 1 and the number of cells, {adata.n_obs}.")
    columns = [batches_of(adata, each)[0] for each in keys]
    for each, column in zip(keys, columns, strict=True):
        if column.count > max(adata.n_obs // 2, 1):
            raise InputError(
                f"obs[{each!r}] has {column.count} values among {adata.n_obs} cells, so correcting for it would "
                "erase the differences between cells. Choose the column of samples or donors."
            )
    points, ridge = embedding_of(adata, basis), None if lamb is None else _per_column("lamb", lamb, keys)

    def correct(start: Embedding, strength: Any) -> Harmonized:
        return harmonize(
            start,
            columns,
            theta=_per_column("theta", strength, keys),
            ridge=ridge,
            alpha=alpha,
            sigma=sigma,
            n_clusters=nclust,
            max_rounds=max_iter_harmony,
            tolerance=epsilon_harmony,
            seed=random_state,
        )

    record: dict[str, Any] = {}
    if isinstance(theta, str) and theta == "auto":
        kept, tried = harmonize_as_needed(correct, points, columns, normalized_expression(adata)[0], random_state)
        found, theta = kept.result, kept.theta
        record = {"tried": tried, "aligned": kept.aligned, "n_own_cells": kept.n_own_cells}
        if kept.mixing < POORLY_MIXED:
            log.warning(
                f"The batches of {', '.join(keys)} still lie apart after Harmony: their mixing is {kept.mixing:.2f} (0 "
                f"is apart, 1 fully mixed), and theta up to {tried['theta'][-1]:g} did no better. They may hold "
                "different cell types."
            )
    else:
        found = correct(points, theta)
    params = {"key": np.array(keys, object), "basis": basis, "adjusted_basis": adjusted_basis}
    params |= {"theta": _per_column("theta", theta, keys), "lamb": ridge, "alpha": alpha, "sigma": sigma}
    params |= {"nclust": nclust, "random_state": random_state}
    adata.obsm[adjusted_basis] = as_element(found.embedding)
    record |= {"params": params, "objective": np.array(found.objective), "converged": found.converged}
    adata.uns["harmony"] = record
