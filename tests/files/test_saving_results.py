"""`sd.save` writes what changed back into a result, and loses nothing."""

import json
import multiprocessing
import os
import shutil
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import counts, dense, logged

import scdimred as sd
from scdimred.adapter.lazy.names import names_on_disk
from scdimred.adapter.steps.declaration import Key
from scdimred.adapter.steps.outdating import record_subject
from scdimred.files import assembling, saving
from scdimred.files.results import write_result
from scdimred.io.formats import anndata_layout
from scdimred.io.verification import verify
from scdimred.io.write import atomic

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
PROCESSES = multiprocessing.get_context("fork")  # a spawned one would take seconds to import the package
GROUPS = np.arange(300) % 3


@pytest.fixture
def path(tmp_path):
    obs = pd.DataFrame({"note": [f"note {n}" for n in range(300)]}, [f"cell {n}" for n in range(300)])
    sd.write(ad.AnnData(sp.csr_matrix(counts()), obs=obs), tmp_path / "in.h5ad")
    adata = sd.read(tmp_path / "in.h5ad")
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    adata.obs["leiden"], adata.obs["depth"] = pd.Categorical(GROUPS.astype(str)), np.arange(300.0)
    adata.obsm["X_pca"], adata.obsm["X_umap"] = counts()[:, :20].copy(), counts()[:, :2].copy()
    adata.obsp["connectivities"] = sp.csr_matrix(np.eye(300, k=1, dtype="f4"))
    adata.uns["record"] = {"params": {"k": 1}}
    write_result(adata, tmp_path / "result.zarr")
    return tmp_path / "result.zarr"


def leave_on_disk(monkeypatch):
    """Make the names, the text and the embeddings of a small result stay on disk, as those of an atlas do."""
    for module in (assembling, anndata_layout):
        monkeypatch.setattr(module, "names_fit", lambda n_cells: False)
    monkeypatch.setattr(anndata_layout, "IN_MEMORY_SHARE", 0)


def inodes(path):
    return {each.relative_to(path).as_posix(): each.stat().st_ino for each in path.rglob("*") if each.is_file()}


def plain(path):
    assert "intact" in str(verify(path))
    return ad.read_zarr(path)


