"""Every format reads back as it was written, whatever its layout."""

import gzip
import json
import os
import pickle
import shutil
import tarfile

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from support import SHARED_DATA, counts, dense, logged, shared

import scdimred as sd
from scdimred.adapter.lazy.names import cell_names, names_on_disk
from scdimred.adapter.lazy.origin import input_paths, origin_of
from scdimred.adapter.values.held import held_in
from scdimred.adapter.values.matrices import element_of, matrix_of
from scdimred.engine import budget
from scdimred.files.info import describe
from scdimred.files.reading import read_counts
from scdimred.io.formats import matrix_market
from scdimred.io.storage import decode_cache, hdf5_strings, spool
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.scan import load_dense

_EXPECTED = SHARED_DATA / "formats" / "expected.json"
EXPECTED = json.loads(_EXPECTED.read_text()) if _EXPECTED.exists() else {"expected.json": {}}


def write_mtx(folder, values, prefix="", names=("matrix.mtx", "barcodes.tsv", "features.tsv"), by_genes=True):
    folder.mkdir(parents=True, exist_ok=True)
    matrix, cells, genes = (folder / f"{prefix}{name}" for name in names)
    entries = sp.coo_matrix(values.astype(int))
    scipy.io.mmwrite(matrix, entries.T if by_genes else entries, symmetry="general")
    cells.write_text("".join(f"AAAC{i}-1\n" for i in range(len(values))))
    genes.write_text("".join(f"ID{j}\tG{j}\tGene Expression\n" for j in range(values.shape[1])))
    return matrix


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("name", EXPECTED)
def test_real_files(name):
    path, expected = shared(f"formats/{name}"), EXPECTED[name]
    if "refuse" in expected:
        with pytest.raises(sd.InputError, match=r"no gene expression|no expression matrix|no matrix|23 fewer"):
            sd.read(path)
        return
    adata = sd.read(path)
    assert adata.shape == (expected["cells"], expected["genes"])
    assert adata.X.compute().astype("f8").sum() == pytest.approx(expected["total"], abs=0.01)
    assert expected["first_cell"] in (None, adata.obs_names[0])
    assert adata.var_names[0] == expected["first_gene"]
    if "first_gene_id" in expected:
        assert adata.var["gene_ids"].iloc[0] == expected["first_gene_id"]
    for key, other in expected.get("other_matrices", {}).items():
        x = sd.read(path, layer=key.removeprefix("layers/")).X.compute()
        assert (x.shape[1], x.astype("f8").sum()) == (other["genes"], pytest.approx(other["total"], abs=0.01))
    for genome, other in expected.get("per_genome", {}).items():
        assert sd.read(path, genome=genome).X.compute().sum() == other["total"]
    assert f"{expected['cells']:,} cells" in describe(path)


