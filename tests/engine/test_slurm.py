"""Runs on a real Slurm, with the mishaps of one."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.slurm import assert_same_bits, command, job_field, jobs, needs_slurm, scdimred, wait_until, write_counts

import scdimred as sd
from scdimred.adapter.lazy.array import matrix_in
from scdimred.matrix.scan import scan
from scdimred.pipeline.config.compute import Compute
from scdimred.stats.gram import _products, plan_layout

pytestmark = needs_slurm

CONFIG = """
input: counts.h5ad
output: out
compute: {workers: 2, memory: 2GB, interface: lo}
steps:
  - filter_cells: {min_genes: 75}
  - normalize_total: {target_sum: 1e4}
  - log1p
  - highly_variable_genes: {n_top_genes: 100}
  - pca: {n_comps: 10, scale: true}
  - kmeans: {n_clusters: 5}
"""
WORKERS = {"cluster": "slurm", "workers": 2, "memory": "1GB", "interface": "lo"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder whose name needs quoting, with data, a config and its result on threads."""
    (folder := tmp_path_factory.mktemp("slurm") / 'it\'s a $(touch oops); `x` "y"').mkdir()
    write_counts(folder / "counts.h5ad", 40_000)
    (folder / "run.yaml").write_text(CONFIG)
    scdimred("run", folder / "run.yaml", "--out", folder / "threads")
    return folder


@pytest.fixture(autouse=True)
def no_job_outlives_its_run():
    yield
    try:
        wait_until(lambda: not jobs(), 30)
    finally:
        command("scancel", "--partition=main")


def submit(config, out, *settings):
    said = scdimred("submit", config, "--out", out, *(f"--set={each}" for each in settings), cwd=config.parent)
    job, folder = re.fullmatch(r"Submitted job (\d+)\. .*? are in (.*)\n", said).groups()
    return job, Path(folder) / f"slurm-{job}.out"


def outcome(job):
    wait_until(lambda: job not in jobs())
    return job_field(job, "State")


@pytest.mark.parametrize("cluster", ["threads", "slurm"])
def test_a_submitted_run_has_the_bits_of_threads(home, cluster):
    (config := home / "edited later.yaml").write_text(CONFIG)
    job, log = submit(config, home / f"on {cluster}", f"compute.cluster={cluster}")
    config.write_text("input: something else")
    assert outcome(job) == "COMPLETED", log.read_text()
    assert_same_bits(home / f"on {cluster}", home / "threads")
    assert len(list(home.glob(f"on {cluster}/.scdimred/workers-*/slurm-*.out"))) == (2 if cluster == "slurm" else 0)
    assert not list(home.rglob("oops")) and not list(home.rglob("ticket.json"))


