import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.decomposition import PCA, TruncatedSVD
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd
from scdimred.decomposition.covariance import covariance_components
from scdimred.matrix import source
from scdimred.matrix.matrix import Matrix
from scdimred.stats import gram
from scdimred.stats.gram import Scatter

SOLVERS = ("covariance_eigh", "randomized", "incremental")


def fitted(values, *args, **options):
    sd.pp.pca(adata := values if isinstance(values, ad.AnnData) else ad.AnnData(values), *args, **options)
    return adata


def test_the_textbook_example():
    rows = np.array([[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1], [3, 2]])
    assert fitted(rows, 2).uns["pca"]["variance_ratio"] == pytest.approx([0.99244289, 0.00755711], rel=1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_and_form_equals_scikit_learn(solver, form, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PARTITION_ROWS", 100)
    values, reference = logged(counts(301)), PCA(20, svd_solver="full")
    expected = reference.fit_transform(values)
    adata = fitted(as_form(values.astype("f4"), form, tmp_path), 20, svd_solver=solver, tol=1e-6)
    assert adata.uns["pca"]["variance"][[0, 19]] == pytest.approx([8.194084, 5.766971], rel=1e-6)
    np.testing.assert_allclose(adata.uns["pca"]["variance_ratio"], reference.explained_variance_ratio_, rtol=1e-6)
    np.testing.assert_allclose(adata.obsm["X_pca"], expected, atol=2e-3)
    lost = ((reference.inverse_transform(expected) - values) ** 2).sum() / ((values - values.mean(axis=0)) ** 2).sum()
    assert adata.uns["pca"]["reconstruction_error"] == pytest.approx(lost, rel=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_scatter_of_any_shape_density_and_gene_order(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(gram, "TILE_ROWS", 300)
    n, n_genes = rng.integers(2, 9000), rng.integers(1, 300)
    values = (rng.gamma(2, size=(n, n_genes)) * (rng.random((n, n_genes)) < rng.random(n_genes) ** 8)).astype("f4")
    order = rng.permutation(n_genes) if seed % 2 else np.arange(n_genes)
    found = gram.scatter(Matrix.of(source.array_source("X", sp.csr_matrix(values))).take(genes=order))
    centered = values[:, order] - values[:, order].mean(axis=0, dtype=float)
    expected = centered.T @ centered
    assert (abs(found.scatter - expected) <= 2e-6 * np.sqrt(np.outer(*[expected.diagonal()] * 2))).all()


def test_divisor_is_n_minus_one():
    adata = fitted(np.float32([[0, 1], [1, 0], [2, 1], [3, 0]]), 1)
    assert adata.uns["pca"]["variance"] == pytest.approx([1.745356], rel=1e-6)


def test_small_integers_are_widened():
    values = counts().astype("u2")
    values[:, 0] = np.tile([0, 300], 150)
    assert fitted(sp.csr_matrix(values), 5).uns["pca"]["variance"][0] == pytest.approx(22580.09, rel=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_rounding_noise_is_never_a_component(solver):
    with pytest.raises(sd.InputError, match="limit of 9"):
        fitted(logged(counts(10)), 20, svd_solver=solver)
    repeated = np.tile(logged(counts())[:, -4:], 5).astype("f4")
    with pytest.raises(sd.InputError, match="limit of 4"):
        fitted(repeated, 10, svd_solver=solver)
    assert fitted(repeated, svd_solver=solver).obsm["X_pca"].shape == (300, 4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_truncated_svd(solver):
    values, reference = logged(counts()), TruncatedSVD(5, algorithm="arpack", random_state=0)
    expected = reference.fit_transform(values)
    adata = fitted(sp.csr_matrix(values), 5, zero_center=False, svd_solver=solver, tol=1e-8)
    np.testing.assert_allclose(adata.obsm["X_pca"], expected, atol=1e-4)
    np.testing.assert_allclose(adata.uns["pca"]["variance_ratio"], reference.explained_variance_ratio_, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_a_share_of_the_variance(share, solver):
    values = logged(counts())
    assert fitted(values, share, svd_solver=solver).obsm["X_pca"].shape[1] == PCA(share).fit(values).n_components_


@pytest.mark.parametrize("options", [{"max_value": 3}, {"svd_solver": "incremental"}])
def test_scale_standardises_only_the_input(options):
    adata = fitted(sp.csr_matrix(values := logged(counts())), 5, scale=True, **options)
    limit = options.get("max_value", np.inf)
    expected = PCA(5).fit_transform(((values - values.mean(axis=0)) / values.std(axis=0, ddof=1)).clip(-limit, limit))
    np.testing.assert_allclose(adata.obsm["X_pca"], expected, atol=1e-5)
    assert np.array_equal(dense(adata.X), values)


def sample(rows, target_sum=1e4):
    adata = ad.AnnData(sp.csr_matrix(counts(3000)[rows]))
    sd.pp.normalize_total(adata, target_sum=target_sum)
    sd.pp.log1p(adata)
    return adata


def test_ten_updates_in_any_order_equal_one_fit(tmp_path):
    whole, previous = fitted(sample(slice(None)), 10, chunked=True, scale=True), None
    for number in np.random.default_rng(0).permutation(10):
        rows = slice(300 * number, 300 * number + 300)
        previous = fitted(sample(rows)[:, :: 1 if number % 2 else -1], 10, chunked=True, scale=True, state=previous)
    np.testing.assert_allclose(previous.uns["pca"]["variance"], whole.uns["pca"]["variance"], rtol=1e-9)
    np.testing.assert_allclose(previous[:, whole.var_names].varm["PCs"], whole.varm["PCs"], atol=1e-9)

    fitted(sample(slice(1000)), 10, chunked=True).write_h5ad(tmp_path / "first.h5ad")
    states = [tmp_path / "first.h5ad", fitted(sample(slice(1000, 2000)), 10, chunked=True)]
    merged = fitted(sample(slice(2000, None)), 10, state=states, scale=True)
    np.testing.assert_allclose(merged.obsm["X_pca"], whole.obsm["X_pca"][2000:], atol=1e-5)
    with pytest.raises(sd.InputError, match="target_sum=100"):
        fitted(sample(slice(300), target_sum=100), 10, state=merged)


@pytest.mark.parametrize("solver", SOLVERS)
def test_same_bits_at_any_worker_count_and_budget(solver, tmp_path):
    ad.AnnData(sp.csr_matrix(counts(20_000))).write_h5ad(path := tmp_path / "x.h5ad")
    results = []
    for workers, memory in ((1, "16GB"), (2, "16GB"), (3, "400MB")):
        with sd.settings.override(workers=workers, memory=memory):
            sd.pp.filter_cells(adata := sd.read(path), min_genes=90)
            sd.pp.normalize_total(adata, target_sum=1e4)
            sd.pp.log1p(adata)
            sd.pp.highly_variable_genes(adata, n_top_genes=150)
            sd.pp.scale(adata, max_value=10)
            fitted(adata, 10, svd_solver=solver)
        results.append((adata.obsm["X_pca"].tobytes(), adata.varm["PCs"].tobytes(), adata.var.to_csv()))
    assert results[0] == results[1] == results[2]


def test_scores_past_the_budget_go_to_scratch(tmp_path):
    values = sp.random(120_000, 60, density=0.2, format="csr", dtype="f4", rng=0)
    with sd.settings.override(memory="380MB", scratch=tmp_path):
        adata = fitted(values, 50)
    expected = fitted(values, 50).obsm["X_pca"]
    assert list(tmp_path.iterdir())
    assert np.array_equal(adata.obsm["X_pca"].compute(), expected)
    assert np.array_equal(adata[5::7].copy().obsm["X_pca"].compute(), expected[5::7])


def test_unusable_scratch_is_refused_before_any_pass(tmp_path):
    values = sp.csr_matrix(([np.nan], ([0], [0])), (120_000, 60), "f4")  # a pass would stop at the NaN
    (tmp_path / "file").touch()
    with sd.settings.override(memory="380MB", scratch=tmp_path / "file"), pytest.raises(sd.InputError, match="24 MB"):
        fitted(values, 50)


def test_too_small_a_budget_is_refused_with_the_amount():
    with sd.settings.override(memory="100MB"), pytest.raises(sd.InputError, match=r"at least \d+ MB"):
        fitted(counts())


def test_the_quick_eigensolver_keeps_every_twin_of_a_repeated_eigenvalue():
    for dtype in map(np.dtype, ("float32", "float64")):
        values = np.r_[[100.0] * 12, [60.0] * 3, np.linspace(50, 1, 585)]
        found = covariance_components(Scatter(2, np.zeros(600), np.diag(values)), 16, True, dtype)
        np.testing.assert_allclose(found.eigenvalues, values[:16], rtol=1e-9)
