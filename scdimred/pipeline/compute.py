"""The `compute:` section of a config: where a run's tasks go, and what they may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..engine.settings import settings


@dataclass(frozen=True)
class Compute:
    """Where a run computes. None of it changes a result.

    Parameters
    ----------
    workers
        Threads to compute on. Default: the cores that this process was given.
    memory
        The memory budget, such as "16GB". Default: 80% of what this process was given.
    scratch
        A folder for results that don't fit the budget.
    """

    workers: int | None = None
    memory: str | int | None = None
    scratch: Path | None = None

    def __post_init__(self) -> None:
        with settings.override(workers=self.workers, memory=self.memory):
            pass

    @contextmanager
    def apply(self, folder: Path) -> Iterator[None]:
        """Compute this way inside a `with` block. `folder` is the run's own, for the keys and logs of a cluster."""
        given = {"workers": self.workers, "memory": self.memory, "scratch": self.scratch}
        with settings.override(**{name: value for name, value in given.items() if value is not None}):
            yield
