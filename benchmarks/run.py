"""Time scdimred and its peers side by side: the same file, the same cores, each in a fresh process."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from harness import CONTENDERS, Contender, load_case

HERE = Path(__file__).parent
WORK = Path(tempfile.gettempdir()) / "scdimred-benchmarks"
WARM_UP_CELLS = 10_000
SHAPES: dict[str, dict[str, Any]] = {  # arguments of simulate_atlas.py
    "atlas": {"cells": 250_000},
    "large": {"cells": 2_500_000},
    "300-genes": {"cells": 250_000, "genes": 300, "depth": 300},
    "60000-genes": {"cells": 50_000, "genes": 60_000},
    "deep": {"cells": 30_000, "depth": 36_000},
    "dense": {"cells": 20_000, "layout": "dense"},
    "500-labels": {"cells": 50_000, "labels": 500},
    "2000-batches": {"cells": 100_000, "batches": 2000},
}


def simulated(work: Path, shape: str, cells: int | None, seed: int, suffix: str) -> Path:
    options = SHAPES[shape] | {"cells": cells or SHAPES[shape]["cells"], "seed": seed}
    if not (path := work / f"{shape}-{options['cells']}-seed{seed}.{suffix}").exists():
        words = [f"--{name}={value}" for name, value in options.items()]
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as folder:  # or an interrupted file would pass for a whole one
            unfinished = Path(folder, path.name)
            subprocess.run([sys.executable, HERE / "simulate_atlas.py", unfinished, *words], check=True)
            unfinished.rename(path)
    return path


def inputs_for(case: Any, data: Path, work: Path) -> list[Path]:
    """What the contenders are timed on, and what they warm up on. A file smaller than the warm-up's is its own."""
    inputs = [data.absolute(), simulated(work, "atlas", WARM_UP_CELLS, 0, "zarr" if data.is_dir() else "h5ad")]
    if data.is_file() and data.stat().st_size < inputs[1].stat().st_size:
        inputs[1] = inputs[0]
    if not hasattr(case, "prepare"):
        return inputs
    with ProcessPoolExecutor(1) as pool:  # or the contenders would inherit this process's peak memory
        return list(pool.map(case.prepare, inputs, [work] * 2))


def interpreter(work: Path, contender: Contender) -> str | Path:
    if not contender.packages:
        return sys.executable
    home = work / "envs" / re.sub(r"\W+", "-", " ".join(contender.packages))
    if not (home / "ready").exists():
        uv, python = [sys.executable, "-m", "uv", "-q"], contender.python or sys.executable
        subprocess.run([*uv, "venv", "--clear", "-p", python, home], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "-p", home, *contender.packages], check=True)
        (home / "ready").touch()
    return home / "bin" / "python"


def measure(command: list[Any]) -> tuple[int, float, int]:
    """Exit status, wall seconds and peak resident bytes of a command, child processes included, from outside."""
    start, together = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=sys.stderr)
    for tick in range(sys.maxsize):
        pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if pid:
            break
        if tick % 50 == 49:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                together = max(together, sum(each.memory_info().rss for each in family))
        time.sleep(0.01)
    alone = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return os.waitstatus_to_exitcode(status), time.perf_counter() - start, max(alone, together)


def set_cache(path: Path, cold: bool) -> None:
    """Every contender finds the input all in the page cache, or with `cold` none of it."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("rb") as opened:
            if cold:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and opened.read(2**22):
                pass


def race(
    case: str, name: str, inputs: list[Path], work: Path, repeats: int = 1, cold: bool = False, **rules: Any
) -> dict[str, Any]:
    """The best of the repeats for each stage, and the highest peak. A stage that was stopped has minus its limit.

    `rules` are the options of `harness.Clock`.
    """
    chosen, best = CONTENDERS[name], {}
    with tempfile.NamedTemporaryFile() as out:
        command = [interpreter(work, chosen), HERE / "harness.py", case, name, *inputs, out.name, json.dumps(rules)]
        for _ in range(repeats):
            set_cache(inputs[0], cold)
            status, wall, peak = measure(command)
            if status not in (0, -signal.SIGALRM, -signal.SIGPROF):
                return {"notes": f"failed ({status})"}
            result = json.loads(Path(out.name).read_text())
            seconds = result["seconds"] if chosen.warm_up or status else result["seconds"] | {"whole process": wall}
            best |= {stage: min(value, best.get(stage, value), key=abs) for stage, value in seconds.items()}
            best["peak GB"] = max(peak / 1e9, best.get("peak GB", 0))
            if status or wall > 30:
                break  # long runs vary little
    return best | {"notes": ", ".join(f"{key} {show(value)}" for key, value in result["figures"].items())}


def show(value: Any) -> str:
    return f"{'over ' * (value < 0)}{abs(value):.3g}" if isinstance(value, float) else str(value)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def table(results: dict[str, dict[str, Any]]) -> str:
    last = ["peak GB", "notes"]
    columns = [*dict.fromkeys(key for row in results.values() for key in row if key not in last), *last]
    rows = [[name, *(show(row.get(column, "")) for column in columns)] for name, row in results.items()]
    return markdown(["", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=sorted(path.stem for path in (HERE / "cases").glob("[!_]*.py")))
    parser.add_argument("--data", type=Path, help="an input of your own, in place of a simulated one")
    parser.add_argument("--cells", type=int, help="default: the case's own, or the shape's")
    parser.add_argument("--shape", choices=SHAPES, default="atlas")
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache first")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--format", choices=("h5ad", "zarr"), help="default: the case's own, or h5ad")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limit", type=float, default=1800.0, help="seconds after which a stage is stopped")
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()

    case, work, results = load_case(options.case), options.work, {}
    cells, suffix = options.cells or getattr(case, "CELLS", None), options.format or getattr(case, "FORMAT", "h5ad")
    data = options.data or simulated(work, options.shape, cells, options.seed, suffix)
    inputs, limits = inputs_for(case, data, work), {"": options.limit}
    for name in options.only or CONTENDERS:
        results[name] = race(options.case, name, inputs, work, options.repeats, options.cold, limits=limits)
        print(f"{name}: { ({key: show(value) for key, value in results[name].items()}) }", file=sys.stderr)
    print(f"\n{options.case} on {data.name}, in seconds\n\n{table(results)}")


if __name__ == "__main__":
    main()
