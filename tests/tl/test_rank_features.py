import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import f_classif, mutual_info_classif, r_regression
from support import FORMS, as_form, counts
from support.planted import annotated, cell_types, four_samples

import scdimred as sd
from scdimred.stats import correlated_pairs


@pytest.mark.parametrize("form", FORMS)
def test_moment_scores_equal_scikit_learns(form, tmp_path):
    values, labels = cell_types()
    adata, exact = as_form(values, form, tmp_path), values.astype(float)
    for method in ("f_test", "fisher", "correlation"):
        sd.tl.rank_features(adata, labels, method)
    np.testing.assert_allclose(adata.var[["f_test", "f_test_pvalue"]].T, f_classif(exact, labels), rtol=1e-8)
    parts = [exact[labels == name] for name in np.unique(labels)]
    between = sum(len(part) * (part.mean(0) - exact.mean(0)) ** 2 for part in parts)
    np.testing.assert_allclose(adata.var["fisher"], between / sum(len(part) * part.var(0) for part in parts))
    for column, name in enumerate(adata.uns["rank_features"]["f_test"]["classes"]):
        np.testing.assert_allclose(adata.varm["f_test"][:, column], f_classif(exact, labels == name)[0], atol=1e-8)
        np.testing.assert_allclose(adata.varm["correlation"][:, column], r_regression(exact, 1.0 * (labels == name)))
    assert (adata.var["correlation"] == np.abs(adata.varm["correlation"]).max(axis=1)).all()
    best = adata.uns["rank_features"]["f_test"]["by_class"].groupby("class")["gene"].first()
    assert best.tolist() == adata.var_names[adata.varm["f_test"].argmax(axis=0)].tolist()


@pytest.mark.parametrize(("n", "n_bins"), [(40, None), (300, 1), (5000, None), (5000, 12)])
def test_mutual_information_equals_scikit_learns_on_the_same_bins(n, n_bins):
    values, labels = cell_types(n)
    values[:, 0], values[:, 1] = 0, values[:, 1] - (values[:, 1] > 0)
    adata = annotated(values, labels, sparse=True)
    sd.tl.rank_features(adata, "label", "mutual_info", n_bins=n_bins)
    bins = np.where(values == 0, 0, 1 + (values[:, :, None] > adata.varm["mutual_info_edges"]).sum(axis=2))
    for ours, target in ((adata.var["mutual_info"], labels), (adata.varm["mutual_info"][:, 1], labels == "t1")):
        np.testing.assert_allclose(ours, mutual_info_classif(bins, target, discrete_features=True), atol=1e-12)
    sizes = np.bincount(bins[:, values.mean(axis=0).argmax()])[1:]
    assert sizes.max() < 1.5 * sizes.min()


def test_scaling_does_not_move_the_zero_bin(tmp_path):
    values, labels = cell_types()
    plain, scaled = as_form(values, "csr", tmp_path), as_form(values, "csr file", tmp_path)
    sd.pp.scale(scaled, max_value=2)
    for adata in (plain, scaled):
        sd.tl.rank_features(adata, labels, "mutual_info")
    assert (plain.var["mutual_info"] == scaled.var["mutual_info"]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sparse", [False, True])
def test_no_variance_within_classes(dtype, sparse):
    values = np.log1p(np.repeat(np.c_[[2] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2, 1, 2, 3]], 50, 0)).astype(dtype)
    adata = annotated(values, np.repeat([0, 1], 150), sparse)
    sd.tl.rank_features(adata, "label", "f_test")
    assert adata.var["f_test"].tolist() == [0, np.inf, pytest.approx(111.013, rel=1e-5)]
    assert adata.varm["f_test"][:, 0].tolist() == pytest.approx(adata.var["f_test"].tolist())


@pytest.mark.parametrize("method", ["fisher", "f_test"])
def test_stray_counts_in_a_class_of_one_cell_do_not_outrank_markers(method):
    values = np.array([[5, 6, 5, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0, 1], [1, 1, 1, 0, 0, 0, 2]], np.float32).T
    sd.tl.rank_features(adata := annotated(values, np.array([*"aaabbbc"])), "label", method)
    assert 0 < adata.var[method].iloc[0] < np.inf and adata.var[method].tolist()[1:] == [0, np.inf]


