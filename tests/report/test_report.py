import html
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import scdimred as sd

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


@pytest.fixture
def page():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_page(viewport={"width": 1280, "height": 800})
        browser.close()


def test_the_page_works_offline_in_a_browser(run, page):
    adata, folder = run
    trouble, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda each: trouble.append(each))
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(address := (folder / "report.html").as_uri())

    assert f"{adata.n_obs:,}" in page.inner_text(".tiles")
    assert len(page.locator("h2").all()) == 11
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert set(page.locator(".heatmap tbody th").all_inner_texts()) == set(TYPES)
    assert adata.uns["select_features"]["genes"][0] in page.locator(".gene").all_inner_texts()

    def changes(canvas, action):
        before = page.evaluate(f"{canvas}.toDataURL()")
        action()
        return page.evaluate(f"{canvas}.toDataURL()") != before

    assert changes("flat", page.locator(".choices button", has_text="type").click)
    assert set(page.locator("#legend span").all_inner_texts()) == set(TYPES)
    assert changes("flat", page.locator("#legend button").first.click)
    assert changes("deep", lambda: page.drag_and_drop("#deep", "#deep", target_position={"x": 30, "y": 30}))
    assert changes("deep", lambda: page.press("#deep", "ArrowLeft"))
    assert (trouble, requests) == ([], [address])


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
