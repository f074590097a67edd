"""The internals of numba that engine/jit.py relies on."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import scdimred
from scdimred.engine.jit import empty, kernel, zeros

KERNELS = """
import sys
import numpy as np
from scdimred.engine.jit import KernelCache, kernel, zeros

@kernel(inline=True)
def _twice(number):
    return 2 * number

@kernel
def evens(count):
    found = zeros(count, np.int32)
    for place in range(count):
        found[place] = _twice(place)
    return found

if sys.argv[1:]:
    KernelCache.turns = open(sys.argv[1], "r+b")
    print(flush=True)
    input()
assert evens(3).tolist() == [0, 2, 4]
print("loaded" if evens.stats.cache_hits else "compiled", "numba.np.linalg" in sys.modules)
"""


def started(folder, *words):
    if not (script := folder / "kernels.py").exists():
        script.write_text(KERNELS)
    variables = {"NUMBA_CACHE_DIR": str(folder), "PYTHONPATH": str(Path(scdimred.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, script, *words], env=os.environ | variables, text=True, **pipes)


def test_allocations_are_numpys():
    record = np.dtype([("a", "f8"), ("b", "i4")], align=True)

    @numba.njit
    def allocate(like, count):
        empty(64, np.float64)[:] = 1  # leaves used memory for the next one
        return zeros(64, np.float64), zeros((np.uint32(2), count), like.dtype), zeros(count, record), empty(0, np.bool_)

    wanted = np.zeros(64), np.zeros((2, 5), np.uint16), np.zeros(5, record), np.empty(0, bool)
    for ours, numpys in zip(allocate(wanted[1], 5), wanted, strict=True):
        np.testing.assert_array_equal(ours, numpys, strict=True)
        assert ours.flags.c_contiguous
    with pytest.raises(ValueError, match="negative dimensions"):
        allocate(wanted[1], -1)


def test_of_two_processes_one_compiles_and_the_other_loads_without_the_compiler(tmp_path):
    (turns := tmp_path / "turns").touch()
    both = started(tmp_path, turns), started(tmp_path, turns)
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    assert sorted(process.communicate()[0] for process in both) == ["compiled True\n", "loaded False\n"]
    assert [file.name.partition("-")[0] for file in tmp_path.rglob("*.nbi")] == ["kernels.evens"]


def test_a_kernel_with_nowhere_to_be_cached_runs():
    namespace = {}
    exec("def halve(number): return number / 2", namespace)  # it has no file
    assert kernel(namespace["halve"])(3) == 1.5
