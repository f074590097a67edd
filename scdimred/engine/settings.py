"""The resources that scdimred may use. If they force another algorithm, the result records that."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InputError, check_choice, check_count
from .limits import core_limit, memory_limit

DEFAULT_MEMORY_SHARE = 0.8


def parse_memory(amount: int | float | str) -> int:
    """Return the bytes in a number, or in a size such as "4GB" or "512 MiB"."""
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(amount)
    except (ValueError, TypeError, AttributeError):
        size = 0
    if size < 2**20:
        raise InputError(f"memory={amount!r} is not a usable size. Give it with a unit, such as '4GB'.")
    return size


@dataclass
class _Values:
    workers: int | None = None
    memory: int | None = None
    scratch: Path | None = None


_own_values: ContextVar[_Values | None] = ContextVar("settings", default=None)  # of one thread, and its tasks


class Settings:
    """The threads, memory and temporary folder that scdimred may use, as `sd.settings`.

    Assign to change one, as in `sd.settings.memory = "4GB"`. None restores its default.
    """

    __slots__ = ("_shared",)

    def __init__(self) -> None:
        self._shared = _Values()

    @property
    def _values(self) -> _Values:
        return _own_values.get() or self._shared

    @property
    def workers(self) -> int:
        """The number of threads. Default: all the cores that the machine, container or cluster job allows."""
        self._values.workers = self._values.workers or core_limit()
        return self._values.workers

    @workers.setter
    def workers(self, count: int | None) -> None:
        check_count("workers", count)
        self._values.workers = count

    @property
    def memory(self) -> int:
        """The memory budget of the whole process, in bytes. It can be set with a unit, such as "4GB".

        Default: 80% of what the machine, cgroups, ulimit and Slurm allow.
        """
        self._values.memory = self._values.memory or int(DEFAULT_MEMORY_SHARE * memory_limit())
        return self._values.memory

    @memory.setter
    def memory(self, amount: int | str | None) -> None:
        self._values.memory = None if amount is None else parse_memory(amount)

    @property
    def scratch(self) -> Path:
        """The folder for temporary files that do not fit the memory budget. Default: the system's."""
        return self._values.scratch or Path(tempfile.gettempdir())

    @scratch.setter
    def scratch(self, folder: str | os.PathLike[str] | None) -> None:
        self._values.scratch = None if folder is None else Path(folder).expanduser().absolute()

    @contextmanager
    def override(self, **values: object) -> Iterator[None]:
        """Use other settings inside a `with` block, as in `with sd.settings.override(workers=1):`.

        A block on the main thread also covers the threads that it starts. On any other thread it covers that one alone.
        """
        before = self._shared
        for_all = _own_values.get() is None and threading.current_thread() is threading.main_thread()
        with self.on_this_thread(**values):
            try:
                if for_all:
                    self._shared = self._values
                    _own_values.set(None)
                yield
            finally:
                if for_all:
                    self._shared = before

    @contextmanager
    def on_this_thread(self, **values: object) -> Iterator[None]:
        """Use other settings inside a `with` block, for this thread and its tasks only. No other can change them."""
        before = _own_values.get()
        try:
            _own_values.set(replace(self._values))
            for name, value in values.items():
                check_choice("setting", name, ("workers", "memory", "scratch"))
                setattr(self, name, value)
            yield
        finally:
            _own_values.set(before)

    def __repr__(self) -> str:
        return f"Settings(workers={self.workers}, memory={self.memory}, scratch={str(self.scratch)!r})"


settings = Settings()
