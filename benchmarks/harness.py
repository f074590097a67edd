"""What a benchmark case is made of, and the process that runs one contender. Standard library only: peers import it."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

SCANPY = ("scanpy[dask,leiden,skmisc]", "scikit-image")


class Clock:
    """`with clock("stage"):` times a stage. Stages of one name add up. An alarm ends the process at the `limit`."""

    def __init__(self, limit: float = 0) -> None:
        self.limit = limit
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, self.limit and max(self.limit - sum(self.seconds.values()), 0.01))
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start


class Contender(NamedTuple):
    function: Callable[[Path, Clock], dict[str, Any] | None]
    packages: Sequence[str]
    python: str | None
    warm_up: bool


CONTENDERS: dict[str, Contender] = {}


def contender(name: str, packages: Sequence[str] = (), *, python: str | None = None, warm_up: bool = True) -> Any:
    """Register `function(data, clock)`. It may return figures to print beside its times, such as a recall.

    With `packages`, it runs in an environment of its own that holds them; otherwise in the caller's. Unless `warm_up`
    is off, it first runs on a small input, so that imports and compilation stay out of its times.
    """

    def register(function: Any) -> Any:
        CONTENDERS[name] = Contender(function, packages, python, warm_up)
        return function

    return register


def load_case(name: str) -> Any:
    return import_module(f"cases.{name}")


if __name__ == "__main__":
    import harness  # the cases register with the importable module, not with __main__

    case, name, data, small, out, limit = sys.argv[1:]
    load_case(case)
    chosen, clock = harness.CONTENDERS[name], Clock(float(limit))
    if chosen.warm_up:
        chosen.function(Path(small), Clock())
    figures = chosen.function(Path(data), clock)
    Path(out).write_text(json.dumps({"seconds": clock.seconds, "figures": figures or {}}, default=float))
