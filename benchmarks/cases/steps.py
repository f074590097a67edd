"""The smaller steps, each alone. The peers have X in memory already, and scdimred reads it from the file."""

from harness import SCANPY, contender

from ._recipes import CORES, CREST, SCRANPY, scranpy_counts


def alike(tool, adata, clock):
    """The calls that scanpy and scdimred share."""
    with clock("calculate_qc_metrics"):
        tool.pp.calculate_qc_metrics(adata, percent_top=None, inplace=True)
    tool.pp.normalize_total(adata, target_sum=1e4)
    tool.pp.log1p(adata)
    with clock("score_genes"):
        tool.tl.score_genes(adata, list(adata.var_names[:50]))
    with clock("variable genes by batch"):
        tool.pp.highly_variable_genes(adata, n_top_genes=2000, batch_key="batch")
    with clock("t-test markers"):
        tool.tl.rank_genes_groups(adata, "cell_type", method="t-test")


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock("variance_threshold"):
        sd.pp.variance_threshold(sd.read(data), 0.01)
    alike(sd, sd.read(data), clock)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    alike(sc, sc.read_h5ad(data), clock)


@contender("scikit-learn")
def scikit_learn(data, clock):
    import anndata as ad
    from sklearn.feature_selection import VarianceThreshold

    values = ad.read_h5ad(data).X
    with clock("variance_threshold"):
        VarianceThreshold(0.01).fit_transform(values)


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    frame = crest.read_h5ad(data)
    with clock("calculate_qc_metrics"):
        crest.pp.calculate_qc_metrics(frame)
    crest.pp.normalize_total(frame, target_sum=1e4)
    crest.pp.log1p(frame)
    with clock("score_genes"):
        crest.tl.score_genes(frame, list(frame.var_names[:50]))
    with clock("t-test markers"):
        crest.tl.rank_genes_groups(frame, "cell_type", method="t-test", n_genes=None)


@contender("scranpy", SCRANPY)
def scranpy(data, clock):
    """Only the variable genes are the same job: its metrics leave out the genes', and its scores are a PCA."""
    import anndata as ad
    import scranpy as scran
    from mattress import initialize

    adata = ad.read_h5ad(data)
    totals = scran.compute_rna_qc_metrics(counts := initialize(scranpy_counts(adata)), [], num_threads=CORES)["sum"]
    values, batches = scran.normalize_counts(counts, totals.clip(1) / 1e4), adata.obs["batch"].cat.codes.to_numpy()
    with clock("variable genes by batch"):
        trend = scran.model_gene_variances(values, block=batches, num_threads=CORES)["statistics"]
        scran.choose_highly_variable_genes(trend["residual"], top=2000)
