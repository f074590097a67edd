"""Runs on a real batch system, with the mishaps of one. `.ci/slurm` and `.ci/sge` each run these tests."""

import os
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.batch_systems import (
    SYSTEM,
    assert_same_bits,
    command,
    jobs,
    needs_sge,
    needs_slurm,
    scdimred,
    wait_until,
    write_counts,
)

import scdimred as sd
from scdimred.adapter.lazy.array import matrix_in
from scdimred.engine.cluster.batch import quoted
from scdimred.engine.cluster.client import active_client
from scdimred.matrix.scan import load_dense, scan
from scdimred.pipeline.config.compute import Compute
from scdimred.stats.gram import _products, plan_layout

if not SYSTEM:
    pytest.skip("needs .ci/slurm run pytest, or .ci/sge run pytest", allow_module_level=True)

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
WORKERS = {"cluster": SYSTEM.name, "workers": 2, "memory": "1GB", "interface": "lo"}
ON_WORKERS, HELD = f"compute.cluster={SYSTEM.name}", f"compute.directives=[{SYSTEM.hold}]"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder whose name needs quoting, with data, a config and its result on threads."""
    (folder := tmp_path_factory.mktemp("batch") / 'it\'s a $(touch oops); `x` "y"').mkdir()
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
        if left := jobs():
            subprocess.run([*SYSTEM.cancel, *left])


def submit(config, out, *settings):
    """Return the job's id, and a function that reads its log."""
    settings = f"compute.submit_to={SYSTEM.name}", *settings
    said = scdimred("submit", config, "--out", out, *(f"--set={each}" for each in settings), cwd=config.parent)
    job, folder = re.fullmatch(r"Submitted job (\d+)\. .*? are in (.*)\n", said).groups()
    return job, lambda: "".join(path.read_text() for path in Path(folder).glob(SYSTEM.log_name.format(job)))


def outcome(job):
    wait_until(lambda: job not in jobs())
    return SYSTEM.outcome(job)


@pytest.mark.parametrize("cluster", ["threads", SYSTEM.name])
def test_a_submitted_run_has_the_bits_of_threads(home, cluster):
    (config := home / "edited later.yaml").write_text(CONFIG)
    job, log = submit(config, home / f"on {cluster}", f"compute.cluster={cluster}")
    config.write_text("input: something else")
    assert outcome(job) == "COMPLETED", log()
    assert_same_bits(home / f"on {cluster}", home / "threads")
    worker_logs = home.glob(f"on {cluster}/.scdimred/workers-*/{SYSTEM.log_name.format('*')}")
    assert len(list(worker_logs)) == (0 if cluster == "threads" else 2)
    assert not list(home.rglob("oops")) and not list(home.rglob("ticket.json"))


@needs_slurm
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

    job_variable, list_jobs, cancel = SYSTEM.job_variable, SYSTEM.list_jobs, SYSTEM.cancel  # workers lack `support`

    class Arrivals:
        """An output that shows which partitions have reached the driver."""

        def __setitem__(self, rows, values):
            (tmp_path / f"arrived-{rows.start}").touch()

    def products(part):
        with (tmp_path / "visits").open("a") as visits:
            print(os.environ[job_variable], part.rows[0], file=visits)
        if part.rows[0] == 4 * 4096 and not (tmp_path / "cancelled").exists():
            deadline = time.time() + 180
            while not (tmp_path / "arrived-0").exists() and time.time() < deadline:  # a result in transit is lost too
                time.sleep(0.1)
            (tmp_path / "cancelled").write_text(" ".join(subprocess.getoutput(list_jobs).split()))
            subprocess.run([*cancel, *(tmp_path / "cancelled").read_text().split()], check=True)
            time.sleep(60)
        return _products(layout, part), np.zeros(part.shape[0])

    with Compute(**WORKERS).apply(tmp_path):
        (ticket,) = tmp_path.glob("workers-*/ticket.json")
        assert (stat.S_IMODE(ticket.stat().st_mode), stat.S_IMODE(ticket.parent.stat().st_mode)) == (0o600, 0o700)
        assert "PRIVATE KEY" not in SYSTEM.script(jobs()[0])
        found = scan(matrix, products, into=[Arrivals()], label="")
    assert all(map(np.array_equal, found, expected))
    visits = [line.split() for line in (tmp_path / "visits").read_text().splitlines()]
    assert {job for job, _ in visits} - set((tmp_path / "cancelled").read_text().split())
    assert n_partitions < len(visits) <= n_partitions + 4 + 2  # no more is redone than the two jobs under way
    assert [row for _, row in visits].count("0") == 1


