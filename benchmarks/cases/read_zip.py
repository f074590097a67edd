"""Opening a zipped store and decoding all of X, with our reader and with zarr's ZipStore."""

import tempfile
import zipfile
from pathlib import Path

from harness import contender

STAGE = "pass"
CELLS = 50_000
ARRAYS = ("X/indices", "X/data")


def prepare(data, work):
    import scdimred as sd

    if not (zipped := work / f"{data.stem}.zarr.zip").exists():
        with tempfile.TemporaryDirectory(dir=work) as folder:
            sd.convert(data, store := Path(folder, "store.zarr"))
            with zipfile.ZipFile(partial := Path(folder, "store.zip"), "w") as archive:
                for file in filter(Path.is_file, store.rglob("*")):
                    archive.write(file, file.relative_to(store))
            partial.rename(zipped)
    return zipped


@contender("scdimred")
def ours(data, clock):
    from scdimred.io.storage.zarr_arrays import open_group, vector

    with clock(STAGE):
        root = open_group(data)
        for values in (vector(root[key]) for key in ARRAYS):
            with values.open() as read:
                for start in range(0, values.length, step := 2**19):
                    read(start, min(start + step, values.length))


@contender("zarr")
def library(data, clock):
    import zarr

    with clock(STAGE):
        root = zarr.open_group(zarr.storage.ZipStore(data), mode="r")
        for array in (root[key] for key in ARRAYS):
            for start in range(0, array.shape[0], step := (array.shards or array.chunks)[0]):
                array[start : start + step]