def test_new_changed_and_deleted_entries_are_saved(path):
    result = sd.read(path)
    result.obs.insert(0, "NK/T", GROUPS == 1)
    result.obs["leiden"] = result.obs["leiden"].cat.rename_categories({"0": "γδ T"})
    result.obs.loc["cell 7", "depth"] = -1
    result.var["rank"] = pd.array([None, *range(1, result.n_vars)], "Int64")
    result.obsm["X_umap"][5, 1] = 99
    result.obsm["table"] = pd.DataFrame({"a": GROUPS}, result.obs_names)
    result.obsp["connectivities"].data[3] = 0.5
    result.varm["loadings"] = np.ones((result.n_vars, 2))
    result.uns["record"]["params"]["k"] = 2
    del result.obs["note"], result.obsm["X_pca"], result.uns["log1p"]
    sd.save(result)
    for back in (plain(path), sd.read(path)):
        assert list(back.obs) == ["NK/T", "leiden", "depth"] and set(back.obsm) == {"X_umap", "table"}
        assert back.obs.to_numpy().tolist() == result.obs.to_numpy().tolist()
        assert back.obs["depth"].iloc[7] == -1 and back.var["rank"].isna().sum() == 1
        assert back.obsm["X_umap"][5, 1] == 99 and back.obsm["table"]["a"].tolist() == GROUPS.tolist()
        assert back.obsp["connectivities"][3, 4] == 0.5 and back.varm["loadings"].shape == (result.n_vars, 2)
        assert back.uns["record"]["params"]["k"] == 2 and "log1p" not in back.uns
    np.testing.assert_allclose(dense(back.X), logged(counts()), rtol=1e-5)
    assert sorted(each.name for each in path.parent.iterdir()) == ["in.h5ad", "result.zarr"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_the_change_is_written_and_readers_go_on(path, monkeypatch, on_disk):
    if on_disk:
        leave_on_disk(monkeypatch)
    result, other, before = sd.read(path), sd.read(path), inodes(path)
    assert names_on_disk(result.obs) == on_disk
    sd.save(result.copy())
    assert inodes(path) == before
    for name in ("first", "second"):
        result.obs[name] = GROUPS
        sd.save(result)
    written = {name for name, inode in inodes(path).items() if inode != before.get(name)}
    columns = {f"obs/{name}/{file}" for name in ("first", "second") for file in ("zarr.json", "c/0")}
    assert columns <= written <= columns | {"zarr.json", "obs/zarr.json", "var/zarr.json"}
    for each in (result, other):
        assert each.obs_names[7] == "cell 7"
        np.testing.assert_array_equal(each.obsm["X_pca"], counts()[:, :20])
    assert plain(path).obs["note"].iloc[7] == "note 7"


def test_a_lazy_entry_that_was_replaced_is_never_read_as_the_old_one(path, monkeypatch):
    leave_on_disk(monkeypatch)
    result, other = sd.read(path), sd.read(path)
    result.obsm["X_pca"] = result.obsm["X_pca"] * 2
    result.obsm["renamed"] = result.obsm.pop("X_umap")
    sd.save(result)
    np.testing.assert_array_equal(result.obsm["X_pca"], 2 * counts()[:, :20])
    np.testing.assert_array_equal(result.obsm["renamed"], counts()[:, :2])
    for key in ("X_pca", "X_umap"):
        with pytest.raises(sd.InputError, match="Read it again"):
            np.asarray(other.obsm[key])
    before = inodes(path)
    sd.save(result)
    assert inodes(path) == before


def test_markers_stay_until_their_groups_change(path, monkeypatch):
    """The run kept only some cells, so their rows in the result are not those that the markers recorded."""
    leave_on_disk(monkeypatch)
    adata = sd.read(path)[np.arange(300) % 7 > 0].copy()
    adata.uns["markers"] = {"params": {"groupby": "leiden"}}
    record_subject(adata, Key("obs", "leiden"), [Key("uns", "markers")])
    write_result(adata, path := path.with_name("filtered.zarr"))
    result = sd.read(path)
    sd.save(_with(result, leiden=result.obs["leiden"].cat.rename_categories(["T", "B", "NK"])))
    assert "markers" in plain(path).uns
    sd.save(_with(result, leiden=result.obs["leiden"].to_numpy()[::-1]))
    assert "markers" not in plain(path).uns and "markers" in plain(path).uns["outdated"]


def test_odd_names_and_a_column_that_repeats_the_index_survive_saves(path):
    adata = sd.read(path)
    adata.obs["barcode"], adata.obs.index.name = adata.obs_names, "barcode"
    adata.obs["_index"], adata.uns["Mono/Mac"], adata.uns["inner"] = 1, 2, ad.AnnData(counts(3))
    write_result(adata, path := path.with_name("odd.zarr"))
    result = sd.read(path)
    result.uns["Mono_Mac"], result.uns["inner"].obs["x"] = 3, 4
    sd.save(_with(result, new=1))
    assert plain(path).obs_names.name == "barcode"
    sd.save(_with(result, barcode="other"))
    back = sd.read(path)
    assert back.obs_names[7] == "cell 7" and back.obs[["barcode", "_index"]].iloc[7].tolist() == ["other", 1]
    assert (back.uns["Mono/Mac"], back.uns["Mono_Mac"], back.uns["inner"].obs["x"].iloc[0]) == (2, 3, 4)


def test_names_that_were_loaded_are_still_the_same_cells(path, monkeypatch):
    leave_on_disk(monkeypatch)
    result = sd.read(path)
    result.obs_names = result.obs_names.astype(str)
    result.obs["new"] = GROUPS
    sd.save(result)
    assert plain(path).obs[["note", "new"]].iloc[7].tolist() == ["note 7", 1]


def _renamed(result):
    result.obs_names = ["other", *result.obs_names[1:]]
    return result


def _with(result, **columns):
    result.obs = result.obs.assign(**columns)
    return result


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: result[:100].copy(), "other cells"),
        (lambda result: result[::-1].copy(), "other cells"),
        (_renamed, "other cells"),
        (lambda result: result[:, ::-1].copy(), "other genes"),
        (lambda result: _with(result, mixed=[{}, 1, "a"] * 100), "obs/mixed"),
        (lambda result: ad.AnnData(obs=result.obs), "neither"),
    ],
)
def test_what_cannot_be_saved_is_refused(path, monkeypatch, spoil, message):
    loaded, before = sd.read(path), inodes(path)
    leave_on_disk(monkeypatch)
    for result in (loaded, sd.read(path)):
        with pytest.raises(sd.InputError, match=message):
            sd.save(spoil(_with(result, new=GROUPS)))
        assert inodes(path) == before and result.obs_names[7] == "cell 7"


