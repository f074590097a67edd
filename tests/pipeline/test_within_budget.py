"""A run and the memory budget: early refusals, late failures, and peaks that are measured from outside."""

import re
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support.runs import PREPROCESSING, metrics_in, typed_cells

import scdimred as sd
from scdimred.pipeline import plan as planning
from scdimred.pipeline.config.defaults import default_steps
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.resume.state import State
from scdimred.pipeline.runs import output_files
from scdimred.pipeline.runs.execution import take_step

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
    sd.run(config | {"compute": {"memory": amount_named(refusal)}})
    assert (Path(config["output"]) / "aggregate.h5ad").exists()


def amount_named(refusal):
    return re.search(r"at least (.*?B)", str(refusal.value))[1]


def test_a_step_that_fits_no_cells_is_refused_before_the_filters_that_precede_it(config):
    with pytest.raises(sd.InputError, match=r"^The step doublets") as refusal:
        sd.run(config := config | {"doublets": True})
    assert not Path(config["output"]).exists()
    sd.run(config | {"compute": {"memory": amount_named(refusal)}})


def test_a_graph_is_refused_before_the_embedding_that_it_needs_is_made(tmp_path):
    typed_cells(8000, 200).write_h5ad(tmp_path / "cells.h5ad")
    config = {"input": str(tmp_path / "cells.h5ad"), "output": str(tmp_path / "out"), "compute": {"memory": "360MB"}}
    steps = [*PREPROCESSING[1:], {"neighbors": {"n_neighbors": 200}}]
    with pytest.raises(sd.InputError, match=r"^The step neighbors needs"):
        sd.run(config | {"steps": steps})
    assert not Path(config["output"]).exists()
    sd.run(config | {"steps": [{"subset": {"obs": {"cell_type": ["a"]}}}, *steps]})  # fewer cells fit


def test_a_refusal_names_enough_for_a_larger_step_whose_size_is_not_yet_sure(config):
    config |= {"steps": [{"filter_genes": {"min_cells": 1}}, TOO_LARGE], "compute": {"memory": "301MB"}}
    with pytest.raises(sd.InputError, match="with the steps that follow") as refusal:
        sd.run(config)
    sd.run(config | {"compute": {"memory": amount_named(refusal)}})


@pytest.mark.parametrize("later", [[], [{"neighbors": {"n_neighbors": -1}}]], ids=["alone", "after a failed step"])
def test_a_report_that_fails_leaves_the_result(config, monkeypatch, later):
    def fail(*arguments):
        raise OSError("No report")

    monkeypatch.setattr(output_files, "write_report", fail)
    with pytest.raises(sd.InputError if later else OSError, match="neighbors" if later else "No report"):
        sd.run(config | {"steps": [*PREPROCESSING, {"kmeans": 3}, *later], "compute": {}})
    assert sd.read(Path(config["output"], "unfinished", "result.zarr")).obs["kmeans"].nunique() == 3


def test_default_markers_of_many_clusters_are_cut_to_as_many_as_fit():
    adata = ad.AnnData(sp.random(800, 20_000, 0.01, "csr", np.float32, random_state=0).ceil())
    adata.obs["leiden"] = pd.Categorical(np.arange(800) // 2).rename_categories(str)
    sd.pp.log1p(adata)
    state, markers = State(adata), default_steps(None)[-1]
    with sd.settings.override(memory="450MB"):
        with pytest.raises(sd.InputError, match="budget"):
            sd.tl.rank_genes_groups(adata, **markers.arguments, n_genes=100)
        take_step(markers, state)
    assert len(adata.uns["rank_genes_groups"]["names"]) == state.records[-1]["arguments"]["n_genes"] == 10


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
