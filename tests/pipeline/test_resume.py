"""Checkpoints: what is reused, what never is, and the same bits after any interruption."""

import os
import pickle
import shutil
import signal
import time
import zlib
from dataclasses import replace
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import dense
from support.runs import PREPROCESSING, assert_same_bits, computed_steps, metrics_in, start, typed_cells, write_cells

import scdimred as sd
from scdimred.adapter.lazy import names
from scdimred.adapter.steps.decorator import step
from scdimred.engine import scratch
from scdimred.engine.saving import archive, checkpoints, save_meter
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.scan import scan
from scdimred.matrix.source import array_source
from scdimred.matrix.transforms import Normalize
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.config.schema import schema
from scdimred.pipeline.config.steps import catalogue
from scdimred.pipeline.plan import plan
from scdimred.pipeline.resume import snapshots, state_kinds
from scdimred.pipeline.resume.task_digests import digest_of_tasks

KILLS = int(os.environ.get("SCDIMRED_TEST_KILLS", 3))
STEPS = [*PREPROCESSING, "neighbors", {"leiden": {"resolution": 0.5}}]
VALUES = np.random.default_rng(0).random((30_000, 5), np.float32)  # 8 partitions
calls = []


@pytest.fixture
def eager(monkeypatch):
    """Small inputs are too quick to be worth saving, so waive the cost."""
    monkeypatch.setattr(save_meter, "SHARE", np.inf)
    monkeypatch.setattr(checkpoints, "PATIENCE", 0)
    for name in ("WORK_RATIO", "HIGH_WORK_RATIO", "MIN_WORK_SECONDS"):
        monkeypatch.setattr(snapshots, name, 0)


@pytest.fixture
def config(tmp_path, eager):
    cells = write_cells(tmp_path / "cells.h5ad")
    return {"input": cells, "output": tmp_path / "out", "labels": "cell_type", "steps": STEPS}


def test_a_changed_parameter_reruns_only_what_follows(config, tmp_path):
    sd.run(config)
    changed = config | {"steps": [*STEPS[:-2], {"neighbors": {"n_neighbors": 8}}, STEPS[-1]]}
    sd.run(changed)
    assert computed_steps(config["output"]) == ["neighbors", "leiden"]
    sd.run(changed | {"output": tmp_path / "fresh", "checkpoints": False})
    assert_same_bits(config["output"], tmp_path / "fresh")
    assert not list((tmp_path / "fresh").rglob("*.state"))


def test_resuming_between_default_steps_keeps_the_bits(config, tmp_path):
    del config["steps"]
    sd.run(config)
    shutil.copytree(config["output"], tmp_path / "unbroken")
    states = sorted(config["output"].rglob("*.state"), key=lambda path: path.stat().st_mtime_ns)
    for done in range(len(states) - 1, 0, -2):
        for path in (*states[done:], config["output"] / "metrics.json"):
            path.unlink()
        sd.run(config | {"overwrite": True})
        assert len(computed_steps(config["output"])) == len(states) - done
        assert_same_bits(config["output"], tmp_path / "unbroken")


def test_a_finished_run_is_left_alone_until_a_file_of_it_is_missing(config):
    first, written = sd.run(config), (config["output"] / "metrics.json").stat().st_mtime_ns
    np.testing.assert_array_equal(sd.run(config).obsm["X_pca"], first.obsm["X_pca"])
    assert (config["output"] / "metrics.json").stat().st_mtime_ns == written
    shutil.rmtree(config["output"] / "result.zarr")
    sd.run(config)
    assert (config["output"] / "result.zarr").is_dir()
    assert computed_steps(config["output"]) == []


