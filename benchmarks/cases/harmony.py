"""Batch correction of 50 PCs."""

from harness import contender

from ._recipes import CORES, scdimred_pcs

STAGE = "Harmony"


def prepare(data, work):
    import numpy as np

    if not (path := work / f"{data.stem}-pcs-and-batches.npz").exists():
        adata = scdimred_pcs(data)
        np.savez(path, pcs=np.asarray(adata.obsm["X_pca"]), batch=adata.obs["batch"].cat.codes)
    return path


@contender("scdimred")
def ours(data, clock):
    import anndata as ad
    import numpy as np

    import scdimred as sd

    stored = np.load(data)
    adata = ad.AnnData(obs={"batch": stored["batch"]}, obsm={"X_pca": stored["pcs"]})
    with clock(STAGE):
        sd.pp.harmony_integrate(adata, "batch")
    return {"rounds": len(adata.uns["harmony"]["objective"]) - 1}


@contender("harmonypy", ("harmonypy==2.1.0",))
def harmonypy(data, clock):
    import numpy as np
    from harmonypy import run_harmony

    stored = dict(np.load(data))
    with clock(STAGE):
        found = run_harmony(stored["pcs"], stored, "batch", verbose=False, ncores=CORES)
        found.result()
    return {"rounds": len(found.objective_harmony) - 1}
