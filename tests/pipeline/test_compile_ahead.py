import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.runs import start, write_cells

from scdimred.pipeline import compile_ahead

LIST_KERNELS = """
for name, module in list(sys.modules.items()):
    for value in list(vars(module).values()) if name.startswith("scdimred.") else ():
        if isinstance(value, numba.core.registry.CPUDispatcher) and value.__name__ != "_scan_list":  # called by kernels
            print(*(f"kernel {value.__module__}.{value.__name__} {each}\\n" for each in value.signatures), sep="")
"""


def kernels_called_by(code):
    done = subprocess.run([sys.executable, "-c", f"import numba, sys\n{code}{LIST_KERNELS}"], capture_output=True)
    assert not done.returncode, done.stderr
    return {line for line in done.stdout.decode().splitlines() if line.startswith("kernel ")}


def second_process(parent):
    commands = {each: each.as_dict(["cmdline"])["cmdline"] or [] for each in parent.children()}
    return next((each for each, words in commands.items() if compile_ahead.__name__ in words), None)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """This process has never seen the second process finish, and a new process finds no compiled kernel."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(compile_ahead, "_finished_mark", lambda: tmp_path / "mark")
    return tmp_path / "mark"


def test_it_compiles_only_kernels_that_a_default_run_calls_and_with_the_same_types(tmp_path):
    config = {"input": str(write_cells(tmp_path / "cells.h5ad")), "output": str(tmp_path / "out")}
    in_run = kernels_called_by(f"import scdimred; scdimred.run({config})")
    ahead = kernels_called_by(f"from {compile_ahead.__name__} import compile_later_steps; compile_later_steps()")
    names = {line.split()[1].rpartition(".")[2] for line in ahead}
    assert names >= {"search_homes", "_memberships", "_epoch", "_walk", "propose_moves"}
    assert not ahead - in_run


def test_it_marks_that_it_finished_and_then_does_not_start():
    compile_ahead._finished_mark().unlink(missing_ok=True)
    with compile_ahead.compiling_ahead(2, "4GB"):
        process = wait_for(lambda: second_process(psutil.Process()))
        wait_for(lambda: has_ended(process))
    with compile_ahead.compiling_ahead(2, "4GB") as has_started:
        assert not has_started


@pytest.mark.parametrize(("workers", "memory"), [(1, "4GB"), (2, "1GB")])
def test_it_does_not_start_without_a_core_or_the_memory(mark, workers, memory):
    with compile_ahead.compiling_ahead(workers, memory) as has_started:
        assert not has_started
        assert not second_process(psutil.Process())


def test_a_run_goes_on_if_it_cannot_start(mark, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(mark.with_name("missing")))
    with compile_ahead.compiling_ahead(2, "4GB") as has_started:
        assert not has_started


def test_it_ends_with_a_run_that_fails(mark):
    with pytest.raises(OSError, match="of the run"), compile_ahead.compiling_ahead(2, "4GB"):
        process = wait_for(lambda: second_process(psutil.Process()))
        raise OSError("an error of the run")
    assert not process.is_running()


def test_it_ends_when_the_run_needs_the_memory(mark):
    with compile_ahead._second_process(allowance=psutil.Process().memory_info().rss // 2):
        process = wait_for(lambda: second_process(psutil.Process()))
        wait_for(lambda: has_ended(process))
    assert not list(mark.parent.rglob("compiled-*"))


def test_it_ends_with_a_run_that_is_killed(mark, tmp_path):
    data = write_cells(tmp_path / "cells.h5ad")
    with start("run", data, "--out", tmp_path / "out", "--workers", 2, "--memory", "4GB") as run:
        process = wait_for(lambda: second_process(psutil.Process(run.pid)))
        os.kill(run.pid, signal.SIGKILL)
    wait_for(lambda: has_ended(process))
    assert not list(tmp_path.rglob("compiled-*"))
