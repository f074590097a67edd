"""From counts on disk to their sums by cell type and batch."""

from harness import SCANPY, contender

from ._recipes import BRISC, CORES, SCRANPY, scranpy_counts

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


@contender("scranpy", SCRANPY)
def scranpy(data, clock):
    import anndata as ad
    from scranpy import aggregate_across_cells

    with clock(STAGE):
        adata = ad.read_h5ad(data)
        groups = [adata.obs[key].cat.codes.to_numpy() for key in BY]
        aggregate_across_cells(scranpy_counts(adata), groups, num_threads=CORES)
