"""To 50 PCs from a zarr store that anndata wrote with its defaults."""

from harness import CONTENDERS, contender

from . import pca
from ._recipes import BRISC, brisc_pcs


def prepare(data, work):
    import anndata as ad

    if not (store := work / f"{data.stem}-anndata.zarr").exists():
        ad.read_h5ad(data).write_zarr(unfinished := store.with_suffix(".partial"))
        unfinished.rename(store)
    return store


@contender("brisc", (*BRISC, "anndata", "zarrs"))
def brisc(data, clock):
    """It reads no zarr itself, so anndata does, at its fastest."""
    import anndata as ad
    import polars as pl
    from brisc import SingleCell

    with clock(pca.STAGE):
        adata = ad.read_zarr(data)
        obs, var = (pl.DataFrame({"_index": list(names)}) for names in (adata.obs_names, adata.var_names))
        brisc_pcs(SingleCell(X=adata.X, obs=obs, var=var))


for name in ("crest-sc", "scranpy", "Scarf", "BPCells"):
    del CONTENDERS[name]  # its recipe starts from an h5ad file; the other contenders are those of `pca`
