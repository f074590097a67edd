"""The estimators give what pp and tl give, and what their counterparts in scikit-learn give."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition, feature_selection
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import StratifiedKFold
from support import FORMS, as_form, dense, logged
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.estimators import (
    PCA,
    Leiden,
    LogNormalize,
    PanelSelector,
    RankSelector,
    SequentialSelector,
    VarianceFilter,
    csr_in_memory,
)

CELLS = typed_cells(300)
COUNTS, Y = CELLS.X.toarray(), CELLS.obs["type"]
LOGGED = logged(COUNTS)


@pytest.fixture(params=FORMS)
def counts(request, tmp_path):
    return as_form(COUNTS, request.param, tmp_path, obs=CELLS.obs.copy())


@pytest.fixture(params=["csr", "csr file"])
def adata(request, tmp_path):
    adata = as_form(COUNTS, request.param, tmp_path, obs=CELLS.obs.assign(donor=np.arange(300) % 4))
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    return adata


@pytest.mark.parametrize("options", [{}, {"target_sum": 1e4, "exclude_highly_expressed": True, "max_fraction": 0.02}])
def test_log_normalize_is_normalize_total_and_log1p(counts, options):
    found = LogNormalize(**options, base=2).fit_transform(X := counts.X)
    assert type(found) is type(X) or hasattr(found, "dask")
    assert_array_equal(dense(X), COUNTS)
    sd.pp.normalize_total(counts, **options)
    sd.pp.log1p(counts, base=2)
    assert_array_equal(dense(found), dense(counts.X))


def test_later_cells_get_the_fitted_total_and_empty_ones_stay_empty():
    model = LogNormalize().fit(CELLS.X)
    assert_allclose(np.expm1(model.transform(3 * COUNTS[:5])).sum(axis=1), np.median(COUNTS.sum(axis=1)), rtol=1e-5)
    assert not model.transform(np.zeros((1, 600))).any() and not model.transform(sp.csr_array((2, 600))).nnz


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("layout", ["sorted", "unsorted", "repeated", "wide indices"])
def test_any_csr_matrix_is_normalised_in_pieces_and_shares_nothing(dtype, layout, monkeypatch):
    monkeypatch.setattr(csr_in_memory, "PIECE_ENTRIES", 150)  # less than a row
    values = COUNTS * (np.arange(300) % 7 > 0)[:, None] * (np.arange(300) < 298)[:, None]
    X = sp.csr_array(values.astype(dtype))
    if layout == "unsorted":
        X = sp.csr_array((X.data, 599 - X.indices, X.indptr), shape=X.shape)
    elif layout == "repeated":
        X = sp.csr_array((X.data.repeat(2), X.indices.repeat(2), 2 * X.indptr), shape=X.shape)
    elif layout == "wide indices":
        X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(logged(X.toarray()))
    found = LogNormalize(1e4).fit_transform(X)
    assert_allclose(found.toarray(), expected, rtol=1e-12 if dtype == "f8" else 1e-6)
    assert not any(np.shares_memory(getattr(found, part), getattr(X, part)) for part in ("data", "indices", "indptr"))


def test_repeated_entries_are_summed_and_x_is_left_as_it_was():
    X = sp.csr_array((CELLS.X.data.repeat(2), CELLS.X.indices.repeat(2), 2 * CELLS.X.indptr), shape=CELLS.shape)
    assert_array_equal(RankSelector(9).fit_transform(X, Y).toarray(), RankSelector(9).fit_transform(2 * COUNTS, Y))
    assert_array_equal([X.data, X.indices], [CELLS.X.data.repeat(2), CELLS.X.indices.repeat(2)])


def test_fractional_counts_are_taken_even_one_cell_at_a_time():
    values = COUNTS[:40] * np.random.default_rng(0).uniform(0.5, 1, (40, 600))
    model = LogNormalize(1e4).fit(values)
    assert_allclose(np.vstack([model.transform(cell[None]) for cell in values]), logged(values))


def test_variance_filter_is_variance_threshold(counts):
    ours, theirs = VarianceFilter(0.8).fit(counts.X), feature_selection.VarianceThreshold(0.8).fit(COUNTS)
    assert_allclose(ours.variances_, theirs.variances_, rtol=1e-5)
    assert_array_equal(dense(ours.transform(counts.X)), theirs.transform(COUNTS))
    top = VarianceFilter(n_features=7).fit(counts.X).get_support(indices=True)
    assert set(top) == set(np.argsort(-theirs.variances_)[:7])


@pytest.mark.parametrize("flavor", ["seurat", "cell_ranger", "seurat_v3"])
def test_variance_filter_has_the_flavours_of_highly_variable_genes(adata, flavor):
    adata = CELLS.copy() if flavor == "seurat_v3" else adata
    found = VarianceFilter(n_features=90, flavor=flavor).fit(adata.X)
    sd.pp.highly_variable_genes(adata, n_top_genes=90, flavor=flavor)
    assert_array_equal(found.get_support(), adata.var["highly_variable"])


@pytest.mark.parametrize("method", ["fisher", "correlation", "mutual_info"])
def test_rank_selector_is_rank_features(adata, method):
    found = RankSelector(12, method=method).fit(adata.X, Y)
    sd.tl.rank_features(adata, "type", method)
    assert_array_equal(found.scores_, adata.var[method])
    assert_array_equal(adata.var_names[found.genes_], adata.uns["rank_features"][method]["genes"][:12])


def test_rank_selector_is_select_k_best():
    X = LOGGED[:, :200]
    ours, theirs = RankSelector(12, method="f_test").fit(X, list(Y)), feature_selection.SelectKBest(k=12).fit(X, Y)
    assert_allclose([ours.scores_, ours.pvalues_], [theirs.scores_, theirs.pvalues_], rtol=1e-6)
    assert_array_equal(ours.transform(sp.csc_array(X)).toarray(), theirs.transform(X))
    with pytest.warns(UserWarning, match="only 200 could be selected"):
        assert RankSelector(300).fit(X, Y).get_support().all()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_sequential_selector_is_select_features(adata, direction):
    options = {"n_features": 5, "max_candidates": 20, "random_state": 3}
    found = SequentialSelector(direction=direction, keep=[599], **options).fit(adata.X, Y, adata.obs["donor"])
    sd.tl.select_features(adata, "type", direction, keep=["599"], groups="donor", held_out=False, **options)
    assert_array_equal(adata.var_names[found.genes_], adata.uns["select_features"]["genes"])
    assert_array_equal(found.scores_, adata.uns["select_features"]["scores"])


def test_sequential_selector_is_sequential_feature_selector():
    X, folds = LOGGED[:, 5:200:25], StratifiedKFold(3)
    theirs = feature_selection.SequentialFeatureSelector(
        LinearDiscriminantAnalysis(), n_features_to_select=2, scoring="balanced_accuracy", cv=folds
    )
    expected = theirs.fit(X, Y).get_support()
    for estimator in (None, LinearDiscriminantAnalysis()):
        assert_array_equal(SequentialSelector(estimator, n_features=2, cv=folds).fit(X, Y).get_support(), expected)


@pytest.mark.parametrize("labels", ["type", None])
def test_panel_selector_is_select_features(adata, labels):
    options = {"n_features": 12, "exclude": np.arange(600) < 20, "max_total_expression": 500}
    found = PanelSelector(**options).fit(adata.X, labels and Y, adata.obs["donor"])
    sd.tl.select_features(adata, labels, groups="donor", held_out=False, **options)
    assert_array_equal(adata.var_names[found.genes_], adata.uns["select_features"]["genes"])
    assert_array_equal(found.scores_, adata.uns["select_features"]["scores"])
    assert_array_equal(adata.var_names[found.spares_], adata.uns["select_features"]["panel"]["spare"])


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": True, "max_value": 4}, {"zero_center": False}, {"svd_solver": "randomized"}],
    ids=str,
)
def test_pca_is_pp_pca(adata, options):
    found = (model := PCA(6, **options)).fit_transform(adata.X)
    sd.pp.pca(adata, 6, **options)
    assert_array_equal(found, adata.obsm["X_pca"])
    assert_array_equal(model.transform(adata.X), found)
    assert_allclose(model.components_.T, adata.varm["PCs"], atol=1e-7)


def test_pca_is_that_of_scikit_learn():
    ours, theirs = PCA(0.3).fit(sp.csr_array(LOGGED)), decomposition.PCA(0.3, svd_solver="full").fit(LOGGED)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8)
    scores = theirs.transform(LOGGED)
    assert_allclose(ours.transform(LOGGED), scores, atol=1e-7)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-7)


@pytest.mark.parametrize("solver", ["auto", "incremental"])
@pytest.mark.parametrize("zero_center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
def test_all_the_components_give_the_values_back(solver, zero_center, scale):
    model = PCA(12, svd_solver=solver, zero_center=zero_center, scale=scale)
    assert_allclose(model.inverse_transform(model.fit_transform(LOGGED[:, :12])), LOGGED[:, :12], atol=1e-9)


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_partial_fits_give_the_pca_of_all_the_cells(adata, first):
    model = getattr(PCA(3), first)(adata.X[:100])
    model.partial_fit(adata.X[100:299]).partial_fit(adata.X[299:])
    assert model.n_samples_seen_ == 300
    assert_allclose(model.transform(adata.X), decomposition.PCA(3, svd_solver="full").fit_transform(LOGGED), atol=1e-3)
    assert model.fit(adata.X[:50]).n_samples_seen_ == 50


@pytest.mark.parametrize("resolution", [2.0, "auto"])
def test_leiden_is_pca_neighbors_and_leiden(adata, resolution):
    found = Leiden(resolution, n_neighbors=10, metric="cosine", random_state=1).fit(adata.X)
    sd.pp.pca(adata)
    sd.pp.neighbors(adata, 10, metric="cosine", random_state=1)
    sd.tl.leiden(adata, resolution, random_state=1)
    assert_array_equal(found.labels_, adata.obs["leiden"].astype(int))


@pytest.mark.parametrize("sketch_size", [None, 2000])
def test_leiden_clusters_an_embedding_and_places_new_cells(sketch_size):
    rng = np.random.default_rng(0)
    types = rng.integers(5, size=3200)
    points = rng.normal(size=(3200, 8)) + 12 * np.eye(8)[types]
    model = Leiden(0.2, sketch_size=sketch_size).fit(points[:3000])
    adata = ad.AnnData(points[:3000])
    sd.pp.neighbors(adata, sketch_size=sketch_size)
    sd.tl.leiden(adata, 0.2)
    assert_array_equal(model.labels_, adata.obs["leiden"].astype(int))
    assert model.route_ == ("sketch" if sketch_size else "whole")
    assert adjusted_rand_score(types, np.append(model.labels_, model.predict(points[3000:]))) == 1
