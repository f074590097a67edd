"""What is written reads back equal, here and in plain anndata."""

import json
import shutil
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import BZ2, Blosc, Delta, GZip, Zlib, Zstd
from support import FORMS, as_form, counts, dense, logged
from zarr import codecs

import scdimred as sd
from scdimred.adapter.lazy.array import as_element
from scdimred.adapter.lazy.names import source_rows
from scdimred.engine.scratch import ScratchArray
from scdimred.io.storage.zarr_arrays import compressed_source, dense_source, open_group
from scdimred.io.verification import verify
from scdimred.io.write import hdf5_sink, matrix_writer, zarr_sink
from scdimred.io.write.matrix_writer import RowOffsets
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.scan import load

KEPT = Path(__file__).parent / "stores"
SUFFIXES = (".zarr", ".h5ad")
ENCODINGS = [
    *({"zarr_format": 2, "compressors": each} for each in (None, Blosc(), Zstd(), GZip(), Zlib(), BZ2())),
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "filters": [Delta("<i4")]},
    {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    *({"compressors": each} for each in (None, codecs.BloscCodec(), codecs.GzipCodec(), codecs.ZstdCodec())),
    {"compressors": [codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()]},
    {"serializer": codecs.BytesCodec(endian="big")},
]


def plain(path):
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path)


@pytest.fixture
def small_parts(monkeypatch):
    """Many chunks and shards from few values."""
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(zarr_sink, "TEXT_CHUNK_ROWS", 8)
    monkeypatch.setattr(hdf5_sink, "PART_VALUES", 5000)
    monkeypatch.setattr(matrix_writer, "MARK_ROWS", 16)
    monkeypatch.setattr(matrix_writer, "REORDERED_ENTRIES", 1000)


def annotated(n=300):
    rng, names = np.random.default_rng(1), [f"célula {i}" for i in range(n)]
    obs = pd.DataFrame(
        {
            "type": pd.Categorical(rng.choice(["b", "a", None], n), ["b", "a", "unused"], ordered=True),
            "note": np.array([f"=note {i}" for i in range(n)], object),
            "depth": rng.random(n),
            "zero": np.zeros(n, np.int8),
            "flag": rng.random(n) < 0.5,
            "age": pd.array(rng.choice([1, 2, None], n), "Int64"),
            "ill": pd.array(rng.choice([True, False, None], n), "boolean"),
        },
        pd.Index(names, name="barcode", dtype=object),
    )
    var = pd.DataFrame({"length": np.arange(200)}, pd.Index([f"g{i}" for i in range(200)], dtype=object))
    adata = ad.AnnData(sp.csr_matrix(counts(n)), obs=obs, var=var, layers={"dense": counts(n) / 3})
    adata.raw = adata[:, ::-1].copy()
    adata.obsm = {"X_pca": rng.random((n, 7), "f4"), "cube": rng.random((n, 2, 3)), "table": obs[["depth"]]}
    adata.obsp["graph"] = sp.random(n, n, 0.02, "csc", random_state=0)
    adata.varm["PCs"] = rng.random((200, 3))
    scores = np.rec.fromarrays([np.array(["g1", "géne"], object), np.float32([1, 2])], names=["0", "T cell"])
    nested = {"none": None, "empty": {}, "nothing": np.empty((0, 3)), "words": ["a", "b"], "on": True}
    adata.uns |= {"title": "naïve", "k": 3, "rate": 0.5, "nested": nested, "scores": scores}
    return adata


def assert_same(left, right):
    for name in ("obs", "var"):
        one, other = getattr(left, name), getattr(right, name)
        assert (list(one.index), one.index.name, list(one)) == (list(other.index), other.index.name, list(other))
        for column in one:
            pd.testing.assert_series_equal(
                one[column], other[column], check_index=False, check_dtype=column != "note", check_categorical=False
            )
    assert list(right.obs["type"].cat.categories) == ["b", "a", "unused"] and right.obs["type"].cat.ordered
    np.testing.assert_array_equal(dense(left.X), dense(right.X), strict=True)
    np.testing.assert_array_equal(dense(left.raw.X), dense(right.raw.X), strict=True)
    assert list(left.raw.var_names) == list(right.raw.var_names)
    for part in ("layers", "obsm", "obsp", "varm"):
        assert set(getattr(left, part)) == set(getattr(right, part))
        for name, each in getattr(left, part).items():
            np.testing.assert_array_equal(dense(each), dense(getattr(right, part)[name]), strict=True)
    assert left.uns["scores"].tolist() == right.uns["scores"].tolist()
    others = [key for key in left.uns if key != "scores"]
    np.testing.assert_equal({key: right.uns[key] for key in others}, {key: left.uns[key] for key in others})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_element_survives(tmp_path, suffix, small_parts):
    adata, first, second = annotated(), tmp_path / f"a{suffix}", tmp_path / "b.zarr"
    sd.write(adata, first)
    assert_same(annotated(), adata)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same(adata, plain(first))
    sd.convert(first, second)
    assert_same(adata, plain(second))
    assert_same(adata, sd.read(second))
    assert str(tmp_path) not in str(plain(second).uns)
    assert "intact" in str(verify(second))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("form", FORMS)