def test_a_users_own_dask_jobqueue_cluster_gives_the_bits_of_threads(home, tmp_path):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    loopback = "127.0.0.1:0"
    with (
        SLURMCluster(
            n_workers=2,
            cores=1,
            memory="2GB",
            interface="lo",
            security=True,
            shared_temp_directory=str(tmp_path),
            log_directory=str(tmp_path),
            scheduler_options={"dashboard_address": loopback},
            worker_extra_args=["--dashboard-address", loopback],
        ) as cluster,
        Client(cluster) as client,
    ):
        (home / "own.yaml").write_text(CONFIG.replace("output: out", "output: own cluster"))
        sd.run(home / "own.yaml")
        assert any(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_same_bits(home / "own cluster", home / "threads")


def test_workers_cancelled_in_mid_pass_are_replaced(home, tmp_path):
    matrix = matrix_in(sd.read(home / "counts.h5ad").X)
    layout, n_partitions = plan_layout(matrix), len(matrix.partitions())
    expected = scan(matrix, lambda part: _products(layout, part), label="")

    def products(part):
        with (tmp_path / "visits").open("a") as visits:
            print(os.environ["SLURM_JOB_ID"], part.rows[0], file=visits)
        if part.rows[0] == 4 * 4096 and not (tmp_path / "cancelled").exists():
            (tmp_path / "cancelled").write_text(" ".join(subprocess.getoutput("squeue -h -o %i").split()))
            subprocess.run(["scancel", *(tmp_path / "cancelled").read_text().split()], check=True)
            time.sleep(60)
        return _products(layout, part)

    with Compute(**WORKERS).apply(tmp_path):
        (ticket,) = tmp_path.glob("workers-*/ticket.json")
        assert (stat.S_IMODE(ticket.stat().st_mode), stat.S_IMODE(ticket.parent.stat().st_mode)) == (0o600, 0o700)
        assert "PRIVATE KEY" not in command("scontrol", "write", "batch_script", jobs()[0], "-")
        found = scan(matrix, products, label="")
    assert all(map(np.array_equal, found, expected))
    visits = [line.split() for line in (tmp_path / "visits").read_text().splitlines()]
    assert {job for job, _ in visits} - set((tmp_path / "cancelled").read_text().split())
    assert n_partitions < len(visits) <= n_partitions + 4 + 2  # no more is redone than the two jobs under way


def test_a_run_that_meets_its_wall_time_requeues_and_resumes(home, tmp_path):
    """The first attempt is slowed enough to earn a checkpoint, and then stalls before its projection."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "def stall(frame, event, argument):\n"
        "    while frame.f_code.co_name == 'project':\n"
        "        time.sleep(1)\n"
        "    if frame.f_code.co_name == 'log1p':\n"
        "        time.sleep(2)\n"
        "sys.settrace(stall)\n"
    )
    setup = f'[ -n "$SLURM_RESTART_COUNT" ] || export PYTHONPATH={tmp_path}${{PYTHONPATH:+:$PYTHONPATH}}'
    settings = "compute.cluster=slurm", "compute.walltime=1m", f"compute.setup={[setup]}"
    job, log = submit(home / "run.yaml", home / "requeued", *settings)
    wait_until(lambda: job_field(job, "RestartCnt") == "1" and job_field(job, "State") == "PENDING")
    assert not (home / "requeued" / "metrics.json").exists()
    time.sleep(3)  # the node refuses a job in the second in which it killed it
    command("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm holds a requeued job for two minutes
    assert outcome(job) == "COMPLETED", log.read_text()
    assert re.search("stopped by SIGTERM.*back to the queue.*Resuming from the checkpoint", log.read_text(), re.S)
    assert_same_bits(home / "requeued", home / "threads")


def test_cancelling_a_submitted_run_cancels_its_queued_workers(home):
    settings = "compute.cluster=slurm", "compute.directives=[--hold]"
    job, log = submit(home / "run.yaml", home / "cancelled", *settings)
    command("scontrol", "release", job)
    wait_until(lambda: len(jobs()) == 3 and "Using the counts" in log.read_text())
    command("scancel", job)
    wait_until(lambda: not jobs(), 60)
    assert job_field(job, "State") == "CANCELLED" and "stopped by SIGTERM" in log.read_text()
    assert not list(home.glob("cancelled/.scdimred/*/ticket.json"))


def test_without_an_interface_workers_come_to_the_hosts_name(home, tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("this host's name is not on loopback")
    with Compute(cluster="slurm", workers=1, memory="1GB").apply(tmp_path):
        readers = scan(matrix_in(sd.read(home / "counts.h5ad").X), lambda part: [os.environ["SLURM_JOB_ID"]], label="")
        assert set(readers) == set(jobs())


def test_a_failed_run_is_not_requeued(home):
    job, log = submit(home / "run.yaml", home / "failed", "labels=absent")
    assert outcome(job) == "FAILED" and "no column 'absent'" in log.read_text()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ({"setup": ["module_that_is_missing"]}, "ended without joining.*module_that_is_missing: command not found"),
        ({"directives": ["--hold"], "start_timeout": "2s"}, "No worker joined within 2 s.*start_timeout"),
    ],
)
def test_workers_that_never_start_are_reported(home, tmp_path, trouble, message):
    with pytest.raises(ChildProcessError, match=f"(?s){message}"), Compute(**WORKERS, **trouble).apply(tmp_path):
        sd.pp.filter_cells(sd.read(home / "counts.h5ad"), min_genes=1)


def test_a_refusal_by_slurm_is_passed_on(tmp_path):
    refusal = pytest.raises(sd.InputError, match=r"(?s)sbatch refused.*invalid partition")
    with refusal, Compute(**WORKERS, queue="nowhere").apply(tmp_path):
        pass


def test_killing_the_driver_cancels_its_queued_jobs_and_removes_its_key(home):
    settings = ["--set=compute.cluster=slurm", "--set=compute.directives=[--hold]"]
    words = [sys.executable, "-m", "scdimred", "run", home / "run.yaml", "--out", home / "killed", *settings]
    with subprocess.Popen(words) as driver:
        try:
            wait_until(lambda: len(jobs()) == 2)
            time.sleep(1)
            assert list(home.glob("killed/.scdimred/*/ticket.json"))
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not jobs(), 30)
    assert not list(home.glob("killed/.scdimred/*/ticket.json"))
