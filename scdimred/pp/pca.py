"""Principal component analysis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from ..adapter.annotations import gene_mask
from ..adapter.lazy.array import as_element
from ..adapter.steps.declaration import Arguments, Cost, Size
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import matrix_of
from ..adapter.values.preparation import recipe_of
from ..decomposition.incremental import standardized, updated
from ..decomposition.pca import (
    DEFAULT_COMPONENTS,
    MOST_GENES_FOR_COVARIANCE,
    components_of_state,
    default_solver,
    fit_pca,
    scores,
    with_cache,
)
from ..engine.scratch import allocate
from ..engine.settings import settings
from ..errors import InputError, check_choice
from ..files.pca_state import StateSource, pack, unpack
from ..matrix.source import PARTITION_ROWS
from ..preprocessing.scaling import scaled
from ..stats.gram import scatter_bytes

SOLVERS = (None, "auto", "arpack", "covariance_eigh", "randomized", "incremental")
RANDOMIZED_TOLERANCE, DEFAULT_TOLERANCE = 1e-2, 1e-3


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    """The partial covariances, and the selected genes as far as the budget lets them stay in memory."""
    n_partials = size.threads + (size.cells // PARTITION_ROWS).bit_length()
    partials = scatter_bytes(min(size.pca_genes, MOST_GENES_FOR_COVARIANCE)) * n_partials
    spare = settings.memory - size.baseline - size.held_after - partials
    return size.held_after + partials + float(np.clip(0.8 * spare, 0, 6 * size.entries_a_cell * size.cells))


@step(
    makes=["obsm/{key_added|X_pca}", "varm/{key_added|PCs}", "uns/{key_added|pca}"],
    choices={"svd_solver": SOLVERS},
    computed=True,
    cost=Cost(_peak_bytes),
)
def pca(
    data: AnnData,
    n_comps: int | float | None = None,
    *,
    layer: str | None = None,
    zero_center: bool = True,
    svd_solver: str | None = None,
    chunked: bool = False,
    random_state: int = 0,
    mask_var: np.ndarray | str | Literal[True] | None = True,
    use_highly_variable: bool | None = None,
    scale: bool = False,
    max_value: float | None = None,
    tol: float | None = None,
    state: StateSource | Sequence[StateSource] | None = None,
    dtype: str = "float32",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Project the cells on their principal axes.

    Writes `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, which holds `variance`, `variance_ratio`,
    `reconstruction_error`, the solver's `residual`, and in `params` the solver used.

    Parameters
    ----------
    n_comps
        How many components, or between 0 and 1 the share of the variance to keep. Default: 50, or as many as fit.
    layer
        Read this layer instead of X.
    zero_center
        If False, a truncated SVD of the values as they are.
    svd_solver
        "covariance_eigh" (exact), "randomized" (iterative, for many genes) or "incremental" (exact, and can be
        updated). None, "auto" and "arpack" choose between the first two by shape and memory budget.
    chunked
        The same as `svd_solver="incremental"`.
    random_state
        Seed of the randomized solver's start.
    mask_var, use_highly_variable
        The genes to use, as a mask or a column of `var`; None for all. Default: the highly variable ones, if marked.
    scale, max_value
        Standardise, and clip, the genes as `pp.scale` would, for this step alone.
    tol
        The randomized solver stops when ‖Cv − λv‖ ≤ tol · λ for every component. Default: 1e-2 where that solver
        is asked for, 1e-3 where it is chosen for you.
    state
        Earlier incremental fits to pool with these cells: their AnnData, their stores, or `uns["pca"]["state"]`.
        They set the genes.
    dtype
        Of the scores.
    key_added
        Use this key in `obsm`, `varm` and `uns` instead.
    copy
        Return a copy with the results.
    """
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
    incremental = chunked or state is not None or svd_solver == "incremental"
    if incremental and svd_solver not in (None, "auto", "incremental"):
        raise InputError(f"chunked= and state= mean svd_solver='incremental', not {svd_solver!r}.")
    if max_value is not None and (not scale or incremental):
        raise InputError("max_value needs scale=True, and a solver other than 'incremental': clipping is not additive.")
    adata = data.copy() if copy else data
    if mask_var is True:
        wanted = "highly_variable" in adata.var if use_highly_variable is None else use_highly_variable
        mask_var = "highly_variable" if wanted else None
    genes = np.arange(adata.n_vars) if mask_var is None else np.flatnonzero(gene_mask(adata, mask_var))
    earlier, genes = unpack(state, adata, layer) if state else ([], genes)
    if not len(genes) or not adata.n_obs:
        raise InputError(f"PCA got {adata.n_obs} cells and {len(genes)} genes. Check the filters and mask_var.")

    matrix = matrix_of(adata, layer).take(genes=genes)
    width = n_comps if isinstance(n_comps, int) and n_comps > 0 else DEFAULT_COMPONENTS
    allocate((adata.n_obs, min(width, len(genes))), dtype)  # a full scratch disk is refused before the first pass
    result: dict[str, Any] = {}
    model: dict[str, Any] = {"genes": adata.var_names[genes].to_numpy(object)}
    if incremental:
        solver, matrix = "incremental", with_cache(matrix.astype(np.float64))
        pooled = updated(earlier, matrix)
        result["state"] = pack(pooled, adata, layer, genes)
        fitted, std = standardized(pooled, zero_center) if scale else (pooled, np.ones(len(genes)))
        found = components_of_state(fitted, n_comps, zero_center)
        raw = replace(found, center=pooled.mean * zero_center, axes=found.axes / std[:, None])
        embedding, mean = scores(matrix, raw, dtype), pooled.mean
    else:
        if scale:
            matrix, mean, std = scaled(matrix, zero_center, max_value)
        solver = svd_solver if svd_solver in ("covariance_eigh", "randomized") else default_solver(matrix.shape)
        tolerance = tol or (RANDOMIZED_TOLERANCE if svd_solver == "randomized" else DEFAULT_TOLERANCE)
        matrix = with_cache(matrix)
        found = fit_pca(matrix, n_comps, solver=solver, zero_center=zero_center, tolerance=tolerance, seed=random_state)
        embedding = scores(matrix, found, dtype)
    if scale:
        model |= {"mean": mean, "std": std, "max_value": max_value or np.inf}

    loadings = np.zeros((adata.n_vars, found.axes.shape[1]))
    loadings[genes] = found.axes
    params: dict[str, Any] = {
        "zero_center": zero_center,
        "mask_var": mask_var,
        "use_highly_variable": isinstance(mask_var, str),
    }
    params |= {"scale": scale, "svd_solver": solver, "random_state": random_state}
    adata.obsm[key_added or "X_pca"], adata.varm[key_added or "PCs"] = as_element(embedding), loadings
    adata.uns[key_added or "pca"] = result | {
        "params": params if layer is None else params | {"layer": layer},
        "variance": found.variance,
        "variance_ratio": found.variance_ratio,
        "reconstruction_error": found.reconstruction_error,
        "residual": found.residual,
        "passes": found.passes,
        "model": model | {"center": found.center, "recipe": recipe_of(adata, layer, genes)},
    }
    return adata if copy else None
