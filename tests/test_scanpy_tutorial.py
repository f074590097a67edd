"""The steps of scanpy's clustering tutorials, with `sd` for the compute calls and `sc` for the rest."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from support import as_form, counts, shared

import scdimred as sd


def test_scanpy_reads_genes_of_a_lazy_matrix(tmp_path):
    adata = as_form(counts(), "csr file", tmp_path)
    np.testing.assert_array_equal(sc.get.obs_df(adata, ["199", "150"]), counts()[:, [199, 150]])
    with sd.settings.override(memory="100MB"), pytest.raises(sd.InputError, match="dense copy of 300 cells"):
        np.asarray(adata.X)


def test_the_tutorials_on_pbmc3k():
    plt.switch_backend("agg")
    adata = sd.read(shared("labelled/pbmc3k.h5ad"))
    adata.var["mt"] = adata.var_names.str.startswith("MT-")
    sd.pp.calculate_qc_metrics(adata, qc_vars=["mt"], inplace=True, log1p=True)
    adata = adata[adata.obs.pct_counts_mt < 5, :].copy()
    sd.pp.filter_cells(adata, min_genes=100)
    sd.pp.filter_genes(adata, min_cells=3)
    sd.pp.scrublet(adata)
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    adata.raw = adata
    sd.pp.highly_variable_genes(adata, layer="counts", n_top_genes=2000, flavor="seurat_v3")
    sd.pp.regress_out(adata, ["total_counts", "pct_counts_mt"])
    sd.pp.scale(adata, max_value=10)
    sd.tl.pca(adata, svd_solver="arpack")
    sd.pp.neighbors(adata, n_neighbors=10, n_pcs=40)
    sd.tl.leiden(adata, resolution=0.5, flavor="igraph", n_iterations=2, directed=False)
    sc.tl.paga(adata, groups="leiden")
    sc.pl.paga(adata, plot=False)
    sd.tl.umap(adata, init_pos="paga")
    sd.tl.rank_genes_groups(adata, "leiden", method="wilcoxon")
    sc.pl.rank_genes_groups_dotplot(adata, n_genes=3, dendrogram=False, show=False)
    sc.pl.violin(adata, ["CST3", "NKG7"], groupby="leiden", show=False)
    plt.close("all")

    b_cells = sc.get.obs_df(adata, ["MS4A1", "leiden"]).groupby("leiden", observed=True)["MS4A1"].mean().idxmax()
    assert "CD79A" in sc.get.rank_genes_groups_df(adata, b_cells)["names"].head(5).tolist()
    sd.tl.rank_genes_groups(adata, "leiden", method="logreg")
    assert "CD79A" in sc.get.rank_genes_groups_df(adata, b_cells)["names"].head(5).tolist()
    inside, places = (adata.obs["leiden"] == b_cells).to_numpy(), adata.obsm["X_umap"]
    assert places[inside].var(axis=0).sum() < places.var(axis=0).sum() / 5
