import gc
import logging
import random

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
