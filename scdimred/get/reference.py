"""Cutting a result down to a reference that can be sent to others."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.genes import naming_columns
from ..adapter.records.foreign_pca import with_model
from ..adapter.records.pca import stored_loadings, stored_projection
from ..adapter.records.reference import search_space
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..graph.points import Points
from ..integration.transfer import landmarks


@step(needs=["obs/{obs}", "obsm/X_pca"])
def reference(adata: AnnData, obs: str | Sequence[str] | None = None, *, random_state: int = 0) -> AnnData:
    """Return a small copy of a result that holds only what `tl.ingest` needs.

    It keeps the fitted PCA, the names of the genes, the cells' PCs and UMAP, and the chosen labels. It has no counts,
    graphs, names of cells, other annotations or paths. Save it with `sd.write` to share it.

    Parameters
    ----------
    obs
        The columns of labels to keep.
    random_state
        Above 524,288 cells only a subsample is kept. This is its seed.
    """
    adata = with_model(adata)
    _, _, steps = stored_projection(adata)
    space, sigma = search_space(adata)
    rows = landmarks(embedding_of(adata, space), random_state)
    keys = [obs] if isinstance(obs, str) else list(obs or ())
    labels = pd.DataFrame(
        {key: column_of(adata.obs, key).array[rows] for key in keys}, np.arange(len(rows)).astype(str)
    )
    embeddings = [key for key in ("X_pca", space, "X_umap") if key in adata.obsm]

    pca = adata.uns["pca"]
    params = {"zero_center": pca["params"].get("zero_center", True)}
    uns = {"pca": {"params": params, "model": pca["model"] | {"recipe": steps.record()}}}
    if normalization := adata.uns.get("normalize_total"):
        uns["normalize_total"] = normalization
    if space != "X_pca":
        uns["harmony"] = {"params": {"basis": "X_pca", "adjusted_basis": space, "sigma": sigma}}
    return AnnData(
        obs=labels,
        var=adata.var[naming_columns(adata.var)].copy(),
        obsm={key: Points(embedding_of(adata, key), "euclidean").take(rows) for key in embeddings},
        varm={"PCs": sp.csr_matrix(stored_loadings(adata))},  # most genes took no part
        uns=deepcopy(uns),
    )
