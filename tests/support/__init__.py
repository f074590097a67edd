"""Matrices and files that many tests share."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp

import scdimred as sd

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
LABELLED = (
    "baron_human_2000genes",
    "baron_mouse1",
    "kang_ifnb",
    "mixology_3cl",
    "pbmc3k",
    "segerstolpe_2000genes",
    "zheng_pbmc_sorted",
)
FORMS = ("csr", "dense", "csr file", "dense file", "dask")


def shared(name):
    """A path under the outside test data. Skips the test where there is no such data, and fails it if only part is."""
    if not SHARED_DATA.exists():
        pytest.skip(f"needs the outside test data ../shared/data/{name}")
    assert (SHARED_DATA / name).exists(), f"../shared/data lacks {name}"
    return SHARED_DATA / name


def counts(n=300):
    """Cells × 200 genes of overdispersed counts."""
    rng = np.random.default_rng(0)
    return rng.poisson(rng.gamma(2, 1, (n, 200)) * np.geomspace(0.05, 5, 200)).astype("f4")


def logged(values):
    values = np.asarray(values, np.float64)
    return np.log1p(values / values.sum(axis=1, keepdims=True) * 1e4)


def dense(array):
    array = array.compute() if hasattr(array, "compute") else array
    return array.toarray() if sp.issparse(array) else np.asarray(array)


def as_form(values, form, folder, **annotations):
    """An AnnData of `values` in one of FORMS."""
    adata = ad.AnnData(np.array(values) if "dense" in form else sp.csr_matrix(values), **annotations)
    if form == "dask":
        import dask.array as da

        adata.X = da.from_array(np.array(values), chunks=(37, 64))
    if "file" in form:
        adata.write_h5ad(path := folder / f"{len(list(folder.iterdir()))}.h5ad")
        return sd.read(path)
    return adata
