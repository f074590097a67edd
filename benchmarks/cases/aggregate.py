"""From counts on disk to their sums by cell type and batch."""

from harness import SCANPY, contender

from ._recipes import BRISC

STAGE, BY = "file to pseudobulk", ["batch", "cell_type"]


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.get.aggregate(sd.read(data), BY, "sum")


@contender("brisc", BRISC)
def brisc(data, clock):
    from brisc import SingleCell

    with clock(STAGE):
        SingleCell(data).skip_qc().pseudobulk(*BY)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        sc.get.aggregate(sc.read_h5ad(data), BY, "sum")
