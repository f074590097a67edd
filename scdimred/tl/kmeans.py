"""k-means clustering."""

from anndata import AnnData

from ..adapter.records.clusters import cluster_column
from ..adapter.steps.declaration import embedding_used
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..clustering.kmeans import fit_kmeans
from ..clustering.sizes import renumber_by_size
from ..errors import InputError, counted


@step(needs=[embedding_used], makes=["obs/{key_added}", "uns/{key_added}"], clusters=True)
def kmeans(
    adata: AnnData,
    n_clusters: int,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    n_init: int = 10,
    max_iter: int = 300,
    random_state: int = 0,
    key_added: str = "kmeans",
    copy: bool = False,
) -> AnnData | None:
    """Cluster the cells by k-means.

    Writes `obs[key_added]`, with "0" for the largest cluster. `uns[key_added]` holds `params`, the `centers` in that
    order, and the `inertia`: the sum of squared distances from the cells to their centres.

    Parameters
    ----------
    n_clusters
        How many clusters.
    use_rep, n_pcs
        Use the first `n_pcs` dimensions of `obsm[use_rep]`, or X if `use_rep="X"`. Default: all the principal
        components.
    n_init
        Keep the best of this many k-means++ starts.
    max_iter
        The most iterations of each start, and again of the best one.
    random_state
        Seed of the starts.
    key_added
        The key in `obs` and `uns`.
    copy
        Return a copy with the results.
    """
    adata = adata.copy() if copy else adata
    embedding = embedding_of(adata, use_rep, n_pcs)
    fit = fit_kmeans(embedding, n_clusters, n_init=n_init, max_iter=max_iter, seed=random_state)
    centers = fit.centers[renumber_by_size(fit.labels)]
    if len(centers) < n_clusters:
        raise InputError(
            f"The cells fill only {counted(len(centers), 'cluster')}, as so many are identical. Lower n_clusters."
        )
    params = {"n_clusters": n_clusters, "n_init": n_init, "max_iter": max_iter, "random_state": random_state}
    given = {name: value for name, value in {"use_rep": use_rep, "n_pcs": n_pcs}.items() if value is not None}
    adata.obs[key_added] = cluster_column(fit.labels)
    adata.uns[key_added] = {"params": params | given, "centers": centers, "inertia": fit.inertia}
    return adata if copy else None
