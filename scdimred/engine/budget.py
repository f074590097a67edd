"""Decisions that follow from the memory budget.

Whatever can change a result (a refusal, another route) is decided from sizes alone, with `require` and `fits`.
Only concurrency and caching look at what the process holds right now, with `free`.
"""

import ctypes
import gc

import psutil

from ..errors import InputError
from .settings import settings

RUNTIME = 300 * 10**6  # the interpreter, the libraries and the compiled kernels


def format_size(n_bytes: float) -> str:
    unit = sum(n_bytes >= 0.9995 * 1000**power for power in (2, 3, 4))
    return f"{n_bytes / 1000 ** (unit + 1):.3g} {'kMGT'[unit]}B"


def usable() -> int:
    """Bytes of the budget that data may take."""
    return max(settings.memory - RUNTIME, 0)


def fits(n_bytes: float, share: float = 1.0) -> bool:
    """Whether `n_bytes` take no more than `share` of the usable budget."""
    return n_bytes <= share * usable()


def require(n_bytes: float, purpose: str) -> None:
    """Refuse, before any work, a step that cannot run within the budget."""
    if not fits(n_bytes):
        raise InputError(
            f"{purpose} needs a memory budget of at least {format_size(1.01 * (RUNTIME + n_bytes))}, and it is "
            f"{format_size(settings.memory)}. Raise sd.settings.memory, or --memory."
        )


def free() -> int:
    """Bytes of the budget that the process is not using now."""
    return max(settings.memory - psutil.Process().memory_info().rss, 0)


def room() -> float:
    """Bytes to size a pass by: what is free, but not so little that the passes become countless."""
    return max(min(free(), usable()), usable() / 3)


def give_back(collect: bool = True) -> None:
    """When the budget is filling, return freed memory: glibc keeps it for each thread, where no large array fits."""
    if free() < 0.7 * usable() and usable() > RUNTIME:
        if collect:
            gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def workers_for(task_bytes: float) -> int:
    """How many tasks of this size may run at once."""
    return max(1, min(settings.workers, int(free() // task_bytes))) if task_bytes else settings.workers
