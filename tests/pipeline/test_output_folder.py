"""An output folder after saves, a move, the loss of its records, a full disk, and a run from another machine."""

import errno
import os
import shutil

import pytest
from support.runs import metrics_in, typed_cells, write_cells

import scdimred as sd
from scdimred.io.write import atomic, zarr_sink
from scdimred.pipeline.resume import snapshots
from scdimred.pipeline.runs.output_folder import RunFolder


@pytest.fixture
def config(tmp_path):
    (project := tmp_path / "project").mkdir()
    return {"input": write_cells(project / "cells.h5ad"), "output": project / "out", "steps": ["log1p"]}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_saved_column_survives_reruns(config, overwrite):
    out, config = config["output"], config | {"overwrite": overwrite}
    result = sd.run(config)
    assert "Out of date" not in (out / "report.html").read_text()
    for name in ("mine", "more"):
        result.obs[name] = 1
        sd.save(result)
    assert "mine" in sd.run(config).obs and not (out / "earlier").exists()
    assert (out / "report.html").read_text().count("Out of date") == 1
    assert "mine" not in sd.run(config | {"steps": ["normalize_total"]}).obs
    assert "Out of date" not in (out / "report.html").read_text()
    with pytest.raises(sd.InputError, match="earlier/"):
        sd.save(result)
    moved = out.parent.rename(out.parent.with_name("moved"))
    earlier = sd.read(moved / "out/earlier/1/result.zarr")
    assert "mine" in earlier.obs and earlier.X is not None


def test_a_saved_result_that_is_damaged_is_written_again(config):
    sd.run(config)
    result = sd.read(path := config["output"] / "result.zarr")
    result.obs["mine"] = 1
    sd.save(result)
    (path / "obs/cell_type/codes/c/0").write_bytes(b"damage")
    assert "mine" not in sd.run(config).obs and (config["output"] / "earlier/1/result.zarr/obs/mine").exists()


def test_a_moved_project_runs_again_with_its_changed_column(config, tmp_path):
    steps = [{"subset": {"obs": {"cell_type": "a"}}}]
    assert sd.run(config | {"steps": steps}).obs_names[0] == "cell0"
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    adata = typed_cells()
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(["b", "a", "c"])
    adata.write_h5ad(moved / "cells.h5ad")
    assert sd.run({"input": moved / "cells.h5ad", "output": moved / "out", "steps": steps}).obs_names[0] == "cell1"
    assert sd.read(moved / "out/earlier/1/result.zarr").X is not None


@pytest.mark.parametrize("sweep", [{}, {"sweep": {"seed": [0, 1]}}])
def test_a_folder_without_its_records_is_still_ours(config, sweep):
    sd.run(config | sweep)
    shutil.rmtree((out := config["output"]) / ".scdimred")
    (out / "notes.txt").write_text("mine")
    sd.run(config | sweep | {"overwrite": True})
    assert (out / "notes.txt").read_text() == "mine" and any(out.glob("earlier/1/**/metrics.json"))


@pytest.mark.parametrize("steps", [["log1p"], ["log1p", "write"]])
def test_checkpoints_give_way_on_a_full_disk(config, monkeypatch, caplog, steps):
    checkpoints, finish = config["output"] / ".scdimred/checkpoints", zarr_sink.ZarrSink.finish

    def finish_if_there_is_room(*arguments):
        if any(checkpoints.glob("*.state")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finish(*arguments)

    monkeypatch.setattr(zarr_sink.ZarrSink, "finish", finish_if_there_is_room)
    for name in ("MIN_WORK_SECONDS", "HIGH_WORK_RATIO"):
        monkeypatch.setattr(snapshots, name, 0)
    sd.run(config | {"steps": steps})
    assert "checkpoints are deleted" in caplog.text and metrics_in(config["output"])["n_cells"] == 400
    assert sd.read(config["output"] / "result.zarr").X is not None


def become_another_node(patch):
    """Stand in for a machine on a file system where each has its own locks, as Lustre's `localflock` gives."""
    patch.setattr(atomic.socket, "gethostname", lambda: "another node")
    patch.setattr(atomic.fcntl, "flock", lambda *arguments: None)


def test_a_writer_on_another_node_leaves_a_partial_output_alone(tmp_path, monkeypatch):
    with atomic.atomic_output(path := tmp_path / "a.h5ad", overwrite=True) as work:
        work.write_text("first")
        with monkeypatch.context() as patch:
            become_another_node(patch)
            sd.write(typed_cells(), path)
    assert path.read_text() == "first"


def test_what_another_node_abandoned_is_removed_after_a_day(tmp_path):
    (left := tmp_path / ".a.h5ad.partial-12345678@0123abcd").mkdir()
    sd.write(typed_cells(), tmp_path / "a.h5ad")
    assert left.exists()
    os.utime(left, (0, left.stat().st_mtime - 25 * 3600))
    sd.write(typed_cells(), tmp_path / "a.h5ad", overwrite=True)
    assert not left.exists()


def test_a_run_on_another_node_leaves_staged_and_scratch_files_alone(config, monkeypatch):
    with (
        RunFolder.opened(out := config["output"], overwrite=False) as folder,
        folder.own_scratch(),
        folder.publishing(out) as staging,
    ):
        for place in (staging, sd.settings.scratch):
            (place / "first.csv").write_text("first")
        with monkeypatch.context() as patch:
            become_another_node(patch)
            sd.run(config)
        (sd.settings.scratch / "first.csv").unlink()
    assert (out / "first.csv").read_text() == "first"
