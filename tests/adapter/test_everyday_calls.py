"""What people type on X works when X is lazy, and the manual's table of scanpy's calls is true."""

import re
from importlib.metadata import version
from pathlib import Path

import anndata as ad
import matplotlib
import numpy as np
import pytest
import scanpy as sc
from support import as_form, counts, dense
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.adapter.lazy.array import matrix_in

matplotlib.use("Agg")

PAGE = (Path(__file__).parents[2] / "docs/scanpy.md").read_text()
TABLE = re.findall(r"^\| `(.+?)` \| (Yes|No) \| (Yes|No) \|", PAGE, re.M)


@pytest.fixture
def adata(tmp_path):
    return as_form(counts(), "csr file", tmp_path, obs={"depth": counts().sum(axis=1)})


@pytest.mark.parametrize("form", ["csr file", "dense file"])
@pytest.mark.parametrize("step", ["counts", "log", "scale", "regress", "scanpy", "detected"])
def test_reductions_are_numpys(form, step, tmp_path):
    adata = as_form(counts(), form, tmp_path, obs={"depth": counts().sum(axis=1)})
    if step in ("log", "scale", "regress", "scanpy"):
        (sc if step == "scanpy" else sd).pp.log1p(adata)
    if step == "scale":
        sd.pp.scale(adata, max_value=3)
    if step == "regress":
        sd.pp.regress_out(adata, "depth")
    x = adata[::-2, 5:].X > 0 if step == "detected" else adata[::-2, 5:].X
    values = dense(x).astype(float)
    for name in ("sum", "mean", "max", "min", "any", "all"):
        for axis in (None, 0, 1):
            found, expected = getattr(x, name)(axis), getattr(values, name)(axis)
            assert np.shape(found) == np.shape(expected)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
    for axis in (None, 0, -1):
        np.testing.assert_allclose(np.sum(x, axis, keepdims=True), values.sum(axis, keepdims=True), atol=1e-2)


@pytest.mark.parametrize("comparison", ["X > 0", "X == 0", "X <= 0.5", "2 < X", "X * 2 > 1", "X != X[::-1]"])
@pytest.mark.parametrize("scaled", [False, True])
def test_values_that_pass_a_comparison_are_counted(adata, comparison, scaled):
    if scaled:
        sd.pp.scale(adata)
    found, expected = (eval(comparison, {"X": each}) for each in (adata.X, np.asarray(adata.X)))
    for axis in (None, 0, 1):
        np.testing.assert_array_equal(found.sum(axis), expected.sum(axis), strict=True)


@pytest.mark.parametrize("call", ["X.sum(0)", "X.mean(axis=1)", "X.max()", "(X > 0).sum(1)", "X[:, [3]] > 0"])
def test_a_call_reads_the_file_once(adata, call, monkeypatch):
    source, reads = type(matrix_in(adata.X).source), []
    blocks, on_disk = source.blocks, matrix_in(adata.X).source

    def counted(self, rows, dtype):
        reads.extend(rows if self is on_disk else ())
        return blocks(self, rows, dtype)

    monkeypatch.setattr(source, "blocks", counted)
    assert isinstance(eval(call, {"X": adata.X}), np.ndarray | float) and reads == list(range(300))


def test_sums_can_be_used_changed_and_saved(adata, tmp_path):
    totals = adata.X.sum(axis=1)
    totals *= 0
    adata.obs["total"], adata.var["mean"], adata.uns["most"] = adata.X.sum(1), adata.X.mean(0).A1, adata.X.max()
    adata.obsm["share"] = adata.X[:, :9].sum(1, keepdims=True) / adata.X.sum(1, keepdims=True)
    assert f"{adata.X.max().compute():.0f}" == f"{counts().max():.0f}" and adata.X.sum(0).compute().shape == (200,)
    assert np.median(adata.X.sum(1)) == np.median(counts().sum(axis=1))
    sd.write(adata, tmp_path / "ours.h5ad")
    adata.write_h5ad(tmp_path / "theirs.h5ad")
    for back in map(ad.read_h5ad, (tmp_path / "ours.h5ad", tmp_path / "theirs.h5ad")):
        assert back.obs["total"].tolist() == counts().sum(axis=1).tolist() and back.uns["most"] == counts().max()


