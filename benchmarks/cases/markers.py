"""From counts on disk to Wilcoxon markers of every cell type, with ties corrected."""

from harness import SCANPY, contender

from ._recipes import BRISC, CORES, CREST

STAGE = "file to markers"


def normalized(tool, adata):
    tool.pp.normalize_total(adata, target_sum=1e4)
    tool.pp.log1p(adata)
    return adata


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        adata = normalized(sd, sd.read(data))
        sd.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon")
    return {"AUC error bound": adata.uns["rank_genes_groups"]["auc_error_bound"]}


@contender("illico", ("illico==0.6.0", *SCANPY))
def illico(data, clock):
    import scanpy as sc
    from illico import asymptotic_wilcoxon

    with clock(STAGE):
        adata = normalized(sc, sc.read_h5ad(data))
        asymptotic_wilcoxon(adata, True, "cell_type", n_threads=CORES, use_continuity=False)


@contender("brisc-detection-rates", BRISC)
def brisc(data, clock):
    """brisc has no rank test. Its markers compare detection rates, which need only one sum of the counts."""
    from brisc import SingleCell

    with clock(STAGE):
        SingleCell(data).skip_qc().find_markers("cell_type")


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    with clock(STAGE):
        frame = normalized(crest, crest.read_h5ad(data))
        crest.tl.rank_genes_groups(frame, "cell_type", method="wilcoxon", tie_correct=True, n_genes=None)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        adata = normalized(sc, sc.read_h5ad(data))
        sc.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon", tie_correct=True, pts=True)
