"""From counts on disk to 50 PCs."""

from harness import SCANPY, contender

from ._recipes import (
    BPCELLS,
    BRISC,
    CREST,
    SCARF,
    SCRANPY,
    bpcells_pcs,
    brisc_pcs,
    crest_pcs,
    scanpy_dask_pcs,
    scanpy_pcs,
    scarf_pcs,
    scdimred_pcs,
    scranpy_pcs,
)

STAGE = "file to PCs"


@contender("scdimred")
def ours(data, clock):
    with clock(STAGE):
        scdimred_pcs(data)


@contender("scdimred-1-worker")
def ours_alone(data, clock):
    import scdimred as sd

    with sd.settings.override(workers=1):
        ours(data, clock)


@contender("brisc", BRISC)
def brisc(data, clock):
    with clock(STAGE):
        brisc_pcs(data)


@contender("crest-sc", CREST)
def crest(data, clock):
    with clock(STAGE):
        crest_pcs(data)


@contender("scanpy-dask", SCANPY)
def scanpy_dask(data, clock):
    with clock(STAGE):
        scanpy_dask_pcs(data)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import anndata as ad

    with clock(STAGE):
        scanpy_pcs(ad.read_zarr(data) if data.is_dir() else ad.read_h5ad(data))


@contender("scranpy", SCRANPY)
def scranpy(data, clock):
    with clock(STAGE):
        scranpy_pcs(data)


@contender("Scarf", SCARF, python="3.11")
def scarf(data, clock):
    with clock(STAGE):
        scarf_pcs(data)


@contender("BPCells", BPCELLS, python="3.11")
def bpcells(data, clock):
    with clock(STAGE):
        bpcells_pcs(data)
