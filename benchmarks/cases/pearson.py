"""From counts on disk to 50 PCs of the Pearson residuals of 2,000 genes, which are chosen by their residuals too."""

from harness import SCANPY, contender

STAGE = "file to PCs, by residuals"


def by_residuals(pp, residuals, adata):
    pp.filter_genes(adata, min_cells=3)
    residuals.highly_variable_genes(adata, flavor="pearson_residuals", n_top_genes=2000, subset=True)
    residuals.normalize_pearson_residuals(adata)
    pp.pca(adata, n_comps=50, svd_solver="covariance_eigh")
    return {"variance of PC 1": adata.uns["pca"]["variance"][0], "of PC 50": adata.uns["pca"]["variance"][-1]}


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE), sd.settings.override(memory="1GB"):
        return by_residuals(sd.pp, sd.pp, sd.read(data))


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        return by_residuals(sc.pp, sc.experimental.pp, sc.read_h5ad(data))
