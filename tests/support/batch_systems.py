"""What the tests against a real Slurm and a real Grid Engine share."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp

import scdimred as sd
from support import counts


def command(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scdimred(*words, **options):
    return command(sys.executable, "-m", "scdimred", *words, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


class Slurm:
    name, hold, job_variable, log_name = "slurm", "--hold", "SLURM_JOB_ID", "slurm-{}.out"
    cancel, release, list_jobs = ("scancel",), ("scontrol", "release"), "squeue --noheader --format=%i"
    is_restarted = '[ -n "$SLURM_RESTART_COUNT" ]'
    unknown_queue = "sbatch refused.*invalid partition"

    def field(self, job, name):
        return command("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}").strip()

    def outcome(self, job):
        return self.field(job, "State")

    def script(self, job):
        return command("scontrol", "write", "batch_script", job, "-")

    def warn(self, job):
        command("scancel", "--batch", "--signal=USR1", job)

    def is_requeued(self, job):
        return self.field(job, "RestartCnt") == "1" and self.field(job, "State") == "PENDING"

    def hasten_restart(self, job):
        """Slurm holds a requeued job for two minutes."""
        wait_until(lambda: self.is_requeued(job))
        time.sleep(3)  # the node refuses a job in the second in which it killed it
        command("scontrol", "update", f"JobId={job}", "StartTime=now")


class GridEngine:
    name, hold, job_variable, log_name = "sge", "-h", "JOB_ID", "scdimred*.o{}"
    cancel, release, list_jobs = ("qdel",), ("qrls",), "qstat | awk 'NR > 2 {print $1}'"
    is_restarted = '[ "$RESTARTED" != 0 ]'
    unknown_queue = "qsub refused.*unknown queue"

    def outcome(self, job):
        """Slurm's word for the exit status of the job's last attempt."""

        def last_status():
            statuses = re.findall(r"^exit_status +(\d+)", subprocess.getoutput(f"qacct -j {job}"), re.M)
            return [status for status in statuses if status != "99"]  # 99 is an attempt that was requeued

        return {"0": "COMPLETED", "143": "CANCELLED"}.get(wait_until(last_status)[-1], "FAILED")

    def script(self, job):
        spooled = Path(os.environ["SGE_ROOT"], "execd", "testhost", "job_scripts", job)
        return wait_until(lambda: spooled.exists() and spooled.read_text())

    def warn(self, job):
        command("qhold", job)  # so that it will stay in the queue
        command("qmod", "-sj", job)  # suspends it, a minute after a warning

    def is_requeued(self, job):
        return re.search(rf"^ *{job} .* root +hRq ", command("qstat"), re.M)

    def hasten_restart(self, job):
        """Grid Engine restarts a job by itself within seconds."""


def _test_cluster():
    """Only one that .ci/slurm or .ci/sge has started: these tests cancel jobs, and have no place on a real cluster."""
    conf = Path(os.environ.get("SLURM_CONF", ""))
    if conf.is_file() and "ClusterName=scdimred-test" in conf.read_text():
        return Slurm()
    return GridEngine() if os.environ.get("SGE_CELL") == "scdimred-test" else None


SYSTEM = _test_cluster()
needs_slurm = pytest.mark.skipif(not isinstance(SYSTEM, Slurm), reason="needs .ci/slurm run pytest")
needs_sge = pytest.mark.skipif(not isinstance(SYSTEM, GridEngine), reason="needs .ci/sge run pytest")


def jobs():
    """The ids of those in the queue."""
    return command("bash", "-o", "pipefail", "-c", SYSTEM.list_jobs).split()


def write_counts(path, n_cells):
    ad.AnnData(sp.csr_matrix(counts(n_cells))).write_h5ad(path)
    return path


def assert_same_bits(folder, reference):
    ours, theirs = (sd.read(each / "result.zarr") for each in (folder, reference))
    assert np.array_equal(ours.obsm["X_pca"], theirs.obsm["X_pca"])
    assert np.array_equal(ours.varm["PCs"], theirs.varm["PCs"])
    assert "kmeans" in ours.obs and ours.obs.equals(theirs.obs) and ours.var.equals(theirs.var)
