"""Marker tests, against scanpy, scipy and closed forms."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from scipy.special import stdtr
from scipy.stats import mannwhitneyu
from sklearn.linear_model import LogisticRegression
from support import FORMS, as_form, counts, logged
from support.runs import typed_cells

import scdimred as sd
from scdimred.markers.student import student_pvalues

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy", "ignore::RuntimeWarning:scanpy")


def labels(n, k=4):
    return pd.DataFrame(
        {"g": pd.Categorical(np.random.default_rng(1).integers(k, size=n).astype(str))}, index=map(str, range(n))
    )


def planted(n=300):
    values, obs = counts(n), labels(n)
    values[obs["g"] == "1", 100:120] *= 3
    values[:, 0] = 0
    return values, obs


def by_gene(adata, field, key="rank_genes_groups"):
    found = adata.uns[key]
    columns = {g: pd.Series(found[field][g], found["names"][g]) for g in found["names"].dtype.names}
    return pd.DataFrame(columns).loc[adata.var_names]


def one_gene(values, column, **options):
    adata = ad.AnnData(np.array(values, "f4")[:, None])
    adata.obs["g"] = pd.Categorical(column)
    sd.tl.rank_genes_groups(adata, "g", **options)
    return adata.uns["rank_genes_groups"]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "wilcoxon", "tie_correct": True},
        {"method": "wilcoxon", "tie_correct": False, "groups": ["1", "3"], "rankby_abs": True},
        {"method": "wilcoxon", "tie_correct": True, "reference": "2", "groups": ["1", "0"]},
        {"method": "t-test", "corr_method": "bonferroni"},
        {"method": "t-test", "reference": "1"},
        {"method": "t-test_overestim_var", "groups": ["1"]},
    ],
)
@pytest.mark.parametrize("transform", [logged, np.log1p])
def test_markers_equal_scanpy(options, transform):
    values, obs = planted()
    ours = ad.AnnData(sp.csr_matrix(transform(values.astype("f8"))), obs=obs)
    theirs = ours.copy()
    sd.tl.rank_genes_groups(ours, "g", **options)
    sc.tl.rank_genes_groups(theirs, "g", pts=True, **options)
    for field in ("scores", "pvals", "pvals_adj", "logfoldchanges"):
        pd.testing.assert_frame_equal(
            by_gene(ours, field), by_gene(theirs, field), rtol=1e-5, atol=1e-6, check_like=True
        )
    a, b = ours.uns["rank_genes_groups"], theirs.uns["rank_genes_groups"]
    group = a["names"].dtype.names[0]
    assert list(a["names"][group][:10]) == list(b["names"][group][:10])
    for key in {"pts", "pts_rest"} & set(b):
        np.testing.assert_allclose(a[key], b[key][a[key].columns])
    assert len(sc.get.rank_genes_groups_df(ours, group)) == 200


@pytest.mark.parametrize("form", FORMS)
def test_scaling_changes_no_marker(form, tmp_path):
    values, obs = planted()
    adata = as_form(values, form, tmp_path, obs=obs)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata, base=2)
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", key_added="plain")
    sd.pp.scale(adata)
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon")
    for field in ("scores", "logfoldchanges"):
        np.testing.assert_allclose(by_gene(adata, field), by_gene(adata, field, "plain"), atol=3e-3)
    own, rest = (np.expm1(logged(values)[side].mean(axis=0)) + 1e-9 for side in (obs["g"] == "1", obs["g"] != "1"))
    np.testing.assert_allclose(by_gene(adata, "logfoldchanges")["1"], np.log2(own / rest), atol=1e-4)


def test_clipping_in_memory_needs_raw():
    values, obs = planted()
    adata = ad.AnnData(logged(values), obs=obs)
    plain = sd.tl.rank_genes_groups(adata, "g", copy=True)
    adata.raw = adata.copy()
    sd.pp.scale(adata, max_value=2)
    with pytest.raises(sd.InputError, match=r"adata\.raw = adata"):
        sd.tl.rank_genes_groups(adata, "g", use_raw=False)
    sd.tl.rank_genes_groups(adata, "g")
    pd.testing.assert_frame_equal(by_gene(adata, "scores"), by_gene(plain, "scores"))


@pytest.mark.parametrize("reference", ["rest", "2"])
@pytest.mark.parametrize(("exact", "dtype"), [(True, "f4"), (True, "f8"), (False, "f8")])
def test_ranks_of_signed_values_keep_their_stated_bound(exact, dtype, reference):
    rng, obs = np.random.default_rng(0), labels(5000)
    values = (rng.normal(size=(5000, 12)) + (obs["g"] == "1").to_numpy()[:, None]) * (rng.random((5000, 12)) < 0.7)
    adata = ad.AnnData(sp.csr_matrix(values, dtype=dtype), obs=obs, uns={"scdimred": {"values": {"X": "continuous"}}})
    adata.X.data[::50] = 0  # stored zeros
    values = adata.X.toarray().astype("f8")
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", reference=reference, exact=exact, tie_correct=False)
    x, y = values[obs["g"] == "1"], values[obs["g"] != "1" if reference == "rest" else obs["g"] == "2"]
    pairs = len(x) * len(y)
    auc = 0.5 + by_gene(adata, "scores")["1"].to_numpy("f8") * np.sqrt((len(x) + len(y) + 1) / (12 * pairs))
    bound = adata.uns["rank_genes_groups"]["auc_error_bound"]
    assert bound == 0 if exact else 0 < bound < 0.03
    assert np.abs(auc - mannwhitneyu(x, y).statistic / pairs).max() <= min(bound, 1e-3) + 1e-7


def test_binned_ranks_of_few_distinct_values_are_exact():
    values, obs = planted()
    adata = ad.AnnData(obs=obs, layers={"counts": np.minimum(values, 100)})
    for exact in (True, False):
        sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", exact=exact, key_added=str(exact), layer="counts")
    np.testing.assert_allclose(by_gene(adata, "scores", "False"), by_gene(adata, "scores", "True"), atol=1e-5)


@pytest.mark.parametrize("options", [{"exact": True}, {"exact": False}, {"method": "t-test"}])
def test_workers_and_bands_of_genes_change_no_bit(options):
    rng = np.random.default_rng(0)
    adata = ad.AnnData(sp.random(9000, 4000, 0.06, "csr", "f4", rng), obs=labels(9000, 100))
    for key, settings in {"a": {"workers": 1}, "b": {"workers": 2, "memory": "380MB"}}.items():
        with sd.settings.override(**settings):
            sd.tl.rank_genes_groups(adata, "g", key_added=key, n_genes=20, **{"method": "wilcoxon"} | options)
    for field in ("names", "scores", "pvals"):
        np.testing.assert_array_equal(adata.uns["a"][field], adata.uns["b"][field])


def use_small_tiles(monkeypatch, entries):
    small = {"MOST_TILE_ENTRIES": entries, "STRIPE_GENES": 20, "FEWEST_STRIPE_ENTRIES": 3, "MOST_RECENT_ROWS": 100}
    for name, value in small.items():
        monkeypatch.setattr(f"scdimred.stats.binned_ranks.{name}", value)
    monkeypatch.setattr("scdimred.matrix.source.BLOCK_ENTRIES", 8000)


@pytest.mark.parametrize("entries", [5000, 30_000])
def test_tiles_and_unsorted_rows_change_no_bit(entries, monkeypatch):
    values = sp.random(3000, 150, 0.3, "csr", "f4", np.random.default_rng(0))
    adata = ad.AnnData(values.copy(), obs=labels(3000))
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", exact=False, key_added="plain")
    for row in (5, 1000, 1001):
        own = slice(*values.indptr[row : row + 2])
        values.indices[own], values.data[own] = values.indices[own][::-1].copy(), values.data[own][::-1].copy()
    values.has_sorted_indices = False
    adata.X = values
    use_small_tiles(monkeypatch, entries)
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", exact=False)
    for field in ("names", "scores", "logfoldchanges", "pts"):
        np.testing.assert_array_equal(adata.uns["rank_genes_groups"][field], adata.uns["plain"][field])


def test_a_bin_holds_more_cells_of_one_partition_than_16_bits_count(monkeypatch):
    monkeypatch.setattr("scdimred.matrix.source.Source.partition_bounds", lambda self: np.array([0, self.shape[0]]))
    values, obs = np.random.default_rng(0).choice(3, (80_000, 2), p=[0.05, 0.9, 0.05]).astype("f4"), labels(80_000)
    adata = ad.AnnData(obs=obs, layers={"counts": sp.csr_matrix(values)})
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", layer="counts")
    x, y = values[obs["g"] == "2"].astype("f8"), values[obs["g"] != "2"].astype("f8")
    np.testing.assert_allclose(by_gene(adata, "pvals")["2"], mannwhitneyu(x, y, use_continuity=False).pvalue, rtol=1e-9)


@pytest.mark.parametrize("n_groups", [3, 60])
def test_binned_ranks_over_many_tiles_and_stripes_equal_scipy(n_groups, monkeypatch):
    use_small_tiles(monkeypatch, 30_000)
    rng, obs = np.random.default_rng(0), labels(5000, n_groups)
    values = rng.poisson(rng.gamma(0.5, 1, 150) * rng.gamma(2, 0.5, (5000, 1))).clip(max=8).astype("f4")
    adata = ad.AnnData(obs=obs, layers={"counts": sp.csr_matrix(values)})
    sd.tl.rank_genes_groups(adata, "g", method="wilcoxon", exact=False, layer="counts")
    x, y = values[obs["g"] == "2"].astype("f8"), values[obs["g"] != "2"].astype("f8")
    varies, expected = values.any(axis=0), mannwhitneyu(x, y, use_continuity=False, method="asymptotic").pvalue
    np.testing.assert_allclose(by_gene(adata, "pvals")["2"][varies], expected[varies], rtol=1e-9)
    np.testing.assert_allclose(adata.uns["rank_genes_groups"]["pts"]["2"], (x > 0).mean(axis=0))
    changes = np.log2((x.mean(axis=0) + 1e-9) / (y.mean(axis=0) + 1e-9))
    np.testing.assert_allclose(by_gene(adata, "logfoldchanges")["2"], changes, atol=1e-5)


@pytest.mark.parametrize("options", [{"exact": True}, {"exact": False}, {"method": "t-test"}])
def test_tables_larger_than_the_budget_give_the_same_top_genes(options):
    adata = ad.AnnData(sp.random(300, 40_000, 0.02, "csr", "f4", np.random.default_rng(0)), obs=labels(300, 40))
    options = {"method": "wilcoxon"} | options
    sd.tl.rank_genes_groups(adata, "g", key_added="roomy", n_genes=5, **options)
    roomy = adata.uns.pop("roomy")
    with sd.settings.override(memory="370MB"):
        with pytest.raises(sd.InputError, match="n_genes"):
            sd.tl.rank_genes_groups(adata, "g", **options)
        sd.tl.rank_genes_groups(adata, "g", n_genes=5, **options)
    tight = adata.uns["rank_genes_groups"]
    for field in ("names", "scores", "pvals", "pvals_adj", "logfoldchanges"):
        np.testing.assert_array_equal(tight[field], roomy[field])
    assert set(tight["pts"].index) == {gene for row in tight["names"] for gene in row}
    for field in ("pts", "pts_rest"):
        pd.testing.assert_frame_equal(tight[field], roomy[field].loc[tight["pts"].index], check_exact=True)


def test_p_values_of_t_equal_scipys_far_into_the_tail():
    rng = np.random.default_rng(0)
    freedom = np.exp(rng.uniform(0, 18, 50_000))
    scores = rng.choice([-1, 1], 50_000) * np.append([0, np.inf], np.exp(rng.uniform(-12, 4, 49_998)))
    expected = 2 * stdtr(freedom, -np.abs(scores))
    np.testing.assert_allclose(student_pvalues(scores, freedom), expected, rtol=2e-12, atol=1e-300)


@pytest.mark.parametrize("exact", [True, False])
def test_ties_are_corrected_by_default(exact):
    found = one_gene([1] * 10 + [0] * 190, ["a"] * 100 + ["b"] * 100, method="wilcoxon", exact=exact)
    assert (found["scores"]["a"][0], found["pvals"]["a"][0]) == pytest.approx((3.23631, 0.00121087), rel=1e-5)


def test_cells_without_a_label_are_not_the_rest():
    found = one_gene([1, 2, 3, 1, 2, 3, 9, 9], [*"aaabbb", None, None])
    assert (found["scores"]["a"][0], found["n_left_out"]) == (0, 2)


def test_fold_change_of_counts_is_a_ratio_of_means():
    assert one_gene([1, 2, 3, 0, 0, 1], list("aaabbb"))["logfoldchanges"]["a"][0] == pytest.approx(np.log2(6))


@pytest.mark.parametrize("method", ["t-test", "wilcoxon"])
def test_small_groups_are_named_and_stop_nothing(method):
    found = one_gene([1, 2, 3, 0, 0, 1, 5], list("aaabbbc"), method=method)
    assert (found["names"].dtype.names, list(found["skipped"])) == (("a", "b"), ["c"])
    assert list(one_gene([1, 2, 3], list("aaa"), method=method)["skipped"]) == ["a"]
    assert one_gene([0.7] * 7, list("aaabbbb"), method=method)["pvals"]["a"][0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "anova"}, "not supported"), ({"reference": "z"}, "no group 'z'"), ({"groups": "a"}, "a list")],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sd.InputError, match=message):
        one_gene([1, 2, 3, 4], list("aabb"), **options)


@pytest.mark.parametrize("form", FORMS)
def test_logreg_finds_scikit_learns_weights(form, tmp_path):
    cells = typed_cells()
    values = logged(cells.X.toarray()).astype("f4")
    sd.tl.rank_genes_groups(adata := as_form(values, form, tmp_path, obs=cells.obs), "cell_type", method="logreg")
    model = LogisticRegression(tol=1e-9, max_iter=10_000).fit(values.astype(float), cells.obs["cell_type"])
    for group, weights in zip(model.classes_, model.coef_, strict=True):
        found = sc.get.rank_genes_groups_df(adata, group)
        np.testing.assert_allclose(found["scores"], weights[found["names"].astype(int)], atol=0.02 * weights.max())