def test_a_changed_input_is_never_served_even_at_the_same_size_and_date(config):
    first, before, adata = sd.run(config), config["input"].stat(), typed_cells()
    adata.X.data[:1000] += 5
    adata.write_h5ad(config["input"])
    os.utime(config["input"], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert config["input"].stat().st_size == before.st_size
    assert not np.array_equal(sd.run(config).obsm["X_pca"], first.obsm["X_pca"])
    assert "filter_cells" in computed_steps(config["output"])


def test_a_changed_table_of_labels_is_scored_anew(config, tmp_path):
    config |= {"obs": tmp_path / "labels.csv", "labels": "mine"}
    scores = []
    for period in (3, 2):
        config["obs"].write_text("cell,mine\n" + "".join(f"cell{n},t{n % period}\n" for n in range(400)))
        sd.run(config)
        scores.append(metrics_in(config["output"])["clusterings"]["leiden"]["adjusted_rand_index"])
    assert scores[0] > 0.5 > scores[1]


@pytest.mark.parametrize("damaged", ["*.state", "arrays/*"])
def test_results_in_scratch_resume_and_damaged_checkpoints_are_redone(config, tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(scratch, "IN_MEMORY_SHARE", 0)
    config["compute"] = {"scratch": tmp_path / "scratch"}
    sd.run(config | {"output": tmp_path / "fresh"})
    sd.run(config | {"steps": STEPS[:-1]})
    sd.run(config)
    assert computed_steps(config["output"]) == ["leiden"]
    assert_same_bits(config["output"], tmp_path / "fresh")
    (config["output"] / "metrics.json").unlink()
    for path in (config["output"] / ".scdimred/checkpoints").glob(damaged):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    sd.run(config)
    assert "pca" in computed_steps(config["output"])
    assert_same_bits(config["output"], tmp_path / "fresh")


def test_an_input_that_is_converted_in_scratch_resumes(config, tmp_path):
    adata = typed_cells()
    adata.X = sp.csc_matrix(adata.X)
    adata.write_h5ad(config["input"])
    sd.run(config | {"steps": STEPS[:3]})
    sd.run(config)
    assert computed_steps(config["output"])[0] == "highly_variable_genes"


def test_names_that_stay_on_disk_survive_a_resume(config, monkeypatch):
    monkeypatch.setattr("scdimred.io.dataset.NAMES_SHARE", 0)
    write_cells(config["input"], 100_002, 12)
    steps = [{"subset": {"obs": {"sample": "s2"}}}, {"filter_cells": {"min_genes": 0}}, *STEPS[1:4]]
    assert names.names_on_disk(sd.run(config | {"steps": steps[:4]}).obs)
    sd.run(config | {"steps": steps})
    assert computed_steps(config["output"])[0] == "highly_variable_genes"
    saved = ad.read_zarr(config["output"] / "result.zarr")
    assert list(saved.obs_names) == list(typed_cells(100_002, 12).obs.query("sample == 's2'").index)


@pytest.mark.parametrize("in_scratch", [False, True])
def test_every_kind_of_result_comes_back_from_a_checkpoint(config, tmp_path, monkeypatch, caplog, in_scratch):
    adata = typed_cells()
    adata.raw, adata.layers["counts"], adata.obsm["table"] = adata, adata.X.copy(), adata.obs[["sample"]]
    adata.obsm["spatial"], adata.uns["notes"] = np.arange(800.0).reshape(-1, 2), {"who": "γδ", "none": None}
    adata.write_h5ad(config["input"])
    monkeypatch.setattr(scratch, "IN_MEMORY_SHARE", 0 if in_scratch else 0.25)
    steps = ["scrublet", "defaults", {"subset": {"obs": {"cell_type": ["a", "b"]}}}, {"kmeans": 2}, "cross_validate"]
    steps += [{"aggregate": {"by": "sample", "func": "sum"}}, "rank_features", {"select_features": {"n_features": 3}}]
    steps += [{"regress_out": {"keys": ["total_counts"]}}, "scale"]
    config |= {"steps": steps, "batch": "sample", "layer": "counts"}
    first = sd.run(config)
    shutil.copytree(config["output"], tmp_path / "unbroken")
    (config["output"] / "metrics.json").unlink()
    resumed = sd.run(config)
    assert computed_steps(config["output"]) == [] and "checkpoint c" not in caplog.text
    assert_same_bits(config["output"], tmp_path / "unbroken")
    assert metrics_in(config["output"])["returned"] == metrics_in(tmp_path / "unbroken")["returned"]
    for path in (tmp_path / "unbroken").glob("*.csv"):
        assert path.read_bytes() == (config["output"] / path.name).read_bytes()
    np.testing.assert_array_equal(dense(resumed.X), dense(first.X))
    np.testing.assert_array_equal(dense(resumed.raw.X), dense(first.raw.X))
    pd.testing.assert_frame_equal(resumed.obs, first.obs)


@pytest.fixture
def new_step(monkeypatch):
    """A public step that the pipeline knows only by its declaration."""

    @step(needs=["obs/{labels}"])
    def count_groups(adata: ad.AnnData, labels: str, *, at_least: int = 0) -> pd.DataFrame:
        return adata.obs[labels].value_counts(sort=False).loc[lambda sizes: sizes >= at_least].reset_index()

    monkeypatch.setattr(sd.tl, "count_groups", count_groups, raising=False)
    monkeypatch.setattr(sd.tl, "__all__", [*sd.tl.__all__, "count_groups"])
    catalogue.cache_clear()
    yield
    catalogue.cache_clear()


def test_a_new_step_that_returns_a_table_needs_only_its_declaration(config, new_step):
    steps = [*PREPROCESSING[:2], {"count_groups": {"at_least": 134}}, *PREPROCESSING[2:]]
    assert schema()["$defs"]["count_groups"]["anyOf"][0]["properties"]["at_least"]["type"] == "integer"
    assert not any(each["note"] for each in plan(load_config(config | {"steps": steps}))["steps"])
    sd.run(config | {"steps": steps})
    sd.run(config | {"steps": [*steps, {"kmeans": 3}]})
    metrics = metrics_in(config["output"])
    assert computed_steps(config["output"]) == ["kmeans"]
    assert pd.read_csv(config["output"] / metrics["returned"]["count_groups"]).values.tolist() == [["a", 134]]
    assert not any("optimistic" in notice for notice in metrics["notices"])


class _Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def _plant_pickles(files, mark):
    """With the checksum that pickled checkpoints had."""
    content = pickle.dumps(_Trap(mark))
    assert files
    for path in files:
        path.write_bytes(content + zlib.crc32(content).to_bytes(4))


def test_a_pickle_in_place_of_a_checkpoint_is_never_loaded(config, tmp_path):
    sd.run(config)
    _plant_pickles(list(config["output"].rglob("*.state")), tmp_path / "ran")
    sd.run(config | {"steps": [*STEPS[:-1], {"leiden": {"resolution": 2}}]})
    assert "filter_cells" in computed_steps(config["output"])
    factors = np.ones(len(VALUES), np.float32)
    _pass(tmp_path / "pass", factors)
    _plant_pickles(list((tmp_path / "pass").iterdir()), tmp_path / "ran")
    assert _pass(tmp_path / "pass", factors)[2] == 8
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda matrix: replace(matrix, rows=matrix.row_numbers() + 1),
        lambda matrix: replace(matrix, genes=matrix.gene_numbers() - 1),
        lambda matrix: matrix.then(Normalize(np.ones(3))),
        lambda matrix: replace(matrix, stats=replace(matrix.stats, per_gene={"totals": np.ones(3)})),
    ],
)
def test_a_checkpoint_whose_arrays_do_not_fit_is_redone_though_its_checksum_holds(config, monkeypatch, spoil):
    parts = state_kinds._matrix_parts
    with monkeypatch.context() as patch:
        patch.setattr(state_kinds, "_matrix_parts", lambda matrix: parts(spoil(matrix)))
        sd.run(config | {"steps": STEPS[:3]})
    assert list(config["output"].rglob("*.state"))
    sd.run(config | {"steps": STEPS[:4]})
    assert "filter_cells" in computed_steps(config["output"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: ({(3, 1): root}, 1),
        lambda root: ({(3, 0): root, (0, 1): root}, 1),
        lambda root: ({(2, 0): root, (2, 1): root}, 1),
        lambda root: ({(3, 0): root}, 0),
        lambda root: ({(3, 0): root[:2]}, 1),
        lambda root: root,
    ],
)
def test_a_saved_pass_that_does_not_fit_is_redone(tmp_path, eager, spoil):
    factors = np.ones(len(VALUES), np.float32)
    sums, rows, _ = _pass(tmp_path, factors)
    (tree,) = tmp_path.glob("*.tree")
    archive.save(
        tree.with_suffix(".0"), {n: [piece] for n, piece in enumerate(np.split(rows, range(4096, 30_000, 4096)))}
    )
    archive.save(tree, ({(3, 0): sums}, 1))
    assert _pass(tmp_path, factors)[2] == 0
    archive.save(tree, spoil(sums))
    again, _, n_read = _pass(tmp_path, factors)
    assert n_read == 8 and np.array_equal(again, sums)


