"""From counts on disk to 50 PCs of 2,000 variable genes, with each cell's number of genes regressed out."""

from harness import SCANPY, contender

from ._recipes import logged

STAGE = "file to PCs, regressed"


def regressed(tool, adata):
    tool.pp.highly_variable_genes(logged(tool, adata), n_top_genes=2000, subset=True)
    tool.pp.regress_out(adata, ["n_genes"])
    tool.pp.scale(adata, max_value=10)
    tool.pp.pca(adata, n_comps=50, svd_solver="covariance_eigh")


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        regressed(sd, sd.read(data))


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        regressed(sc, sc.read_h5ad(data))
