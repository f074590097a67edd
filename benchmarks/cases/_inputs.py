"""Inputs that several cases share."""

N_FILES = 200


def many_files(data, work):
    import anndata as ad
    import numpy as np

    if not (folder := work / f"{data.stem}-{N_FILES}-files").exists():
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        adata = ad.read_h5ad(data)
        n_files = min(N_FILES, adata.n_obs // 1000)  # fewer for the warm-up
        for number, rows in enumerate(np.array_split(np.arange(adata.n_obs), n_files)):
            adata[rows[0] : rows[-1] + 1].copy().write_h5ad(partial / f"sample{number:03}.h5ad")
        partial.rename(folder)
    return folder
