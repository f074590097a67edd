"""From 200 small h5ad files to 50 PCs."""

from harness import SCANPY, contender

from ._recipes import BRISC, brisc_pcs, scanpy_pcs, scdimred_pcs

STAGE = "files to PCs"
N_FILES = 200


def prepare(data, work):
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


@contender("scdimred")
def ours(data, clock):
    with clock(STAGE):
        scdimred_pcs(data / "*.h5ad")


@contender("brisc", BRISC)
def brisc(data, clock):
    from brisc import SingleCell, concat_obs

    with clock(STAGE):
        brisc_pcs(concat_obs([SingleCell(path) for path in sorted(data.glob("*.h5ad"))], flexible=True))


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import anndata as ad

    with clock(STAGE):
        scanpy_pcs(ad.concat([ad.read_h5ad(path) for path in sorted(data.glob("*.h5ad"))], label="sample"))
