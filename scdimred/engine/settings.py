"""The resources that scdimred may use. They change speed and memory; a route they force is recorded."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError, check_choice, check_count
from .limits import core_limit, memory_limit

DEFAULT_MEMORY_SHARE = 0.8


def parse_memory(amount: int | float | str) -> int:
    """Bytes from a number or a size such as "4GB" or "512 MiB"."""
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(amount)
    except (ValueError, TypeError, AttributeError):
        size = 0
    if size < 2**20:
        raise InputError(f"memory={amount!r} is not a usable size. Give it with a unit, such as '4GB'.")
    return size


class Settings:
    """`workers`, `memory` and `scratch`. Set one to None to get its default back."""

    __slots__ = ("_memory", "_scratch", "_workers")

    def __init__(self) -> None:
        self._workers: int | None = None
        self._memory: int | None = None
        self._scratch: Path | None = None

    @property
    def workers(self) -> int:
        """Threads to compute on. Default: the cores that affinity, cgroup and Slurm allow."""
        self._workers = self._workers or core_limit()
        return self._workers

    @workers.setter
    def workers(self, count: int | None) -> None:
        check_count("workers", count)
        self._workers = count

    @property
    def memory(self) -> int:
        """Budget for the whole process, in bytes. Default: 80% of what the machine, cgroup and Slurm allow."""
        self._memory = self._memory or int(DEFAULT_MEMORY_SHARE * memory_limit())
        return self._memory

    @memory.setter
    def memory(self, amount: int | str | None) -> None:
        self._memory = None if amount is None else parse_memory(amount)

    @property
    def scratch(self) -> Path:
        """Folder for results that don't fit the budget. Default: the system's temporary folder."""
        return self._scratch or Path(tempfile.gettempdir())

    @scratch.setter
    def scratch(self, folder: str | os.PathLike[str] | None) -> None:
        self._scratch = None if folder is None else Path(folder).expanduser().absolute()

    @contextmanager
    def override(self, **values: object) -> Iterator[None]:
        """Use other settings inside a `with` block."""
        before = self._workers, self._memory, self._scratch
        try:
            for name, value in values.items():
                check_choice("setting", name, ("workers", "memory", "scratch"))
                setattr(self, name, value)
            yield
        finally:
            self._workers, self._memory, self._scratch = before

    def __repr__(self) -> str:
        return f"Settings(workers={self.workers}, memory={self.memory}, scratch={str(self.scratch)!r})"


settings = Settings()
