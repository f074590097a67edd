"""Saving everything but X of an analysed data set as zarr, with our encoder and with anndata's."""

import tempfile

from harness import contender

STAGE = "write"
CELLS = 3000


def prepare(data, work):
    import scdimred as sd

    if not (out := work / f"{data.stem}-run" / "result.zarr").exists():
        sd.run({"input": str(data), "output": str(out.parent)})
    return out


@contender("scdimred")
def ours(data, clock):
    import anndata as ad

    import scdimred as sd

    adata = ad.read_zarr(data)
    with tempfile.TemporaryDirectory() as out, clock(STAGE):
        sd.write(adata, f"{out}/a.zarr")


@contender("anndata")
def library(data, clock):
    import anndata as ad

    adata = ad.read_zarr(data)
    with tempfile.TemporaryDirectory() as out, clock(STAGE):
        adata.write_zarr(f"{out}/a.zarr")
