"""Each example in workflows/, run as its comments say."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from support.batch_systems import assert_same_bits, command, jobs, needs_slurm, scdimred, wait_until, write_counts

SNAKEMAKE = os.environ.get("SNAKEMAKE") or shutil.which("snakemake")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A copy of the examples, with data, and with this Python's `scdimred` on the path."""
    folder = shutil.copytree(Path(__file__).parents[1] / "workflows", tmp_path / "workflows")
    (tmp_path / "scdimred").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m scdimred "$@"\n')
    (tmp_path / "scdimred").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(folder)
    (folder / "samples").mkdir()
    write_counts(folder / "atlas.h5ad", 9000)
    write_counts(folder / "samples" / "a.h5ad", 500)
    write_counts(folder / "samples" / "b c.h5ad", 600)
    return folder


def on_threads(data):
    scdimred("run", "atlas.yaml", "--set", f"input={data}", "--out", "reference")
    return Path("reference")


@needs_slurm
def test_single_node(here):
    command("sbatch", "--wait", "single_node.sbatch", "atlas.yaml")
    assert_same_bits(here / "results" / "atlas", on_threads("atlas.h5ad"))


@needs_slurm
def test_multi_node(here):
    smaller = ("workers=2", "threads=2", "memory=2GB", "interface=lo")
    scdimred("submit", "multi_node.yaml", *(f"--set=compute.{each}" for each in smaller))
    wait_until(lambda: not jobs())
    assert_same_bits(here / "results" / "atlas", on_threads("atlas.h5ad"))


@needs_slurm
def test_job_array(here):
    (here / "samples.txt").write_text("samples/a.h5ad\nsamples/b c.h5ad\n")
    command("sbatch", "--wait", "--array=1-2", "samples.sbatch", "atlas.yaml", "samples.txt")
    assert (here / "results" / "1-a" / "metrics.json").exists()
    assert_same_bits(here / "results" / "2-b c", on_threads("samples/b c.h5ad"))


@pytest.mark.skipif(not SNAKEMAKE, reason="needs snakemake on the path, or its path in SNAKEMAKE")
def test_snakemake(here):
    command(SNAKEMAKE, "--cores", "1")
    summary = pd.read_csv(here / "results" / "summary.csv")
    assert summary["n_cells"].tolist() == [500, 600] and summary["n_clusters"].tolist() == [20, 20]
    assert_same_bits(here / "results" / "a", on_threads("stores/a.zarr"))
    assert "Nothing to be done" in command("sh", "-c", '"$0" --cores 1 2>&1', SNAKEMAKE)
