"""50 PCs of all the scaled genes, where the covariance matrix is too large. With each tool's largest error."""

from harness import contender

from ._recipes import BRISC, logged


def fitted(data, tol=None):
    import scdimred as sd

    sd.pp.pca(adata := logged(sd, sd.read(data)), n_comps=50, svd_solver="randomized", scale=True, tol=tol)
    return adata.uns["pca"]


def prepare(data, work):
    """A link to the data, beside eigenvalues whose residuals put them within 1e-4 of exact."""
    import numpy as np

    if not (link := work / f"{data.stem}-all-genes{data.suffix}").exists():
        np.save(link.with_suffix(".npy"), fitted(data, tol=1e-4)["variance"])
        link.symlink_to(data)
    return link


def error(data, eigenvalues):
    import numpy as np

    return {"eigenvalue error": np.abs(eigenvalues / np.load(data.with_suffix(".npy")) - 1).max()}


@contender("scdimred")
def ours(data, clock, tol=None):
    with clock("file to PCs"):
        found = fitted(data, tol)
    return error(data, found["variance"]) | {"passes": found["passes"]}


@contender("scdimred-tol-0.05")
def ours_loosely(data, clock):
    return ours(data, clock, tol=0.05)


@contender("brisc", BRISC)
def brisc(data, clock):
    from brisc import SingleCell

    with clock("file to PCs"):
        cells = SingleCell(data).qc(max_mito_fraction=None, min_genes=200, nonzero_MALAT1=False, allow_float=True)
        cells = cells.normalize(method="logCP10k", inplace=True).pca(hvg_column=None, tolerance=1e-3)
    return error(data, cells.obsm["pca"][cells.obs["passed_QC"].to_numpy()].var(axis=0, ddof=1, dtype=float))