def test_missing_labels_are_no_class():
    adata = annotated(np.array([[1.0, 2, 3, 1, 2, 3, 9, 9]]).T, [*"aaabbb", None, "Unknown"])
    sd.tl.rank_features(adata, "label", "f_test")
    assert (adata.var["f_test"].item(), adata.uns["rank_features"]["f_test"]["n_left_out"]) == (0, 2)


@pytest.mark.parametrize("labels", [np.linspace(0, 1, 300), np.arange(300), np.zeros(300)])
def test_columns_that_are_not_classes_are_refused(labels):
    with pytest.raises(sd.InputError, match="'label'"):
        sd.tl.rank_features(annotated(counts(), labels), "label", "fisher")


def test_labels_in_another_order_are_refused():
    adata = annotated(*cell_types())
    with pytest.raises(sd.InputError, match="index of labels"):
        sd.tl.rank_features(adata, adata.obs["label"].sort_values())


def test_four_samples_filters():
    sd.pp.variance_threshold(adata := four_samples())
    assert adata.var_names.tolist() == ["G2", "G3", "G4"]
    sd.pp.drop_correlated(adata)
    assert adata.var_names.tolist() == ["G2", "G4"]
    assert adata.uns["drop_correlated"]["dropped"].to_numpy().tolist() == [["G3", "G2", pytest.approx(1)]]


@pytest.mark.parametrize(
    ("n", "most_for_gram", "threshold"),
    [(100, 4096, 0.9), (100, 10, 0.9), (5000, 4096, 0.9), (5000, 10, 0.9), (5000, 10, 0.8), (5000, 10, 0.6)],
)
def test_drop_correlated_equals_the_greedy_rule_on_every_route(n, most_for_gram, threshold, monkeypatch):
    monkeypatch.setattr(correlated_pairs, "TILE_GENES", 64)
    monkeypatch.setattr(correlated_pairs, "TILE_PARTNERS", 150)
    monkeypatch.setattr(correlated_pairs, "MOST_GENES_FOR_GRAM", most_for_gram)
    rng = np.random.default_rng(0)
    values = cell_types(n, 100)[0][:, rng.integers(100, size=400)]
    values = values * rng.lognormal(0, rng.uniform(0, 0.4, 400), values.shape) * rng.choice([-1, 1], 400)
    values[:, 7] = 3
    adata = annotated(values, np.zeros(n), sparse=True)
    sd.pp.drop_correlated(adata, threshold)
    with np.errstate(invalid="ignore"):
        r, kept, expected = np.corrcoef(values.T), [], {}
    for gene in np.argsort(-values.var(axis=0), kind="stable"):
        if near := [other for other in kept if abs(r[gene, other]) > threshold]:
            expected[f"g{gene}"] = (f"g{near[0]}", pytest.approx(r[gene, near[0]]))
        else:
            kept.append(gene)
    assert len(expected) > 100
    assert {gene: tuple(rest) for gene, *rest in adata.uns["drop_correlated"]["dropped"].to_numpy()} == expected
    assert adata.var_names.tolist() == [f"g{gene}" for gene in sorted(kept)]


def test_the_screen_finds_the_pairs_among_rare_genes(monkeypatch):
    values = np.random.default_rng(0).poisson(0.002, (1000, 3000)).astype(np.float32)
    exact, screened = (annotated(values, np.zeros(1000), sparse=True) for _ in range(2))
    sd.pp.drop_correlated(exact)
    monkeypatch.setattr(correlated_pairs, "MOST_GENES_FOR_GRAM", 10)
    sd.pp.drop_correlated(screened)
    assert [each.uns["drop_correlated"]["screened"] for each in (exact, screened)] == [False, True]
    assert screened.var_names.equals(exact.var_names)
    assert exact.n_vars < 2900


def test_drop_correlated_by_a_column():
    adata = four_samples()
    adata.var["merit"] = pd.Series([0, 1, 2, np.nan], adata.var_names)
    sd.pp.drop_correlated(adata, by="merit")
    assert adata.var_names.tolist() == ["G1", "G3", "G4"]
