"""Sound files in rare encodings open, and unusable ones are refused with their cause."""

import gzip
import inspect
import shutil
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from support import counts, dense

import scdimred as sd
from scdimred.cli import main
from scdimred.files.info import describe

VALUES = counts(12)


def refusal(capsys, *words):
    """Run a command that must exit with 2, and return its message."""
    assert main(list(map(str, words))) == 2
    return capsys.readouterr().err


@pytest.mark.skipif("compat" not in inspect.signature(ad.io.write_elem).parameters, reason="needs anndata 0.14")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_every_element_written_with_compat_0_14(suffix, tmp_path):
    stored = ad.AnnData(sp.csr_matrix(VALUES), obsp={"graph": sp.eye(12, format="csr")})
    stored.obs = stored.obs.assign(
        text=[f"t{i}" for i in range(12)],
        whole=pd.array([1, None] * 6),
        flag=pd.array([True, None] * 6),
        rank=pd.Categorical([3, 1] * 6, ordered=True),
    )
    table = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]})
    stored.uns |= {"none": None, "empty": {}, "table": table, "no columns": table[[]], "list": ["a", "b"]}
    stored.uns["inner"] = ad.AnnData(VALUES[:2], layers={"twice": VALUES[:2] * 2})
    getattr(stored, f"write_{suffix}")(path := tmp_path / f"a.{suffix}", compat="0.14")
    adata, expected = sd.read(path), getattr(ad, f"read_{suffix}")(path)
    np.testing.assert_array_equal(dense(adata.X), VALUES)
    np.testing.assert_array_equal(dense(adata.obsp["graph"]), np.eye(12))
    pd.testing.assert_frame_equal(adata.obs, expected.obs, check_dtype=False, check_index_type=False)
    for key in ("table", "no columns"):
        assert adata.uns[key].to_dict("split") == expected.uns[key].to_dict("split")
    assert (adata.uns["none"], adata.uns["empty"], list(adata.uns["list"])) == (None, {}, ["a", "b"])
    np.testing.assert_array_equal(adata.uns["inner"].layers["twice"], VALUES[:2] * 2)
    assert "12 cells or samples × 200 genes" in describe(path)


def test_an_x_of_none_as_anndata_0_12_0_wrote_it(tmp_path):
    ad.AnnData(VALUES, layers={"counts": VALUES}).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        for key in ("X", "raw"):
            file.pop(key, None)
            file.create_dataset(key, data=h5py.Empty("f")).attrs.update(
                {"encoding-type": "null", "encoding-version": "0.1.0"}
            )
    np.testing.assert_array_equal(dense(sd.read(path, layer="counts").X), VALUES)
    assert "layer counts" in describe(path)
    with pytest.raises(sd.InputError, match=r"X is absent.*'counts'"):
        sd.read(path)