@needs_slurm
def test_the_workers_of_a_run_span_both_nodes(home, tmp_path):
    def read_on_node(part):
        (tmp_path / (node := os.environ["SLURMD_NODENAME"])).touch()
        while len(list(tmp_path.glob("node?"))) < 2 and time.time() < deadline:  # leave work for the other node
            time.sleep(0.1)
        return [(node, load_dense(part).sum())]

    matrix, deadline = matrix_in(sd.read(home / "counts.h5ad").X), time.time() + 180
    with Compute(**WORKERS).apply(tmp_path):
        wait_until(lambda: len(active_client().nthreads()) == 2)
        nodes, sums = zip(*scan(matrix, read_on_node, label=""), strict=True)
        assert {SYSTEM.field(job, "NodeList") for job in jobs()} == set(nodes) == {"node1", "node2"}
    assert list(sums) == scan(matrix, lambda part: [load_dense(part).sum()], label="")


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
    setup = f"{SYSTEM.is_restarted} || export PYTHONPATH={tmp_path}${{PYTHONPATH:+:$PYTHONPATH}}"
    settings = ON_WORKERS, "compute.walltime=1m", f"compute.setup={[setup]}"
    job, log = submit(home / "run.yaml", home / "requeued", *settings)
    wait_until(lambda: "back to the queue" in log() or job not in jobs())
    assert not (home / "requeued" / "metrics.json").exists()
    SYSTEM.hasten_restart(job)
    assert outcome(job) == "COMPLETED", log()
    assert re.search("stopped by SIGTERM.*back to the queue.*Resuming from the checkpoint", log(), re.S)
    assert_same_bits(home / "requeued", home / "threads")


def test_cancelling_a_submitted_run_cancels_its_queued_workers(home):
    job, log = submit(home / "run.yaml", home / "cancelled", ON_WORKERS, HELD)
    command(*SYSTEM.release, job)
    wait_until(lambda: len(jobs()) == 3 and "Using the counts" in log())
    command(*SYSTEM.cancel, job)
    wait_until(lambda: not jobs(), 60)
    assert outcome(job) == "CANCELLED" and "stopped by SIGTERM" in log()
    assert not list(home.glob("cancelled/.scdimred/*/ticket.json"))


def test_a_run_that_is_warned_goes_back_to_the_queue_under_its_id(home):
    """Its workers are held, so it waits for them until the warning comes."""
    job, log = submit(home / "run.yaml", home / "warned", ON_WORKERS, HELD)
    command(*SYSTEM.release, job)
    wait_until(lambda: len(jobs()) == 3 and "Using the counts" in log())
    SYSTEM.warn(job)
    wait_until(lambda: "back to the queue" in log() or job not in jobs())
    assert re.search("stopped by SIG.*back to the queue", log(), re.S)
    wait_until(lambda: jobs() == [job])
    wait_until(lambda: SYSTEM.is_requeued(job))
    command(*SYSTEM.cancel, job)


def test_without_an_interface_workers_come_to_the_hosts_name(home, tmp_path):
    job_variable = SYSTEM.job_variable
    with Compute(cluster=SYSTEM.name, workers=1, memory="1GB").apply(tmp_path):
        readers = scan(matrix_in(sd.read(home / "counts.h5ad").X), lambda part: [os.environ[job_variable]], label="")
        assert set(readers) == set(jobs())


def settings_in_job(folder, *directives, **inherited):
    """Return the default threads and memory of a job that is submitted with these variables set."""
    show = "import scdimred as sd; print('settings', sd.settings.workers, sd.settings.memory)"
    batch = Compute(directives=directives).batch(SYSTEM.name)
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in inherited.items():
            patch.setenv(variable, value)
        job = batch.submit(batch.script("scdimred", 1, 10**9, quoted(sys.executable, "-c", show)), folder)
    assert outcome(job) == "COMPLETED"
    (log,) = folder.glob(SYSTEM.log_name.format(job))
    return tuple(map(int, re.search(r"settings (\d+) (\d+)", log.read_text()).groups()))


@needs_slurm
@pytest.mark.parametrize(
    ("directive", "inherited"),
    [("--mem=2G", {"SLURM_MEM_PER_CPU": "100"}), ("--mem-per-cpu=2G", {"SLURM_MEM_PER_NODE": "9000"})],
)
def test_a_slurm_job_obeys_its_own_memory_and_not_an_inherited_one(tmp_path, directive, inherited):
    assert settings_in_job(tmp_path, directive, **inherited) == (1, int(0.8 * 2**31))


@needs_sge
def test_a_grid_engine_job_obeys_its_slots_and_its_h_vmem(tmp_path):
    workers, memory = settings_in_job(tmp_path, "-l h_vmem=2G", NSLOTS="8")
    assert workers == 1 and 2**30 < memory < 0.8 * 2**31


def test_a_failed_run_is_not_requeued(home):
    job, log = submit(home / "run.yaml", home / "failed", "labels=absent")
    assert outcome(job) == "FAILED" and "no column 'absent'" in log()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ({"setup": ["module_that_is_missing"]}, "ended without joining.*module_that_is_missing: command not found"),
        ({"directives": [SYSTEM.hold], "start_timeout": "2s"}, "No worker joined within 2 s.*start_timeout"),
    ],
)
def test_workers_that_never_start_are_reported(home, tmp_path, trouble, message):
    with pytest.raises(ChildProcessError, match=f"(?s){message}"), Compute(**WORKERS, **trouble).apply(tmp_path):
        sd.pp.filter_cells(sd.read(home / "counts.h5ad"), min_genes=1)


def test_a_refusal_by_the_batch_system_is_passed_on(tmp_path):
    refusal = pytest.raises(sd.InputError, match=f"(?s){SYSTEM.unknown_queue}")
    with refusal, Compute(**WORKERS, queue="nowhere").apply(tmp_path):
        pass


def test_killing_the_driver_cancels_its_queued_jobs_and_removes_its_key(home):
    settings = [f"--set={ON_WORKERS}", f"--set={HELD}"]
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
