"""What the tests against a real Slurm share."""

import os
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


def _is_test_cluster():
    """Only the one that .ci/slurm starts: these tests cancel jobs, and have no place on a real cluster."""
    conf = Path(os.environ.get("SLURM_CONF", ""))
    return conf.is_file() and "ClusterName=scdimred-test" in conf.read_text()


needs_slurm = pytest.mark.skipif(not _is_test_cluster(), reason="needs the test Slurm: .ci/slurm run pytest")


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


def jobs(*filters):
    """The ids of those in the queue."""
    return command("squeue", "--noheader", "--format=%i", *filters).split()


def job_field(job, name):
    return command("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}").strip()


def write_counts(path, n_cells):
    ad.AnnData(sp.csr_matrix(counts(n_cells))).write_h5ad(path)
    return path


def assert_same_bits(folder, reference):
    ours, theirs = (sd.read(each / "result.zarr") for each in (folder, reference))
    assert np.array_equal(ours.obsm["X_pca"], theirs.obsm["X_pca"])
    assert np.array_equal(ours.varm["PCs"], theirs.varm["PCs"])
    assert "kmeans" in ours.obs and ours.obs.equals(theirs.obs) and ours.var.equals(theirs.var)
