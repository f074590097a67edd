"""From an h5ad file to a zarr store."""

import tempfile
from pathlib import Path

from harness import SCANPY, contender

STAGE = "h5ad to zarr"


def converted(data, clock, convert):
    import h5py

    with tempfile.TemporaryDirectory() as folder, h5py.File(data) as file:
        with clock(STAGE):
            convert(data, store := Path(folder, "store.zarr"))
        size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
        return {"bytes a non-zero": size / len(file["X/data"])}


def with_anndata(data, store):
    import anndata as ad

    ad.read_h5ad(data).write_zarr(store)


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    return converted(data, clock, sd.convert)


@contender("anndata", SCANPY)
def anndata(data, clock):
    return converted(data, clock, with_anndata)


@contender("anndata-zarrs", ("anndata", "zarrs"))
def anndata_with_zarrs(data, clock):
    return converted(data, clock, with_anndata)