def test_filters_of_hdf5plugin(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    adata = ad.AnnData(sp.csr_matrix(VALUES), layers={"dense": VALUES, "by genes": sp.csc_matrix(VALUES)})
    adata.write_h5ad(tmp_path / "a.h5ad", compression=plugin.FILTERS["zstd"])
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        file.create_dataset("layers/blosc", data=VALUES, **plugin.Blosc())
    # Another process, since this one has registered the filters.
    script = """if True:
        import sys, scdimred as sd
        sys.modules["hdf5plugin"] = None
        try:
            sd.read("a.h5ad")
        except sd.InputError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        sd.convert("a.h5ad", "b.h5ad")"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "pip install '.[filters]'" in done.stdout
    copy = ad.read_h5ad(tmp_path / "b.h5ad")
    for matrix in (copy.X, *(copy.layers[key] for key in ("dense", "by genes", "blosc"))):
        np.testing.assert_array_equal(dense(matrix), VALUES)


def test_an_unknown_filter_is_named(tmp_path):
    pytest.importorskip("hdf5plugin")
    ad.AnnData(VALUES).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file.create_dataset("layers/odd", VALUES.shape, "f4", compression=40000, allow_unknown_filter=True)
    with pytest.raises(sd.InputError, match="HDF5 filter 40000"):
        sd.read(path)


def test_sound_files_are_not_called_damaged(tmp_path):
    ad.AnnData(VALUES, obsm={"new": VALUES}).write_h5ad(tmp_path / "newer.h5ad")
    with h5py.File(tmp_path / "newer.h5ad", "r+") as file:
        file["obsm/new"].attrs["encoding-version"] = "9.0.0"
    zarr.create_array(tmp_path / "array.zarr", data=VALUES)
    ad.AnnData(sp.csr_matrix(VALUES) * 0).write_zarr(tmp_path / "zeros.zarr")
    for name, cause in (("newer.h5ad", "upgrade anndata"), ("array.zarr", "not an array"), ("zeros.zarr", "zeros")):
        with pytest.raises(sd.InputError, match=cause) as refused:
            dense(sd.read(tmp_path / name).X)
        assert "is damaged" not in str(refused.value)


def test_records_of_a_pyscenic_loom(tmp_path):
    embedding = np.rec.fromarrays(VALUES[:, -2:].T, names=["_X", "_Y"])
    regulons = np.rec.fromarrays([np.arange(200) % 2, np.arange(200) // 150], names=["SOX2_(+)", "PAX6_(+)"])
    with h5py.File(path := tmp_path / "a.loom", "w") as file:
        file["matrix"], file["col_attrs/Embedding"], file["row_attrs/Regulons"] = VALUES.T, embedding, regulons
        file["col_attrs/CellID"] = np.array([f"c{i}" for i in range(12)], "S")
        file["col_attrs/nGene"] = np.arange(12)
        file["row_attrs/Gene"] = np.array([f"G{j}" for j in range(200)], "S")
    sd.write(sd.read(path), tmp_path / "a.h5ad")
    for adata in (sd.read(path), ad.read_h5ad(tmp_path / "a.h5ad")):
        assert (list(adata.obs), list(adata.var)) == (["nGene"], [])
        np.testing.assert_array_equal(adata.obsm["Embedding"][["_X", "_Y"]], VALUES[:, -2:])
        assert list(adata.varm["Regulons"].query("`PAX6_(+)` == 1").index) == [f"G{j}" for j in range(150, 200)]
    assert describe(path).splitlines()[-2].split() == ["obsm", "Embedding"]


def test_a_list_of_symbols_beside_a_10x_sample(tmp_path):
    genes = ["ACTB", "CD3D", "LYZ"]
    full = [f"ENSG{number:011}\t{gene}\tGene Expression" for number, gene in enumerate(genes, 1)]
    for sample, rows in {"a": genes[::-1], "b": full}.items():
        (folder := tmp_path / sample).mkdir()
        scipy.io.mmwrite(folder / "matrix.mtx", sp.coo_matrix([[1], [20], [300]]))
        (folder / "barcodes.tsv").write_text("AAACCCGGGTTT-1\n")
        (folder / "features.tsv").write_text("\n".join([*rows, ""]))
    adata = sd.read([tmp_path / "a", tmp_path / "b"])
    assert dense(adata[:, genes].X).tolist() == [[300, 20, 1], [1, 20, 300]]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip", "a.h5ad.gz"])
def test_an_archive_larger_than_scratch_is_refused_before_unpacking(name, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "files").mkdir()
    for part in "ab":  # either would fit alone
        (folder / f"{part}.h5ad").write_bytes(bytes(600_000))
    for kind in ("gztar", "zip"):
        shutil.make_archive(tmp_path / "a", kind, folder)
    (tmp_path / "a.h5ad.gz").write_bytes(gzip.compress(bytes(1_200_000)))
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    message = refusal(capsys, "convert", tmp_path / name, tmp_path / "out.zarr", "--scratch", tmp_path / "scratch")
    assert f"{name} cannot be unpacked. Cannot put 1.2 MB in the scratch folder" in message
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("steps: " + "[" * 2000, "line 3: lists and mappings are nested over 40 deep"),
        ("steps: " + "{a: " * 200 + "}" * 200, "line 3: lists and mappings are nested over 40 deep"),
        ("steps: &all [*all]", "line 3: a list or mapping contains itself"),
        ("labels:\xa0kind\nbatch: day", "line 3: a no-break space"),
        ("steps:\n- pca:\n\xa0\xa0\xa0\xa0seed: 1", "line 5: a no-break space"),
    ],
    ids=["lists", "mappings", "alias", "space after a key", "indent"],
)
def test_a_config_that_yaml_cannot_take(line, cause, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text(f"input: a.h5ad\noutput: out\n{line}\n", "utf-8")
    assert cause in refusal(capsys, "run", config)


@pytest.mark.parametrize("row", [1, 30_000], ids=["first rows", "far down"])
@pytest.mark.parametrize("role", ["counts", "long", "labels", "sheet"])
def test_a_nul_in_a_table(role, row, tmp_path, capsys):
    ad.AnnData(VALUES).write_h5ad(data := tmp_path / "a.h5ad")
    header = {"counts": "gene,s1,s2", "long": "gene,cell,count", "labels": "kind,cell,n", "sheet": "path,name,n"}[role]
    rows = [f"gene{'_' * 80}{number},{number},1" for number in range(row)]
    (table := tmp_path / "a.csv").write_text("\n".join([header, *rows, "AC\0TB,1,1\n"]))
    source = [data, "--obs", table] if role == "labels" else [table]
    message = refusal(capsys, "convert", *source[:1], tmp_path / "out.h5ad", *source[1:])
    assert "a.csv has a NUL character after 'AC'" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('gene,s1,s2\nLYZ,1,2\n"ACTB\nbeta",3,4\nCD3D,5,6\nVIM,7,8\n', "unpaired quote"),
        ("sample,path,cells\na,a.h5ad,12\nTotal,,12\n", "a row without a path: 'Total,,12'"),
    ],
    ids=["line break", "row of totals"],
)
def test_a_bad_row_is_shown(text, cause, tmp_path, capsys):
    (table := tmp_path / "a.csv").write_text(text)
    assert cause in refusal(capsys, "convert", table, tmp_path / "out.h5ad")


@pytest.mark.parametrize(
    ("typed", "read", "warning"),
    [
        (["M\xfcller", "Mu\u0308ller", "NA", "rod"], ["M\xfcller", "M\xfcller", "missing", "rod"], ""),
        (["control", "Control", "stim", "stim"], None, "'Control' and 'control', which count as different labels"),
        (["control", "control.", "stim", "stim"], None, "'control' and 'control.', which count as different labels"),
        (["0.5", "1.5", "about 2", "4"], None, "'about 2' among numbers, so it is read as labels"),
        (["CD4+", "CD4-", "1", "2"], None, ""),
    ],
)
def test_slips_in_a_column_of_labels(typed, read, warning, tmp_path, caplog):
    ad.AnnData(VALUES[:4], pd.DataFrame(index=list("abcd"))).write_h5ad(tmp_path / "a.h5ad")
    pd.DataFrame({"cell": list("abcd"), "kind": typed}).to_csv(tmp_path / "a.csv", index=False)
    adata = sd.read(tmp_path / "a.h5ad", obs=tmp_path / "a.csv")
    assert list(adata.obs["kind"].astype(object).fillna("missing")) == (read or typed)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_a_run_on_identical_cells(tmp_path, capsys):
    ad.AnnData(sp.csr_matrix(np.tile(VALUES[0], (200, 1)))).write_h5ad(tmp_path / "a.h5ad")
    assert "the 200 cells are identical" in refusal(capsys, "run", tmp_path / "a.h5ad", "--out", tmp_path / "out")
