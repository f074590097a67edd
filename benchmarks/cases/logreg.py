"""From counts on disk to markers by logistic regression. scanpy stops at ten times our gradient."""

from harness import SCANPY, contender

from ._recipes import logged

CELLS, STAGE = 10_000, "file to logreg markers"


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.tl.rank_genes_groups(logged(sd, sd.read(data)), "cell_type", method="logreg")


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        sc.tl.rank_genes_groups(logged(sc, sc.read_h5ad(data)), "cell_type", method="logreg")
