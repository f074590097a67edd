"""50 PCs of all the scaled genes, where the covariance matrix is too large. Prints eigenvalues to compare accuracy."""

from harness import contender

from ._recipes import BRISC, CREST, logged


def ends(eigenvalues):
    return {"λ1": f"{eigenvalues[0]:.5f}", "λ50": f"{eigenvalues[49]:.5f}"}


@contender("scdimred")
def ours(data, clock, tol=None):
    import scdimred as sd

    with clock("file to PCs"):
        sd.pp.pca(adata := logged(sd, sd.read(data)), n_comps=50, svd_solver="randomized", scale=True, tol=tol)
    return ends(adata.uns["pca"]["variance"]) | {"passes": adata.uns["pca"]["passes"]}


@contender("scdimred-tight")
def ours_to_convergence(data, clock):
    return ours(data, clock, tol=1e-4)


@contender("brisc", BRISC)
def brisc(data, clock):
    from brisc import SingleCell

    with clock("file to PCs"):
        cells = SingleCell(data).qc(max_mito_fraction=None, min_genes=200, nonzero_MALAT1=False, allow_float=True)
        cells = cells.normalize(method="logCP10k", inplace=True).pca(hvg_column=None, tolerance=1e-2)
    return ends(cells.obsm["pca"][cells.obs["passed_QC"].to_numpy()].var(axis=0, ddof=1, dtype=float))


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    with clock("file to PCs"):
        frame = crest.pp.filter_genes(crest.pp.filter_cells(crest.read_h5ad(data), min_genes=200), min_cells=3)
        crest.pp.normalize_total(frame, target_sum=1e4)
        crest.pp.log1p(frame)
        crest.pp.scale(frame, max_value=None)
        crest.tl.pca(frame, n_comps=50)
    return ends(frame.obsm["X_pca"].var(axis=0, ddof=1, dtype=float))
