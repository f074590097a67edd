import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from scipy.stats import median_abs_deviation
from sklearn.feature_selection import VarianceThreshold
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd


@pytest.fixture(params=FORMS)
def make(request, tmp_path):
    return lambda values, **annotations: as_form(values, request.param, tmp_path, **annotations)


def genes(*names):
    return pd.DataFrame(index=list(names))


def test_qc_metrics_equal_scanpy(make):
    var = pd.DataFrame({"ribo": np.arange(200) % 7 == 0}, index=[f"g{i}" for i in range(200)])
    options = {"qc_vars": ["ribo"], "percent_top": (1, 20, 150)}
    ours = sd.pp.calculate_qc_metrics(make(counts(), var=var), **options)
    theirs = sc.pp.calculate_qc_metrics(ad.AnnData(counts().astype(float), var=var), **options)
    for frame, reference in zip(ours, theirs, strict=True):
        assert list(frame) == list(reference)
        np.testing.assert_allclose(frame, reference, rtol=1e-6)


@pytest.mark.parametrize(
    "names", [("mt-Co1", "Actb"), ("MT-CO1", "MTOR"), ("ENSMUSG00000064351", "x"), ("ENSG00000198804.2", "x")]
)
def test_mitochondrial_genes_are_found_by_default(names):
    obs, _ = sd.pp.calculate_qc_metrics(ad.AnnData(np.float32([[1, 3]]), var=genes(*names)))
    assert obs["pct_counts_mt"].tolist() == [25]


def test_a_mitochondrial_filter_without_such_genes_is_refused():
    adata = ad.AnnData(counts())
    with pytest.raises(sd.InputError, match="mitochondrial"):
        sd.pp.calculate_qc_metrics(adata, qc_vars=["mt"])
    sd.pp.calculate_qc_metrics(adata, inplace=True)
    with pytest.raises(sd.InputError, match="mitochondrial"):
        sd.pp.subset(adata, obs={"pct_counts_mt": {"max": 10}})


def test_filters_keep_what_numpy_keeps(make):
    adata, values = make(counts()), counts()
    sd.pp.filter_cells(adata, min_genes=98, max_counts=480)
    sd.pp.filter_genes(adata, min_cells=30)
    values = values[((values > 0).sum(axis=1) >= 98) & (values.sum(axis=1) <= 480)]
    detected = (values > 0).sum(axis=0)
    assert np.array_equal(dense(adata.X), values[:, detected >= 30])
    assert np.array_equal(adata.var["n_cells"], detected[detected >= 30])


def test_a_filter_that_leaves_nothing_changes_nothing(make):
    adata = make(counts())
    with pytest.raises(sd.InputError, match=r"No cell passes.*n_genes runs from"):
        sd.pp.filter_cells(adata, min_genes=500)
    assert adata.shape == (300, 200)


def test_subset_by_values_and_by_mads_within_samples():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"sample": rng.choice(["a", "b"], 300), "cluster": rng.choice(["1", "2", "3"], 300)})
    obs["depth"] = rng.standard_t(2, 300) + 50 * (obs["sample"] == "b")
    adata = ad.AnnData(counts(), obs=obs.set_axis(obs.index.astype(str)))
    sd.pp.subset(adata, obs={"depth": {"mads": 3}, "cluster": [1, "3"]}, by="sample")
    score = obs.groupby("sample")["depth"].transform(lambda x: abs(x - x.median()) / median_abs_deviation(x))
    assert np.array_equal(adata.X, counts()[(score <= 3) & (obs["cluster"] != "2")])
    with pytest.raises(sd.InputError, match="Did you mean 'a'"):
        sd.pp.subset(adata, obs={"sample": "A"})
    with pytest.raises(sd.InputError, match="Did you mean 'max'"):
        sd.pp.subset(adata, obs={"depth": {"maxi": 3}})


