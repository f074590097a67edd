"""From a run's result to one h5ad file with logged X, counts and annotations, by `sd.export` and by anndata's write.

`anndata` writes the same lazy arrays. `anndata-loaded` first loads the input and normalises it with scanpy; its figure
is the time of the write alone, from memory. Every contender also reports its CPU time.
"""

import tempfile
import time
from pathlib import Path

from harness import contender

STAGE = "export"


def prepare(data, work):
    import scdimred as sd

    if not (out := work / f"{data.stem}-run" / "result.zarr").exists():
        sd.run({"input": str(data), "output": str(out.parent)})
    return out


def timed(clock, write):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        with clock(STAGE):
            figures = write(path := Path(folder, "export.h5ad"))
        return {"CPU s": time.process_time() - start, "GB": path.stat().st_size / 1e9, **(figures or {})}


def input_of(result):
    import json

    return json.loads((result.parent / "metrics.json").read_text())["provenance"]["config"]["input"]


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    return timed(clock, lambda path: sd.export(data, path))


@contender("anndata")
def lazy(data, clock):
    import scdimred as sd

    def write(path):
        result = sd.read(data)
        result.layers["counts"] = sd.read(input_of(data))[result.obs_names, result.var_names].X
        result.write_h5ad(path)

    return timed(clock, write)


@contender("anndata-loaded")
def loaded(data, clock):
    import anndata as ad
    import scanpy as sc

    def write(path):
        result = ad.read_zarr(data)
        counts = ad.read_h5ad(input_of(data))[result.obs_names].copy()
        parts = {"obs": result.obs, "obsm": result.obsm, "obsp": result.obsp, "uns": dict(result.uns)}
        adata = ad.AnnData(counts.X.copy(), var=counts.var, layers={"counts": counts.X}, **parts)
        del adata.uns["log1p"]
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        start, start_cpu = time.perf_counter(), time.process_time()
        adata.write_h5ad(path)
        return {"write s": time.perf_counter() - start, "write CPU s": time.process_time() - start_cpu}

    return timed(clock, write)
