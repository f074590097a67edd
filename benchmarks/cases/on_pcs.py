"""k-means, cross-validation and the scores, on 50 PCs."""

from harness import contender

from ._recipes import CORES, pcs_file

prepare = pcs_file


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    adata = sd.read(data)
    with clock("kmeans"):
        sd.tl.kmeans(adata, 32)
    with clock("Rand index, ARI and NMI"):
        for score in (sd.metrics.rand_index, sd.metrics.adjusted_rand_index, sd.metrics.normalized_mutual_info):
            score(adata.obs["cell_type"], adata.obs["kmeans"])
    with clock("cross_validate"):
        sd.tl.cross_validate(adata, "cell_type", use_rep="X_pca", groups=False)


@contender("scikit-learn")
def scikit_learn(data, clock):
    """k-means has ten starts, as ours has. The scores are handed integer codes."""
    import anndata as ad
    from sklearn import cluster, discriminant_analysis, metrics, model_selection

    adata = ad.read_h5ad(data)
    pcs, labels = adata.obsm["X_pca"], adata.obs["cell_type"].cat.codes.to_numpy()
    with clock("Rand index, ARI and NMI"):
        for score in (metrics.rand_score, metrics.adjusted_rand_score, metrics.normalized_mutual_info_score):
            score(labels, labels[::-1])
    with clock("cross_validate"):
        model = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
        model_selection.cross_val_score(model, pcs, labels, scoring="balanced_accuracy", n_jobs=CORES)
    with clock("kmeans"):
        cluster.KMeans(32, n_init=10, random_state=0).fit(pcs)