@pytest.mark.parametrize("options", [{}, {"target_sum": 50}, {"exclude_highly_expressed": True, "max_fraction": 0.1}])
def test_normalize_total_equals_scanpy(options, make):
    values = counts()
    values[3] = 0
    adata, reference = make(values), ad.AnnData(sp.csr_matrix(values, dtype=float))
    sd.pp.normalize_total(adata, **options)
    if not options:  # scanpy's sparse path counts the empty cell in its median
        options = {"target_sum": np.median(np.delete(values.sum(axis=1), 3))}
        sc.pp.normalize_total(reference, **options)
    else:
        reference.X = reference.X.toarray()
        sc.pp.normalize_total(reference, **options)
    np.testing.assert_allclose(dense(adata.X), dense(reference.X), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"max_value": 1.5}, {"max_value": 2, "zero_center": False}])
def test_scale_equals_scanpy_also_twice(options, make):
    adata, reference = make(logged(counts()).astype("f4")), ad.AnnData(logged(counts()))
    for _ in range(2):
        sd.pp.scale(adata, **options)
        sc.pp.scale(reference, **options)
        np.testing.assert_allclose(dense(adata.X), reference.X, atol=1e-5)
        np.testing.assert_allclose(adata.var[["mean", "std"]], reference.var[["mean", "std"]], atol=1e-5)


def test_in_memory_data_keeps_its_format():
    for kind in (sp.csc_matrix, sp.csr_array, np.asarray):
        adata = ad.AnnData(kind(counts().astype(float)))
        sd.pp.log1p(adata)
        assert (type(adata.X), adata.X.dtype) == (type(kind(counts())), np.float64)


def test_variance_threshold_equals_scikit_learn(make):
    values = counts()
    values[:, 0], values[:, 1] = 0.7, 0
    for threshold in (0, 1.5):
        sd.pp.variance_threshold(adata := make(values), threshold)
        expected = VarianceThreshold(threshold).fit(values.astype(float)).get_support(indices=True)
        assert np.array_equal(adata.var_names.astype(int), expected)


def test_logged_values_are_not_normalised_or_logged_again(make):
    for step in (sd.pp.normalize_total, sd.pp.log1p):
        with pytest.raises(sd.InputError, match="values="):
            step(make(logged(counts())))
    sd.pp.normalize_total(adata := make(counts()))
    with pytest.raises(sd.InputError, match="already normalised"):
        sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(adata)


@pytest.mark.parametrize("total", [1, 1e4])
def test_values_normalised_elsewhere_can_be_logged(total, make):
    values = total * counts() / counts().sum(axis=1, keepdims=True)
    sd.pp.log1p(adata := make(values))
    np.testing.assert_allclose(dense(adata.X), np.log1p(values), rtol=1e-6)


def test_fractional_counts_can_be_declared():
    sd.pp.normalize_total(adata := sd.read(ad.AnnData(counts() / 3), values="counts"), target_sum=10)
    np.testing.assert_allclose(dense(adata.X).sum(axis=1), 10, rtol=1e-5)


@pytest.mark.parametrize("largest", [9, 900])
def test_counts_are_not_taken_for_logged_values(largest, make):
    values = counts()
    values[0, 199] = largest
    with pytest.raises(sd.InputError, match="whole numbers"):
        sd.pp.highly_variable_genes(make(values, uns={"log1p": {"base": None}}), n_top_genes=50)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -3])
@pytest.mark.parametrize("row", [5, 299])
def test_a_bad_count_is_named_and_can_be_left_out(bad, row, make):
    values = counts()
    values[row, 7] = bad
    adata = make(values)[3:, 2:].copy()
    with pytest.raises(sd.InputError, match=f"cell '{row}', gene '7'"):
        sd.pp.normalize_total(adata)
    sd.pp.normalize_total(adata[adata.obs_names != str(row)].copy())


def variance_of_first_gene(adata):
    sd.pp.scale(adata)
    return adata.var["std"].iloc[0] ** 2


@pytest.mark.parametrize(("dtype", "high", "variance"), [("u2", 300, 22575.2508), ("u1", 200, 10033.4448)])
def test_squares_do_not_overflow(dtype, high, variance, make):
    values = counts().astype(dtype)
    values[:, 0] = np.tile([0, high], 150)
    assert variance_of_first_gene(make(values)) == pytest.approx(variance, rel=1e-7)


