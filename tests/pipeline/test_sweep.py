"""Sweeps give what separate runs give, and compute what those share once. Plans cost a run without making it."""

import json
from collections import Counter

import pandas as pd
import pytest
from support.runs import PREPROCESSING, assert_same_bits, computed_steps, metrics_in, write_cells

import scdimred as sd
from scdimred.cli import main
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.plan import plan, plan_summary

STEPS = [*PREPROCESSING, "neighbors", "leiden"]
GRID = {"highly_variable_genes.n_top_genes": [20, 60], "pca.n_comps": [2, 8], "leiden.resolution": [0.1, 2]}


@pytest.fixture
def config(tmp_path):
    cells = write_cells(tmp_path / "cells.h5ad")
    return {"input": str(cells), "output": str(tmp_path / "out"), "labels": "cell_type", "steps": STEPS}


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_sweep_equals_separate_runs_and_shares_their_steps(config, tmp_path, checkpoints):
    table = sd.run(config | {"sweep": GRID, "keep_results": True, "checkpoints": checkpoints})
    folders = [tmp_path / "out/runs" / name for name in table["run"]]
    computed = Counter(name for folder in folders for name in computed_steps(folder))
    assert [computed[name] for name in ("log1p", "highly_variable_genes", "neighbors", "leiden")] == [1, 2, 4, 8]
    saved = pd.read_csv(tmp_path / "out/scores.csv")
    assert saved[list(GRID)].drop_duplicates().shape == (8, 3)
    for number in (3, 6):
        row = saved.iloc[number]
        (tmp_path / "one.json").write_text(json.dumps(config))
        sets = [f"--set={key}={row[key]}" for key in GRID]
        assert main(["run", str(tmp_path / "one.json"), f"--out={tmp_path / str(number)}", *sets]) == 0
        assert_same_bits(tmp_path / str(number), folders[number])
        scores = metrics_in(tmp_path / str(number))["clusterings"]["leiden"]
        assert row["rand_index"] == pytest.approx(scores["rand_index"], abs=1e-12)


def test_a_sweep_that_grows_runs_only_what_is_new(config, tmp_path):
    sd.run(config | {"sweep": {"leiden.resolution": [0.1, 1]}})
    written = (tmp_path / "out/runs/resolution=1/metrics.json").stat().st_mtime_ns
    assert len(sd.run(config | {"sweep": {"leiden.resolution": [0.1, 1, 2]}})) == 3
    assert (tmp_path / "out/runs/resolution=1/metrics.json").stat().st_mtime_ns == written
    assert computed_steps(tmp_path / "out/runs/resolution=2") == ["leiden"]


def test_one_bad_input_stops_no_other_and_shows_in_the_exit_code(config, tmp_path):
    (tmp_path / "cut.h5ad").write_bytes((tmp_path / "cells.h5ad").read_bytes()[:5000])
    (tmp_path / "again").mkdir()
    write_cells(tmp_path / "again/cells.h5ad", 200)
    sweep = {"input": ["cut.h5ad", "cells.h5ad", "absent.h5ad", "again/cells.h5ad"]}
    (tmp_path / "sweep.yaml").write_text(json.dumps(config | {"sweep": sweep}))
    assert main(["run", str(tmp_path / "sweep.yaml")]) == 3
    table = pd.read_csv(tmp_path / "out/scores.csv")
    assert table["error"].notna().tolist() == [True, False, True, False]
    assert [sd.read(tmp_path / "out/runs" / table["run"][row] / "result.zarr").n_obs for row in (1, 3)] == [400, 200]


def test_a_plan_counts_passes_and_writes_nothing(config, tmp_path):
    write_cells(tmp_path / "cells.h5ad", 24_000)
    steps = [{"subset": {"obs": {"sample": "s1"}}}, *PREPROCESSING, {"kmeans": 3}, "write"]
    planned = plan(load_config(config | {"steps": steps}))
    passes = {step["name"]: step["passes"] for step in planned["steps"]}
    assert [passes[name] for name in ("subset", "filter_cells", "log1p", "kmeans", "write")] == [0, 1, 0, 0, 1]
    assert not any(step["note"] for step in planned["steps"])
    assert "24,000 cells" in plan_summary(planned)
    assert not (tmp_path / "out").exists()
    sd.run(config | {"steps": steps, "checkpoints": False})
    on_disk = sum(path.stat().st_size for path in (tmp_path / "out").rglob("*"))
    assert on_disk / 3 < planned["output_disk"] < 3 * on_disk


def test_a_sweep_has_the_scores_of_panels_and_cross_validations(config, tmp_path):
    steps = ["normalize_total", "log1p", "select_features", {"cross_validate": {"genes": "selected"}}]
    table = sd.run(config | {"steps": steps, "sweep": {"select_features.n_features": [1, 5]}})
    cells = sd.read(config["input"])
    sd.pp.normalize_total(cells)
    sd.pp.log1p(cells)
    for row, size in enumerate([1, 5]):
        sd.tl.select_features(cells, "cell_type", n_features=size)
        scores = table.loc[row, ["panel_balanced_accuracy", "cross_validate_balanced_accuracy"]].tolist()
        assert scores == pytest.approx([cells.uns["select_features"]["held_out_score"]] * 2)


@pytest.mark.parametrize("keep_results", [True, False])
def test_the_folder_of_a_sweep_is_not_data(config, tmp_path, keep_results):
    sd.run(
        config | {"steps": ["filter_genes"], "sweep": {"filter_genes.min_cells": [1, 2]}, "keep_results": keep_results}
    )
    with pytest.raises(sd.InputError, match="output of a sweep"):
        sd.export(tmp_path / "out", tmp_path / "export.h5ad")
    assert sd.read(tmp_path).n_obs == 400


def test_a_plan_needs_no_output_folder(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", "cells.h5ad"]) == 0
    assert "400 cells" in capsys.readouterr().out
    assert [each.name for each in tmp_path.iterdir()] == ["cells.h5ad"]
