"""What a benchmark case is made of, and the process that runs one contender. Standard library only: peers import it."""

import json
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

SCANPY = ("scanpy[dask,leiden,skmisc]", "scikit-image")


class Finished(Exception):
    """The last stage that was asked for has ended."""


def cpu_time() -> float:
    """Of all threads, and of the child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Clock:
    """`with clock("stage"):` times a stage. An alarm ends the process when a stage reaches its limit in `limits`.

    The times are saved as they come, and a stage that has not ended stands as minus its limit. With `cpu`, times and
    limits are in CPU seconds. Stages after `last` are not run.
    """

    def __init__(
        self, file: Path | None = None, limits: dict[str, float] | None = None, last: str = "", cpu: bool = False
    ) -> None:
        self._file, self._limits, self._last = file, limits or {}, last
        self._now, self._timer = (cpu_time, signal.ITIMER_PROF) if cpu else (time.perf_counter, signal.ITIMER_REAL)
        self.seconds: dict[str, float] = {}

    def save(self, figures: dict[str, Any] | None = None) -> None:
        if self._file:
            self._file.write_text(json.dumps({"seconds": self.seconds, "figures": figures or {}}, default=float))

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        if stage != self._last and self._last in self.seconds:
            raise Finished
        earlier, limit = self.seconds.get(stage, 0), self._limits.get(stage, self._limits.get("", 0))
        self.seconds[stage] = -limit
        self.save()
        start = self._now()
        signal.setitimer(self._timer, limit and max(limit - earlier, 0.01))
        yield
        signal.setitimer(self._timer, 0)
        self.seconds[stage] = earlier + self._now() - start

    def run(self, function: Callable[..., Any], data: Path) -> None:
        try:
            self.save(function(data, self))
        except Finished:
            self.save()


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

    case, name, data, small, out, rules = sys.argv[1:]
    load_case(case)
    chosen, options = harness.CONTENDERS[name], json.loads(rules)
    if chosen.warm_up:
        Clock(last=options.get("last", "")).run(chosen.function, Path(small))
    Clock(Path(out), **options).run(chosen.function, Path(data))
