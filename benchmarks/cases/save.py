"""Saving one new column into a result of ten times the data's cells, which has PCs, a UMAP and both graphs."""

from harness import contender

TIMES, N_GENES, N_NEIGHBOURS = 10, 1000, 15


def prepare(data, work):
    import anndata as ad
    import numpy as np
    import pandas as pd
    import scipy.sparse as sp

    import scdimred as sd
    from scdimred.files.results import write_result

    if (out := work / f"{data.stem}-to-save" / "result.zarr").exists():
        return out
    n, rng = TIMES * sd.read(data).n_obs, np.random.default_rng(0)

    def sparse(width, n_columns):
        indices = rng.integers(0, n_columns - width, (n, 1), "i4") + np.arange(width, dtype="i4")
        values = rng.integers(1, 9, n * width, "u1").astype("f4")
        return sp.csr_matrix((values, indices.ravel(), np.arange(n + 1) * width), (n, n_columns))

    obs = pd.DataFrame(index=pd.Index([f"cell-{number:016}" for number in range(n)], object))
    sd.write(ad.AnnData(sparse(5, N_GENES), obs=obs), out.with_name("input.zarr"), overwrite=True)
    adata = sd.read(out.with_name("input.zarr"))
    for number in range(10):
        adata.obs[f"number {number}"] = rng.random(n, "f4")
        adata.obs[f"label {number}"] = pd.Categorical.from_codes(rng.integers(0, 30, n), list(map(str, range(30))))
    adata.obsm["X_pca"], adata.obsm["X_umap"] = rng.random((n, 50), "f4"), rng.random((n, 2), "f4")
    adata.obsp["connectivities"], adata.obsp["distances"] = sparse(21, n), sparse(N_NEIGHBOURS, n)
    adata.obsp["distances"].indices[:] = adata.obsp["distances"].indices[::-1].copy()  # not sorted, as in a real one
    write_result(adata, out)
    return out


def _save(data, clock, memory):
    import numpy as np

    import scdimred as sd

    sd.settings.memory = memory
    result = sd.read(data)
    result.obs["new"] = np.random.default_rng().random(result.n_obs, "f4")
    with clock("save"):
        sd.save(result)


@contender("scdimred")
def in_memory(data, clock):
    _save(data, clock, "16GB")


@contender("scdimred-1GB")
def on_disk(data, clock):
    _save(data, clock, "1GB")
