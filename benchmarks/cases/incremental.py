"""50 PCs of 2,000 logged genes, fitted as the cells arrive in ten samples."""

from harness import contender

from ._recipes import logged

CELLS, SAMPLES, STAGE = 100_000, 10, "ten updates"


def prepare(data, work):
    import scdimred as sd

    if not (path := work / f"{data.stem}-2000-genes.h5ad").exists():
        sd.pp.highly_variable_genes(adata := logged(sd, sd.read(data)), n_top_genes=2000, subset=True)
        sd.write(adata, path)
    return path


def samples(data):
    import anndata as ad

    adata = ad.read_h5ad(data)
    return [adata[n * adata.n_obs // SAMPLES : (n + 1) * adata.n_obs // SAMPLES].copy() for n in range(SAMPLES)]


@contender("scdimred")
def ours(data, clock):
    """Each update also gives the axes so far, and the scores of its sample."""
    import scdimred as sd

    earlier = None
    for sample in samples(data):
        with clock(STAGE):
            sd.pp.pca(sample, 50, svd_solver="incremental", state=earlier)
        earlier = sample
    with clock("one fit"):
        sd.pp.pca(sd.read(data), 50, svd_solver="incremental")
    return {"λ50": f"{earlier.uns['pca']['variance'][-1]:.5f}"}


@contender("scikit-learn", warm_up=False)
def scikit_learn(data, clock):
    """Its `fit` makes these very updates: by default, of 10,000 cells each."""
    from sklearn.decomposition import IncrementalPCA

    model = IncrementalPCA(50)
    for sample in samples(data):
        with clock(STAGE):
            model.partial_fit(dense := sample.X.toarray()).transform(dense)
    return {"λ50": f"{model.explained_variance_[-1]:.5f}"}