def test_subsets_in_any_order_are_written_transformed(tmp_path, form, suffix, small_parts):
    rng = np.random.default_rng(0)
    rows, genes = rng.permutation(300)[:250], rng.permutation(200)[:120]
    adata = as_form(counts(), form, tmp_path)
    adata.layers["counts"] = adata.X
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.write(adata[rows][:, genes], path := tmp_path / f"out{suffix}")
    back = plain(path)
    np.testing.assert_allclose(dense(back.X), logged(counts())[rows][:, genes], rtol=1e-5)
    np.testing.assert_array_equal(dense(back.layers["counts"]), counts()[rows][:, genes])
    assert list(back.obs_names) == list(map(str, rows))
    assert not sp.issparse(back.X) or back.X.has_canonical_format
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(sd.read(path))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_zarr_layout_reads_back_equal(tmp_path_factory, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    shape, density = rng.integers(1, 30, 2), rng.choice([0, 0.05, 0.5, 1])
    values = (rng.integers(1, 100, shape) * (rng.random(shape) < density)).astype("i4")
    values[: rng.integers(0, shape[0])] = 0
    options = dict(ENCODINGS[rng.integers(len(ENCODINGS))])
    path = tmp_path_factory.mktemp("layout") / "a.zarr"
    root = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))

    def put(key, array):
        chunks = rng.integers(3, 40, array.ndim)
        sharded = root.metadata.zarr_format == 3 and rng.random() < 0.6
        shards = {"shape": (chunks * rng.integers(1, 4)).tolist(), "index_location": str(rng.choice(["start", "end"]))}
        layout = {"chunks": chunks.tolist(), "shards": shards | {"shape": tuple(shards["shape"])} if sharded else None}
        root.create_array(key, shape=array.shape, dtype=array.dtype, **layout, **options)[:] = array

    put("dense", values)
    for part in ("data", "indices", "indptr"):
        put(f"csr/{part}", getattr(sp.csr_matrix(values), part))
    if rng.random() < 0.3:
        path = shutil.make_archive(path, "zip", path.parent, path.name)
    opened, rows = open_group(path), np.flatnonzero(rng.random(shape[0]) < 0.7)
    for source in (dense_source(opened["dense"]), compressed_source(opened["csr"], values.shape)):
        np.testing.assert_array_equal(dense(load(Matrix.of(source).take(rows))), values[rows])