def test_an_input_is_never_saved_to(path):
    sd.convert(path, store := path.with_name("store.zarr"))
    for adata in (sd.read(store), sd.read(path.with_name("in.h5ad")), sd.read(path, values="log")):
        with pytest.raises(sd.InputError, match="neither"):
            sd.save(_with(adata, new=GROUPS))


def test_a_result_that_was_replaced_or_holds_other_files_is_left_alone(path):
    result = _with(sd.read(path), new=GROUPS)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(sd.InputError, match="Move them out"):
        sd.save(result)
    (path / "notes.txt").unlink()
    write_result(sd.read(path)[::-1].copy(), path.with_name("other.zarr"))
    shutil.rmtree(path)
    path.with_name("other.zarr").rename(path)
    with pytest.raises(sd.InputError, match="was replaced"):
        sd.save(result)


def test_a_changed_x_is_not_saved_in_silence(path, caplog):
    sd.pp.scale(result := sd.read(path))
    sd.save(result)
    assert "does not save changes to X." in caplog.text
    np.testing.assert_allclose(dense(sd.read(path).X), logged(counts()), rtol=1e-5)


def test_two_savers_keep_each_others_work_or_are_refused(path):
    first, second = sd.read(path), sd.read(path)
    copy = first.copy()
    del first.obs["note"]
    sd.save(_with(first, a=GROUPS, depth=1.0, same=5))
    sd.save(_with(second, b=GROUPS, same=5))
    sd.save(_with(copy, c=GROUPS))
    assert set(plain(path).obs) == {"leiden", "depth", "a", "b", "c", "same"}
    for clash in ("a", "depth", "note"):
        with pytest.raises(sd.InputError, match=f"Another save has changed obs/{clash} "):
            sd.save(_with(second.copy(), **{clash: 7}))
    sd.save(_with(first, depth=2.0))
    assert (plain(path).obs["depth"] == 2).all()


def _save_columns(result, name):
    for number in range(5):
        sd.save(_with(result, **{f"{name}{number}": number}))


def test_two_processes_save_at_once(path):
    savers = [PROCESSES.Process(target=_save_columns, args=(sd.read(path), name)) for name in "ab"]
    for saver in savers:
        saver.start()
    for saver in savers:
        saver.join()
    assert [saver.exitcode for saver in savers] == [0, 0]
    assert set(plain(path).obs) >= {f"{name}{number}" for name in "ab" for number in range(5)}


@pytest.mark.parametrize(
    ("moment", "can_exchange"), [((saving, "mark_report"), True), ((atomic, "_swap"), True), ((atomic, "_swap"), False)]
)
def test_a_save_from_a_machine_whose_locks_are_its_own_is_not_lost(path, monkeypatch, moment, can_exchange):
    ours, theirs, step = _with(sd.read(path), ours=1), _with(sd.read(path), theirs=2), getattr(*moment)
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)

    def overtaken(*arguments):
        monkeypatch.setattr(*moment, step)
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(atomic.socket, "gethostname", lambda: "another node")
            elsewhere.setattr(atomic.fcntl, "flock", lambda *arguments: None)
            sd.save(theirs)
        return step(*arguments)

    monkeypatch.setattr(*moment, overtaken)
    with pytest.raises(sd.InputError, match="Save again"):
        sd.save(ours)
    assert "theirs" in plain(path).obs
    sd.save(ours)
    assert {"ours", "theirs"} <= set(plain(path).obs)


def _save_for_ever(result, started):
    while True:
        number = result.uns["number"] = int(result.uns.get("number", 0)) + 1
        result.obs["number"], result.obsm["number"] = number, np.full((300, 2), number)
        sd.save(result)
        started.set()


def test_twenty_kills_leave_the_old_state_or_the_new(path):
    back = sd.read(path)
    for delay in np.random.default_rng(0).uniform(0, 0.05, 20):
        saver = PROCESSES.Process(target=_save_for_ever, args=(back, started := PROCESSES.Event()))
        saver.start()
        assert started.wait(60)
        time.sleep(delay)
        saver.kill()
        saver.join()
        verify(path)
        back = sd.read(path)
        assert {*back.obs["number"], *back.obsm["number"].flat} == {back.uns["number"]}
    sd.save(_with(back, last=1))
    assert sorted(each.name for each in path.parent.iterdir()) == ["in.h5ad", "result.zarr"]


