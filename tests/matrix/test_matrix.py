import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd
from scdimred.adapter.lazy.array import matrix_in
from scdimred.adapter.lazy.names import cell_names, frame_without_names, source_rows
from scdimred.matrix import source
from scdimred.matrix.transforms import log1p


@pytest.fixture
def small_pieces(monkeypatch):
    for name, size in (("BLOCK_ENTRIES", 900), ("BLOCK_ROWS", 16), ("PARTITION_ROWS", 64)):
        monkeypatch.setattr(source, name, size)


def random_index(rng, n):
    return [
        rng.random(n) < 0.7,
        rng.permutation(n)[: n * 3 // 4],
        rng.integers(n, size=n),
        slice(n // 5, n - 3),
        slice(None, None, -2),
    ][rng.integers(5)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_any_slices_between_steps_match_numpy(form, seed, tmp_path, small_pieces):
    rng, expected = np.random.default_rng(seed), counts().astype(float)
    adata = as_form(counts(), form, tmp_path)
    steps = (
        (lambda a: sd.pp.normalize_total(a, target_sum=100), lambda x: 100 * x / x.sum(axis=1, keepdims=True)),
        (lambda a: sd.pp.log1p(a, base=2), lambda x: np.log2(1 + x)),
        (sd.pp.scale, lambda x: (x - x.mean(axis=0)) / np.where(x.any(axis=0), x.std(axis=0, ddof=1), 1)),
    )
    for step, reference in steps:
        rows, genes = random_index(rng, adata.n_obs), rng.permutation(adata.n_vars)[:-9]
        adata, expected = adata[rows, genes].copy(), reference(expected[rows][:, genes])
        step(adata)
        np.testing.assert_allclose(dense(adata.X), expected, rtol=1e-5, atol=1e-5)
    assert (matrix_in(adata.X) is not None) == ("file" in form or form == "dask")


def test_layers_and_raw_stay_lazy_and_keep_their_values(tmp_path):
    adata = as_form(counts(), "csr file", tmp_path)
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    adata.raw = adata
    adata = adata[10:, 100:].copy()
    sd.pp.scale(adata)
    sd.pp.subset(adata, genes=adata.var_names[:50].tolist())
    assert all(matrix_in(array) for array in (adata.X, adata.layers["counts"], adata.raw.X))
    assert np.array_equal(dense(adata.layers["counts"]), counts()[10:, 100:150])
    np.testing.assert_allclose(dense(adata.raw.X), logged(counts())[10:], rtol=1e-6)


def test_a_step_on_a_view_or_shared_array_leaves_the_parent_alone():
    parent = ad.AnnData(sp.csr_matrix(counts()))
    sd.pp.normalize_total(parent[:50])
    sd.pp.log1p(ad.AnnData(parent.X))
    assert np.array_equal(dense(parent.X), counts())


def test_the_main_job_reads_the_file_three_times(tmp_path, monkeypatch):
    adata, rows_read, blocks = as_form(counts(20_000), "csr file", tmp_path), [], source.CsrSource.blocks
    monkeypatch.setattr(
        source.CsrSource, "blocks", lambda s, rows, t: rows_read.append(len(rows)) or blocks(s, rows, t)
    )
    sd.pp.filter_cells(adata, min_genes=90)
    sd.pp.filter_genes(adata, min_cells=2000)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=100)
    sd.pp.scale(adata, max_value=10)
    sd.pp.pca(adata, n_comps=5)
    assert adata.n_obs < 20_000
    assert adata.n_vars < 200
    assert 2.5 < sum(rows_read) / 20_000 < 3.1


def test_log1p_is_accurate_everywhere():
    values = np.r_[0, np.geomspace(1e-30, 3e37, 200_000), np.linspace(0, 4, 200_000)].astype("f4")
    np.testing.assert_allclose(log1p(values, np.empty_like(values)), np.log1p(values.astype(float)), rtol=3e-7)


def rewritten(tmp_path, values, **parts):
    ad.AnnData(sp.csr_matrix(values)).write_h5ad(path := tmp_path / "x.h5ad")
    with h5py.File(path, "a") as file:
        for name, part in parts.items():
            del file["X"][name]
            file["X"][name] = part
    return path


@pytest.mark.parametrize(
    "parts",
    [
        {"indptr": np.int32([0, 2, 4, -(2**31) + 2])},
        {"indptr": np.int32([1, 2, 4, 6])},
        {"indices": np.int32([0, 1, 0, 2, 0, 1])},
        {"indices": np.int32([0, 1, 0, -1, 0, 1])},
        {"indices": np.int64([0, 1, 0, 2**32 + 1, 0, 1])},
        {"data": np.ones(5, "f4")},
    ],
)
def test_bad_offsets_and_indices_never_reach_a_kernel(parts, tmp_path):
    with pytest.raises(sd.InputError, match="damaged"):
        sd.pp.filter_cells(sd.read(rewritten(tmp_path, np.ones((3, 2), "f4"), **parts)), min_genes=1)


@pytest.mark.parametrize("indices", ["i4", "i8", "u2", ">i4"])
def test_index_arrays_of_any_width(indices, tmp_path):
    csr = sp.csr_matrix(counts())
    path = rewritten(tmp_path, csr, indptr=csr.indptr.astype("i8"), indices=csr.indices.astype(indices))
    assert np.array_equal(dense(sd.read(path).X), counts())


def test_repeated_and_unsorted_indices_and_stored_zeros(tmp_path):
    parts = {"data": np.float32([2, 1, 3, 0]), "indices": np.int32([2, 0, 2, 1]), "indptr": np.int32([0, 4])}
    adata = sd.read(rewritten(tmp_path, np.ones((1, 3), "f4"), **parts))
    assert sd.pp.filter_cells(adata, min_genes=1, inplace=False)[1] == [2]
    sd.pp.log1p(adata)
    np.testing.assert_allclose(dense(adata.X), np.log1p([[1, 0, 5]]), rtol=1e-6)


@pytest.mark.parametrize("chunk", [7, 1000, 30_000])
@pytest.mark.parametrize(
    "layout", [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}]
)
def test_any_hdf5_layout_reads_back(chunk, layout, tmp_path, small_pieces):
    csr = sp.csr_matrix(counts())
    with h5py.File(path := rewritten(tmp_path, csr), "a") as file:
        for name in ("data", "indices"):
            del file["X"][name]
            file["X"].create_dataset(name, data=getattr(csr, name), chunks=(chunk,), maxshape=(None,), **layout)
    rows = np.random.default_rng(0).random(300) < 0.3
    assert np.array_equal(dense(sd.read(path).X), counts())
    assert np.array_equal(dense(sd.read(path)[rows].X), counts()[rows])


def test_a_file_rewritten_after_opening_is_refused(tmp_path):
    adata = sd.read(rewritten(tmp_path, counts()))
    rewritten(tmp_path, counts()[::-1] + 1)
    with pytest.raises(sd.InputError, match="changed"):
        sd.pp.filter_cells(adata, min_genes=1)


def test_names_left_on_disk_follow_filters_slices_and_copies():
    names = np.array([f"cell{number}" for number in range(300)], object)
    obs = frame_without_names({"n": np.arange(300)}, 300, lambda start, stop: names[start:stop], {})
    adata = ad.AnnData(counts(), obs=obs)
    sd.pp.filter_cells(adata, min_counts=430)
    view = adata[[9, 2, 5]]
    for each in (adata, view, view.copy(), view.copy()[1:].copy()):
        assert cell_names(each).tolist() == names[each.obs["n"]].tolist()
    assert source_rows(view.copy().obs).tolist() == view.obs["n"].tolist()