@pytest.mark.parametrize(
    "mask",
    [
        'a[:, "90"].X > 0',
        '0 < a[:, ["90"]].X',
        '~(a[:, "90"].X == 0)',
        '(a[:, "90"].X >= 1) & (a[:, "3"].X < 99) | (a[:, "3"].X < 0)',
        'a[:, "90"].X.toarray().flatten() > 0',
        'a[:, "90"].X.todense().A1 > 0',
        'a[:, "90"].X.ravel() > 0',
        'np.ravel(a[:, "90"].X > 0)',
        '(a[:, "90"].X > 0).toarray().ravel()',
        '(a[:, "90"].X > 0).compute()',
        'a[:, "90"].X[:, 0] > 0',
        'a[:, a.var_names == "90"].X.sum(axis=1) > 0',
        'a.raw[:, "90"].X > 0',
        'a[:, "90"].layers["doubled"] > 0',
        "a.X[:, 90] > 0",
        'a.obs_vector("90") > 0',
        'a[:, "90"].to_df()["90"] > 0',
    ],
)
def test_one_gene_makes_a_mask(adata, mask):
    adata.raw, adata.layers["doubled"], expected = adata, adata.X * 2, counts()[counts()[:, 90] > 0]
    mask = eval(mask, {"a": adata, "np": np})
    for cells in (adata[mask], adata[mask, :]):
        assert matrix_in(cells.X) is not None
        np.testing.assert_array_equal(np.asarray(cells.X), expected)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    cells = typed_cells(120)[:, :100]
    annotations = {"obs": cells.obs.assign(depth=cells.X.sum(axis=1).A1), "var": cells.var.copy()}
    adata = as_form(cells.X.toarray(), "csr file", tmp_path_factory.mktemp("table"), **annotations)
    adata.obsm["X_umap"] = counts(120)[:, -2:]
    return {"counts": adata, "logged": sd.pp.log1p(sd.pp.normalize_total(adata, copy=True), copy=True)}


def numbers_after(call, examples):
    """Run a call, and return the numbers that it gave or left in the AnnData."""
    returned = eval(call, {"sc": sc, "genes": ["g1", "g50", "g90"], **examples})
    adata = examples["counts" if "(counts" in call else "logged"]
    markers = adata.uns.get("rank_genes_groups", {}).get("scores", {"a": 0})["a"]
    tables = [frame.select_dtypes(["number", "bool"]) for frame in (adata.obs, adata.var)]
    return [0 if returned is None else returned, adata.X, *tables, markers, abs(adata.obsm.get("X_pca", 0))]


def test_the_table_is_read_whole():
    assert len(TABLE) == len(re.findall(r"^\| `(sc\.(?!write)|logged)", PAGE, re.M)) > 20


@pytest.mark.parametrize(("call", "oldest", "newest"), TABLE)
def test_the_table_of_scanpys_calls_is_true(examples, call, oldest, newest):
    lazy = {name: adata.copy() for name, adata in examples.items()}
    if (oldest if version("scanpy").startswith("1.11") else newest) == "No":
        with pytest.raises(Exception, match=r"chunk|Index dimension|nopython|LazyArray"):
            numbers_after(call, lazy)
    elif call.startswith("sc.pl"):
        numbers_after(call, lazy)
        assert any(axes.has_data() for axes in matplotlib.pyplot.gcf().axes)
        matplotlib.pyplot.close("all")
    else:
        loaded = {name: adata.to_memory(copy=True) for name, adata in examples.items()}
        for found, expected in zip(numbers_after(call, lazy), numbers_after(call, loaded), strict=True):
            # With dask, scanpy may divide a variance by n in place of n − 1.
            np.testing.assert_allclose(dense(found).astype(float), dense(expected).astype(float), rtol=0.02, atol=0.02)