def test_the_passes_of_a_run_are_all_saved_and_restored(config, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(snapshots, "MIN_WORK_SECONDS", np.inf)
    monkeypatch.setattr(snapshots.Snapshots, "keep_only", lambda *_: None)
    write_cells(config["input"], 5000, 40)
    markers = {"rank_genes_groups": {"groupby": "cell_type", "method": "wilcoxon"}}
    config["steps"] = [*PREPROCESSING, markers, {"select_features": {"n_features": 3}}]
    with caplog.at_level("DEBUG", "scdimred"):
        sd.run(config)
    assert "cannot be saved" not in caplog.text
    shutil.copytree(config["output"], tmp_path / "unbroken")
    (config["output"] / "metrics.json").unlink()
    sd.run(config)
    for label in ("Counting", "Covariance", "Projecting", "Ranking", "Covariance by fold"):
        assert f"{label}: 2 of 2 parts come from a checkpoint" in caplog.text
    assert_same_bits(config["output"], tmp_path / "unbroken")
    assert (config["output"] / "markers.csv").read_text() == (tmp_path / "unbroken/markers.csv").read_text()


def _sums(part):
    if calls.append(int(part.rows[0])) or calls[0] == -len(calls):
        raise KeyboardInterrupt
    values = np.vstack([block.to_csr(5).toarray() for _, block in part.blocks()])
    return values.sum(axis=0), values.sum(axis=1)


def _pass(folder, factors, interrupted_at=None):
    """Its sums, in float32 so that any other order of merging shows; its rows; and the partitions that it read."""
    source, rows = array_source("values", VALUES), np.zeros(len(VALUES), np.float32)
    calls[:] = [-interrupted_at - 2 if interrupted_at else 0]
    with checkpoints.Journal(folder, save_meter.Meter(), partial(digest_of_tasks, [source])).active():
        matrix = Matrix.of(source).then(Normalize(factors))
        return scan(matrix, _sums, into=[rows], label="Test", fits=lambda sums: len(sums) == 5), rows, len(calls) - 1


@pytest.mark.parametrize("n_done", range(1, 8))
def test_an_interrupted_pass_does_only_the_rest(tmp_path, n_done):
    factors = np.ones(len(VALUES), np.float32)
    sums, rows, _ = _pass(tmp_path / "unbroken", factors)
    with sd.settings.override(workers=1), pytest.raises(KeyboardInterrupt):
        _pass(tmp_path / "broken", factors, n_done)
    resumed_sums, resumed_rows, n_read = _pass(tmp_path / "broken", factors)
    assert n_read == 8 - n_done
    np.testing.assert_array_equal(resumed_sums, sums)
    np.testing.assert_array_equal(resumed_rows, rows)


def test_a_pass_that_differs_in_one_cell_is_not_restored(tmp_path, eager):
    factors = np.ones(len(VALUES), np.float32)
    _pass(tmp_path, factors)
    assert _pass(tmp_path, factors.copy())[2] == 0
    factors[15_000] = 2
    assert _pass(tmp_path, factors)[2] == 8


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """The words of a command that takes a few seconds, its unbroken output, and how long its steps took."""
    folder = tmp_path_factory.mktemp("long")
    words = ["run", write_cells(folder / "cells.h5ad", 18_000), "--labels", "cell_type"]
    assert start(*words, "--out", folder / "unbroken").wait() == 0
    seconds = sum(each["seconds"] for each in metrics_in(folder / "unbroken")["provenance"]["steps"])
    return words, folder / "unbroken", seconds


def _under_way(*words):
    process = start(*words)
    process.stderr.readline()  # where the counts are
    return process


def test_kill_9_at_random_moments(long_run, tmp_path):
    words, unbroken, seconds = long_run
    words = [*words, "--out", tmp_path / "out", "--scratch", tmp_path / "scratch"]
    for delay in np.random.default_rng(0).uniform(0, min(seconds, 5), KILLS):
        (tmp_path / "out/metrics.json").unlink(missing_ok=True)
        process = _under_way(*words)
        time.sleep(delay / 2)
        process.kill()
        process.communicate()
    assert start(*words, "--workers", 1).wait() == 0
    assert_same_bits(tmp_path / "out", unbroken)
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_stops_it_cleanly(long_run, tmp_path, number):
    process = _under_way(*long_run[0], "--out", tmp_path / "out", "--scratch", tmp_path / "scratch")
    process.send_signal(number)
    _, told = process.communicate()
    assert process.returncode == 128 + number
    assert f"stopped by {number.name}" in told
    assert "Traceback" not in told
    assert [each.name for each in (tmp_path / "out").iterdir()] == [".scdimred"]
    assert not list((tmp_path / "scratch").iterdir())