@pytest.mark.parametrize(("level", "dtype"), [(10_000, "f4"), (1e9 + 0.3, "f8")])
def test_a_large_mean_does_not_cancel_the_variance(level, dtype, make):
    values = (level + np.tile([0, 1], 500))[:, None].astype(dtype)
    adata = make(values)
    assert variance_of_first_gene(adata) == pytest.approx(0.25025025, rel=1e-6)
    np.testing.assert_allclose(abs(dense(adata.X)), 0.5 / np.sqrt(0.25025025), rtol=1e-6)
    sd.pp.pca(adata := make(values), n_comps=1)
    assert adata.uns["pca"]["variance"] == pytest.approx([0.25025025], rel=1e-6)


def test_sums_do_not_stall(make):
    _, var = sd.pp.calculate_qc_metrics(make(np.float32([[2**24], [1], [1], [1]])))
    assert var["total_counts"].tolist() == [16777219]


def test_constant_genes_scale_to_exactly_zero(make):
    values = counts()
    values[:, 0], values[:, 1] = 0.7, 0
    sd.pp.scale(adata := make(values))
    assert not dense(adata.X)[:, :2].any()
    sd.pp.pca(adata)
    assert np.isfinite(adata.obsm["X_pca"]).all()


def batched(*sizes):
    return pd.DataFrame({"batch": np.repeat(list("abc"[: len(sizes)]), sizes)}, index=list(map(str, range(300))))


@pytest.mark.parametrize("tiny", [3, 1])
def test_a_tiny_batch_is_refused_or_left_out(tiny, make):
    adata, options = make(counts(), obs=batched(300 - tiny, tiny)), {"flavor": "seurat_v3", "n_top_genes": 50}
    with pytest.raises(sd.InputError, match=f"'b'.* has {tiny} cell.*min_batch_size"):
        sd.pp.highly_variable_genes(adata, batch_key="batch", **options)
    sd.pp.highly_variable_genes(adata, batch_key="batch", min_batch_size=10, **options)
    alone = sd.pp.highly_variable_genes(make(counts()[:-tiny]), inplace=False, **options)
    assert adata.var["highly_variable"].tolist() == alone["highly_variable"].tolist()


@pytest.mark.parametrize("flavor", ["seurat", "cell_ranger", "seurat_v3"])
def test_batches_vote_alike_in_waves(flavor, monkeypatch):
    adata = ad.AnnData(
        sp.csr_matrix(counts() if "v3" in flavor else logged(counts())),
        batched(90, 100, 110).sample(frac=1, random_state=0),
    )
    options = {"flavor": flavor, "n_top_genes": 40, "batch_key": "batch", "inplace": False}
    together = sd.pp.highly_variable_genes(adata, **options)
    monkeypatch.setattr("scdimred.selection.variable_genes.WAVE_VALUES", 2 * adata.n_vars)
    pd.testing.assert_frame_equal(sd.pp.highly_variable_genes(adata, **options), together)


def test_the_usual_filters_need_no_pass_after_qc(monkeypatch, tmp_path):
    values = np.tile(counts(), 2)
    adata, kept = as_form(values, "csr file", tmp_path), np.count_nonzero(values, axis=1) >= 200
    sd.pp.calculate_qc_metrics(adata, inplace=True)
    monkeypatch.delattr("scdimred.stats.totals.scan")
    sd.pp.filter_cells(adata, min_genes=200)
    sd.pp.filter_genes(adata, min_cells=0)
    assert 0 < adata.n_obs == kept.sum() < len(kept)
    assert adata.var["n_cells"].tolist() == np.count_nonzero(values[kept], axis=0).tolist()


def test_missing_batches_are_refused():
    with pytest.raises(sd.InputError, match="missing for 100 cells"):
        adata = ad.AnnData(logged(counts()), obs=batched(200, 100).replace("b", None))
        sd.pp.highly_variable_genes(adata, batch_key="batch")


@pytest.mark.parametrize("flavor", ["seurat", "cell_ranger", "seurat_v3"])
def test_only_expressed_genes_are_variable(flavor, make, caplog):
    values = counts()
    values[:, :150] = 0
    adata = make(values if flavor == "seurat_v3" else logged(values))
    sd.pp.highly_variable_genes(adata, flavor=flavor, n_top_genes=100)
    assert adata.var["highly_variable"].tolist() == [False] * 150 + [True] * 50
    assert "Chose 50 of 200 genes" in caplog.text
