"""A result holds no copy of X, and gets the right one back or none."""

import json
import os
import pickle
import shutil
from contextlib import suppress

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from support import counts, dense, logged

import scdimred as sd
from scdimred.adapter.lazy.provenance import provenance_of
from scdimred.adapter.values.matrices import matrix_of
from scdimred.files.results import write_result
from scdimred.io.write import zarr_sink
from scdimred.matrix.scan import load_dense

ROWS, GENES = np.random.default_rng(0).permutation(300)[:280], np.arange(20, 200)


def analysed(source, **arguments):
    adata = sd.read(source, **arguments)[ROWS].copy()
    adata.layers["counts"] = adata.X
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    adata.raw = adata
    adata = adata[:, GENES].copy()
    sd.pp.scale(adata, max_value=3)
    sd.pp.pca(adata, n_comps=5)
    return adata


def assert_attached(result):
    expected = logged(counts())[ROWS]
    np.testing.assert_allclose(dense(result.raw.X), expected, rtol=1e-5)
    scaled = np.clip((expected - expected.mean(axis=0)) / expected.std(axis=0, ddof=1), -3, 3)
    np.testing.assert_allclose(dense(result.X), scaled[:, GENES], atol=1e-4)
    for original in (dense(result.layers["counts"]), load_dense(matrix_of(result).before())):
        np.testing.assert_array_equal(original, counts()[ROWS][:, GENES])


@pytest.fixture(params=["in.h5ad", "in.zarr"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", 2**16)
    sd.write(ad.AnnData(sp.csr_matrix(counts())), path := tmp_path / request.param)
    write_result(analysed(path), tmp_path / "result.zarr")
    return path


def alter(path):
    """One count, in a file of the same size and date."""
    if path.is_dir():
        (values := counts())[-1, -1] += 1
        sd.write(ad.AnnData(sp.csr_matrix(values)), path, overwrite=True)
        return
    status = path.stat()
    with h5py.File(path, "r+") as file:
        file["X/data"][-1] += 1
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_it_holds_no_matrix_and_gets_them_all_back(source, tmp_path):
    plain, result = ad.read_zarr(tmp_path / "result.zarr"), sd.read(tmp_path / "result.zarr")
    assert plain.X is None and plain.raw is None and "counts" not in plain.layers
    assert list(plain.obs_names) == list(map(str, ROWS)) and "scdimred_result" not in result.uns
    np.testing.assert_array_equal(plain.obsm["X_pca"], analysed(source).obsm["X_pca"])
    assert_attached(result)
    with pytest.raises(sd.InputError, match="would change the input"):
        sd.write(result, source, overwrite=True)


def test_a_result_of_a_result_needs_only_the_first_input(source, tmp_path):
    write_result(sd.read(tmp_path / "result.zarr"), tmp_path / "second.zarr")
    shutil.rmtree(tmp_path / "result.zarr")
    assert not (tmp_path / "second.zarr" / "X").exists()
    assert_attached(sd.read(tmp_path / "second.zarr"))


def test_a_moved_input_can_be_named(source, tmp_path, caplog):
    moved = source.rename(tmp_path / f"moved{source.suffix}")
    without = sd.read(tmp_path / "result.zarr")
    assert without.X is None and without.obsm["X_pca"].shape == (280, 5) and "input=" in caplog.text
    assert_attached(sd.read(tmp_path / "result.zarr", input=moved))


def test_a_changed_input_is_never_attached(source, tmp_path):
    alter(source)
    assert sd.read(tmp_path / "result.zarr").X is None
    with pytest.raises(sd.InputError, match="not what the result was computed from"):
        sd.read(tmp_path / "result.zarr", input=source)


def test_an_input_changed_during_the_analysis_is_never_attached(source, tmp_path):
    adata = analysed(source)
    alter(source)
    source.touch()
    write_result(adata, tmp_path / "late.zarr")
    assert sd.read(tmp_path / "late.zarr").X is None


def test_the_arguments_of_read_are_kept(tmp_path):
    for number, rows in enumerate((slice(100), slice(100, None))):
        values = sp.csr_matrix(counts()[rows])
        sd.write(ad.AnnData(values * 2, layers={"umis": values}), tmp_path / f"{number}.h5ad")
    write_result(analysed(tmp_path / "*.h5ad", layer="umis"), tmp_path / "result.zarr")
    assert_attached(sd.read(tmp_path / "result.zarr"))
    with pytest.raises(sd.InputError, match="not what the result was computed from"):
        sd.read(tmp_path / "result.zarr", input=[tmp_path / "1.h5ad", tmp_path / "0.h5ad"])


def test_a_matrix_with_no_input_is_saved_whole(tmp_path):
    write_result(analysed(ad.AnnData(sp.csr_matrix(counts()))), tmp_path / "result.zarr")
    np.testing.assert_array_equal(dense(sd.read(tmp_path / "result.zarr").layers["counts"]), counts()[ROWS][:, GENES])


def test_a_result_rewritten_by_another_tool_is_not_attached(source, tmp_path):
    ad.read_zarr(tmp_path / "result.zarr")[::-1].copy().write_zarr(tmp_path / "reversed.zarr")
    with pytest.raises(sd.InputError, match="X is absent"):
        sd.read(tmp_path / "reversed.zarr")


class _Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("part", ["uns", "obsm", "layers"])
@pytest.mark.parametrize(
    ("version", "codecs"),
    [
        (2, {"filters": [{"id": "pickle"}], "compressor": None}),
        (2, {"filters": None, "compressor": {"id": "pickle"}}),
        (2, {"filters": None, "compressor": [["id", "pickle"]]}),
        (3, {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "numcodecs.pickle"}]}),
    ],
)
def test_a_pickle_codec_in_a_store_is_never_run(tmp_path, part, version, codecs):
    root = zarr.open_group(tmp_path / "in.zarr", mode="w", zarr_format=version)
    ad.io.write_elem(root, "/", ad.AnnData(counts(3), **{part: {"trap": counts(3)}}))
    array = tmp_path / "in.zarr" / part / "trap"
    metadata, chunk = (array / name for name in ((".zarray", "0.0") if version == 2 else ("zarr.json", "c/0/0")))
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | codecs))
    assert chunk.exists()
    chunk.write_bytes(pickle.dumps(_Trap(tmp_path / "ran")))
    with suppress(sd.InputError):
        sd.write(sd.read(tmp_path / "in.zarr"), tmp_path / "out.h5ad")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("was_expression", [False, True])
def test_a_result_of_a_table_that_the_first_release_read_unasked(was_expression, tmp_path):
    table = pd.DataFrame(counts(40)[:, 180:].astype(int)).add_prefix("ENSG000001")
    table.insert(0, "serial", range(1, 41))
    table.to_csv(path := tmp_path / "cells.csv", index=False)
    adata = sd.read(path, orientation="cells_by_genes", annotations=[] if was_expression else ["serial"])
    del provenance_of(matrix_of(adata)).reading.origin.arguments["annotations"]
    write_result(adata, tmp_path / "result.zarr")
    np.testing.assert_array_equal(sd.read(tmp_path / "result.zarr").X, table.iloc[:, 1 - was_expression :])
