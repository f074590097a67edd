"""Files whose values lie elsewhere, are encoded in newer ways, or change after they were opened."""

import inspect
import os
import shutil
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from support import counts, dense

import scdimred as sd
from scdimred.adapter.lazy.names import cell_names
from scdimred.adapter.lazy.origin import input_paths
from scdimred.engine import budget
from scdimred.files.info import describe

OURS, THEIRS = counts(12), counts(12)[::-1] + 1
CHANGED = "changed or removed after it was opened"


def linked_pair(folder, form):
    for name, values in (("main", OURS), ("other", THEIRS)):
        obs = pd.DataFrame(index=[f"{name}{i}" for i in range(12)])
        ad.AnnData(form(values), obs, layers={"own": form(values * 2)}).write_h5ad(folder / f"{name}.h5ad")
    return folder / "main.h5ad"


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix, np.array])
def test_links_lead_to_their_targets(form, tmp_path):
    with h5py.File(path := linked_pair(tmp_path, form), "r+") as file:
        file["layers/counts"] = h5py.ExternalLink("other.h5ad", "/X")
        file["layers/soft"] = h5py.SoftLink("/layers/own")
        file["layers/both"] = h5py.SoftLink("/layers/counts")
        del file["obs"]
        file["obs"] = h5py.ExternalLink("other.h5ad", "/obs")
    adata = sd.read(path)
    assert adata.obs_names[0] == "other0"
    for layer, values in ((None, OURS), ("counts", THEIRS), ("soft", OURS * 2), ("both", THEIRS)):
        np.testing.assert_array_equal(dense(sd.read(path, layer=layer).X), values)
    assert input_paths(adata) == input_paths(path) == [path, tmp_path / "other.h5ad"]
    with pytest.raises(sd.InputError, match="would change the input"):
        sd.write(adata, tmp_path / "other.h5ad", overwrite=True)
    ad.AnnData(form(OURS)).write_h5ad(tmp_path / "other.h5ad")
    with pytest.raises(sd.InputError, match=CHANGED):
        dense(adata.layers["counts"])
    (tmp_path / "other.h5ad").unlink()
    with pytest.raises(sd.InputError, match=r"other\.h5ad.*missing"):
        sd.read(path)


@pytest.mark.parametrize("kind", ["virtual", "external", "external, relative"])
def test_values_kept_in_another_file(kind, tmp_path, monkeypatch):
    source = tmp_path / ("other.h5ad" if kind == "virtual" else "values.bin")
    with h5py.File(path := linked_pair(tmp_path, np.array), "r+") as file:
        del file["X"]
        if kind == "virtual":
            layout = h5py.VirtualLayout(THEIRS.shape, "f4")
            layout[:] = h5py.VirtualSource(source.name, "X", THEIRS.shape)
            file.create_virtual_dataset("X", layout)
        else:
            THEIRS.tofile(source)
            name = source.name if "relative" in kind else str(source)
            file.create_dataset("X", THEIRS.shape, "f4", external=[(name, 0, THEIRS.nbytes)])
    if "relative" in kind:
        with pytest.raises(sd.InputError, match="working directory"):
            sd.read(path)
        monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(dense((adata := sd.read(path)).X), THEIRS)
    source.unlink() if kind == "virtual" else os.truncate(source, 100)  # HDF5 would read either as zeros
    with pytest.raises(sd.InputError, match=CHANGED):
        dense(adata.X)
    with pytest.raises(sd.InputError, match=f"{source.name}, which is missing or cut short"):
        sd.read(path)


@pytest.mark.skipif("compat" not in inspect.signature(ad.io.write_elem).parameters, reason="needs anndata 0.14")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_keys_that_anndata_stores_by_number(suffix, tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical(list("ab") * 6), "a/b": range(12)}, [f"c{i}" for i in range(12)])
    stored = ad.AnnData(np.log2(1 + OURS), obs.rename_axis("cell"), layers={"counts": sp.csr_matrix(OURS)})
    stored.obsm["X_pca"], stored.obsm["table"], stored.varm["PCs"] = OURS[:, :2], stored.obs.copy(), OURS.T
    stored.uns |= {"log1p": {"base": 2}, "keys": {"x/y": {"z": 1}}}
    stored.raw = stored.copy()
    getattr(stored, f"write_{suffix}")(path := tmp_path / f"a.{suffix}", compat="0.14")
    adata = sd.read(path)
    assert (adata.uns["log1p"], adata.uns["keys"]) == ({"base": 2}, {"x/y": {"z": 1}})
    for frame in (adata.obs, adata.obsm["table"]):
        assert frame.reset_index().to_dict() == stored.obs.reset_index().to_dict()
    np.testing.assert_array_equal(dense(adata.layers["counts"]), OURS)
    np.testing.assert_array_equal(adata.obsm["X_pca"], OURS[:, :2])
    np.testing.assert_array_equal(adata.raw.varm["PCs"], OURS.T)
    assert all(word in describe(path) for word in ("layer counts", "kind (2)", "X_pca"))


