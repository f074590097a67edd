"""From counts on disk to the everyday calls on X: each gene's sum, the largest value, and a mask from one gene."""

from harness import SCANPY, contender

STAGE = "file to sums, maximum and mask"


def everyday_calls(adata):
    adata.X.sum(axis=0)
    adata.X.max()
    return adata[adata[:, adata.var_names[100]].X > 0]


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        everyday_calls(sd.read(data))


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        everyday_calls(sc.read_h5ad(data))
