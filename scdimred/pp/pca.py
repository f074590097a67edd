"""Principal component analysis."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from anndata import AnnData

from ..adapter.annotations import gene_mask
from ..adapter.lazy.array import as_element
from ..adapter.records.pca import store_pca, stored_states
from ..adapter.steps.declaration import Arguments, Cost, Size
from ..adapter.steps.decorator import step
from ..adapter.values.expression import counts_of
from ..adapter.values.held import held_in
from ..adapter.values.matrices import element_of, matrix_of
from ..decomposition.krylov import krylov_bytes
from ..decomposition.pca import DEFAULT_COMPONENTS, MOST_GENES_FOR_COVARIANCE, PCA
from ..engine.progress import log
from ..engine.scratch import allocate
from ..engine.settings import settings
from ..errors import InputError, check_choice, counted
from ..files.reading import read
from ..matrix.source import PARTITION_ROWS
from ..stats.gram import Scatter, scatter_bytes

SOLVERS = (None, "auto", "arpack", "covariance_eigh", "randomized", "incremental")

StateSource: TypeAlias = AnnData | Mapping[str, Any] | str | os.PathLike[str]


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    """Estimate the memory for the partial covariances, and for caching the selected genes if the budget allows."""
    n_partials = size.threads + (size.cells // PARTITION_ROWS).bit_length()
    partials = scatter_bytes(min(size.pca_genes, MOST_GENES_FOR_COVARIANCE)) * n_partials
    spare = settings.memory - size.baseline - size.held_after - partials
    return size.held_after + partials + float(np.clip(0.8 * spare, 0, 6 * size.entries_a_cell * size.cells))


def _least_bytes(adata: AnnData, arguments: Arguments) -> float:
    """Return the memory of the randomized solver, where it is sure to run on all the genes."""
    on_all = arguments["mask_var"] is None or (arguments["mask_var"] is True and "highly_variable" not in adata.var)
    by_shape = arguments["svd_solver"] in (None, "auto", "arpack") and not (arguments["chunked"] or arguments["state"])
    if on_all and by_shape and min(adata.shape) > MOST_GENES_FOR_COVARIANCE:
        return krylov_bytes(adata.n_vars, arguments["n_comps"] or DEFAULT_COMPONENTS, np.dtype(np.float32))
    return 0


def _width(arguments: Arguments) -> int:
    return max(int(arguments["n_comps"] or DEFAULT_COMPONENTS), 1)  # a share of the variance may take only one


@step(
    makes=["obsm/{key_added|X_pca}", "varm/{key_added|PCs}", "uns/{key_added|pca}"],
    choices={"svd_solver": SOLVERS},
    computed=True,
    cost=Cost(_peak_bytes, least_bytes=_least_bytes, width=_width),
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
    max_depth_correlation: float | None = None,
    tol: float | None = None,
    state: StateSource | Sequence[StateSource] | None = None,
    dtype: str = "float32",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compute the principal components of the cells.

    Writes `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`. That holds `variance`, `variance_ratio`,
    `reconstruction_error`, the solver's `residual`, and in `params` the solver used.

    Parameters
    ----------
    n_comps
        The number of components; or, between 0 and 1, the share of the variance to keep. Default: 50, or fewer if the
        data is too small.
    layer
        Read this layer instead of X.
    zero_center
        If False, do not centre the genes, which gives a truncated SVD.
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
        Scale the genes, and clip at `max_value`, as `pp.scale` would. X itself is not changed.
    max_depth_correlation
        Drop the components that follow sequencing depth: those whose absolute correlation with the log of the number of
        detected genes is above this. 0.75 is usual after `pp.tfidf`. The correlations go to
        `uns["pca"]["depth_correlation"]`.
    tol
        The tolerance of the randomized solver, which stops when ‖Cv − λv‖ ≤ tol · λ for every component. Default: 1e-2
        if you ask for that solver, and 1e-3 if it is chosen for you.
    state
        Earlier fits by the "incremental" solver, to pool with these cells: their AnnData, its path, or
        `uns["pca"]["state"]`. Their genes are used.
    dtype
        The type of `obsm["X_pca"]`: "float32" or "float64".
    key_added
        Use this key in `obsm`, `varm` and `uns` instead.
    copy
        Return a copy with the results.
    """
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
    incremental = chunked or state is not None or svd_solver == "incremental"
    if incremental and svd_solver not in (None, "auto", "incremental"):
        raise InputError(
            f"chunked= and state= need svd_solver='incremental', not {svd_solver!r}. Leave out svd_solver."
        )
    if max_value is not None and (not scale or incremental):
        raise InputError(
            "max_value needs scale=True, and cannot be used with chunked=, state= or svd_solver='incremental'."
        )
    adata = data.copy() if copy else data
    if mask_var is True:
        wanted = "highly_variable" in adata.var if use_highly_variable is None else use_highly_variable
        mask_var = "highly_variable" if wanted else None
    genes = np.arange(adata.n_vars) if mask_var is None else np.flatnonzero(gene_mask(adata, mask_var))
    earlier: list[Scatter] = []
    if state:
        sources = state if isinstance(state, list | tuple) else [state]
        opened = [each if isinstance(each, AnnData | Mapping) else read(each) for each in sources]
        earlier, genes = stored_states(opened, adata, layer)
    if not len(genes) or not adata.n_obs:
        raise InputError(
            f"PCA got {counted(adata.n_obs, 'cell')} and {counted(len(genes), 'gene')}. Check the filters and mask_var."
        )

    matrix = matrix_of(adata, layer).take(genes=genes)
    width = n_comps if isinstance(n_comps, int) and n_comps > 0 else DEFAULT_COMPONENTS
    allocate((adata.n_obs, min(width, len(genes))), dtype)  # a full scratch disk is refused before the first pass
    solver = "incremental" if incremental else None if svd_solver in ("auto", "arpack") else svd_solver
    fitted = PCA(
        n_comps, solver, zero_center, scale, max_value, tol, random_state, max_depth_correlation=max_depth_correlation
    )
    counts = None
    if max_depth_correlation is not None and not matrix.transforms and held_in(element_of(adata, layer)).lost_zeros:
        counts = counts_of(adata, "max_depth_correlation").matrix.take(genes=genes)
    adata.obsm[key_added or "X_pca"] = as_element(fitted.fit_transform(matrix, dtype, earlier, counts))
    if max_depth_correlation is not None:
        for number in np.flatnonzero(np.abs(fitted.depth_correlation_) > max_depth_correlation):
            log.info(
                f"Dropped component {number + 1}, which follows sequencing depth (r = "
                f"{fitted.depth_correlation_[number]:.2f})."
            )
    store_pca(adata, fitted, genes, layer, mask_var, key_added)
    return adata if copy else None
