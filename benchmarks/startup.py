"""Times `scdimred run` as a whole process, with compiled kernels and without, in turns with other checkouts."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(tree: Path, data: Path, work: Path, kernels: Path) -> tuple[float, float]:
    """Return the wall time of one run, and the CPU time of all its processes."""
    # As after an install by pip, Python's own bytecode is cached.
    variables = os.environ | {"PYTHONPATH": str(tree), "NUMBA_CACHE_DIR": str(kernels)}
    variables |= {"PYTHONPYCACHEPREFIX": str(work / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-P", "-m", "scdimred", "run", data, "--out", tempfile.mkdtemp(dir=work)]
    start, before = time.perf_counter(), os.times()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("others", type=Path, nargs="*", metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=3, help="of the first run; later runs get three times as many")
    arguments = parser.parse_args()
    trees = [Path(__file__).resolve().parents[1], *(each.resolve() for each in arguments.others)]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for tree in trees:
            seconds(tree, arguments.data, work, work / "later run")
        for case, repeats in (("first run", arguments.repeats), ("later run", 3 * arguments.repeats)):
            caches = [work / (f"empty-{number}" if case == "first run" else case) for number in range(repeats)]
            rounds = [[seconds(tree, arguments.data, work, cache) for tree in trees] for cache in caches]
            best = [min(times) for times in zip(*rounds, strict=True)]
            for tree, (wall, cpu) in zip(trees, best, strict=True):
                print(f"{case}: {wall:.2f} s ({cpu:.2f} s of CPU) for {tree}. This one takes {best[0][0] / wall:.0%}.")


if __name__ == "__main__":
    main()