def test_entities_in_a_loom_file(tmp_path):
    texts = ["γδ T", "R&D", "a&notb"]
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"] = np.eye(3)
        for key in ("col_attrs/CellID", "col_attrs/kind", "row_attrs/Gene"):
            file[key] = np.array([text.encode("ascii", "xmlcharrefreplace") for text in texts])
    adata = sd.read(tmp_path / "a.loom")
    assert list(adata.obs_names) == list(adata.obs["kind"]) == list(adata.var_names) == texts


def foreign_store(path, version, n=12):
    """Written by anndata, with dense arrays of two chunks by two, of which the first is left out for being zeros."""
    values = np.arange(n * 4, dtype="f4").reshape(n, 4)
    values[: n // 2, :2] = 0
    root = zarr.create_group(path, zarr_format=version)
    obs = pd.DataFrame(index=pd.Index([f"c{i}" for i in range(n)], dtype=object))
    ad.io.write_elem(root, "/", ad.AnnData(obs=obs, var=pd.DataFrame(index=pd.Index(list("abcd"), dtype=object))))
    ad.io.write_elem(root["layers"], "sparse", sp.csr_matrix(values))
    for key in ("X", "layers/dense", "obsm/X_pca"):
        attributes = {"encoding-type": "array", "encoding-version": "0.2.0"}
        root.create_array(key, data=values, chunks=(n // 2, 2), attributes=attributes, overwrite=True)
    return values


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("layer", [None, "dense"])
@pytest.mark.parametrize("edit", ["rewritten", "overwritten", "copied with its date", "added", "removed"])
def test_chunks_edited_in_place_are_refused(edit, layer, version, tmp_path):
    values, key = foreign_store(path := tmp_path / "a.zarr", version), "layers/dense" if layer else "X"
    adata, array = sd.read(path), zarr.open_array(path / key, mode="r+")
    chunk, other = (path / key / array.metadata.encode_chunk_key(each) for each in ((1, 1), (1, 0)))
    match edit:
        case "rewritten":
            array[-1, -1] = 7
        case "overwritten":
            chunk.write_bytes(other.read_bytes())
        case "copied with its date":
            shutil.copy2(other, chunk)
        case "added":
            array[0, 0] = 7
        case "removed":
            chunk.unlink()
    with pytest.raises(sd.InputError, match=CHANGED):
        dense(adata.layers[layer] if layer else adata.X)
    np.testing.assert_array_equal(dense(adata.layers["sparse"]), values)
    np.testing.assert_array_equal(dense(sd.read(path, layer=layer).X), array[:])


def test_edits_to_what_stayed_on_disk_are_refused(tmp_path):
    foreign_store(path := tmp_path / "a.zarr", 3, n=100_002)
    with sd.settings.override(memory=budget.RUNTIME + 3 * 10**6):
        adata = sd.read(path)
    index = zarr.open_group(path, mode="r+")["obs/_index"]
    (index if isinstance(index, zarr.Array) else index["values"])[0] = "other"
    zarr.open_array(path / "obsm/X_pca", mode="r+")[-1] = 1
    zarr.open_array(path / "layers/sparse/data", mode="r+")[0] = 1
    for use in (lambda: cell_names(adata, slice(2)), adata.obsm["X_pca"].compute, adata.layers["sparse"].compute):
        with pytest.raises(sd.InputError, match=CHANGED):
            use()


def test_new_permissions_and_dates_in_the_future_are_no_edit(tmp_path):
    values = foreign_store(path := tmp_path / "a.zarr", 3)
    os.utime(path / "X/c/1/1", (2**33, 2**33))
    np.testing.assert_array_equal(dense(sd.read(path).X), values)
    adata = sd.read(path)
    subprocess.run(["chmod", "-R", "go+rX", path], check=True)
    np.testing.assert_array_equal(dense(adata.layers["dense"]), values)


GUEST = """
import csv, sys
{before}
from numcodecs import blosc
blosc.use_threads = True
blosc.set_nthreads(3)
csv.field_size_limit(1000)
import scdimred as sd
from pathlib import Path

def unchanged():
    assert (blosc.use_threads, blosc.get_nthreads(), csv.field_size_limit()) == (True, 3, 1000)

sd.read, sd.write, sd.pp
unchanged()
folder, note = Path(sys.argv[1]), "a, b " * 50_000 + "c"
(folder / "a.csv").write_text(f'cell,note,ACTB,LYZ\\nc1,"{{note}}",1,2\\nc2,"{{note}}",3,4\\n')
sd.write(sd.read(folder / "a.csv"), folder / "a.zarr")
adata = sd.read(folder / "a.zarr")
assert adata.X.compute().sum() == 10 and adata.obs["note"].iloc[1] == note
unchanged()
"""


@pytest.mark.parametrize("before", ["", "import scdimred"])
def test_the_settings_of_csv_and_blosc_are_left_alone(before, tmp_path):
    subprocess.run([sys.executable, "-c", GUEST.format(before=before), tmp_path], check=True)
