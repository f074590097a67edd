"""Opening a run's report in a browser."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@contextmanager
def opened(browser, folder):
    """Yield the report once it is drawn. Fail on any message, error or dialog, and on any request but for the file."""
    page, trouble, requests = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda each: trouble.append(each))
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(address := (folder / "report.html").as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    assert (trouble, requests) == ([], [address])
    page.close()


def rows_of(page, table):
    """Return the text of each cell of each row of a table's body, folded or not."""
    cells = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent.replace(/\\s+/g, ' ').trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(cells)


def charts_in(page, section):
    return page.locator(f"{section} .chart").evaluate_all("(all) => all.map((each) => JSON.parse(each.dataset.chart))")


def search(page, text, words):
    """Colour the picture by a gene or a measure, and wait until its caption has these words."""
    page.fill("#search", text)
    page.press("#search", "Enter")
    page.locator("#caption", has_text=words).wait_for()


def group_means(page):
    """Return the length of each group's bar in the legend, as a share of the longest."""
    styles = page.locator("#legend .mean").evaluate_all("(bars) => bars.map((bar) => bar.style.cssText)")
    bars = zip(page.locator("#legend .label").all_inner_texts(), styles, strict=True)
    return {name: float(style.split(":")[1].strip(" %;")) / 100 for name, style in bars}
