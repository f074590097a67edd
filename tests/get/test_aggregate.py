"""Pseudobulk, gene scores and names for clusters."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd

ALL = ["sum", "mean", "var", "count_nonzero"]


def design(n=300):
    rng = np.random.default_rng(2)
    columns = {"type": rng.choice(["b", "t", "nk"], n), "donor": rng.choice(["d1", "d2"], n)}
    return pd.DataFrame(columns, index=map(str, range(n))).astype("category")


@pytest.mark.parametrize("form", FORMS)
def test_aggregates_equal_scanpy(form, tmp_path):
    ours = sd.get.aggregate(as_form(counts(), form, tmp_path, obs=design()), ["type", "donor"], ALL)
    theirs = sc.get.aggregate(ad.AnnData(counts().astype("f8"), obs=design()), ["type", "donor"], ALL)
    assert list(ours.obs_names) == list(theirs.obs_names)
    np.testing.assert_array_equal(ours.layers["sum"], dense(theirs.layers["sum"]))
    for name in ALL:
        np.testing.assert_allclose(ours.layers[name], dense(theirs.layers[name]), rtol=1e-9)


def test_sums_are_of_counts_whatever_was_done(tmp_path):
    adata, types = as_form(counts(), "csr file", tmp_path, obs=design()), design()["type"].to_numpy()
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.scale(adata, max_value=2)

    def expected(values, func):
        return pd.DataFrame(values).groupby(types).agg(func)

    found = sd.get.aggregate(adata, "type", ALL).layers
    np.testing.assert_array_equal(found["sum"], expected(counts(), "sum"))
    np.testing.assert_array_equal(found["count_nonzero"], expected(counts() > 0, "sum"))
    np.testing.assert_allclose(found["mean"], expected(dense(adata.X), "mean"), atol=1e-5)
    current = sd.get.aggregate(adata, "type", "sum", values="current").layers["sum"]
    np.testing.assert_allclose(current, expected(dense(adata.X), "sum"), atol=1e-3)
    before = sd.get.aggregate(adata, "type", "mean", values="log").layers["mean"]
    np.testing.assert_allclose(before, expected(logged(counts()), "mean"), rtol=1e-5)


def test_counts_lost_in_memory_are_asked_for():
    adata = ad.AnnData(counts(), obs=design())
    sd.pp.normalize_total(adata)
    with pytest.raises(sd.InputError, match=r"layers\['counts'\]"):
        sd.get.aggregate(adata, "type", "sum")
    adata.layers["counts"] = counts()
    assert sd.get.aggregate(adata, "type", "sum").layers["sum"].sum() == 130201


def test_mask_missing_labels_and_embeddings():
    adata = ad.AnnData(np.array([[2**24], [1], [1], [1], [5], [7]], "f4"), obsm={"e": np.arange(12.0).reshape(6, 2)})
    adata.obs["g"], mask = ["a", "a", "a", "a", None, "b"], np.arange(6) < 5
    found = sd.get.aggregate(adata, "g", "sum", mask=mask)
    assert (found.layers["sum"].tolist(), found.obs["n_obs_aggregated"].tolist()) == ([[16777219]], [4])
    assert sd.get.aggregate(adata, "g", "mean", obsm="e").layers["mean"].tolist() == [[3, 4], [10, 11]]


@pytest.mark.parametrize("options", [{}, {"ctrl_size": 3, "random_state": 5}, {"ctrl_as_ref": False, "ctrl_size": 4}])
def test_gene_scores_equal_scanpy(options, tmp_path):
    genes = ["3", "90", "150", "199", "absent"]
    ours, theirs = as_form(logged(counts()), "csr file", tmp_path), ad.AnnData(logged(counts()))
    sd.pp.scale(ours, max_value=3)
    sd.tl.score_genes(ours, genes, **options)
    sc.tl.score_genes(theirs, genes, **options)
    np.testing.assert_allclose(ours.obs["score"], theirs.obs["score"], atol=1e-9)


def test_clusters_are_named_outright_and_by_markers():
    values, obs = counts(), design()
    values[obs["type"] == "b", 50:53] += 20
    values[obs["type"] == "t", 60:63] += 20
    adata = ad.AnnData(logged(values), obs=obs)
    markers = {"B": ["50", "51", "52"], "T": ["60", "61", "absent"], "Not here": ["0", "1", "2"]}
    sd.tl.name_clusters(adata, "type", markers=markers)
    assert list(adata.obs["cluster_name"]) == list(obs["type"].map({"b": "B", "t": "T", "nk": "nk"}))
    sd.tl.name_clusters(adata, "type", markers=markers, names={"nk": "T", "b": "Plasma"})
    assert list(adata.obs["cluster_name"]) == list(obs["type"].astype(str).map({"b": "Plasma", "t": "T", "nk": "T"}))
    with pytest.raises(sd.InputError, match="no cluster 7"):
        sd.tl.name_clusters(adata, "type", names={7: "x"})
