"""From a store that is larger than the memory budget to 32 k-means clusters, with their ARI. Run it with --cold."""

from harness import SCANPY, contender

from ._recipes import scanpy_dask_pcs, scdimred_pcs

CELLS, FORMAT = 5_000_000, "zarr"


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with sd.settings.override(memory="4GB"):
        with clock("file to PCs"):
            adata = scdimred_pcs(data)
        with clock("kmeans"):
            sd.tl.kmeans(adata, 32)
    return {"ARI": sd.metrics.adjusted_rand_index(adata.obs["cell_type"], adata.obs["kmeans"])}


@contender("scanpy-dask", SCANPY)
def scanpy_dask(data, clock):
    """scanpy has no k-means, so this is scikit-learn's quickest."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.metrics import adjusted_rand_score

    with clock("file to PCs"):
        adata = scanpy_dask_pcs(data)
    with clock("kmeans"):
        clusters = MiniBatchKMeans(32, n_init=10, random_state=0).fit_predict(adata.obsm["X_pca"])
    return {"ARI": adjusted_rand_score(adata.obs["cell_type"].cat.codes, clusters)}
