"""The main job on real data, from disk, against in-memory scanpy on float64."""

from functools import cache

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support import LABELLED, shared

import scdimred as sd


def filtered(tool, adata):
    tool.pp.filter_cells(adata, min_genes=300)
    tool.pp.filter_genes(adata, min_cells=3)
    return adata


def logged(tool, adata):
    tool.pp.normalize_total(adata, target_sum=1e4)
    tool.pp.log1p(adata)
    return adata


@cache
def reference(name):
    adata = sc.read_h5ad(shared(f"labelled/{name}.h5ad"))
    adata.X = adata.X.astype(np.float64)
    return filtered(sc, adata)


def both(name):
    return filtered(sd, sd.read(shared(f"labelled/{name}.h5ad"))), reference(name).copy()


BATCHED = ("kang_ifnb", "mixology_3cl")


@pytest.mark.parametrize(
    ("name", "batch", "flavor"),
    [(name, None, flavor) for name in LABELLED for flavor in ("seurat", "cell_ranger", "seurat_v3")]
    + [(name, "batch", flavor) for name in BATCHED for flavor in ("seurat", "cell_ranger")],
)
def test_the_same_cells_genes_and_variable_genes(name, batch, flavor):
    ours, theirs = both(name)
    assert ours.obs_names.equals(theirs.obs_names)
    assert ours.var_names.equals(theirs.var_names)
    for tool, adata in ((sd, ours), (sc, theirs)):
        adata = adata if "v3" in flavor else logged(tool, adata)
        tool.pp.highly_variable_genes(adata, flavor=flavor, n_top_genes=1000, batch_key=batch)
    score = "variances_norm" if "v3" in flavor else "dispersions_norm"
    np.testing.assert_allclose(ours.var[score], theirs.var[score], rtol=1e-4, atol=1e-4)
    assert set(theirs.var) <= set(ours.var)
    assert ours.var["highly_variable"].sum() == 1000
    differing = theirs.var[ours.var["highly_variable"] != theirs.var["highly_variable"]]
    assert differing[score].round(9).nunique() <= 1  # a tie


@pytest.mark.parametrize("flavor", ["seurat_v3", "seurat_v3_paper"])
@pytest.mark.parametrize("name", BATCHED)
def test_batches_vote_with_scanpys_scores(name, flavor):
    """scanpy is run batch by batch: with `batch_key`, 1.13 rounds equal means apart, which moves its loess knots."""
    ours, theirs = both(name)
    sd.pp.highly_variable_genes(ours, flavor=flavor, n_top_genes=1000, batch_key="batch")
    batches = (theirs[theirs.obs["batch"] == batch].copy() for batch in theirs.obs["batch"].unique())
    tables = [sc.pp.highly_variable_genes(each, flavor=flavor, n_top_genes=1000, inplace=False) for each in batches]
    scores = pd.concat([table["variances_norm"] for table in tables], axis=1).round(9)
    np.testing.assert_allclose(ours.var["variances_norm"], scores.mean(axis=1), rtol=1e-6, atol=1e-8)
    ranks = scores.rank(ascending=False, method="first") - 1
    votes = pd.DataFrame({"rank": ranks[ranks < 1000].median(axis=1), "absent": (ranks >= 1000).sum(axis=1)})
    expected = votes.sort_values(["absent", "rank"] if "paper" in flavor else ["rank", "absent"]).index[:1000]
    assert set(ours.var_names[ours.var["highly_variable"]]) == set(expected)


def test_cutoffs_choose_the_same_genes():
    ours, theirs = both("pbmc3k")
    for tool, adata in ((sd, ours), (sc, theirs)):
        tool.pp.highly_variable_genes(logged(tool, adata))
    assert ours.var["highly_variable"].tolist() == theirs.var["highly_variable"].tolist()


def reduced(tool, adata, solver):
    tool.pp.highly_variable_genes(logged(tool, adata), n_top_genes=1000)
    tool.pp.scale(adata := adata[:, adata.var["highly_variable"]].copy(), max_value=10)
    tool.pp.pca(adata, n_comps=50, svd_solver=solver)
    return adata


@pytest.mark.parametrize("name", LABELLED)
def test_the_same_components(name):
    ours, theirs = both(name)
    ours, theirs = reduced(sd, ours, None), reduced(sc, theirs, "covariance_eigh")
    variance = theirs.uns["pca"]["variance"]
    np.testing.assert_allclose(ours.uns["pca"]["variance"], variance, rtol=1e-5)
    np.testing.assert_allclose(ours.uns["pca"]["variance_ratio"], theirs.uns["pca"]["variance_ratio"], rtol=1e-5)
    gaps = -np.diff(variance) / variance[1:]
    apart = np.flatnonzero(np.minimum(np.r_[1, gaps[:-1]], gaps) > 0.01)
    assert len(apart) >= 5
    np.testing.assert_allclose(abs(ours.obsm["X_pca"][:, apart]), abs(theirs.obsm["X_pca"][:, apart]), atol=2e-3)
    sd.pp.pca(ours, n_comps=50, svd_solver="randomized")
    np.testing.assert_allclose(ours.uns["pca"]["variance"], variance, rtol=1e-3)


def test_scanpy_carries_on_from_our_result():
    matplotlib.use("agg")
    adata = reduced(sd, both("baron_mouse1")[0], None)
    sc.pp.neighbors(adata)
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2, directed=False)
    assert sd.metrics.adjusted_rand_index(adata.obs["cell_type"], adata.obs["leiden"]) > 0.5
    assert len(sc.pl.pca(adata, color="leiden", show=False).collections[0].get_offsets()) == adata.n_obs