def test_a_kill_between_the_two_renames_of_a_swap_leaves_the_old_state(path, monkeypatch):
    def killed_halfway(result):
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
        monkeypatch.setattr(type(path), "rename", lambda *paths: (os.rename(*paths), os._exit(9)))  # noqa: PTH104
        sd.save(result)

    (saver := PROCESSES.Process(target=killed_halfway, args=(_with(sd.read(path), new=1),))).start()
    saver.join()
    assert saver.exitcode == 9 and not path.exists()
    assert list(sd.read(path).obs) == list(plain(path).obs) == ["note", "leiden", "depth"]


def test_a_file_system_without_hard_links(path, monkeypatch):
    def refuse(*paths):
        raise PermissionError("no links here")

    monkeypatch.setattr(os, "link", refuse)
    sd.save(_with(sd.read(path), new=GROUPS))
    assert plain(path).obs["new"].tolist() == GROUPS.tolist()


def test_a_result_of_the_first_release_takes_a_save(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stores/format-1.zip", tmp_path)
    result = sd.read(tmp_path / "result.zarr", input=tmp_path / "input.zarr")
    sd.save(_with(result, new=1))
    back = sd.read(tmp_path / "result.zarr", input=tmp_path / "input.zarr")
    np.testing.assert_array_equal(dense(back.X), dense(result.X))
    assert "new" in plain(tmp_path / "result.zarr").obs
    assert json.loads((tmp_path / "result.zarr/zarr.json").read_text())["attributes"]["scdimred"]["format"] == 1


@pytest.mark.parametrize("whole_on_disk", [False, True])
@pytest.mark.parametrize("subset", ["sliced", "read again", "read again on disk"])
def test_subclusters_go_back_to_their_cells(path, monkeypatch, whole_on_disk, subset):
    with monkeypatch.context() as patch:
        if whole_on_disk:
            leave_on_disk(patch)
        result = sd.read(path)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(GROUPS > 0))[:190]
    part = _with(result[rows].copy(), sub=pd.Categorical((rows % 2).astype(str)))
    if subset != "sliced":
        sd.write(part, path.with_name("part.zarr"))
        if subset == "read again on disk":
            leave_on_disk(monkeypatch)
        part = sd.read(path.with_name("part.zarr"))
    sd.merge_subclusters(result, part, "sub")
    sd.save(result)
    merged = plain(path).obs["leiden_R"]
    assert merged.tolist() == [f"1-2,{row % 2}" if row in rows else str(row % 3) for row in range(300)]
    assert list(merged.cat.categories) == ["0", "1-2,0", "1-2,1", "1", "2"]


def test_subclusters_with_names_of_their_own(path):
    result = sd.read(path)
    part = _with(result[GROUPS == 1].copy(), named=["CD4 T", None] * 50, numbered=[0, 1] * 50)
    sd.merge_subclusters(result, part, "named", key_added="type", prefix=False)
    assert result.obs["type"].tolist() == ["0", "CD4 T", "2", "0", "1", "2"] * 50
    with pytest.raises(sd.InputError, match="called '0' already"):
        sd.merge_subclusters(result, part, "numbered", prefix=False)
    with pytest.raises(sd.InputError, match="lacks 200 cells of the subset, such as 'cell 0'"):
        sd.merge_subclusters(part, result)


def test_an_edit_inside_an_array_is_saved(path):
    result = sd.read(path)
    result.obsm["X_pca"][0, 0] = 77
    sd.save(result)
    assert plain(path).obsm["X_pca"][0, 0] == 77


def test_markers_that_scanpy_filtered_keep_their_gaps(path, tmp_path):
    result = sd.read(path)
    names = pd.DataFrame({"0": ["CD3D", np.nan], "1": ["LYZ", "CST3"], "2": [np.nan] * 2}, dtype=object)
    result.uns["filtered"] = {"names": names.to_records(index=False)}
    sd.save(result)
    sd.write(result, tmp_path / "copy.h5ad")
    for again in (sd.read(path), sd.read(tmp_path / "copy.h5ad")):
        assert again.uns["filtered"]["names"].dtype.names == ("0", "1", "2")
        pd.testing.assert_frame_equal(pd.DataFrame(again.uns["filtered"]["names"]).astype(object), names)
