"""A run and the memory budget: early refusals, late failures, and peaks that are measured from outside."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.runs import PREPROCESSING, metrics_in, typed_cells

import scdimred as sd
from scdimred.pipeline import plan as planning
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.runs import output_files

TRIALS = Path(__file__).parents[2] / "benchmarks" / "budget_trials.py"
TOO_LARGE = {"aggregate": {"by": "own", "func": ["mean", "var", "count_nonzero"]}}


@pytest.fixture
def config(tmp_path):
    adata = typed_cells(400, 4000)
    adata.obs["own"] = [f"group{number}" for number in range(400)]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    return {"input": str(tmp_path / "cells.h5ad"), "output": str(tmp_path / "out"), "compute": {"memory": "360MB"}}


def planned(config):
    return planning.plan(load_config(config))


@pytest.mark.parametrize("command", [sd.run, planned])
def test_a_step_that_cannot_fit_is_refused_before_the_first_and_runs_at_the_amount_named(config, command):
    config["steps"] = ["normalize_total", "log1p", TOO_LARGE]
    with pytest.raises(sd.InputError, match=r"^The step aggregate needs") as refusal:
        command(config)
    assert not Path(config["output"]).exists()
    sd.run(config | {"compute": {"memory": re.search(r"at least (.*?B)", str(refusal.value))[1]}})
    assert (Path(config["output"]) / "aggregate.h5ad").exists()


def test_a_late_failure_leaves_the_steps_before_it_beside_the_finished_result(config):
    out, steps = Path(config["output"]), [*PREPROCESSING, {"kmeans": 3}]
    sd.run(config := config | {"steps": steps[:-1], "compute": {}})
    finished = metrics_in(out)
    with pytest.raises(sd.InputError, match="neighbors"):
        sd.run(config | {"steps": [*steps, {"neighbors": {"n_neighbors": -1}}]})
    assert metrics_in(out) == finished
    left = sd.read(out / "unfinished" / "result.zarr").obs["kmeans"]
    assert (out / "unfinished" / "report.html").exists()
    sd.run(config | {"steps": steps})
    assert sd.read(out / "result.zarr").obs["kmeans"].equals(left)
    assert not (out / "unfinished").exists()


def test_the_peak_after_the_last_step_is_recorded(config, monkeypatch):
    def write_and_hold(*arguments, write=output_files.write_result):
        held.append(np.ones(300 * 10**6, np.uint8))
        write(*arguments)

    held = []
    monkeypatch.setattr(output_files, "write_result", write_and_hold)
    sd.run(config | {"steps": ["normalize_total"], "compute": {}})
    metrics = metrics_in(Path(config["output"]))
    assert metrics["peak_memory"] > metrics["provenance"]["steps"][-1]["peak_memory"] + 200 * 10**6


def test_a_plan_warns_of_a_peak_over_the_budget(config, monkeypatch):
    config |= {"steps": ["normalize_total"], "compute": {"memory": "20GB"}}
    assert planned(config)["warnings"] == []
    monkeypatch.setattr(planning, "MATRIX_BYTES", 10**8)
    assert re.search(r"Warning: .* at normalize_total, .* Give it 5\d.*GB", planning.plan_summary(planned(config)))


@pytest.mark.skipif(sys.platform != "linux", reason="the trials fork, and read the peak from the kernel")
def test_wide_annotations_and_many_groups_stay_within_the_budget():
    shape = [
        "cells=100000",
        "genes=60000",
        "labels=8",
        "batches=40",
        "columns=200",
        "image=100",
        "depth=45",
        "memory=5e8",
    ]
    steps = ["call_cells", "subset", "convert", "aggregate"]
    command = [sys.executable, TRIALS, "--trials", "0:4", "--steps", *steps, "--set", *shape]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert len(re.findall(r"^\d held", done.stdout, re.MULTILINE)) == 4, done.stdout + done.stderr
