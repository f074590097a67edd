"""An embedding of a million cells in 32 groups, drawn and saved as PNG."""

import io
from pathlib import Path

from harness import SCANPY, contender

CELLS, FORMAT = 1_000_000, "zarr"


def draw(tool, data: Path, clock):
    import anndata as ad
    import matplotlib.pyplot as plt
    import numpy as np
    import zarr

    plt.switch_backend("agg")
    obs, rng = ad.io.read_elem(zarr.open_group(data, mode="r")["obs"]), np.random.default_rng(0)
    places = rng.normal(0, 8, (100, 2))[obs["cell_type"].cat.codes] + rng.normal(size=(len(obs), 2))
    adata = ad.AnnData(obs=obs, obsm={"X_umap": places.astype("f4")})
    with clock("draw and save"):
        tool.pl.umap(adata, color="cell_type", show=False).figure.savefig(io.BytesIO(), dpi=150)


@contender("scdimred")
def ours(data, clock):
    import scdimred

    draw(scdimred, data, clock)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy

    draw(scanpy, data, clock)