@pytest.mark.parametrize("seed", range(18))
def test_any_layout_reads_back_equal(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape, dtype = rng.integers(1, 90, 2), rng.choice(["u1", "u2", "i4", "i8", "f4", "f8"])
    values = (rng.integers(0, 200, shape) * (rng.random(shape) < rng.random())).astype(dtype)
    form = (sp.csr_matrix, sp.csc_matrix, np.array)[seed % 3]
    adata = ad.AnnData(form(values), layers={"more": form(values // 2)})
    if seed % 6 == 0 or seed % 6 > 3:
        adata.write_zarr(path := tmp_path / "a.zarr", chunks=tuple(rng.integers(5, 40, 2).tolist()))
    else:
        adata.write_h5ad(path := tmp_path / "a.h5ad", compression=rng.choice([None, "gzip", "lzf"]))
    found = sd.read(path)
    np.testing.assert_array_equal(dense(found.X), values)
    np.testing.assert_array_equal(dense(found.layers["more"]), values // 2)
    np.testing.assert_array_equal(load_dense(pickle.loads(pickle.dumps(matrix_of(found)))), values)


@pytest.mark.parametrize("seed", range(8))
def test_spool_takes_entries_in_any_order(seed, monkeypatch):
    monkeypatch.setattr(spool, "BUCKET_ENTRIES", 50)
    rng = np.random.default_rng(seed)
    n, dtype = 1000, ("f4", "f8")[seed % 2]
    cells, genes, values = rng.integers(0, 200, n), rng.integers(0, 30, n), rng.integers(1, 9, n).astype(dtype)
    cells[: seed * n // 7].sort()
    held = spool.Spool("entries", 20, n, dtype)
    for batch in np.array_split(np.arange(n), 9):
        held.add(cells[batch], genes[batch], values[batch])
    expected = sp.coo_matrix((values, (cells, genes)), (203, 30)).toarray()
    np.testing.assert_array_equal(load_dense(Matrix.of(held.source((203, 30)))), expected)


@pytest.mark.parametrize("odd", [1, 70_000, -1, 0.5])
def test_gzip_is_inflated_once(odd, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_cache, "SHORTEST", 1)
    values = counts(9000)[:, 150:]
    values[5000, 7] = odd
    ad.AnnData(sp.csr_matrix(values)).write_h5ad(tmp_path / "a.h5ad", compression="gzip", compression_opts=1)
    with sd.settings.override(scratch=tmp_path):
        matrix = matrix_of(sd.read(tmp_path / "a.h5ad"))
        for rows in (slice(100, 200), slice(150, 5001, 3), slice(None), slice(7, None, 2)):
            np.testing.assert_array_equal(load_dense(matrix.take(rows)), values[rows])
        kept = list(tmp_path.glob("scdimred-*/values"))
        assert len(kept) == 2 + (odd != 1)
        for file in kept:
            os.truncate(file, 100)
        np.testing.assert_array_equal(load_dense(matrix), values)


@pytest.mark.parametrize("seed", range(4))
def test_names_are_those_that_h5py_reads(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = np.array(["".join(rng.choice(list("aé-1"), n)) for n in rng.integers(seed % 2, 40, 3000)], object)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest" if seed == 3 else None) as file:
        file.create_dataset("other", data=names[:77], dtype=h5py.string_dtype())
        file.create_dataset("names", data=names, dtype=h5py.string_dtype())
        file["names"][5] = names[5] = "rewritten"
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(hdf5_strings.read_text(file["names"])) == list(file["names"].asstr()) == list(names)
        assert list(hdf5_strings.read_text(file["names"], slice(700, 2500))) == list(names[700:2500])


def test_square_csc_is_transposed_only_when_used(tmp_path):
    ad.AnnData(sp.csc_matrix(counts(200))).write_h5ad(tmp_path / "a.h5ad")
    with sd.settings.override(scratch=tmp_path / "scratch"):
        adata = sd.read(tmp_path / "a.h5ad")
        read_counts(tmp_path / "a.h5ad")
        assert not (tmp_path / "scratch").exists()
        np.testing.assert_array_equal(dense(adata.X), counts(200))


def test_raw_carries_its_own_genes(tmp_path):
    adata = ad.AnnData(sp.csr_matrix(np.array([[1, 2, 9]] * 2, "f4")), var=pd.DataFrame(index=list("abc")))
    adata.raw = adata
    adata[:, list("cab")].copy().write_h5ad(tmp_path / "a.h5ad")
    raw = sd.read(tmp_path / "a.h5ad", layer="raw")
    assert dict(zip(raw.var_names, dense(raw.X).sum(axis=0), strict=True)) == {"a": 2, "b": 4, "c": 18}


@pytest.mark.parametrize("where", ["X", "raw", "counts", "RNA"])
def test_counts_are_found(where, tmp_path):
    adata = ad.AnnData(sp.csr_matrix(counts() if where == "X" else logged(counts())))
    adata.layers["spliced"] = sp.csr_matrix(counts() // 2)
    if where == "raw":
        adata.raw = ad.AnnData(sp.csr_matrix(counts()))
    elif where != "X":
        adata.layers[where] = sp.csc_matrix(counts())
    adata.uns |= {} if where == "X" else {"log1p": {"base": 2}}
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    for source in (path, adata):
        found = read_counts(source)
        np.testing.assert_array_equal(dense(found.X), counts())
        assert "log1p" not in found.uns
    origin = origin_of(read_counts(path))
    np.testing.assert_array_equal(dense(sd.read(origin.source, **origin.arguments).X), counts())


def test_without_counts_it_asks(tmp_path):
    adata = ad.AnnData(logged(counts()))
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    with pytest.raises(sd.InputError, match="values="):
        read_counts(path)
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(read_counts(path, values="log"))
    assert held_in(element_of(sd.read(adata, values="log"))).kind == "log"
    assert not adata.uns
    adata.uns["log1p"] = {"base": 2}
    adata.write_h5ad(path)
    assert held_in(element_of(read_counts(path))).kind == "log"
    assert held_in(element_of(sd.read(path, values="normalized"))).kind == "normalized"


def test_what_exceeds_the_budget_stays_on_disk(tmp_path):
    n = 100_002
    embedding = np.random.default_rng(0).normal(size=(n, 4)).astype("f4")
    obs = pd.DataFrame({"kind": pd.Categorical(["a", "b"] * (n // 2))}, index=[f"c{i}" for i in range(n)])
    ad.AnnData(sp.csr_matrix((n, 3)), obs, obsm={"X_pca": embedding}).write_h5ad(tmp_path / "a.h5ad")
    with sd.settings.override(memory=budget.RUNTIME + 3 * 10**6):
        adata = sd.read(sd.read(tmp_path / "a.h5ad"), obs=pd.DataFrame({"label": ["x"]}, index=["c7"]))
    assert names_on_disk(adata.obs)
    assert list(cell_names(adata, adata.obs["label"].notna().to_numpy())) == ["c7"]
    np.testing.assert_array_equal(adata.obsm["X_pca"].compute(), embedding)
    shutil.copy(tmp_path / "a.h5ad", tmp_path / "2000genes.h5ad")
    with sd.settings.override(memory=budget.RUNTIME + 3 * 10**6):
        both = sd.read(tmp_path)
    assert list(cell_names(both, slice(n - 1, n + 1))) == [f"c{n - 1}-2000genes", "c0-a"]
    np.testing.assert_array_equal(both.obsm["X_pca"].compute(), np.vstack([embedding] * 2))


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_large_text_is_not_loaded_and_not_lost(tmp_path, suffix):
    n = 100_002
    columns = {"barcode": [f"b{i}" for i in range(n)], "kind": ["b", "a"] * (n // 2)}
    obs = pd.DataFrame(columns, [f"c{i}" for i in range(n)], dtype=object)
    sd.write(ad.AnnData(sp.csr_matrix((n, 3)), obs), path := tmp_path / f"a.{suffix}")
    sd.write(ad.AnnData(sp.csr_matrix((1, 3)), pd.DataFrame(index=["last"])), other := tmp_path / "b.h5ad")
    with sd.settings.override(memory=budget.RUNTIME + 3 * 10**6):
        adata, both = sd.read(sd.read(path)), sd.read([path, other])
    assert list(adata.obs) == ["kind"] and adata.obs["kind"].dtype == "category"
    with pytest.raises(sd.InputError, match="too large to load"):
        sd.pp.subset(adata, obs={"barcode": "b1"})
    sd.pp.subset(adata, obs={"kind": "a"})
    sd.write(adata[::-3], tmp_path / "some.zarr")
    saved = ad.read_zarr(tmp_path / "some.zarr").obs
    assert saved[list(obs)].reset_index().values.tolist() == obs[1::2][::-3].reset_index().values.tolist()
    assert sd.read(both).obs["barcode"].tolist() == [*columns["barcode"], ""]


def test_matrix_market_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix_market, "PIECE_BYTES", 20_000)
    path = write_mtx(tmp_path, counts())
    np.testing.assert_array_equal(dense(sd.read(tmp_path).X), counts())
    for form in (sp.csr_matrix(counts().T / 7).tocoo(), counts().T / 7):
        scipy.io.mmwrite(path, form)
        np.testing.assert_allclose(dense(sd.read(path).X), counts() / 7, rtol=1e-7)


def test_matrix_market_as_other_programs_write_it(tmp_path):
    path = write_mtx(tmp_path, np.ones((2, 3)))
    lines = [
        "%%MatrixMarket matrix coordinate integer general",
        "",
        "3 2 3",
        " 1\t2  1e+05 ",
        "",
        "3 1 3.000000000000000000e+00",
        "3 1 2",
    ]
    path.write_bytes("\r\n".join(lines).encode())
    (tmp_path / "barcodes.tsv").write_text('"x"\n"1" "AAAC"\n"2" "AAAG"\n')
    (tmp_path / "features.tsv").write_text("NA\n0012\nNA\n")
    adata = sd.read(tmp_path)
    np.testing.assert_array_equal(dense(adata.X), [[0, 0, 5], [1e5, 0, 0]])
    assert (list(adata.obs_names), list(adata.var_names)) == (["AAAC", "AAAG"], ["NA", "0012", "NA-1"])


@pytest.mark.parametrize(
    "entry",
    [
        "4 1 1",
        "0 1 1",
        "1 3 1",
        "1 1",
        "1 1 x",
        "1 1 2 2",
        "1 1 2.5",
        "-1 1 1",
        "1 1 1\n2 2 2",
        "",
        "18446744073709551617 1 1",
    ],
)
def test_bad_matrix_market_entries(entry, tmp_path):
    write_mtx(tmp_path, np.ones((2, 3))).write_text(
        f"%%MatrixMarket matrix coordinate integer general\n3 2 1\n{entry}\n"
    )
    with pytest.raises(sd.InputError, match=r"matrix\.mtx"):
        sd.read(tmp_path)


def test_square_matrix_market_follows_its_pipeline(tmp_path):
    write_mtx(tmp_path / "tenx", counts(200))
    write_mtx(tmp_path / "kb", counts(200), "cells_x_genes.", ("mtx", "barcodes.txt", "genes.txt"), by_genes=False)
    write_mtx(tmp_path / "own", counts(200), "", ("counts.mtx", "cells.txt", "genes.txt"))
    with pytest.raises(sd.InputError, match="orientation="):
        sd.read(tmp_path / "own")
    for folder, orientation in (("tenx", None), ("kb", None), ("own", "genes_by_cells")):
        np.testing.assert_array_equal(dense(sd.read(tmp_path / folder, orientation=orientation).X), counts(200))


def test_cut_files_are_named(tmp_path):
    path = write_mtx(tmp_path / "a", counts(20))
    path.with_suffix(".mtx.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    ad.AnnData(counts(20)).write_h5ad(tmp_path / "a.h5ad")
    archives = [tmp_path / shutil.make_archive(tmp_path / "b", kind, tmp_path / "a") for kind in ("zip", "gztar")]
    for cut in (path.with_suffix(".mtx.gz"), tmp_path / "a.h5ad", *archives):
        assert sd.read(cut).shape == (20, 200)
        os.truncate(cut, cut.stat().st_size // 2)
        with pytest.raises(sd.InputError, match=cut.name):
            sd.read(cut)


def test_pipeline_folders_give_their_called_cells(tmp_path):
    for sample, filtered, raw in (
        ("lung", "outs/filtered_feature_bc_matrix", "outs/raw_feature_bc_matrix"),
        ("liver", "Solo.out/Gene/filtered", "Solo.out/Gene/raw"),
        ("skin", "outs/filtered_gene_bc_matrices/hg19", "outs/raw_gene_bc_matrices/hg19"),
    ):
        write_mtx(tmp_path / sample / filtered, counts(5))
        write_mtx(tmp_path / sample / raw, counts(9))
    assert list(sd.read(tmp_path / "lung" / "outs").obs["sample"]) == ["lung"] * 5
    assert sd.read(tmp_path).obs["sample"].value_counts().to_dict() == {"liver": 5, "lung": 5, "skin": 5}
    assert sd.read(tmp_path / "lung/outs/raw_feature_bc_matrix").n_obs == 9


def test_geo_series(tmp_path):
    for prefix, n in (("GSM1_a_filtered_", 4), ("GSM1_a_raw_", 9), ("GSM10_a_", 6)):
        write_mtx(tmp_path / "files", counts(n), prefix)
    ad.AnnData(counts(3), var=pd.DataFrame(index=[f"G{j}" for j in range(200)])).write_h5ad(
        tmp_path / "files/GSM11.h5ad"
    )
    for file in list((tmp_path / "files").iterdir()):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), 1))
        file.unlink()
    archive = shutil.make_archive(tmp_path / "GSE1_RAW", "tar", tmp_path / "files")
    adata = sd.read(archive)
    assert list(adata.obs["sample"].cat.categories) == ["GSM1_a_filtered", "GSM10_a", "GSM11"]
    np.testing.assert_array_equal(dense(adata.X), np.vstack([counts(4), counts(6), counts(3)]))
    assert sd.read(tmp_path / "files" / "GSM10_*").n_obs == 6
    assert input_paths(adata) == input_paths(archive) == [tmp_path / "GSE1_RAW.tar"]


def test_an_archive_cannot_write_outside_scratch(tmp_path):
    (tmp_path / "a.csv").write_text("x")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.csv", "../../outside.csv")
    with sd.settings.override(scratch=tmp_path / "scratch"), pytest.raises(sd.InputError, match="cannot be unpacked"):
        sd.read(tmp_path / "a.tar")
    assert not list((tmp_path / "scratch").iterdir())


def test_zipped_folder_of_a_store(tmp_path):
    ad.AnnData(sp.csr_matrix(counts(9))).write_zarr(tmp_path / "a.zarr")
    np.testing.assert_array_equal(
        dense(sd.read(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.zarr")).X), counts(9)
    )


def test_velocyto_loom(tmp_path):
    values = counts(9000)[:, 130:]
    with h5py.File(tmp_path / "a.loom", "w") as file:
        for key, each in (("matrix", values), ("layers/spliced", (values // 2).astype("u2"))):
            file.create_dataset(key, data=each.T, chunks=(64, 64), compression="gzip", compression_opts=1)
        file["col_attrs/CellID"] = np.array([f"s:{i}x" for i in range(9000)], "S")
        file["col_attrs/umap"] = np.ones((9000, 2))
        file["row_attrs/Gene"] = np.array([f"G{j // 2}" for j in range(70)], "S")
        file["row_attrs/Accession"] = np.array([f"ID{j}" for j in range(70)], "S")
    adata = sd.read(tmp_path / "a.loom")
    np.testing.assert_array_equal(dense(adata.X), values)
    np.testing.assert_array_equal(dense(adata.layers["spliced"]), values // 2)
    assert (adata.obs_names[1], adata.var_names[1], adata.var["Accession"].iloc[1]) == ("s:1x", "G0-1", "ID1")


def test_feature_types():
    path = shared("formats/mtx/v3_antibody")
    assert sd.read(path, feature_types="all").n_vars == 117
    assert sd.read(path, feature_types="Antibody Capture").n_vars == 17


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("b.h5ad", {}, "does not exist. Did you mean 'a.h5ad'"),
        ("*.loom", {}, "matches no file"),
        ("a.rds", {}, "an R object"),
        ("a.h5ad", {"layer": "count"}, "no layer 'count'"),
        ("a.h5ad", {"values": "logs"}, "Did you mean 'log'"),
        ("a.h5ad", {"orientation": "genes_by_cells"}, "no meaning"),
    ],
)
def test_refusals(name, arguments, message, tmp_path):
    ad.AnnData(counts(3)).write_h5ad(tmp_path / "a.h5ad")
    (tmp_path / "a.rds").touch()
    with pytest.raises(sd.InputError, match=message):
        sd.read(tmp_path / name, **arguments)
