"""Results about a clustering are never shown or written as current once it has changed."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support.runs import PREPROCESSING, metrics_in, write_cells

import scdimred as sd
from scdimred.adapter.records.summaries import top_markers

plt.switch_backend("agg")
MARKED = [*PREPROCESSING, "neighbors", {"leiden": {"resolution": 2}}, {"rank_genes_groups": "leiden"}]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    steps = [*MARKED, {"name_clusters": {"names": {0: "first"}}}, {"cross_validate": "leiden"}, "harmony_integrate"]
    sd.run({"input": write_cells(folder / "in.h5ad"), "output": folder / "out", "batch": "sample", "steps": steps})
    return folder / "out/result.zarr"


@pytest.fixture(params=["lazy", "in memory"])
def result(request, finished):
    yield sd.read(finished) if request.param == "lazy" else sd.read(finished).to_memory()
    plt.close("all")


def assert_outdated(adata, tmp_path):
    for draw in (sd.pl.dotplot, sd.pl.confusion):
        with pytest.raises(sd.InputError, match=r"Run tl\.|run tl\."):
            draw(adata)
    sd.write(adata, tmp_path / "saved.zarr")
    saved, results = ad.read_zarr(tmp_path / "saved.zarr"), {"rank_genes_groups", "cluster_name", "cross_validate"}
    assert not results & {*saved.uns, *saved.obs}
    assert results <= set(saved.uns["outdated"])
    assert "first" in set(saved.obs["cluster_name_outdated"])


def test_clustering_again_retires_markers_names_scores_and_trees(result, tmp_path):
    sc.tl.dendrogram(result, "leiden", use_rep="X_pca")
    sc.tl.paga(result, "leiden")
    sd.tl.leiden(result, 0.1)
    assert not {"rank_genes_groups", "dendrogram_leiden", "paga"} & set(result.uns)
    assert_outdated(result, tmp_path)


@pytest.mark.parametrize("library", [sd, sc], ids=["sd", "sc"])
def test_a_subset_that_is_clustered_again(library, result, tmp_path):
    part = result[result.obs["cell_type"] != "a"].copy()
    sd.pl.dotplot(part)
    sd.pp.neighbors(part)
    library.tl.leiden(part, resolution=0.7, flavor="igraph", n_iterations=2, directed=False)
    assert_outdated(part, tmp_path)


@pytest.mark.parametrize("change", ["merged", "swapped", "one cell"])
def test_clusters_that_were_changed_by_hand(change, result, tmp_path):
    labels = result.obs["leiden"].to_numpy(object)
    if change == "one cell":
        labels[labels.tolist().index("1")] = "0"
    else:
        labels = pd.Series(labels).replace({"1": "0"} | ({"0": "1"} if change == "swapped" else {})).to_numpy()
    result.obs["leiden"] = pd.Categorical(labels)
    assert_outdated(result, tmp_path)
    assert "rank_genes_groups" in result.uns  # writing changes nothing of the caller's


def test_the_same_groups_stay_current(result, tmp_path):
    sd.tl.leiden(result, 2)
    sd.tl.leiden(result, 0.1, key_added="other")
    result = result[np.random.default_rng(0).permutation(result.n_obs)].copy()
    result.obs["leiden"] = result.obs["leiden"].cat.rename_categories(lambda name: f"type {name}")
    sd.pl.dotplot(result)
    sd.write(result, tmp_path / "saved.h5ad")
    assert {"rank_genes_groups", "cluster_name", "cross_validate"} <= set(ad.read_h5ad(tmp_path / "saved.h5ad").uns)


def test_names_under_a_key_of_ones_own_stay_with_their_cells(result):
    sd.tl.name_clusters(result, names={0: "T cell"}, key_added="annotation")
    names = result.obs["annotation"].copy()
    sd.tl.leiden(result, 0.1)
    assert result.obs["annotation"].equals(names) and "annotation" not in result.uns


def test_scanpys_markers_of_scanpys_earlier_clusters_are_refused(result):
    sc.tl.rank_genes_groups(result := result.to_memory(), "leiden")
    sd.pl.dotplot(result)
    sc.tl.leiden(result, resolution=0.1, flavor="igraph", n_iterations=2, directed=False)
    with pytest.raises(sd.InputError, match="since changed"):
        sd.pl.dotplot(result)


def test_markers_follow_anndatas_renaming(result):
    result.rename_categories("leiden", [f"type {name}" for name in result.obs["leiden"].cat.categories])
    assert top_markers(result, 1)["group"].str.startswith("type").all()


def test_markers_follow_a_renaming_of_the_column_alone(result):
    before, clusters = top_markers(result, 1), result.obs["leiden"].cat.rename_categories(lambda name: f"type {name}")
    result.obs["leiden"] = clusters.cat.reorder_categories(clusters.cat.categories[::-1])
    pd.testing.assert_frame_equal(top_markers(result, 1), before.assign(group="type " + before["group"]))


def test_outdated_names_are_never_overwritten(result):
    for resolution in (0.1, 2):
        sd.tl.leiden(result, resolution)
        sd.tl.name_clusters(result, names={0: "later"})
    assert "first" in set(result.obs["cluster_name_outdated"])
    assert "later" in set(result.obs["cluster_name_outdated_2"])


def test_new_components_outdate_their_correction(result):
    sd.pp.pca(result, 4)
    assert "X_pca_harmony" not in result.obsm and "harmony" not in result.uns


@pytest.mark.parametrize("sweep", [None, {"steps.3.resolution": [0.1, 0.2]}])
def test_a_run_reports_nothing_of_clusters_that_it_replaced(sweep, tmp_path):
    about = [{"name_clusters": {"names": {0: "x"}}}, {"aggregate": {"by": "leiden", "func": "sum"}}]
    steps = [{"defaults": {"leiden": {"resolution": 3}}}, *about, {"leiden": {"resolution": 0.1}}]
    config = {"input": write_cells(tmp_path / "in.h5ad"), "output": tmp_path / "out", "steps": steps}
    sd.run(config | ({"sweep": sweep, "keep_results": True} if sweep else {}))
    folder = next((tmp_path / "out/runs").iterdir()) if sweep else tmp_path / "out"
    assert list(metrics_in(folder)["clusterings"]) == ["leiden"]
    measures = ["n_genes_by_counts", "total_counts", "UMAP1", "UMAP2"]
    assert list(pd.read_csv(folder / "clusters.csv")) == ["cell", "leiden", "sample", *measures]
    assert not (folder / "markers.csv").exists() and not (folder / "aggregate.h5ad").exists()
    assert (folder / "aggregate_outdated.h5ad").exists()
    assert "rank_genes_groups" not in sd.read(folder / "result.zarr").uns


def test_a_run_reports_only_what_it_made(result, tmp_path):
    sd.pp.subset(result, obs={"sample": ["s1", "s2"]})
    sd.tl.umap(result)
    result.obs["doublet_score"] = 0.5
    sd.write(result, tmp_path / "in.h5ad")
    steps = [{"filter_genes": {"min_cells": 3}}, {"pca": {"key_added": "mine"}}, {"kmeans": 3}]
    again = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "steps": steps})
    page = (tmp_path / "out/report.html").read_text()
    assert list(again.uns["filters"]["column"]) == ["n_cells"]
    for words in ("corrected principal components", '"flat": "UMAP"', "doublet score", "listed values"):
        assert words not in page
    assert {path.name for path in (tmp_path / "out").glob("*.csv")} == {"clusters.csv", "scores.csv"}
    assert {"X_pca_harmony", "X_umap"} <= set(again.obsm)  # what came with the input is kept


def test_the_default_graph_ignores_a_correction_that_the_run_did_not_make(tmp_path):
    cells = ad.read_h5ad(write_cells(tmp_path / "in.h5ad"))
    cells.obsm["X_pca_harmony"] = np.random.default_rng(0).normal(size=(cells.n_obs, 5))
    cells.write_h5ad(tmp_path / "in.h5ad")
    steps = [{"defaults": {"harmony_integrate": False, "umap": False}}]
    result = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "batch": "sample", "steps": steps})
    assert result.uns["neighbors"]["params"]["use_rep"] == "X_pca"
    assert "corrected principal components" not in (tmp_path / "out/report.html").read_text()