@pytest.mark.parametrize("seed", range(24))
def test_any_matrix_is_written_without_loss(tmp_path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", int(rng.choice([8, 64, 4096])))
    shape, dtype = (
        rng.integers(0, 40, 2) * (seed > 1, seed != 2),
        np.dtype(["u1", "u2", "i4", "i8", "f4", "f8", "?"][seed % 7]),
    )
    top = np.iinfo(dtype).max if dtype.kind in "iu" else 100
    values = (rng.random(shape) * (top // 2) * (rng.random(shape) < rng.choice([0, 0.1, 0.9, 1]))).astype(dtype)
    values += values % 2 == 0 if dtype == "i8" else False  # odd, so that a float64 would round them
    layout = [sp.csr_matrix, sp.csc_array, np.asarray][seed % 3]
    sd.write(ad.AnnData(layout(values)), path := tmp_path / f"a{SUFFIXES[seed % 5 == 0]}")
    back = dense(plain(path).X)
    assert back.shape == values.shape and back.tolist() == values.tolist()
    assert back.dtype.itemsize >= 4 or dtype.kind == "b"


def test_repeated_and_unsorted_indices_are_made_canonical(tmp_path):
    ad.AnnData(sp.csr_matrix((np.float32([2, 1, 3, 0]), [2, 0, 2, 1], [0, 4]), (1, 3))).write_h5ad(tmp_path / "a.h5ad")
    sd.convert(tmp_path / "a.h5ad", tmp_path / "a.zarr")
    x = plain(tmp_path / "a.zarr").X
    assert x.has_canonical_format and x.toarray().tolist() == [[1, 0, 5]]


def test_offsets_pass_32_bits():
    offsets = RowOffsets(np.array([2**30 + 1, 2**30 + 1], np.uint32))
    assert offsets.dtype == np.int64 and offsets[0:3].tolist() == [0, 2**30 + 1, 2147483650]
    assert (offsets.row_of(2**30), offsets.row_of(2**31)) == (0, 1)
    assert RowOffsets(np.array([2**31 - 1], np.uint32)).dtype == np.int32


def test_an_atlas_takes_few_files():
    n_chunks = int(1.2e11 * 4 / zarr_sink.CHUNK_BYTES)
    assert 2 * n_chunks / zarr_sink.choose_shard_size(n_chunks) < 10_000


def test_scanpy_squares_small_integers_from_a_store_rightly(tmp_path):
    import scanpy as sc

    values = counts().astype("u2")
    values[:, 0] = np.tile([0, 300], 150)
    sd.write(ad.AnnData(sp.csr_matrix(values), obs={"all": pd.Categorical(["a"] * 300)}), path := tmp_path / "a.zarr")
    back = plain(path)
    assert sc.get.aggregate(back, "all", "var").layers["var"][0, 0] == pytest.approx(22575.2508)
    assert sc.pp.calculate_qc_metrics(back, percent_top=None)[0]["total_counts"].sum() == values.sum(dtype=int)
    sc.pp.pca(back, n_comps=2, svd_solver="arpack")
    assert back.uns["pca"]["variance"][0] == pytest.approx(22580.09, rel=1e-5)


@pytest.mark.parametrize("form", ["csr file", "dense file"])
def test_nan_is_refused_in_x_and_carried_elsewhere(tmp_path, form):
    values = counts()
    values[299, 7] = np.nan
    adata = as_form(values, form, tmp_path)
    with pytest.raises(sd.InputError, match="NaN at cell '299', gene '7'"):
        sd.write(adata, tmp_path / "a.zarr")
    sd.write(ad.AnnData(counts(), layers={"velocity": adata.X}), tmp_path / "a.zarr")
    np.testing.assert_array_equal(dense(plain(tmp_path / "a.zarr").layers["velocity"]), values)


def test_scaled_values_are_dense_and_need_room(tmp_path, monkeypatch):
    adata = as_form(counts(), "csr file", tmp_path)
    sd.pp.scale(adata)
    sd.write(adata, tmp_path / "a.zarr")
    expected = (counts() - counts().mean(axis=0)) / counts().std(axis=0, ddof=1)
    np.testing.assert_allclose(plain(tmp_path / "a.zarr").X, expected, atol=1e-4)
    huge = sp.csr_matrix((np.ones(500, "f4"), np.arange(500), np.minimum(np.arange(100_001), 500)), (100_000, 500))
    huge = ad.AnnData(huge)
    huge.write_h5ad(tmp_path / "huge.h5ad")
    sd.pp.scale(huge := sd.read(tmp_path / "huge.h5ad"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 10**7))
    with pytest.raises(sd.InputError, match=r"200 MB of disk.*before pp\.scale"):
        sd.write(huge, tmp_path / "b.h5ad")


def test_convert_makes_mostly_zeros_sparse(tmp_path):
    values = counts() * (counts() > 5)
    ad.AnnData(values, layers={"full": values + 1}).write_h5ad(tmp_path / "a.h5ad")
    sd.convert(tmp_path / "a.h5ad", tmp_path / "a.zarr")
    back = plain(tmp_path / "a.zarr")
    assert sp.issparse(back.X) and not sp.issparse(back.layers["full"])
    np.testing.assert_array_equal(dense(back.X), values)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_names_and_embeddings_on_disk_are_streamed(tmp_path, suffix):
    n = 100_100
    names = pd.Index([f"c{i}" for i in range(n)], dtype=object)
    sd.write(ad.AnnData(sp.csr_matrix(np.ones((n, 1), "f4")), obs=pd.DataFrame(index=names)), tmp_path / "a.zarr")
    with sd.settings.override(memory="350MB"):
        adata = sd.read(tmp_path / "a.zarr")
    assert source_rows(adata.obs) == range(n)
    adata = adata[np.arange(n) % 3 == 1].copy()
    scratch = ScratchArray((adata.n_obs, 2), "f4")
    scratch[:] = points = np.arange(2 * adata.n_obs).reshape(-1, 2)
    adata.obsm = {"X_pca": as_element(scratch), "some": as_element(scratch)[:, :1]}
    sd.write(adata, path := tmp_path / f"b{suffix}")
    back = plain(path)
    assert list(back.obs_names) == list(names[1::3]) and back.obs.index.name is None
    np.testing.assert_array_equal(back.obsm["X_pca"], points)
    np.testing.assert_array_equal(back.obsm["some"], points[:, :1])


@pytest.mark.parametrize(
    ("uns", "message"),
    [
        ({"../../out": 1}, "named '../../out'"),
        ({1: 1}, "named 1"),
        ({"a": {"b": object()}}, "uns/a/b holds an object"),
        ({"a": [[1], [1, 2]]}, "unequal length"),
        ({"a": pd.DataFrame({"b": ["x", 1]})}, "uns/a/b holds a mixture of int, str"),
        ({"a": pd.DataFrame([[1, 2]], columns=["b", "b"])}, "'b' twice"),
    ],
)
def test_what_a_file_cannot_hold_is_named(tmp_path, uns, message):
    with pytest.raises(sd.InputError, match=message):
        sd.write(ad.AnnData(counts(3), uns=uns), tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_awkward_columns(tmp_path, suffix):
    adata = ad.AnnData(counts(3))
    adata.obs["NK/T"], adata.obs["some"] = [1, 2, 3], np.array(["a", None, "b"], object)
    sd.write(adata, path := tmp_path / f"a{suffix}")
    for back in (plain(path), sd.read(path)):
        assert back.obs["NK/T"].tolist() == [1, 2, 3] and back.obs["some"].isna().tolist() == [False, True, False]


def files_in(store):
    return {str(path.relative_to(store)): path.read_bytes() for path in store.rglob("*") if path.is_file()}


def test_threads_and_cluster_workers_write_the_same_bytes(tmp_path, small_parts):
    distributed = pytest.importorskip("distributed")
    sd.write(annotated(), tmp_path / "a.zarr")
    for workers in (1, 2):
        with sd.settings.override(workers=workers):
            sd.convert(tmp_path / "a.zarr", tmp_path / f"{workers}.zarr")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, worker_dashboard_address="127.0.0.1:0") as cluster, cluster.get_client():
        sd.convert(tmp_path / "a.zarr", tmp_path / "cluster.zarr")
        assert cluster.scheduler.n_tasks
    assert files_in(tmp_path / "1.zarr") == files_in(tmp_path / "2.zarr") == files_in(tmp_path / "cluster.zarr")


def test_format_1_still_opens(tmp_path):
    """Never write these again: they stand for the stores that users hold."""
    shutil.unpack_archive(KEPT / "format-1.zip", tmp_path)
    for name in ("input.zarr", "result.zarr"):
        assert "intact" in str(verify(tmp_path / name))
    values = np.arange(24 * 6).reshape(24, 6) % 7
    for back in (plain(tmp_path / "input.zarr"), sd.read(tmp_path / "input.zarr")):
        np.testing.assert_array_equal(dense(back.X), values)
        assert back.obs["type"].tolist() == ["a", "b"] * 12 and back.obs_names[23] == "cell 23"
    result = sd.read(tmp_path / "result.zarr", input=tmp_path / "input.zarr")
    expected = logged(values[2:])[:, 1:]
    expected = np.clip((expected - expected.mean(axis=0)) / expected.std(axis=0, ddof=1), -2, 2)
    np.testing.assert_allclose(dense(result.X), expected, atol=1e-5)
    np.testing.assert_array_equal(dense(result.layers["counts"]), values[2:, 1:])


def test_a_later_format_is_refused(tmp_path):
    sd.write(ad.AnnData(counts(3)), path := tmp_path / "a.zarr")
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["scdimred"]["format"] = 2
    (path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(sd.InputError, match=r"format 2.*Upgrade"):
        sd.read(path)


def test_a_store_can_be_edited_with_anndata(tmp_path):
    sd.write(annotated(), path := tmp_path / "a.zarr")
    root = zarr.open_group(path, mode="a", use_consolidated=False)
    ad.io.write_elem(root["obsm"], "X_pca", np.zeros((300, 2)))
    with pytest.raises(sd.InputError, match="consolidate_metadata"):
        sd.read(path)
    zarr.consolidate_metadata(path)
    np.testing.assert_array_equal(sd.read(path).obsm["X_pca"], np.zeros((300, 2)))
    assert "Another tool wrote 1 of" in str(verify(path))
