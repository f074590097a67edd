"""Batch correction of 50 PCs."""

from harness import contender

from ._recipes import BRISC, CORES, CREST, brisc_points, crest_points, pcs_file

STAGE, prepare = "Harmony", pcs_file


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    adata = sd.read(data)
    with clock(STAGE):
        sd.pp.harmony_integrate(adata, "batch")
    return {"rounds": len(adata.uns["harmony"]["objective"]) - 1}


@contender("harmonypy", ("harmonypy==2.1.0", "h5py"))
def harmonypy(data, clock):
    import h5py
    from harmonypy import run_harmony

    pcs, batch = (h5py.File(data)[key][:] for key in ("obsm/X_pca", "obs/batch/codes"))
    with clock(STAGE):
        found = run_harmony(pcs, {"batch": batch}, "batch", verbose=False, ncores=CORES)
        found.result()
    return {"rounds": len(found.objective_harmony) - 1}


@contender("brisc", BRISC)
def brisc(data, clock):
    cells = brisc_points(data)
    with clock(STAGE):
        cells.harmonize(batch_column="batch")


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    frame = crest_points(data)
    with clock(STAGE):
        crest.tl.harmony(frame, "batch")
