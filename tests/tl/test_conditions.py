"""Differential expression and abundance: planted effects, nulls, and what cannot be tested."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, ttest_rel
from support import FORMS, as_form, shared
from support.donors import CHANGED, N_CHANGED, study

import scdimred as sd
from scdimred.differential import pseudobulk

DESIGNS = {"unpaired": (8, 8, 0), "paired": (0, 0, 5), "partly paired": (4, 5, 4), "one pair": (7, 7, 1)}


def expression(adata, **options):
    return sd.tl.differential_expression(adata, "disease", **{"donor": "donor"} | options)


def abundance(adata, **options):
    return sd.tl.differential_abundance(adata, "disease", **{"donor": "donor", "groupby": "cell_type"} | options)


def summary(adata, key="differential_expression"):
    return adata.uns[key]["summary"].set_index("group")


def found(table, column="gene"):
    return set(table[column][table["padj"] <= 0.05])


def planted(table):
    return table[table["gene"].isin(CHANGED)]


def assert_calibrated(pvalues):
    assert 0.025 < np.mean(pvalues < 0.05) < 0.07
    assert np.mean(pvalues < 0.001) < 0.003


@pytest.mark.parametrize("design", DESIGNS)
def test_planted_genes_are_found_in_their_type(design):
    table = expression(study(*DESIGNS[design], log2fc=1.5, types="ab", cells=3), groupby="cell_type")
    assert list(table)[:5] == ["group", "gene", "log2fc", "pvalue", "padj"]
    own, other = (table[table["group"] == name] for name in "ab")
    assert len(found(own) & set(CHANGED)) >= 27
    assert len(found(own) - set(CHANGED)) <= 4
    assert not found(other)
    assert planted(own)["log2fc"].mean() == pytest.approx(1.5, abs=0.12)
    assert own["pvalue"].is_monotonic_increasing
    assert own["padj"].to_numpy() == pytest.approx(false_discovery_control(own["pvalue"]))


@pytest.mark.parametrize("design", [*DESIGNS.values(), (2, 2, 0), (0, 0, 2), (2, 2, 2), (3, 30, 0)])
def test_pvalues_hold_where_nothing_differs(design):
    tables = pd.concat(expression(study(*design, seed=seed)) for seed in range(8))
    assert_calibrated(tables["pvalue"])
    assert 0.8 < (tables["log2fc"] / tables["log2fc_se"]).std() < 1.25


@pytest.mark.parametrize("design", [(150, 150, 0), (0, 0, 150)])
def test_tiny_samples_in_one_condition_are_no_difference(design):
    tables = pd.concat(expression(study(*design, depths=(0.003, 0.1), seed=seed)) for seed in range(4))
    assert_calibrated(tables["pvalue"])
    assert abs(tables["log2fc"].median()) < 0.02


def test_many_tiny_samples_give_the_fold_change_unshrunk():
    table = expression(study(pairs=400, log2fc=1, depths=(0.01, 0.01)))
    assert len(planted(table)) > N_CHANGED / 2
    assert planted(table)["log2fc"].mean() == pytest.approx(1, abs=0.08)


def test_with_many_pairs_the_statistic_is_the_paired_t():
    adata = study(pairs=60, log2fc=0.1, depths=(50, 50))
    logs = np.log(adata.X) - np.log(adata.X[:, N_CHANGED:]).mean(axis=1, keepdims=True)
    statistic = expression(adata).set_index("gene")["statistic"][adata.var_names]
    assert np.abs(statistic - ttest_rel(logs[60:], logs[:60]).statistic).mean() < 0.1


def test_unpaired_donors_add_to_the_pairs():
    adata = study(20, 20, 3, log2fc=1)
    everyone, pairs = expression(adata), expression(adata[adata.obs["donor"].isin(["d0", "d1", "d2"])])
    assert summary(adata).loc["all", ["n_donors", "n_donors_reference", "n_pairs"]].tolist() == [23, 23, 3]
    assert everyone["log2fc_se"].median() < 0.7 * pairs["log2fc_se"].median()


@pytest.mark.parametrize("design", [(4, 4, 0), (60, 60, 0), (0, 0, 8)])
def test_one_outlying_donor_makes_no_finding(design):
    adata = study(*design)
    adata.X[-1, :N_CHANGED] *= 500
    assert not found(expression(adata))


def test_a_gene_that_one_condition_lacks_has_a_finite_change():
    adata = study(4, 4)
    adata.X[:4, 0] = 0
    first = expression(adata).iloc[0]
    assert first["gene"] == "gene0" and 4 < first["log2fc"] < 15 and first["padj"] < 0.01


def test_a_gene_that_takes_over_the_counts_does_not_lower_the_rest():
    adata = study(6, 6)
    adata.X[6:, 0] *= 2000
    table = expression(adata)
    assert found(table) == {"gene0"} and abs(table["log2fc"].median()) < 0.03


@pytest.mark.parametrize("as_category", [False, True])
def test_a_covariate_explains_what_it_causes(as_category):
    adata = study(15, 15)
    old = np.isin(np.arange(30), [0, 1, *range(15, 28)])
    adata.X[old, :N_CHANGED] *= 3
    adata.obs["age"] = np.where(old, "old", "young") if as_category else 1e9 + 40 * old
    assert len(found(expression(adata))) > 10
    assert not found(expression(adata, covariates="age"))


def test_pairs_need_no_covariate_that_is_constant_within_donors():
    adata = study(pairs=4, log2fc=1)
    adata.obs["sex"] = list("ffmm") * 2
    pd.testing.assert_frame_equal(expression(adata, covariates=["sex", "donor"]), expression(adata))


def test_each_condition_is_compared_with_the_reference(caplog):
    adata = study(13, 6, log2fc=3)
    adata.obs["disease"] = pd.Categorical(
        ["healthy"] * 6 + ["cold"] * 6 + ["rare"] + ["flu"] * 6, ["unused", "healthy", "flu", "cold", "rare"]
    )
    table = expression(adata)
    assert set(table["reference"]) == {"healthy"} == {adata.uns["differential_expression"]["params"]["reference"]}
    assert "'rare' in all, as 'rare' has 1 donor" in caplog.text
    flu, cold = (table[table["condition"] == name] for name in ("flu", "cold"))
    assert found(flu) >= set(CHANGED) and not found(cold)
    reverse = expression(adata, reference="flu").query("condition == 'healthy'")
    assert reverse["log2fc"].to_numpy() == pytest.approx(-flu["log2fc"].to_numpy(), abs=0.01)


def test_groups_that_cannot_be_tested_are_skipped_by_name(caplog, tmp_path):
    adata = study(4, 4, types=("whole", "patchy", "lonely", "empty", "mixed up", "sparse"), cells=2)
    kind, number = adata.obs["cell_type"], np.arange(adata.n_obs) // 12
    adata.obs["run"] = np.where(np.isin(number, [0, 1, 2, 4]), "first", "second")
    adata.X[(kind == "empty") | ((kind == "patchy") & (number == 1))] = 0
    adata.X[kind == "sparse", 1:] = 0
    gone = (kind == "patchy") & (number == 7) | (kind == "lonely") & (number > 4)
    adata = adata[~(gone | (kind == "mixed up") & np.isin(number, [3, 4]))].copy()
    assert set(expression(adata, groupby="cell_type", covariates="run")["group"]) == {"whole", "patchy"}
    assert summary(adata).loc["patchy", ["n_donors", "n_donors_reference"]].tolist() == [3, 3]
    reasons = {"lonely": "'flu' has 1 donor", "empty": "no counts", "mixed up": "covariate 'run'", "sparse": "1 gene "}
    for group, reason in reasons.items():
        assert reason in summary(adata).loc[group, "skipped"] and f"in {group}, as" in caplog.text
    sd.write(adata, tmp_path / "tested.zarr")
    assert summary(sd.read(tmp_path / "tested.zarr"))["skipped"].tolist() == summary(adata)["skipped"].tolist()
    with pytest.raises(sd.InputError, match="Nothing can be tested"):
        expression(adata, groupby="cell_type", min_cells=3)


@pytest.mark.parametrize("test", [expression, abundance])
@pytest.mark.parametrize(
    ("design", "options", "message"),
    [
        ((1, 5, 0), {}, "'healthy' has 1 donor"),
        ((0, 0, 1), {}, "has 1 donor"),
        ((4, 0, 0), {}, "two or more conditions"),
        ((3, 3, 0), {"covariates": ["age", "run"]}, "confounded with the covariate 'run'\\."),
        ((0, 0, 4), {"covariates": "run"}, "confounded with the covariate 'run'"),
        ((0, 0, 2), {"covariates": "age"}, "too few for the covariates 'age'"),
        ((3, 3, 0), {"covariates": "agee"}, "Did you mean 'age'"),
        ((3, 3, 0), {"reference": "Healty"}, "Did you mean 'healthy'"),
        ((3, 3, 0), {"donor": None}, "Donors are the replicates"),
        ((3, 3, 0), {"donor": "age"}, "continuous"),
    ],
)
def test_refusals(test, design, options, message):
    adata = study(*design, types="ab")
    adata.obs["run"] = adata.obs["disease"].astype(str) + " run"
    adata.obs["age"] = np.random.default_rng(0).random(adata.n_obs)
    with pytest.raises(sd.InputError, match=message):
        test(adata, **options)
    assert not adata.uns


def test_cells_without_a_value_are_left_out_by_name(caplog):
    adata = study(4, 4)
    adata.obs["age"] = [np.nan, 3, 1, 4, 1, 5, 9, 2]
    pd.testing.assert_frame_equal(expression(adata, covariates="age"), expression(adata[1:], covariates="age"))
    assert "no value in obs['age']" in caplog.text and "donor d0." in caplog.text


def test_values_that_are_not_counts_are_refused():
    adata = study(3, 3, cells=5)
    counts, expected = adata.X, expression(adata)
    adata.X = np.log1p(counts / counts.sum(axis=1, keepdims=True) * 1e4)
    with pytest.raises(sd.InputError, match="counts"):
        expression(adata)
    adata.layers["mine"], adata.layers["logged"] = counts, adata.X
    pd.testing.assert_frame_equal(expression(adata, layer="mine"), expected)
    with pytest.raises(sd.InputError, match="needs counts"):
        expression(adata, layer="logged")


@pytest.mark.parametrize("form", FORMS)
def test_the_same_bits_from_any_form_after_any_transform(form, tmp_path, monkeypatch):
    cells = study(20, 20, 30, log2fc=1, types="abc", cells=2)
    with sd.settings.override(workers=1):
        expected = expression(cells, groupby="cell_type")
    adata = as_form(cells.X, form, tmp_path, obs=cells.obs, var=cells.var)
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    monkeypatch.setattr(pseudobulk, "HELD_SHARE", 0)  # a pass for each type
    with sd.settings.override(workers=3):
        pd.testing.assert_frame_equal(expression(adata, groupby="cell_type"), expected, check_exact=True)


def mixture(n_donors, paired, changes, seed=0):
    """Cells of eight types, of which type "0" is half. In patients, some types are multiplied by `changes`."""
    rng, n = np.random.default_rng(seed), 2 * n_donors
    donors, treated = np.arange(n) % (n_donors if paired else n), np.arange(n) // n_donors
    shares = (
        np.array([50, 20, 10, 8, 5, 4, 2, 1]) * rng.lognormal(0, 0.2, (n, 8))[donors] * rng.lognormal(0, 0.1, (n, 8))
    )
    for kind, factor in changes.items():
        shares[treated == 1, kind] *= factor
    sizes = rng.poisson(shares / shares.sum(axis=1, keepdims=True) * rng.lognormal(6, 0.4, (n, 1)))
    sample, kind = (each.ravel().repeat(sizes.ravel()) for each in np.indices(sizes.shape))
    obs = {"donor": donors[sample], "disease": treated[sample], "cell_type": kind}
    return ad.AnnData(obs=pd.DataFrame(obs, index=np.arange(len(kind)).astype(str)))


@pytest.mark.parametrize("paired", [False, True])
def test_a_type_that_grows_does_not_make_the_others_shrink(paired):
    table = abundance(mixture(30, paired, {0: 4, 3: 0.5})).set_index("group", drop=False)
    assert list(table)[:4] == ["group", "log2fc", "pvalue", "padj"]
    assert found(table, "group") == {"0", "3"} == set(table.index[~table["baseline"]])
    assert table.loc[["0", "3"], "log2fc"].tolist() == pytest.approx([2, -1], abs=0.25)
    assert table.loc["1", "share"] < 0.5 * table.loc["1", "share_reference"]


@pytest.mark.parametrize("paired", [False, True])
def test_abundance_holds_its_level(paired):
    tables = [abundance(mixture(4, paired, {}, seed)) for seed in range(40)]
    assert np.mean([bool(found(table, "group")) for table in tables]) <= 0.1
    assert 0.005 < (pd.concat(tables)["pvalue"] < 0.05).mean() < 0.08


def test_abundance_of_a_type_that_one_condition_lacks(caplog):
    first = abundance(mixture(4, False, {2: 0})).iloc[0]
    assert first["group"] == "2" and -15 < first["log2fc"] < -4 and first["padj"] < 0.01
    assert "almost wholly in one condition: 2." in caplog.text


@pytest.mark.parametrize(("groupby", "message"), [(None, "groupby="), ("cell_type", "all of one group")])
def test_abundance_needs_groups(groupby, message):
    with pytest.raises(sd.InputError, match=message):
        abundance(study(3, 3), groupby=groupby)


def test_markers_say_when_their_pvalues_do_not_hold(caplog):
    adata = study(3, 3, types="ab", cells=3)
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    sd.tl.rank_genes_groups(adata, "cell_type")
    assert "do not hold" not in caplog.text
    sd.tl.rank_genes_groups(adata, "disease")
    for words in ("do not hold", "obs['donor']", "tl.differential_expression", "tl.differential_abundance"):
        assert words in caplog.text


def test_interferon_genes_lead_in_real_monocytes():
    adata = sd.read(shared("studies/kang_ifnb_13k.h5ad"))
    table = sd.tl.differential_expression(adata, "condition", donor="donor", groupby="cell_type")
    genes = table[table["group"] == "CD14 Mono"].set_index("gene").loc[["ISG15", "IFIT1", "IFIT3", "MX1", "CXCL10"]]
    assert (genes["log2fc"] > 4).all() and (genes["padj"] < 1e-3).all()
