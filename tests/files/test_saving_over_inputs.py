"""No way of saving an object that we opened destroys what it reads."""

import copy
import pickle

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import zarr
from support import counts, dense

import scdimred as sd
from scdimred.adapter.lazy.names import names_on_disk
from scdimred.adapter.lazy.origin import Origin, record_origin
from scdimred.files.results import write_result


def example():
    adata = ad.AnnData(sp.csr_matrix(counts()))
    adata.raw = adata
    return adata


def files_in(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """`refused(write, *arguments)` checks that the call is refused, and that no file changes."""
    monkeypatch.chdir(tmp_path)
    example().write_h5ad("d.h5ad")
    example().write_h5ad("e.h5ad")
    sd.write(example(), "data/d.zarr")

    def check(write, *arguments, **options):
        before = files_in(tmp_path)
        with pytest.raises(sd.InputError, match="would change the input"):
            write(*arguments, **options)
        assert files_in(tmp_path) == before

    return check


def logged_by_scanpy(adata):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def subset_in_place(adata):
    adata._inplace_subset_obs(np.arange(9))
    return adata


DERIVED = {
    "itself": lambda a: a,
    "view": lambda a: a[5:][:, :9],
    "copy": lambda a: a[5:].copy(),
    "deep copy": copy.deepcopy,
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
    "transposed": lambda a: a.T,
    "raw": lambda a: a[3:].copy().raw.to_adata(),
    "scanpy": logged_by_scanpy,
    "scanpy's copy": lambda a: sc.pp.log1p(a, copy=True),
    "subset in place": subset_in_place,
    "read again": lambda a: sd.read(ad.concat([a[:9], a[9:]])),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_anndatas_methods_refuse_the_source(refused, derive):
    adata, stored = derive(sd.read("d.h5ad")), derive(sd.read("data/d.zarr"))
    for _ in ("with uns", "without it"):
        refused(adata.write_h5ad, "d.h5ad")
        refused(adata.write, filename="d.h5ad", compression="gzip")
        refused(sc.write, "d.h5ad", adata)
        refused(setattr, adata, "filename", "d.h5ad")
        refused(stored.write_zarr, "data/d.zarr")
        refused(ad.io.write_h5ad, "d.h5ad", adata)
        refused(ad.io.write_zarr, "data/d.zarr", stored)
        adata.uns, stored.uns = {}, {}
    adata.write_h5ad("e.h5ad")
    np.testing.assert_array_equal(dense(ad.read_h5ad("e.h5ad").X), dense(adata.X))


def test_the_source_is_known_under_any_name(refused, tmp_path):
    adata, stored = sd.read("d.h5ad"), sd.read("data/d.zarr")
    (tmp_path / "soft.h5ad").symlink_to("d.h5ad")
    (tmp_path / "hard.h5ad").hardlink_to("d.h5ad")
    (tmp_path / "link").symlink_to("data")
    for path in ("soft.h5ad", "hard.h5ad", "data/../d.h5ad", tmp_path / "d.h5ad"):
        refused(adata.write_h5ad, path)
    refused(adata.write_zarr, ".")
    refused(adata.write_loom, "d.h5ad")
    refused(adata.write_zarr, zarr.storage.ZipStore("d.h5ad", mode="w"))
    local, url = zarr.storage.LocalStore("data/d.zarr"), (tmp_path / "data/d.zarr").as_uri()
    stores = [local, zarr.storage.StorePath(local, "X"), zarr.storage.WrapperStore(local)]
    for store in ("link/d.zarr", "data/d.zarr/X", "data", url, zarr.storage.FsspecStore.from_url(url), *stores):
        refused(stored.write_zarr, store)
    refused(stored.write_h5ad, "data/d.zarr/zarr.json")
    stored.write_zarr(memory := zarr.storage.MemoryStore())
    np.testing.assert_array_equal(dense(ad.read_zarr(memory).X), counts())


def test_a_store_of_obstore_is_known_too(refused, tmp_path):
    local = pytest.importorskip("obstore.store").LocalStore(tmp_path / "data/d.zarr")
    refused(sd.read("data/d.zarr").write_zarr, zarr.storage.ObjectStore(local))


def test_an_array_that_a_store_links_to_is_an_input(refused, tmp_path):
    example().write_zarr("real.zarr")
    (tmp_path / "linked.zarr").mkdir()
    for each in (tmp_path / "real.zarr").iterdir():
        (tmp_path / "linked.zarr" / each.name).symlink_to(each)
    refused(sd.read("linked.zarr").write_zarr, "real.zarr")


def test_a_file_that_an_h5ad_links_to_is_an_input(refused):
    with h5py.File("e.h5ad", "a") as file:
        file["layers/counts"] = h5py.ExternalLink("d.h5ad", "/X")
    refused(sd.read("e.h5ad").write_h5ad, "d.h5ad")


def test_a_url_is_an_input(refused):
    record_origin(adata := sd.read("d.h5ad"), Origin("memory://bucket/d.zarr", {}, ["memory://bucket/d.zarr"]))
    for url in ("memory://bucket/d.zarr/", "memory://bucket/d.zarr/X", "memory://bucket"):
        refused(adata.write_zarr, url)
    adata.write_zarr("memory://bucket/d.zarr2")
    np.testing.assert_array_equal(dense(ad.read_zarr("memory://bucket/d.zarr2").X), counts())


def test_a_table_is_not_replaced_by_write_csvs(refused):
    pd.DataFrame({"label": "a"}, pd.RangeIndex(300).astype(str)).to_csv("obs.csv")
    refused(sd.read("d.h5ad", obs="obs.csv").write_csvs, ".")


def test_each_joined_file_is_an_input(refused):
    for path in ("d.h5ad", "e.h5ad"):
        refused(sd.read(["d.h5ad", "e.h5ad"])[:9].write_h5ad, path)


def test_a_result_and_its_input_are_inputs(refused):
    write_result(sd.read("d.h5ad"), "result.zarr")
    result = sd.read("result.zarr")
    refused(result.write_h5ad, "d.h5ad")
    refused(result.write_zarr, "result.zarr")
    for path in ("d.h5ad", "result.zarr"):
        refused(sd.write, ad.concat([result[:9], result[9:]]), path, overwrite=True)


@pytest.mark.parametrize("part", ["X", "layers", "raw", "obsm", "uns"])
def test_a_source_that_only_one_element_reads_is_an_input(refused, part):
    other = logged_by_scanpy(pickle.loads(pickle.dumps(sd.read("d.h5ad"))))
    for adata in (sd.read("e.h5ad"), example()):
        if part in ("X", "raw"):
            setattr(adata, part, other.X if part == "X" else other)
        else:
            getattr(adata, part)["other"] = other.X
        refused(sd.write, adata, "d.h5ad", overwrite=True)
        if type(adata) is not ad.AnnData:
            refused(adata.write_h5ad, "d.h5ad")


def test_a_concatenation_knows_its_inputs_after_our_steps_too(refused):
    both = ad.concat([sd.read("d.h5ad"), sd.read("e.h5ad")], index_unique="-")
    del both.raw
    for step in (sd.pp.normalize_total, sc.pp.log1p, sd.pp.scale):
        for path in ("d.h5ad", "e.h5ad"):
            refused(sd.write, both, path, overwrite=True)
        step(both)
    refused(sd.write, both, "d.h5ad", overwrite=True)


def test_a_source_of_names_alone_is_an_input(refused):
    ad.AnnData(sp.csr_matrix((100_100, 1), dtype="f4")).write_h5ad("many.h5ad")
    with sd.settings.override(memory="350MB"):
        adata = sd.read("many.h5ad")[:300].to_memory()
    adata.uns = {}
    assert names_on_disk(adata.obs)
    refused(adata.write_h5ad, "many.h5ad")
    refused(sd.write, ad.AnnData(obs=adata.obs), "many.h5ad", overwrite=True)


def test_an_object_that_was_loaded_whole_may_replace_its_file(refused):
    sd.read("d.h5ad").to_memory().write_h5ad("d.h5ad")
    np.testing.assert_array_equal(dense(ad.read_h5ad("d.h5ad").X), counts())
