"""We change nothing for other people's objects, and ours work in anndata, dask and scanpy."""

import copy
import os
import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Protocol, runtime_checkable

import anndata as ad
import dask.array as da
import matplotlib
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from support import as_form, counts, dense, logged

import scdimred as sd
from scdimred.adapter.lazy import hooks
from scdimred.adapter.lazy.array import matrix_in

matplotlib.use("Agg")

INTEGERS = [7, -1, np.s_[:, 150], np.s_[[3, 1], -1], np.s_[4, 190]]
USE = """
import sys, anndata as ad, numpy as np, pandas as pd, scipy.sparse as sp
def use(n=50):
    import scdimred as sd
    values = np.random.default_rng(0).poisson(2, (n, 4)).astype("f4")
    ad.AnnData(sp.csr_matrix(values)).write_h5ad("in.h5ad")
    with sd.settings.override(memory="350MB"):
        adata = sd.read("in.h5ad")[::2].copy()
    sd.pp.filter_cells(adata, min_counts=5)
    sd.pp.log1p(adata)
    kept = np.flatnonzero(values[::2].sum(axis=1) >= 5) * 2
    adata.write_h5ad("out.h5ad"), adata[1:].write_zarr("out.zarr"), sd.write(adata, "ours.zarr")
    for back in (ad.read_h5ad("out.h5ad"), ad.read_zarr("out.zarr"), ad.read_zarr("ours.zarr")):
        rows = kept[-back.n_obs:]
        assert list(back.obs_names) == list(map(str, rows)) and len(rows) >= len(kept) - 1
        np.testing.assert_allclose(back.to_df(), np.log1p(values[rows]), rtol=1e-6)
    try:
        adata.write_h5ad("in.h5ad")
    except sd.InputError:
        return adata, np.log1p(values[kept])
    raise AssertionError("the input was written")
"""

UNTOUCHED = """
import dask.array as da
from anndata._core import aligned_df, file_backing, index, views
from anndata._io.specs import _REGISTRY

def state():
    found = {(each, key): value for each in (da.Array, ad.AnnData, ad.Raw, pd.DataFrame, pd.Index, pd.Series)
             for key, value in vars(each).items() if key not in ("__slotnames__", "__annotations__")}
    for module in (aligned_df, file_backing, index, views):
        for function in vars(module).values():
            if callable(function) and hasattr(function, "registry"):
                found |= {(function, key): value for key, value in function.registry.items()}
    return found | _REGISTRY.write | {("spec", key): value for key, value in _REGISTRY.write_specs.items()}

ad.AnnData(np.ones((2, 2))).write_zarr("first.zarr")
before = state()
use(100_100)
after = state()
assert not [key for key in before if after[key] is not before[key]]
assert not (new := [key for key in after if key not in before and "scdimred" not in repr(key)]), new
theirs = da.from_array(sp.csr_matrix(np.ones((2, 2))))
assert type(ad.AnnData(theirs)[:1].copy().X) is da.Array and np.asarray(theirs).dtype == object
"""

FALLBACK = """
from scdimred.adapter.lazy import hooks
from scdimred.adapter.lazy.names import names_on_disk
from anndata._io.specs import _REGISTRY
import dask.array as da, scanpy as sc

adata, values = use(100_100)
assert not hooks.FOR_ARRAYS and not names_on_disk(adata.obs) and type(adata.X) is da.Array
assert "scdimred" not in repr(list(_REGISTRY.write))
np.testing.assert_allclose(np.asarray(adata[5:, 1:].X), values[5:, 1:], rtol=1e-6)
np.testing.assert_allclose(sc.get.obs_df(adata, ["2"])["2"], values[:, 2], rtol=1e-6)
"""

PLANNING = """
import dask.array as da

def outcomes():
    theirs = ad.AnnData(da.ones((4, 3), chunks=2))
    for action in (lambda: theirs[:2].X, theirs.copy, theirs.X.compute, lambda: theirs[:2].obs):
        try:
            yield repr(action())
        except Exception as error:
            yield repr(error)

before = list(outcomes())
use()
assert list(outcomes()) == before, (before, list(outcomes()))
"""


def run(code, folder, **environment):
    inherited = {key: each for key, each in os.environ.items() if key != "SCDIMRED_HOOKS" or not environment}
    environment = inherited | environment | {"PYTHONPATH": str(Path(sd.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", USE + code], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_libraries_keep_their_own_methods_and_handlers(tmp_path):
    run(UNTOUCHED, tmp_path)


def test_without_the_hooks_the_answers_are_the_same(tmp_path):
    run(FALLBACK, tmp_path, SCDIMRED_HOOKS="off")


def test_with_query_planning_other_objects_behave_as_before_and_ours_are_loaded(tmp_path):
    run(PLANNING, tmp_path, DASK_ARRAY__QUERY_PLANNING="True")


@pytest.mark.parametrize(
    ("library", "installed", "tested"),
    [("anndata", "0.14.9", True), ("anndata", "0.15.0rc1", False), ("anndata", "1.0", False), ("pandas", "4.0", False)],
)
def test_an_untested_version_gets_no_hooks(monkeypatch, library, installed, tested):
    monkeypatch.delenv("SCDIMRED_HOOKS", raising=False)
    monkeypatch.setattr(hooks, "version", lambda name: installed)
    assert hooks._is_tested(library) == tested


@pytest.fixture
def adata(tmp_path):
    return as_form(counts(), "csr file", tmp_path)


def test_the_matrix_survives_copies_views_layers_raw_and_pickling(adata):
    adata.layers["counts"], adata.raw = adata.X.copy(), adata
    view, expected = adata[[7, 2, 2], counts()[0] > 0], counts()[[7, 2, 2]]
    for each in (view, view.copy(), pickle.loads(pickle.dumps(view.copy())), copy.deepcopy(view.copy())):
        for array in (each.X, each.layers["counts"], each.raw.X[:, counts()[0] > 0]):
            assert matrix_in(array) is not None
            np.testing.assert_array_equal(np.asarray(array), expected[:, counts()[0] > 0])


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:],
        np.s_[::-2],
        np.s_[5:5],
        np.s_[[-1, 3, 3]],
        np.s_[:, [4, 1]],
        np.s_[:, [4, 4]],
        np.s_[3:9, -5:],
        *INTEGERS,
    ],
    ids=str,
)
def test_slices_of_a_lazy_array_are_numpys(adata, index):
    np.testing.assert_array_equal(np.asarray(adata.X[index]), counts()[index])


