"""A result finds its input after a move or new annotations, and never attaches other counts."""

import shutil
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from support import counts, dense
from support.runs import typed_cells

import scdimred as sd
from scdimred.adapter.lazy import input_record
from scdimred.adapter.lazy.provenance import fingerprint_while_reading
from scdimred.files.results import write_result
from scdimred.io import matrix_digests
from scdimred.matrix.source import array_source

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
COUNTS = dense(typed_cells(60, 40).X)
WRITERS = {
    "plain.h5ad": ad.AnnData.write_h5ad,
    "gzip.h5ad": lambda adata, path: adata.write_h5ad(path, compression="gzip"),
    "anndata.zarr": ad.AnnData.write_zarr,
    "ours.zarr": lambda adata, path: sd.write(adata, path, overwrite=True),
}


def cells():
    adata = typed_cells(60, 40)
    adata.layers["spliced"] = adata.X * 2
    return adata


def result_of(source, path, as_in_a_run=False, **arguments):
    adata = sd.read(source, **arguments)
    if as_in_a_run:
        fingerprint_while_reading(adata)
        dense(adata.X)
    write_result(adata[5:].copy(), path)
    return path


@pytest.fixture(params=WRITERS)
def source(request, tmp_path):
    (tmp_path / "project/data").mkdir(parents=True)
    WRITERS[request.param](cells(), path := tmp_path / "project/data" / request.param)
    return path


def add_column_in_place(path):
    if path.is_dir():
        ad.io.write_elem(
            root := zarr.open_group(path, mode="a", use_consolidated=False), "obs", cells().obs.assign(a=1)
        )
        zarr.consolidate_metadata(root.store)
    else:
        with h5py.File(path, "r+") as file:
            ad.io.write_elem(file, "obs", cells().obs.assign(a=1))


@pytest.mark.parametrize(
    ("source", "as_in_a_run"), [*((name, False) for name in WRITERS), ("ours.zarr", True)], indirect=["source"]
)
def test_a_moved_project_whose_input_gains_a_column(source, tmp_path, as_in_a_run):
    result_of(source, tmp_path / "project/out/result.zarr", as_in_a_run)
    (tmp_path / "deeper").mkdir()
    moved = (tmp_path / "project").rename(tmp_path / "deeper/renamed")
    add_column_in_place(source := moved / "data" / source.name)
    result = sd.read(moved / "out/result.zarr")
    np.testing.assert_array_equal(dense(result.X), COUNTS[5:])
    np.testing.assert_array_equal(dense(result.layers["spliced"]), 2 * COUNTS[5:])
    with pytest.raises(sd.InputError, match="would change the input"):
        sd.write(result, source, overwrite=True)
    (changed := cells()).X.data[-1] += 1
    WRITERS[source.name](changed, source)
    assert sd.read(moved / "out/result.zarr").X is None


def _rename_a_cell(adata):
    adata.obs_names = ["other", *adata.obs_names[1:]]
    return adata


def _swap_two_gene_names(adata):
    adata.var_names = adata.var_names[[1, 0, *range(2, adata.n_vars)]]
    return adata


def _reorder_under_the_same_names(adata):
    adata.X = adata.X[[1, 0, *range(2, adata.n_obs)]]
    return adata


@pytest.mark.parametrize(
    "change", [_rename_a_cell, _swap_two_gene_names, _reorder_under_the_same_names, lambda adata: adata[:, ::-1].copy()]
)
@pytest.mark.parametrize("source", ["gzip.h5ad", "ours.zarr"], indirect=True)  # known by values, and by bytes
def test_other_cells_or_genes_detach_it(source, tmp_path, change):
    result = result_of(source, tmp_path / "result.zarr")
    WRITERS[source.name](change(cells()), source)
    assert sd.read(result).X is None


@pytest.mark.parametrize("source", ["gzip.h5ad", "ours.zarr"], indirect=True)  # known by values, and by bytes
def test_x_survives_another_layout_type_and_compression(source, tmp_path):
    result, adata = result_of(source, tmp_path / "result.zarr", as_in_a_run=True), cells()
    adata.X = sp.csc_matrix(COUNTS.astype("i8"))
    adata.write_h5ad(tmp_path / "other.h5ad", compression="lzf")
    np.testing.assert_array_equal(dense(sd.read(result, input=tmp_path / "other.h5ad").X), COUNTS[5:])


def test_a_changed_layer_is_left_out_alone(source, tmp_path, caplog):
    result, adata = result_of(source, tmp_path / "result.zarr"), cells()
    adata.layers["spliced"].data[0] += 1
    WRITERS[source.name](adata, source)
    back = sd.read(result)
    assert back.X is not None and "spliced" not in back.layers and "without layer spliced" in caplog.text


def test_the_layer_that_was_read_is_the_one_that_counts(source, tmp_path):
    result, adata = result_of(source, tmp_path / "result.zarr", layer="spliced"), cells()
    adata.X.data[0] += 1
    WRITERS[source.name](adata, source)
    np.testing.assert_array_equal(dense(sd.read(result).X), 2 * COUNTS[5:])
    adata.layers["spliced"].data[0] += 1
    WRITERS[source.name](adata, source)
    assert sd.read(result).X is None


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
def test_many_samples_move_together_and_each_keeps_its_genes(tmp_path, suffix):
    samples = {name: tmp_path / f"project/{name}/cells{suffix}" for name in "ab"}
    for path in samples.values():
        sd.write(cells(), path)
    result_of(samples, tmp_path / "project/result.zarr")
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    shutil.rmtree(tmp_path / "project")
    np.testing.assert_array_equal(dense(sd.read(tmp_path / "copy/result.zarr").X), np.vstack([COUNTS, COUNTS])[5:])
    sd.write(_swap_two_gene_names(cells()), tmp_path / f"copy/b/cells{suffix}", overwrite=True)
    assert sd.read(tmp_path / "copy/result.zarr").X is None


def test_neither_a_run_nor_a_move_reads_the_matrix_again(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    typed_cells().write_h5ad(path := tmp_path / "project/cells.h5ad", compression="gzip")
    monkeypatch.setattr(matrix_digests, "scan", None)
    monkeypatch.setattr(input_record, "bytes_digest", None)
    sd.run({"input": path, "output": tmp_path / "project/out", "steps": [{"filter_cells": {"min_genes": 80}}]})
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert sd.read(moved / "out/result.zarr").X is not None


def test_the_checksum_of_values_never_changes_and_sees_every_bit():
    values = np.arange(24.0).reshape(4, 6) % 7
    assert matrix_digests.values_digest(array_source("", values)) == "254b21ffaa995572"
    moved, nudged = values[:, [1, 0, 2, 3, 4, 5]], values * (1 + 1e-12)
    assert len({matrix_digests.values_digest(array_source("", each)) for each in (values, moved, nudged)}) == 3


def test_a_checksum_gathered_in_part_is_completed(tmp_path):
    sd.write(ad.AnnData(sp.csr_matrix(counts())), tmp_path / "in.h5ad")
    fingerprint_while_reading(adata := sd.read(tmp_path / "in.h5ad"))
    for rows in (slice(50, 90), slice(70, 250)):
        dense(adata.X[rows])
    write_result(adata, tmp_path / "result.zarr")
    (tmp_path / "in.h5ad").touch()
    np.testing.assert_array_equal(dense(sd.read(tmp_path / "result.zarr").X), counts())


def test_a_result_of_the_first_release_finds_the_input_beside_it(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stores/format-1.zip", tmp_path)
    assert sd.read(tmp_path / "result.zarr").X is not None
