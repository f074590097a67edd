"""Compare a run of terabyte.yaml on a tiled store with the answers that follow from one tile, in float64.

python benchmarks/check_tiled.py huge.zarr results/huge
"""

import sys

import anndata as ad
import numpy as np
import scipy.sparse as sp
import zarr

store, result = zarr.open_group(sys.argv[1], mode="r"), zarr.open_group(f"{sys.argv[2]}/result.zarr", mode="r")
var, variance = ad.io.read_elem(result["var"]), result["uns/pca/variance"][:]
tile, (n_cells, n_genes) = int(store["uns/tile_cells"][()]), store["X"].attrs["shape"]
repeats, indptr = n_cells // tile, store["X/indptr"][: tile + 1]
x = sp.csr_array((store["X/data"][: indptr[-1]], store["X/indices"][: indptr[-1]], indptr), (tile, n_genes))

x = x[np.diff(x.indptr) >= 200]
detected = repeats * np.bincount(x.indices, minlength=n_genes)
assert np.array_equal(var["n_cells"], detected[detected >= 3])
x = x[:, detected >= 3].astype(np.float64)
x.data *= np.repeat(1e4 / x.sum(axis=1), np.diff(x.indptr))
n = repeats * x.shape[0]
mean = x.mean(axis=0)
dispersion = (np.bincount(x.indices, x.data**2) / x.shape[0] - mean**2) * n / (n - 1) / mean

dense = x[:, var["highly_variable"].to_numpy()].log1p().toarray()
dense -= dense.mean(axis=0)
dense /= np.sqrt(np.einsum("ij,ij->j", dense, dense) * repeats / (n - 1))
dense.clip(-10, 10, out=dense)
dense -= dense.mean(axis=0)
eigenvalues = np.linalg.eigvalsh(dense.T @ dense * repeats / (n - 1))[::-1][: len(variance)]

assert result["obsm/X_pca"].shape[0] == n
for name, found, expected in (
    ("means", np.expm1(var["means"]), mean),
    ("dispersions", np.exp(var["dispersions"]), dispersion),
    ("eigenvalues", variance, eigenvalues),
):
    print(f"{name}: largest relative error {np.abs(found / expected - 1).max():.1e}")
