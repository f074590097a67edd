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
    """`with clock("stage"):` times a stage. An alarm ends the process when a stage reaches its limit in `limits`.

    The times are saved as they come, and a stage that has not ended stands as minus its limit.
    """

    def __init__(self, limits: dict[str, float] | None = None, file: Path | None = None) -> None:
        self._limits, self._file = limits or {}, file
        self.seconds: dict[str, float] = {}

    def save(self, figures: dict[str, Any] | None = None) -> None:
        if self._file:
            self._file.write_text(json.dumps({"seconds": self.seconds, "figures": figures or {}}, default=float))

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        earlier, limit = self.seconds.get(stage, 0), self._limits.get(stage, self._limits.get("", 0))
        self.seconds[stage] = -limit
        self.save()
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, limit and max(limit - earlier, 0.01))
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.seconds[stage] = earlier + time.perf_counter() - start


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
    """Its contenders take the place of any others."""
    CONTENDERS.clear()
    for module in [module for module in sys.modules if module.startswith("cases")]:
        del sys.modules[module]
    return import_module(f"cases.{name}")


if __name__ == "__main__":
    import harness  # the cases register with the importable module, not with __main__

    case, name, data, small, out, limits = sys.argv[1:]
    load_case(case)
    chosen, clock = harness.CONTENDERS[name], Clock(json.loads(limits), Path(out))
    if chosen.warm_up:
        chosen.function(Path(small), Clock())
    clock.save(chosen.function(Path(data), clock))
