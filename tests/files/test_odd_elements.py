"""What anndata can write, we can; so can odd labels and wide tables. What nobody can write stops a run at once."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import as_form, counts, dense

import scdimred as sd
from scdimred.io.verification import verify
from scdimred.io.write import hdf5_sink, matrix_writer

both_formats = pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
LABELS = ["Mono", "Mono/Mac", "Mono_Mac", "Mono/Mac/DC", "NK/T", "", ".", "..", "/x", "x/", "a//b", "a\\b", "nul\0"]
LABELS += ["zarr.json", "_index", "_index/x", "γδ" * 100, "γδ" * 101, "__x", ".zattrs", " ", "c"]


def written(adata, path):
    """Return what plain anndata and `sd.read` find in the file."""
    sd.write(adata, path)
    assert path.suffix == ".h5ad" or "intact" in str(verify(path))
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path), sd.read(path)


def run_on(path):
    steps = ["normalize_total", "log1p"]
    sd.run({"input": path, "output": path.parent / "out", "steps": steps})
    return sd.read(path.parent / "out/result.zarr")


@both_formats
def test_any_label_can_name_a_column_or_an_entry(tmp_path, name):
    adata = ad.AnnData(counts(3))
    table = pd.DataFrame(np.arange(3.0 * len(LABELS)).reshape(3, -1), adata.obs_names, LABELS)
    adata.obs, adata.uns["deep"] = table, {"table": table, "entries": dict(zip(LABELS, range(99), strict=False))}
    adata.obsm["CD4/CD8"], adata.layers["a/b"], adata.uns["NK/T_colors"] = table, counts(3), "red"
    plain, ours = written(adata, tmp_path / name)
    for found in (ours.obs, ours.uns["deep"]["table"], ours.obsm["CD4/CD8"]):
        assert found.to_dict() == table.to_dict() and list(found) == LABELS and found.index.name is None
    assert ours.uns["deep"]["entries"] == adata.uns["deep"]["entries"] and ours.uns["NK/T_colors"] == "red"
    np.testing.assert_array_equal(dense(ours.layers["a/b"]), counts(3))
    np.testing.assert_array_equal(plain.obs, table)
    assert list(plain.obs)[:5] == ["Mono", "Mono_Mac_1", "Mono_Mac", "Mono_Mac_DC", "NK/T"]


@both_formats
def test_markers_of_a_group_whose_name_extends_another(tmp_path, name):
    groups = ["B", "Mono", "Mono/Mac"]
    adata = ad.AnnData(counts(12), obs={"type": groups * 4})
    sd.pp.log1p(adata)
    sd.tl.rank_genes_groups(adata, "type")
    plain, ours = (each.uns["rank_genes_groups"] for each in written(adata, tmp_path / name))
    assert list(plain["names"].dtype.names) == list(ours["names"].dtype.names) == groups
    assert ours["pts"].to_dict() == adata.uns["rank_genes_groups"]["pts"].to_dict()


def test_markers_of_1500_groups_go_into_h5ad(tmp_path):
    adata = ad.AnnData(counts(3000)[:, -4:], obs={"guide": [f"guide_{cell // 2:05}" for cell in range(3000)]})
    sd.pp.log1p(adata)
    sd.tl.rank_genes_groups(adata, "guide", pts=False)
    for back in written(adata, tmp_path / "a.h5ad"):
        for field in ("names", "scores"):
            found, expected = (each.uns["rank_genes_groups"][field] for each in (back, adata))
            assert found.dtype.names == expected.dtype.names and found.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", ["O", "f4", "f8"])
def test_records_beyond_the_limit_of_hdf5_become_a_table(tmp_path, kind):
    most = hdf5_sink.TYPE_BYTES // (200 + hdf5_sink.FIELD_BYTES)
    names, values = [f"{number:0200}" for number in range(most + 1)], np.array(["1", "2"]).astype(kind)
    uns = {str(n): np.rec.fromarrays([values] * n, names=names[:n]) for n in (most, most + 1)}
    plain, ours = written(ad.AnnData(counts(2), uns=uns), tmp_path / "a.h5ad")
    assert len(plain.uns[str(most)].dtype) == most and list(plain.uns[str(most + 1)].columns) == names
    for key, records in uns.items():
        assert ours.uns[key].dtype.names == records.dtype.names and ours.uns[key].tolist() == records.tolist()


def test_a_table_of_thousands_of_columns_goes_into_h5ad(tmp_path):
    table = pd.DataFrame(np.arange(4200.0)[None], columns=[f"guide {number}" for number in range(4200)])
    sd.write(ad.AnnData(counts(1), uns={"table": table}), tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad") as file:
        assert list(file["uns/table"].attrs["column-order"]) == list(table) and file["uns/table/guide 4199"][0] == 4199


@both_formats
def test_an_anndata_inside_uns_survives_a_write_and_a_run(tmp_path, name):
    inner = ad.AnnData(sp.csr_matrix(counts(5)), obs={"size": range(5)}, layers={"fold": np.full((5, 200), np.nan)})
    inner.raw, inner.uns["deeper"] = inner[:, :3].copy(), ad.AnnData(obs=inner.obs)
    uns = {"milo": {"nhoods": inner}, "lazy": as_form(counts(4), "csr file", tmp_path)}
    for back in (*written(ad.AnnData(counts(), uns=uns), tmp_path / name), run_on(tmp_path / name)):
        found = back.uns["milo"]["nhoods"]
        np.testing.assert_array_equal(dense(found.X), counts(5))
        np.testing.assert_array_equal(dense(found.raw.X), counts(5)[:, :3])
        np.testing.assert_array_equal(dense(back.uns["lazy"].X), counts(4))
        assert np.isnan(found.layers["fold"]).all() and found.uns["deeper"].obs["size"].tolist() == [0, 1, 2, 3, 4]


def test_a_run_saves_the_index_column_that_seuratdisk_lists(tmp_path):
    adata = ad.AnnData(sp.csr_matrix(counts()))
    adata.raw = adata.copy()
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        del file["raw/var"]
        var = file.create_group("raw/var")
        var["_index"] = np.array(list(adata.var_names), h5py.string_dtype())
        var.attrs.update({"_index": "_index", "encoding-type": "dataframe", "encoding-version": "0.1.0"})
        var.attrs["column-order"] = np.array(["_index"], h5py.string_dtype())
    result = run_on(path)
    for back in (result, *written(result, tmp_path / "b.h5ad")):
        assert list(back.raw.var["_index"]) == list(back.raw.var_names) == list(adata.var_names)


@both_formats
def test_an_index_keeps_a_name_that_a_column_has_too(tmp_path, name):
    obs = pd.DataFrame({"cell": ["a", "b"]}, pd.Index(["a", "b"], name="cell"))
    var = pd.DataFrame({"symbol": ["A", "A"]}, pd.Index(["A", "A-1"], name="symbol"))
    plain, ours = written(ad.AnnData(np.ones((2, 2)), obs=obs, uns={"genes": var}), tmp_path / name)
    for found, expected in ((plain.obs, obs), (ours.obs, obs), (ours.uns["genes"], var)):
        assert found.index.name == expected.index.name and found.to_dict() == expected.to_dict()
    assert plain.uns["genes"].to_dict() == var.to_dict()


@both_formats
def test_indices_are_as_wide_as_the_offsets(tmp_path, name, monkeypatch):
    monkeypatch.setattr(matrix_writer, "MOST_NARROW_ENTRIES", 100)
    plain, ours = written(ad.AnnData(sp.csr_matrix(counts())), tmp_path / name)
    plain.X.eliminate_zeros()  # fails under anndata 0.12 if the two types differ
    for back in (plain, ours):
        np.testing.assert_array_equal(dense(back.X), counts())
    if name == "a.h5ad":
        with h5py.File(tmp_path / name) as file:
            assert file["X/indices"].dtype == file["X/indptr"].dtype == np.int64


@both_formats
def test_values_come_back_as_from_anndatas_own_file(tmp_path, name):
    uns = {
        "half": np.float16([1, 2]),
        "complex": np.array([1j]),
        "matrix of text": np.array([["a", "b"], ["c", "d"]]),
        "no words": [],
        "masked": np.ma.masked_array([1, 2], [0, 1]),
        "numbers as categories": pd.Categorical([1.5, None, 3]),
        "no categories": pd.Categorical([]),
        "no rows": pd.DataFrame({"a": np.empty(0)}),
        "categorical index": pd.DataFrame({"a": [1, 2]}, pd.CategoricalIndex(["x", "y"], name="group")),
        "records of arrays": np.ones(2, [("z", "f4", (3,)), ("id", "i4")]),
        "records in a grid": np.ones((2, 2), [("z", "c8")]),
    }
    ad.AnnData(counts(2), uns=uns).write_h5ad(tmp_path / "theirs.h5ad")
    theirs, ours = ad.read_h5ad(tmp_path / "theirs.h5ad"), written(ad.AnnData(counts(2), uns=uns), tmp_path / name)[1]
    for key, expected in theirs.uns.items():
        if isinstance(expected, pd.DataFrame | pd.Categorical):
            assert expected.equals(ours.uns[key]), key
        elif expected.dtype.names:
            np.testing.assert_equal(
                [ours.uns[key][field] for field in expected.dtype.names],
                [expected[field] for field in expected.dtype.names],
            )
        else:
            np.testing.assert_array_equal(ours.uns[key], expected, key)


@both_formats
def test_a_type_that_only_anndata_knows_is_written_by_it(tmp_path, name):
    awkward = pytest.importorskip("awkward")
    chains = [[{"locus": "TRA", "umis": 3}], [], [{"locus": "TRB", "umis": None}]]
    for back in written(ad.AnnData(counts(3), obsm={"airr": awkward.Array(chains)}), tmp_path / name):
        assert back.obsm["airr"].tolist() == chains


@both_formats
def test_an_accessor_of_the_newest_anndata_is_written_by_it(tmp_path, name):
    if not hasattr(ad, "WriteCompat"):
        pytest.skip("needs anndata 0.14")
    reference = ad.acc.A.obs["type"]
    assert all(
        back.uns["by"] == reference for back in written(ad.AnnData(counts(2), uns={"by": reference}), tmp_path / name)
    )


def test_text_that_hdf5_cannot_hold_is_named(tmp_path):
    with pytest.raises(sd.InputError, match=r"uns/note cannot go into h5ad.*zarr"):
        sd.write(ad.AnnData(counts(2), uns={"note": "a\0b"}), tmp_path / "a.h5ad")


def test_a_run_stops_before_its_first_step_if_the_result_could_not_be_saved(tmp_path):
    values = counts()
    values[299, 7] = np.nan  # any pass would stop at this
    ad.AnnData(values).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file["uns/image"] = np.void(b"opaque bytes")
    with pytest.raises(sd.InputError, match="uns/image holds"):
        run_on(path)
    with pytest.raises(sd.InputError, match=r"\.loom files cannot be written"):
        sd.run({"input": path, "output": tmp_path / "other", "steps": ["log1p", {"write": {"path": "a.loom"}}]})
