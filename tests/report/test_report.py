import csv
import html
import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support.pages import charts_in, chromium, opened, search
from support.runs import metrics_in

import scdimred as sd
from scdimred.pipeline.runs.scores import summary
from scdimred.report.tables import write_tables

TYPES = ["</script><script>alert(1)</script>", '"T" cell\'s $5 & $6', "=細胞 Ж"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    types = rng.integers(3, size=600)
    values = rng.poisson(rng.gamma(0.6, 3, (3, 120))[types]).astype("f4")
    obs = pd.DataFrame({"type": np.array(TYPES)[types]}, index=[f"=cell{i}" for i in range(600)])
    var = pd.DataFrame(index=[f"<b>$g{i}$" for i in range(120)])
    ad.AnnData(sp.csr_matrix(values), obs=obs, var=var).write_h5ad(folder / "cells.h5ad")
    steps = [
        "calculate_qc_metrics",
        {"filter_cells": {"min_genes": 60}},
        "normalize_total",
        "log1p",
        {"highly_variable_genes": {"n_top_genes": 80}},
        {"pca": {"n_comps": 10}},
        "neighbors",
        "umap",
        {"leiden": {"resolution": "auto"}},
        {"rank_genes_groups": {"groupby": "leiden", "pts": True}},
        {"compare": {"methods": ["fisher", "random"], "n_features": [2, 5]}},
        {"select_features": {"method": "forward", "n_features": 3}},
        "cross_validate",
    ]
    config = {"input": folder / "cells.h5ad", "output": folder / "out", "labels": "type", "steps": steps}
    return sd.run(config), folder / "out"


def test_tables_hold_the_results_as_text(run):
    adata, folder = run
    clusters = pd.read_csv(folder / "clusters.csv", dtype=str)
    assert clusters["cell"].tolist() == [f"'{name}" for name in adata.obs_names]
    assert clusters["leiden"].tolist() == adata.obs["leiden"].tolist()
    assert pd.read_csv(folder / "selected_genes.csv")["gene"].tolist() == list(adata.uns["select_features"]["genes"])
    markers = pd.read_csv(folder / "markers.csv").query("group == 1")
    assert markers["gene"].tolist() == adata.uns["rank_genes_groups"]["names"]["1"][:100].tolist()
    rand = [sd.metrics.rand_index(adata.obs["type"], adata.obs[f"leiden{level}"]) for level in ("", "_coarse", "_fine")]
    assert pd.read_csv(folder / "scores.csv")["rand_index"].tolist() == pytest.approx(rand)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened_browser:
        yield opened_browser


def test_the_page_works_offline_in_a_browser(run, browser):
    adata, folder = run
    with opened(browser, folder) as page:
        assert f"{adata.n_obs:,}" in page.inner_text(".tiles")
        assert len(page.locator(".questions li").all()) == 5
        assert len(page.locator("h2").all()) == 4  # it has no batch or condition
        assert page.locator(".chart svg").count() == page.locator(".chart").count() == 6
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert set(page.locator(".heatmap tbody th").all_inner_texts()) == set(TYPES)
        assert adata.uns["select_features"]["genes"][0] in page.locator(".gene").all_inner_texts()

        def changes(canvas, action):
            before = page.evaluate(f"{canvas}.toDataURL()")
            action()
            return page.evaluate(f"{canvas}.toDataURL()") != before

        assert changes("flat", page.locator(".choices button", has_text="type").click)
        assert set(page.locator("#legend .label").all_inner_texts()) == set(TYPES)
        assert changes("flat", page.locator("#legend button").first.click)
        assert changes("flat", lambda: search(page, "<b>$g7$", "its own value of <b>$g7$"))
        page.click("#turn")
        assert changes("deep", lambda: page.drag_and_drop("#deep", "#deep", target_position={"x": 30, "y": 30}))
        assert changes("deep", lambda: page.press("#deep", "ArrowLeft"))


def test_a_comparison_names_its_winner_first(run, browser):
    adata, folder = run
    table = adata.uns["compare"]["table"].set_index(["method", "dimensions"])
    with opened(browser, folder) as page:
        for size, tile in zip((2, 5), page.locator("#winners .tile").all_inner_texts(), strict=True):
            best, random = table.loc["fisher", size], table.loc["random", size]
            assert f"fisher\n{best['balanced_accuracy']:.3f} ± {best['balanced_accuracy_std']:.3f}" in tile
            assert f"Random genes: {random['balanced_accuracy']:.3f}" in tile
        assert page.locator("#comparison tbody tr:visible").count() == len(table)


def test_each_score_says_what_was_classified(run, browser, tmp_path):
    steps = ["normalize_total", "log1p", "pca", {"select_features": {"n_features": 1}}]
    steps += [{"cross_validate": {"use_rep": "X_pca", "n_pcs": 9}}]
    config = {"input": run[1].parent / "cells.h5ad", "output": tmp_path / "out", "labels": "type", "steps": steps}
    uns = sd.run(config).uns
    of_panel, of_pcs = f"{uns['select_features']['held_out_score']:.3f}", f"{uns['cross_validate']['mean']:.3f}"
    assert of_panel != of_pcs
    assert summary(metrics_in(tmp_path / "out")).endswith("from X_pca")
    with opened(browser, tmp_path / "out") as page:
        assert of_panel in page.inner_text("#selection") and of_pcs not in page.inner_text("#selection")
        assert re.search(f"From 9 columns of X_pca.*{of_pcs}", page.inner_text(".classification"))
        assert f"{charts_in(page, '#panel')[0]['series'][0]['y'][-1]:.3f}" == of_panel


@pytest.mark.parametrize("labels", ["type", None])
def test_a_panel_shows_its_spares_and_one_score_with_its_interval(run, labels, tmp_path):
    steps = ["normalize_total", "log1p", {"select_features": {"n_features": 3}}]
    steps += [{"cross_validate": {"n_permutations": 2}}] if labels else []
    config = {"input": run[1].parent / "cells.h5ad", "output": tmp_path / "out", "labels": labels, "steps": steps}
    record, page = sd.run(config).uns["select_features"], (tmp_path / "out" / "report.html").read_text()
    table = pd.read_csv(tmp_path / "out" / "selected_genes.csv")
    assert table[["gene", "spare"]].to_numpy().tolist() == record["panel"][["gene", "spare"]].to_numpy().tolist()
    assert f"<td>{html.escape(record['panel']['spare'].iloc[0])}</td>" in page
    assert ("high_in" in table, "Neighbours kept" in page) == (bool(labels), not labels)
    if labels:
        assert page.count("95% interval {:.3f} to {:.3f}".format(*record["held_out_interval"])) == 2
        assert "p = 0.33" in page


def test_the_methods_describe_steps_that_are_not_the_default(run, tmp_path):
    steps = [{"filter_genes": {"min_counts": 5, "max_cells": 599}}, {"scrublet": {"n_prin_comps": 5}}]
    steps += [{"highly_variable_genes": {"flavor": "seurat_v3", "n_top_genes": 50}}, "normalize_total"]
    steps += [{"log1p": {"base": 2}}, {"scale": {"max_value": 7}}, {"pca": {"n_comps": 6}}, {"neighbors": {"n_pcs": 4}}]
    steps += [
        {"leiden": {"resolution": [0.5, 1]}},
        {"kmeans": 4},
        {"rank_genes_groups": "kmeans"},
        "variance_threshold",
    ]
    sd.run({"input": run[1].parent / "cells.h5ad", "output": tmp_path / "out", "seed": 3, "steps": steps})
    text = html.unescape(re.search('id="paragraph">(.*?)</p>', (tmp_path / "out/report.html").read_text())[1])
    for words in (
        "Genes detected in at most 599 cells and with at least 5 counts",
        "Scrublet method, at an expected rate of 5%",
        "The 50 most variable genes were selected (flavor = seurat_v3)",
        "the median total",
        "with base 2",
        "clipped at 7",
        "of 50 genes gave 6 components",
        "the first 4 principal components",
        "resolution 0.5, 1",
        "4 clusters by k-means",
        "by Welch's t-test",
        "The step variance_threshold was run (threshold = 0.0)",
        "seed was 3",
    ):
        assert words in text
    ranks = pd.read_csv(tmp_path / "out/variable_genes.csv")["highly_variable_rank"]
    assert ranks.is_monotonic_increasing


@pytest.mark.parametrize("odd", ['say "a, b"', "two\nlines", "-1+2", "@x", "\tx", "細胞"])
def test_clusters_csv_keeps_any_name_as_text(run, odd, tmp_path):
    adata = run[0].copy()
    adata.obs_names = ["plain", odd, *map(str, range(adata.n_obs - 2))]
    adata.obs["leiden_fine"] = pd.Categorical([None, odd, *["x"] * (adata.n_obs - 2)])
    write_tables(adata, metrics_in(run[1]), tmp_path)
    with (tmp_path / "clusters.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["cell"], row["leiden_fine"]) for row in csv.DictReader(file)]
    safe = "'" * (odd[0] in "-@\t") + odd
    assert rows[:3] == [("plain", ""), (safe, safe), ("0", "x")] and len(rows) == adata.n_obs
