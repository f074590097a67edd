"""Doublet scores, on planted doublets and against scanpy."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from support import as_form
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.source import array_source
from scdimred.qc import scrublet_scores


def with_doublets(n=900, seed=0):
    """`obs["planted"]` marks sums of two cells of different types."""
    cells, first, second = typed_cells(n, seed), typed_cells(n // 12, seed + 100), typed_cells(n // 12, seed + 200)
    mixed = first.obs["type"].to_numpy() != second.obs["type"].to_numpy()
    adata = ad.AnnData(sp.vstack([cells.X, (first.X + second.X)[mixed]], format="csr"))
    adata.obs["planted"] = np.arange(adata.n_obs) >= n
    return adata


def test_planted_doublets_are_found_as_by_scanpy():
    ours, theirs = with_doublets(), with_doublets()
    sd.pp.scrublet(ours)
    sc.pp.scrublet(theirs, threshold=0.25, use_approx_neighbors=False)
    planted, called = ours.obs["planted"], ours.obs["predicted_doublet"]
    assert (
        roc_auc_score(planted, ours.obs["doublet_score"]) >= roc_auc_score(planted, theirs.obs["doublet_score"]) - 0.01
    )
    assert called[planted].mean() > 0.9 and called[~planted].mean() < 0.01
    assert set(ours.uns["scrublet"]) == set(theirs.uns["scrublet"])


def test_each_sample_is_scored_alone_from_its_counts(tmp_path):
    samples = {"x": with_doublets(400), "y": with_doublets(300, seed=1), "tiny": with_doublets(12, seed=2)}
    joined = ad.concat(samples, label="sample", index_unique="-")
    joined = joined[np.argsort(np.concatenate([np.arange(each.n_obs) for each in samples.values()]), kind="stable")]
    adata = as_form(joined.X.toarray(), "csr file", tmp_path, obs=joined.obs.copy())
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    sd.pp.scrublet(adata, batch_key="sample")
    with sd.settings.override(workers=1):
        sd.pp.scrublet(samples["y"])
    scores = adata.obs.groupby("sample", observed=True)["doublet_score"]
    np.testing.assert_array_equal(scores.get_group("y"), samples["y"].obs["doublet_score"])
    assert scores.get_group("tiny").isna().all() and list(adata.uns["scrublet"]["batches"]) == ["x", "y"]
    assert (adata.obs["sample"].iloc[adata.uns["scrublet"]["batches"]["y"]["doublet_parents"].ravel()] == "y").all()


def test_a_large_sample_is_scored_in_parts(monkeypatch):
    monkeypatch.setattr(scrublet_scores, "LARGEST_PART", 500)
    adata = with_doublets()
    sd.pp.scrublet(adata)
    assert roc_auc_score(adata.obs["planted"], adata.obs["doublet_score"]) > 0.98
    assert len(adata.uns["scrublet"]["doublet_scores_sim"]) == 2 * adata.n_obs


@pytest.mark.parametrize("form", ["csr", "csr file"])
@pytest.mark.parametrize(
    ("n_types", "rate", "most"), [(3, 0.15, 0.01), (3, 0.3, 0.01), (1, 0.15, 0.15), (1, 0.05, 0.05)]
)
def test_singlets_are_not_called_beyond_the_expected_rate(tmp_path, form, n_types, rate, most):
    rng, types = np.random.default_rng(0), np.arange(1200) % n_types
    means = np.geomspace(0.3, 5, 600) * np.where(np.arange(600) // 20 == types[:, None], 10, 1)
    adata = as_form(rng.poisson(means).astype("f4"), form, tmp_path)
    sd.pp.scrublet(adata, expected_doublet_rate=rate)
    assert adata.obs["predicted_doublet"].mean() <= most


def test_doublets_are_still_found_at_a_high_expected_rate():
    sd.pp.scrublet(adata := with_doublets(), expected_doublet_rate=0.15)
    planted, called = adata.obs["planted"], adata.obs["predicted_doublet"]
    assert called[planted].mean() > 0.9 and called[~planted].mean() < 0.01


def test_the_valley_lies_between_two_modes():
    rng = np.random.default_rng(0)
    assert 0.13 < scrublet_scores.valley(np.r_[rng.normal(0.05, 0.03, 9000), rng.normal(0.4, 0.08, 5000)]) < 0.22
    assert scrublet_scores.valley(np.full(100, 0.1)) is None


def test_values_that_are_not_counts_are_refused():
    adata = with_doublets(100)
    adata.X = adata.X.log1p()
    with pytest.raises(sd.InputError, match="needs the counts"):
        sd.pp.scrublet(adata)


def test_few_cells_get_the_same_components_by_their_own_products():
    values = np.random.default_rng(0).normal(size=(60, 40)) * np.geomspace(30, 0.1, 40)
    values -= values.mean(axis=0)
    scores = scrublet_scores._principal_scores(Matrix.of(array_source("X", values)), 5, 0)
    np.testing.assert_allclose(np.abs(scores[:, ::-1]), np.abs(PCA(5).fit_transform(values)), atol=1e-8)
