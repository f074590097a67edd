"""From counts on disk to the doublet classifier's calls, batch by batch."""

from harness import contender

STAGE = "file to doublets"


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.pp.doublets(sd.read(data), batch_key="batch")


@contender("pyscdblfinder", ("pyscdblfinder",))
def pyscdblfinder(data, clock):
    from anndata import read_h5ad
    from pyscdblfinder import ScDblFinder

    with clock(STAGE):
        adata = read_h5ad(data)
        for rows in adata.obs.groupby("batch", observed=True).indices.values():
            ScDblFinder(adata[rows].copy(), random_state=0).run(progress=False)