@pytest.mark.parametrize("index", [np.ones(299, bool), [300], np.s_[:, [200]], np.s_[:, :, :], 300, np.s_[:, -201]])
def test_a_bad_index_is_an_error(adata, index):
    with pytest.raises((IndexError, ValueError)):
        adata.X[index]


def test_arrays_that_derive_from_ours_are_dense_to_numpy(adata):
    theirs = ad.AnnData(da.from_array(sp.csr_matrix(counts()), chunks=(100, -1)))[:]
    for array in (adata.X * 2, adata.X.astype("f8").rechunk((50, -1)) * 2, adata.X + theirs.X, adata[:].X + adata.X):
        np.testing.assert_array_equal(np.asarray(array), 2 * counts())
    for join in ("inner", "outer"):
        both = ad.concat([adata[:9], theirs[9:20], adata[20:, ::-1]], join=join)[:, adata.var_names]
        np.testing.assert_array_equal(np.asarray(both.X), counts())
        np.testing.assert_array_equal(sc.get.obs_df(both, ["150"])["150"], counts()[:, 150])


def test_a_lazy_x_does_not_claim_the_array_api(adata):
    @runtime_checkable
    class ClaimsIt(Protocol):
        def __array_namespace__(self): ...

    for array in (adata.X, adata[:9].X, adata.X * 2):
        assert not isinstance(array, ClaimsIt) and not hasattr(array, "__array_namespace__")


def test_scanpy_preprocesses_and_plots_a_lazy_x(adata):
    adata.obs["half"], adata.obsm["X_umap"] = ["a", "b"] * 150, counts()[:, -2:]
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.normalize_total(adata, target_sum=1, layer="counts")
    adata.raw, expected = adata, logged(counts())
    for each, rows in ((adata, slice(None)), (adata[9:], slice(9, None))):
        np.testing.assert_allclose(np.asarray(each.X), expected[rows], rtol=1e-5)
        np.testing.assert_allclose(np.asarray(each.layers["counts"]).sum(axis=1), 1, rtol=1e-5)
        np.testing.assert_allclose(sc.get.obs_df(each, ["150"], use_raw=True)["150"], expected[rows, 150], rtol=1e-5)
    drawn = sc.pl.umap(adata, color="150", show=False, sort_order=False).collections[0].get_array()
    np.testing.assert_allclose(drawn, expected[:, 150], rtol=1e-5)
    for use_raw in (False, True):
        drawn = sc.pl.umap(adata, color="150", show=False, use_raw=use_raw).collections[0].get_array()
        np.testing.assert_allclose(np.asarray(drawn), np.sort(expected[:, 150]), rtol=1e-5)
    means = sc.pl.dotplot(adata, ["150", "3"], "half", return_fig=True).dot_color_df
    np.testing.assert_allclose(means.loc["b"], expected[1::2, [150, 3]].mean(axis=0), rtol=1e-5)
    sc.pl.violin(adata, "150", "half", show=False)
    matplotlib.pyplot.close("all")
    sc.pp.scale(adata)
    scaled = (expected - expected.mean(axis=0)) / expected.std(axis=0, ddof=1)
    np.testing.assert_allclose(np.asarray(adata.X), scaled, atol=0.03)  # with dask, scanpy may divide by n


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_writes_our_objects_by_method_and_by_function(adata, tmp_path, suffix):
    adata.layers["scaled"], adata.raw = adata.X.copy(), adata
    sd.pp.scale(adata, layer="scaled")
    for number, each in enumerate((adata, adata[:], ad.concat([adata[:9], adata[9:]]))):
        by_method, by_function = tmp_path / f"m{number}.{suffix}", tmp_path / f"f{number}.{suffix}"
        getattr(each, f"write_{suffix}")(by_method)
        getattr(ad.io, f"write_{suffix}")(by_function, each)
        for back in map(getattr(ad, f"read_{suffix}"), (by_method, by_function)):
            assert sp.issparse(back.X) and (dense(back.X) == counts()).all() and (dense(back.raw.X) == counts()).all()
            np.testing.assert_array_equal(back.layers["scaled"], dense(adata.layers["scaled"]))


def test_what_scanpy_derives_from_a_lazy_matrix_can_be_read(tmp_path):
    adata = as_form(counts(), "csr file", tmp_path)
    joined = ad.concat([adata[:100], adata[100:]])
    sc.pp.normalize_total(joined, target_sum=1e4)
    sc.pp.log1p(joined)
    np.testing.assert_allclose(sc.get.obs_df(joined, ["199"])["199"], logged(counts())[:, 199], rtol=1e-5)
    if not version("scanpy").startswith("1.11"):  # which cannot draw this for any sparse dask array
        axes = sc.pl.highest_expr_genes(adata, n_top=1, show=False)
        top = (counts() / counts().sum(axis=1, keepdims=True)).mean(axis=0).argmax()
        assert axes.get_yticklabels()[0].get_text() == str(top)
