"""The report on paper, on narrow and wide screens, and of more cells than it draws one by one."""

import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support.pages import chromium, opened, search
from support.runs import metrics_in

import scdimred as sd
from scdimred.adapter.values.expression import find_expression
from scdimred.matrix.source import CsrSource
from scdimred.report import picture
from scdimred.report.finished_run import FinishedRun
from scdimred.report.gene_values import read_gene_values

OVERFLOWING = """[...document.querySelectorAll("main *")].filter((node) => {
    const box = node.parentElement.closest(".table");
    const isReachable = box && getComputedStyle(box).overflowX === "auto";
    return !isReachable && node.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5;
}).map((node) => node.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened_browser:
        yield opened_browser


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """100 clusters, 18 labels and 6 samples, all with long names."""
    folder, rng, types = tmp_path_factory.mktemp("crowded"), np.random.default_rng(0), np.arange(1200) % 100
    obs = pd.DataFrame(index=np.arange(1200).astype(str))
    obs["type"] = [f"CD8-positive memory cell {kind % 18}" for kind in types]
    obs["sample"] = [
        f"GSM400{at}_peripheral_blood_10x_3prime_v2_replicate_B_lane_4" for at in rng.integers(6, size=1200)
    ]
    obs["dose"], obs["donor"] = np.where(obs["sample"] < "GSM4003", "none at all, as a control", "high"), obs["sample"]
    values = rng.poisson(rng.gamma(0.5, 12, (100, 60))[types]).astype("f4")
    ad.AnnData(sp.csr_matrix(values), obs=obs).write_h5ad(folder / f"{'a_long_name' * 6}.h5ad")
    names = {at: f"Cluster {at}: activated CD8-positive, alpha-beta cytotoxic T cell, IFN-high" for at in range(100)}
    steps = ["calculate_qc_metrics", "normalize_total", "log1p", {"pca": {"n_comps": 20}}, "harmony_integrate"]
    steps += [{"kmeans": {"n_clusters": 100, "n_init": 1}}, {"name_clusters": {"groupby": "kmeans", "names": names}}]
    steps += [{"rank_genes_groups": "cluster_name"}, {"differential_abundance": {"groupby": "cluster_name"}}]
    steps += [{"differential_expression": {"groupby": "type"}}, {"select_features": {"n_features": 5}}]
    steps += [{"compare": {"methods": ["all", "fisher"], "n_features": [2, 5]}}]
    config = {"input": next(folder.iterdir()), "output": folder / "out", "labels": "type", "batch": "sample"}
    sd.run(config | {"condition": "dose", "donor": "donor", "steps": steps})
    return folder / "out"


@pytest.fixture(scope="module")
def page(crowded, browser):
    with opened(browser, crowded) as shown:
        yield shown


@pytest.mark.parametrize("width", [390, 1280, 1920])
def test_nothing_is_out_of_reach(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.locator("h2").count() == 5
    assert page.locator("#markers tbody tr:visible").count() < 100
    page.click(".table:has(#markers) + .more")
    assert page.locator("#markers tbody tr:visible").count() == page.locator("#legend button").count() == 100
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(OVERFLOWING) == []
    scrolls = "(all) => all.filter((box) => box.scrollWidth > box.clientWidth).length"
    assert width == 390 or page.locator(".table").evaluate_all(scrolls) == 0
    names = page.locator("tbody th .name").evaluate_all("(all) => all.map((name) => name.offsetWidth)")
    assert max(names) < 0.8 * width and page.locator("#flat").bounding_box()["width"] > 330
    page.click(".table:has(#markers) + .more")


def test_every_row_of_every_table_is_printed(page):
    def letters(text):
        return re.sub(r"[\W_\ufffe]", "", text)

    rows = page.locator("tbody tr, #legend button").all_text_contents()
    pdf = pytest.importorskip("pypdfium2").PdfDocument(page.pdf(format="A4"))
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1000})  # A4 within its margins: a browser shrinks a wider page
    assert page.evaluate(OVERFLOWING) == []
    assert page.locator(".swatch").first.evaluate("(each) => getComputedStyle(each).printColorAdjust") == "exact"
    page.emulate_media(media="screen")
    printed = letters("".join(sheet.get_textpage().get_text_range() for sheet in pdf))
    assert len(rows) > 450
    assert [row for row in map(letters, rows) if row not in printed] == []


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Cells in no order, whose values and places do not compress. One group has 683 cells."""
    folder, rng, n = tmp_path_factory.mktemp("large"), np.random.default_rng(0), 24_000
    obs = pd.DataFrame({key: rng.integers(1, 30, n).astype(str) for key in "abc"}, np.arange(n).astype(str))
    obs.iloc[rng.choice(n, 683, replace=False), 0] = "0"
    ad.AnnData(5 * rng.random((n, 300), "f4"), obs, uns={"log1p": {"base": None}}).write_h5ad(folder / "cells.h5ad")
    config = {"input": folder / "cells.h5ad", "output": folder / "out", "labels": "b", "batch": "c"}
    sd.run(config | {"steps": [{"pca": {"n_comps": 3}}, {"rank_genes_groups": "a"}]})
    return folder / "out"


def test_a_large_page_stays_under_5_mb_and_says_what_it_draws(large, browser):
    assert 4.8e6 < (large / "report.html").stat().st_size < 5e6
    with opened(browser, large) as page:
        assert "all 24,000 cells" in page.inner_text("#caption")
        page.wait_for_function("() => document.getElementById('image').naturalWidth === 900")
        page.locator("#legend button", has=page.locator(".label:text-is('0')")).click()
        assert re.search(r"a sample of \d+ of the 683 cells that you picked", page.inner_text("#caption"))
        search(page, page.locator("#markers .gene").first.inner_text(), "a sample of 20,000 of the 24,000 cells")


def test_marker_values_are_read_from_the_drawn_cells_alone(tmp_path, monkeypatch):
    rng, n, n_read, blocks = np.random.default_rng(0), 100_000, [], CsrSource.blocks
    values = sp.random(n, 50, 0.1, "csr", "f4", rng)
    obs = pd.DataFrame({"type": pd.Categorical(rng.choice(list("abc"), n))}, np.arange(n).astype(str))
    ad.AnnData(values, obs, uns={"log1p": {"base": None}}).write_h5ad(tmp_path / "cells.h5ad")
    adata = sd.run(
        {"input": tmp_path / "cells.h5ad", "output": tmp_path / "out", "steps": [{"rank_genes_groups": "type"}]}
    )

    def counted(*arguments):
        for first, block in blocks(*arguments):
            n_read.append(block.n_rows)
            yield first, block

    monkeypatch.setattr(CsrSource, "blocks", counted)
    find_expression(adata, use_raw=False)  # any use of X first looks at a few hundred cells
    n_looked_at = sum(n_read)
    monkeypatch.setattr(picture, "DRAWN_CELLS", 2000)  # the share that is drawn of a million
    run = FinishedRun(adata, metrics_in(tmp_path / "out"))
    found = read_gene_values(run, cells := picture.Picture(run).cells)
    assert len(cells) == 2000 and sum(n_read) <= 2 * n_looked_at + 2000
    expected = pd.DataFrame(values[cells].toarray(), columns=adata.var_names)[found.names]
    np.testing.assert_array_equal(found.by_cell, expected)
    np.testing.assert_allclose(found.means, expected.groupby(obs["type"].to_numpy()[cells]).mean(), rtol=1e-4)
