"""The default run with and without checkpoints, and how near `scdimred plan` comes to it."""

import json
import resource
import tempfile
import time
from pathlib import Path

from harness import contender

from ._commands import scdimred


def _run(data, clock, *words):
    """Its seconds, and its provenance."""
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        with clock("default run"):
            scdimred("run", data, "--out", out, *words)
        return time.perf_counter() - started, json.loads(Path(out, "metrics.json").read_text())["provenance"]


@contender("scdimred")
def with_checkpoints(data, clock):
    seconds, provenance = _run(data, clock)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    with tempfile.TemporaryDirectory() as out, clock("plan"):
        planned = json.loads(scdimred("plan", data, "--out", out, "--json"))
    return {
        "share spent saving": provenance["checkpoint_seconds"] / seconds,
        "planned / real time": planned["seconds"] / seconds,
        "planned / real memory": planned["peak_memory"] / peak,
    }


@contender("scdimred-no-checkpoints")
def without_checkpoints(data, clock):
    _run(data, clock, "--set=checkpoints=false")
