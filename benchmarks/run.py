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
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from harness import CONTENDERS, Contender, load_case

HERE = Path(__file__).parent
WARM_UP_CELLS = 10_000


def simulated(work: Path, cells: int, genes: int, seed: int, suffix: str) -> Path:
    path = work / f"atlas-{cells}x{genes}-seed{seed}.{suffix}"
    if not path.exists():
        options = [f"--cells={cells}", f"--genes={genes}", f"--seed={seed}"]
        subprocess.run([sys.executable, HERE / "simulate_atlas.py", path, *options], check=True)
    return path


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


def warm(path: Path) -> None:
    """Bring the input into the page cache, so that no contender pays for the disk and spares the next."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("rb") as opened:
            while opened.read(2**22):
                pass


def race(case: str, name: str, inputs: list[Path], options: argparse.Namespace) -> dict[str, Any]:
    """The best of the repeats for each stage, and the highest peak."""
    python, best = interpreter(options.work, CONTENDERS[name]), {}
    with tempfile.NamedTemporaryFile() as out:
        for _ in range(options.repeats):
            warm(inputs[0])
            command = [python, HERE / "harness.py", case, name, *inputs, out.name, str(options.limit)]
            status, wall, peak = measure(command)
            if status:
                return {"notes": f"over {options.limit:g} s" if status == -signal.SIGALRM else f"failed ({status})"}
            result = json.loads(Path(out.name).read_text())
            seconds = result["seconds"] if CONTENDERS[name].warm_up else result["seconds"] | {"whole process": wall}
            best |= {stage: min(value, best.get(stage, value)) for stage, value in seconds.items()}
            best["peak GB"] = max(peak / 1e9, best.get("peak GB", 0))
            if wall > 30:
                break  # long runs vary little
    return best | {"notes": ", ".join(f"{key} {show(value)}" for key, value in result["figures"].items())}


def show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def table(results: dict[str, dict[str, Any]]) -> str:
    last = ["peak GB", "notes"]
    columns = [*dict.fromkeys(key for row in results.values() for key in row if key not in last), *last]
    rows = [[name, *(show(row.get(column, "")) for column in columns)] for name, row in results.items()]
    return "\n".join("| " + " | ".join(row) + " |" for row in (["", *columns], ["---"] * (len(columns) + 1), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=sorted(path.stem for path in (HERE / "cases").glob("[!_]*.py")))
    parser.add_argument("--data", type=Path, help="an input of your own, in place of a simulated one")
    parser.add_argument("--cells", type=int, help="default: the case's own, or 250,000")
    parser.add_argument("--genes", type=int, default=25_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--format", choices=("h5ad", "zarr"), help="default: the case's own, or h5ad")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limit", type=float, default=1800, help="timed seconds after which a contender is stopped")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "scdimred-benchmarks")
    options = parser.parse_args()

    case = load_case(options.case)
    options.work.mkdir(parents=True, exist_ok=True)
    shape = options.genes, options.seed, options.format or getattr(case, "FORMAT", "h5ad")
    data = options.data or simulated(options.work, options.cells or getattr(case, "CELLS", 250_000), *shape)
    inputs = [data.absolute(), simulated(options.work, WARM_UP_CELLS, *shape)]
    if hasattr(case, "prepare"):
        inputs = [case.prepare(path, options.work) for path in inputs]
    results = {}
    for name in options.only or CONTENDERS:
        results[name] = race(options.case, name, inputs, options)
        print(f"{name}: { ({key: show(value) for key, value in results[name].items()}) }", file=sys.stderr)
    print(f"\n{options.case} on {data.name}, in seconds\n\n{table(results)}")


if __name__ == "__main__":
    main()
