import gc
import logging
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import scdimred as sd
from scdimred.engine import limits, progress
from scdimred.engine.reduce import MergeTree
from scdimred.engine.scratch import ScratchArray
from scdimred.engine.threads import thread_map


@pytest.mark.parametrize("n", [1, 2, 3, 7, 8, 13])
def test_merge_order_does_not_depend_on_arrival(n):
    def merged(order):
        tree = MergeTree(n, lambda a, b: f"({a} {b})")
        for leaf in order:
            tree.add(leaf, str(leaf))
        return tree.root()

    in_order = merged(range(n))
    assert in_order.replace("(", "").replace(")", "").split() == [str(leaf) for leaf in range(n)]
    assert {merged(random.Random(seed).sample(range(n), n)) for seed in range(20)} == {in_order}


def test_a_failed_task_stops_the_rest():
    started = []

    def task(number):
        started.append(number)
        if number == 3:
            raise KeyError(number)
        return np.linalg.eigvalsh(np.eye(60))

    with sd.settings.override(workers=2), pytest.raises(KeyError):
        thread_map(task, range(100_000))
    assert len(started) < 100_000


def test_tasks_see_one_blas_thread():
    def blas_threads(_):
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with sd.settings.override(workers=2):
        assert thread_map(blas_threads, range(2)) == [{1}, {1}]


def test_a_limit_on_an_enclosing_cgroup_is_found(tmp_path):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "slurm/job/memory.max").write_text("4000000000\n")
    (tmp_path / "slurm/job/step/memory.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/slurm/job/step\n")
    assert list(limits.cgroup_memory_limits(tmp_path / "membership", tmp_path)) == [4 * 10**9]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "3:cpuset:/other\n2:cpu,cpuacct:/job/step",
            {
                "cpu/job/cpu.cfs_quota_us": "250000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "cpu/job/step/cpu.cfs_quota_us": "-1",
                "cpu/job/step/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_cpu_quota_on_an_enclosing_cgroup_is_obeyed(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(
        limits, "cgroup_core_limits", partial(limits.cgroup_core_limits, tmp_path / "membership", tmp_path)
    )
    monkeypatch.setattr("dask.system.cpu_count", lambda: 64)
    assert limits.core_limit() == 3


@pytest.mark.parametrize("variable", ["NSLOTS", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC", "SLURM_CPUS_PER_TASK"])
@pytest.mark.parametrize(("value", "cores"), [("1", 1), ("", None), ("0", None), ("all", None), ("9999", None)])
def test_the_cores_of_a_batch_job_are_obeyed(monkeypatch, variable, value, cores):
    unlimited = limits.core_limit()
    monkeypatch.setenv(variable, value)
    assert limits.core_limit() == (cores or unlimited)


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_the_whole_default_budget_can_be_taken_under_a_ulimit(option):
    script = """if True:
        import numpy as np, psutil, scdimred as sd
        from scdimred.engine.threads import thread_map
        thread_map(lambda _: np.ones((500, 500)) @ np.ones((500, 500)), range(4))
        np.empty(sd.settings.memory - psutil.Process().memory_info().rss, np.uint8)
        print(sd.settings.memory)
    """
    limited = f'ulimit {option} 2000000; NSLOTS=2 OPENBLAS_NUM_THREADS=2 "$0" -c "$1"'
    assert 10**9 < int(subprocess.check_output(["bash", "-c", limited, sys.executable, script])) < 2 * 10**9


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "2G"}, 2048),
        ({"SLURM_MEM_PER_NODE": "2000"}, 2000),
        ({"SLURM_MEM_PER_CPU": "500m", "SLURM_CPUS_ON_NODE": "3"}, 1500),
        ({"SLURM_MEM_PER_NODE": "2G", "SLURM_MEM_PER_CPU": "100"}, 2048),  # with no job to ask Slurm about
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_NODE": "lots"}, None),
    ],
)
def test_slurms_sizes_are_read_with_their_units(monkeypatch, variables, mebibytes):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    unlimited = limits.memory_limit()
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert limits.memory_limit() == (mebibytes * 2**20 if mebibytes else unlimited)


def test_defaults_follow_the_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    with sd.settings.override(workers=None, memory=None):
        assert (sd.settings.workers, sd.settings.memory) == (1, int(0.8 * 1000 * 2**20))


@pytest.mark.parametrize("setting", [{"memory": "lots"}, {"memory": 16}, {"workers": 0}, {"worker": 2}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(sd.InputError), sd.settings.override(**setting):
        pass


def test_progress_is_plain_lines_off_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    with caplog.at_level(logging.INFO), sd.settings.override(workers=1):
        thread_map(str, range(2), label="Counting")
    assert [message.split(",")[0] for message in caplog.messages] == ["Counting: 50%", "Counting: 100%"]


def test_scratch_reads_back_and_is_cleaned_up(tmp_path):
    values = np.random.default_rng(0).random((50, 3), np.float32)
    with sd.settings.override(scratch=tmp_path):
        array = ScratchArray(values.shape, values.dtype)
        with pytest.raises(sd.InputError, match=r"scratch folder.*free"):
            ScratchArray((10**15, 50), np.float32)
    order = np.random.default_rng(0).permutation(30)
    array[order], array[30:] = values[order], values[30:]
    assert np.array_equal(array[:], values)
    assert np.array_equal(array[7:20, :2], values[7:20, :2])
    del array
    gc.collect()
    assert not list(tmp_path.iterdir())
