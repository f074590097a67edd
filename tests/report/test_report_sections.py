"""The report of a study with raw droplets, samples, conditions and Ensembl ids, as a browser shows it."""

import json
import re
import subprocess
import sys
from inspect import signature

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import dense
from support.droplets import GENES, TYPES, cells, dying, empties, with_share
from support.pages import charts_in, chromium, group_means, opened, rows_of, search
from support.runs import metrics_in

import scdimred as sd

IDS = dict(zip(GENES, (f"ENSG9{number:010}" for number in range(len(GENES))), strict=True))
SYMBOLS = {name: symbol for symbol, name in IDS.items()}


def sample(number):
    """Samples 0 to 2 are controls, and 3 to 5 the same donors treated. Sample 0 is raw, and sample 2 is shallow."""
    profiles = TYPES * np.where((np.arange(len(GENES)) // 20 == 20) & (number >= 3), 8, 1)
    profiles = (profiles / profiles.sum(axis=1, keepdims=True))[[0, 1, 2] if number < 3 else [0, 0, 0, 0, 1, 2]]
    parts = [cells(120, 900 if number == 2 else 3000, profiles=profiles, seed=number)]
    parts += [empties(600, 60, near_empty=600), dying(20)] if number == 0 else []
    adata = ad.concat(parts)
    adata.obs = adata.obs.assign(sample=f"s{number}", donor=f"d{number % 3}", dose="drug" if number >= 3 else "ctrl")
    return adata


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, failed = tmp_path_factory.mktemp("study"), cells(12, 40, seed=9)
    failed.obs = failed.obs.assign(sample="<failed>", donor="d0", dose="ctrl")
    adata = ad.concat([*map(sample, range(6)), failed])
    adata.var = pd.DataFrame({"feature_name": GENES}, list(IDS.values()))
    adata.write_h5ad(folder / "study.h5ad")
    config = {"input": folder / "study.h5ad", "output": folder / "out", "batch": "sample", "doublets": True}
    config |= {"condition": "dose", "donor": "donor", "steps": [{"defaults": {"doublets": {"expected_rate": 0.03}}}]}
    return sd.run(config), folder / "out", adata


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened_browser:
        yield opened_browser


@pytest.fixture(scope="module")
def page(study, browser):
    with opened(browser, study[1]) as shown:
        yield shown


def number(text):
    return float(text.replace(",", "").rstrip("%"))


def test_bad_samples_come_first(page):
    findings = page.locator(".findings li").all_inner_texts()
    assert "<failed> (0 of 12 kept)" in findings[0] and "s0 (many damaged cells); s2 (few counts)" in findings[1]
    assert "need your attention" in page.inner_text(".questions .warned")
    assert page.locator("#samples .flagged th").all_inner_texts() == ["<failed>", "s0", "s2"]
    assert page.locator(".checks .done").count() == 6


def test_quality_by_sample_and_by_cluster(study, page):
    obs = study[0].obs
    for table, key, first in (("#samples", "sample", 5), ("#cluster-quality", "leiden", 2)):
        shown = {row[0]: list(map(number, row[first : first + 3])) for row in rows_of(page, table) if row[first]}
        medians = obs.groupby(key, observed=True)[["n_genes_by_counts", "total_counts", "pct_counts_mt"]].median()
        assert set(shown) == set(medians.index)
        for name, values in shown.items():
            assert values == pytest.approx(medians.loc[name].tolist(), abs=0.51)


def test_filters_add_up_and_histograms_hold_the_dropped_cells(study, page):
    result, folder, original = study
    left = original.n_obs
    for name, _, dropped, after in (rows := rows_of(page, "#filters"))[:-1]:
        left -= number(dropped)
        assert name.startswith("Cells") and left == number(after)
    assert left == result.n_obs
    thresholds = pd.read_csv(folder / "doublets.csv")["threshold"]
    assert f"{thresholds.min():.3g} to {thresholds.max():.3g}, by sample" in rows[-2][1]

    genes, counts, mitochondrial, _, ranks = charts_in(page, "#trust")
    gone = original[~original.obs_names.isin(result.obs_names) & (original.obs["kind"] != "empty")]
    totals, (kept, dropped) = np.ravel(gone.X.sum(axis=1)), counts["series"]
    np.testing.assert_allclose(dropped["y"], np.histogram(totals, dropped["x"])[0], atol=1)
    assert (sum(kept["y"]), sum(dropped["y"])) == (result.n_obs, gone.n_obs)
    assert genes["rules"][0]["x"] == result.uns["filters"].query("column == 'n_genes'")["min"].item()
    assert mitochondrial["rules"][0]["x"] == 15
    assert ranks["title"] == "s0" and ranks["series"][1]["name"] == "140 cells"


def test_every_level_of_the_tree_is_that_of_cut_clusters(study, page):
    adata = study[0].copy()
    n_leaves = len(adata.uns["leiden"]["leaf_cells"])
    assert n_leaves > adata.obs["leiden"].nunique() > 1
    for count in range(int(page.get_attribute("#level input", "min")), n_leaves + 1):
        page.fill("#level input", str(count))
        sd.tl.cut_clusters(adata, count, key_added="cut")
        names, sizes = (page.locator(f"#legend .{part}").all_inner_texts() for part in ("label", "cells"))
        assert dict(zip(names, map(number, sizes), strict=True)) == adata.obs["cut"].value_counts().to_dict()
    page.click("#level button:has-text('default')")
    page.locator("#legend button", has=page.locator(".label:text-is('1')")).click()
    assert f"In colour: all {(adata.obs['leiden'] == '1').sum()} cells" in page.inner_text("#caption")
    page.locator("#branches button").first.click()
    assert page.locator("#legend [aria-pressed=true]").count() == 2
    page.click("#colorings button:has-text('leiden')")


def test_the_search_colours_by_marker_by_mean_and_by_measure(study, page):
    adata, names = study[0], pd.DataFrame(study[0].uns["rank_genes_groups"]["names"])
    ranked = pd.unique(names.to_numpy().ravel())
    for gene, typed, words in (
        (ranked[0], SYMBOLS[ranked[0]].upper(), "its own value"),
        (ranked[299], ranked[299], f"its own value of {SYMBOLS[ranked[299]]},"),
        (ranked[300], SYMBOLS[ranked[300]], "the mean of its leiden group"),
    ):
        search(page, typed, words)
        means = pd.Series(dense(adata[:, gene].X).ravel(), adata.obs_names).groupby(adata.obs["leiden"], observed=True)
        assert group_means(page) == pytest.approx((means.mean() / means.mean().max()).to_dict(), abs=0.04)
    search(page, "total counts", "logarithmic")
    ends = page.locator("#scale span").all_inner_texts()
    assert list(map(number, ends)) == pytest.approx(adata.obs["total_counts"].quantile([0.005, 0.995]).tolist(), 0.01)
    search(page, "<i>none", "no gene or measure named “<i>none”")
    page.locator("#markers .gene").first.click()
    page.locator("#caption", has_text=f"its own value of {SYMBOLS[names['0'][0]]}").wait_for()


def test_integration_is_shown_before_and_after_with_each_clusters_make_up(study, page):
    adata, mixing = study[0], metrics_in(study[1])["batch_mixing"]
    assert page.locator("#integration h4").all_inner_texts() == [
        f"Before correction mixing {mixing['X_pca']:.2f}",
        f"After correction mixing {mixing['X_pca_harmony']:.2f}",
    ]
    pictures = "(all) => all.map((canvas) => canvas.toDataURL())"
    by_sample = page.locator("#integration canvas").evaluate_all(pictures)
    page.click("#integration button:has-text('dose')")
    assert len({*by_sample, *page.locator("#integration canvas").evaluate_all(pictures)}) == 4
    shares = pd.crosstab(adata.obs["leiden"], adata.obs["dose"], normalize="index")
    expected = {name: f"{row.idxmax()} {row.max():.0%}" for name, row in shares.iterrows()}
    assert {row[0]: row[4] for row in rows_of(page, "#make-up")[1:]} == expected
    colorings = json.loads(page.text_content("#picture-data"))["colorings"]
    assert [each["key"] for each in colorings if any(group["place"] for group in each["groups"])] == ["leiden"]


def test_the_tests_are_shown_by_donor(study, page):
    adata, folder, _ = study
    tests = pd.read_csv(folder / "differential_expression.csv", dtype={"group": str}).query("padj <= 0.05")
    for group, _, donors, found, genes in rows_of(page, "#expression"):
        own = tests[tests["group"] == group]
        assert (donors, found.split()[0]) == ("3 against 3 (3 paired)", str(len(own)))
        assert genes.split()[::2] == own["symbol"][:8].tolist()
    shares = pd.crosstab([adata.obs["dose"], adata.obs["donor"]], adata.obs["leiden"], normalize="index")
    charts = charts_in(page, "#conditions")
    assert len(charts) == shares.shape[1]
    for chart in charts:
        for dose, dots in zip(chart["x"]["categories"], chart["series"][1:], strict=True):
            assert dots["y"] == pytest.approx(shares.loc[dose, chart["title"].split()[1]].tolist(), abs=1e-3)


def test_methods_and_provenance_have_the_parameters_that_were_used(study, page):
    adata, folder, _ = study
    provenance = metrics_in(folder)["provenance"]
    used = {step["name"]: step.get("parameters") for step in provenance["steps"] if not step.get("skipped")}
    assert provenance["config"]["seed"] == 0
    assert set(used["umap"]) == set(signature(sd.tl.umap).parameters) - {"adata", "copy"}
    assert (used["umap"]["min_dist"], used["differential_expression"]["reference"]) == (0.5, "ctrl")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("[data-copy=paragraph]")
    text = page.evaluate("navigator.clipboard.readText()")
    for words in (
        f"at least {used['filter_cells']['min_genes']} detected genes",
        "expected rate of 3%",
        f"The {adata.var['highly_variable'].sum()} most variable genes were selected within each sample",
        f"(theta = {adata.uns['harmony']['params']['theta'][0]:g})",
        "the first 30 corrected components",
        f"gave {adata.obs['leiden'].nunique()} clusters",
        "(reference: ctrl)",
    ):
        assert words in text
    assert "None" not in text and "The step" not in text


def test_the_page_and_the_tables_show_symbols(study, page):
    assert "ENSG" not in page.locator("main").evaluate("(main) => main.innerText")
    for name in ("markers", "variable_genes", "ambient", "differential_expression"):
        table = pd.read_csv(study[1] / f"{name}.csv")
        assert table["symbol"].tolist() == table["gene"].map(SYMBOLS).tolist()


def test_variable_genes_are_ranked_and_describe_the_cells_kept(study):
    table = pd.read_csv(study[1] / "variable_genes.csv")
    assert table["rank"].tolist() == list(range(1, study[0].var["highly_variable"].sum() + 1))
    assert pd.MultiIndex.from_frame(table[["highly_variable_nbatches", "dispersions_norm"]]).is_monotonic_decreasing
    assert not [column for column in table if re.search("counts|n_cells", column)]


def test_clusters_csv_has_each_cells_sample_quality_and_place(study):
    adata, table = study[0], pd.read_csv(study[1] / "clusters.csv", index_col="cell", dtype={"leiden": str})
    assert table.index.tolist() == adata.obs_names.tolist()
    for column in ("leiden", "sample", "dose", "donor", "predicted_doublet", "n_genes_by_counts", "total_counts"):
        assert table[column].tolist() == adata.obs[column].tolist()
    expected = np.c_[adata.obs[["pct_counts_mt", "doublet_score"]], adata.obsm["X_umap"]]
    np.testing.assert_allclose(table[["pct_counts_mt", "doublet_score", "UMAP1", "UMAP2"]], expected, atol=5.1e-4)


def test_the_saved_result_gives_the_same_page_without_matplotlib(study, tmp_path):
    code = "import json, pathlib, sys, scdimred as sd; from scdimred.report.page import write_report as write; "
    code += "write(sd.read(sys.argv[1]), json.load(open(sys.argv[2])), pathlib.Path(sys.argv[3])); "
    code += "assert 'matplotlib' not in sys.modules"
    paths = study[1] / "result.zarr", study[1] / "metrics.json", tmp_path
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    assert (tmp_path / "report.html").read_text() == (study[1] / "report.html").read_text()


def test_doubtful_clusters_and_a_failed_correction_are_named(browser, tmp_path):
    kinds = [cells(300), dying(40), cells(40, 6000, "doublet", TYPES[:2].mean(axis=0)), cells(40, 90, "debris")]
    adata = ad.concat([*kinds, cells(40, 3000, "heart", with_share(0.4))])
    adata.obs["sample"] = np.where(adata.obs["kind"] == "cell", "a", "b")
    adata.obs["all"] = "all"
    adata.write_h5ad(tmp_path / "in.h5ad")
    steps = ["calculate_qc_metrics", {"doublets": {"batch_key": "all", "expected_rate": 0.1}}, "normalize_total"]
    steps += ["log1p", {"pca": {"n_comps": 10}}, {"harmony_integrate": {"key": "sample", "theta": 0}}]
    sd.run(
        {"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "steps": [*steps, {"rank_genes_groups": "kind"}]}
    )
    with opened(browser, tmp_path / "out") as page:
        flags = {row[0]: row[-1] for row in rows_of(page, "#cluster-quality")}
        assert flags == {"cell": "", "dying": "damaged?", "doublet": "doublets?", "debris": "few genes", "heart": ""}
        assert "still lie apart after Harmony" in page.inner_text(".findings")
        assert "The batches still lie apart" in page.inner_text(".questions")
        assert "Damaged cells" in page.locator(".checks .unchecked b").all_inner_texts()


def test_each_rule_of_a_filter_is_given_with_its_own_cells(browser, tmp_path):
    adata = ad.concat([cells(200, 2000, "a"), cells(200, 4000, "b"), cells(50, 4000, "junk")])
    adata.write_h5ad(tmp_path / "in.h5ad")
    rules = {"kind": {"not": ["junk"]}, "total_counts": {"max_mads": 2}}
    steps = ["calculate_qc_metrics", {"subset": {"obs": rules, "by": "kind"}}]
    n_kept = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "steps": steps}).n_obs
    by_kind = pd.Series(np.ravel(adata.X.sum(axis=1)), adata.obs["kind"]).groupby(level=0, observed=True)
    limits = by_kind.agg(lambda totals: totals.median() + 2 * (totals - totals.median()).abs().median())
    words = f"at most 2 MADs above the median, that is at most {limits.min():,.6g} to {limits.max():,.6g}, by sample"
    with opened(browser, tmp_path / "out") as page:
        assert rows_of(page, "#filters") == [
            ["Cells: kind", "all but junk", "50", "400"],
            ["Cells: total counts", words, str(400 - n_kept), str(n_kept)],
        ]
        assert page.locator(".checks .unchecked").count() == 6
