"""The memory budget, and the one account of what the process holds against it.

A step runs inside `holding`, with the sizes of its AnnData's annotations and results. It asks for working memory with
`require`, and enters any table that it keeps during a pass with a further `holding`.

Whatever can change a result is decided from sizes alone: by `fits`, and by the account where that would end in a
refusal. Only concurrency and caching look at the resident memory of the moment, with `free`.
"""

import ctypes
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import psutil

from ..errors import InputError, option
from .settings import settings

RUNTIME = 300 * 10**6  # the interpreter, the libraries and the compiled kernels
SPARE, SPARE_SHARE = 60 * 10**6, 0.25  # that a refusal adds to its amount, for the passes and results that follow
RESULTS_SHARE = 1 / 3  # of the usable budget, for the annotations and the results together
ALWAYS_KEPT = 2**23  # bytes
HEAP_SLACK = 1.25  # a thread's heap exceeds its arrays, since the gaps between them stay resident

_account: ContextVar[Mapping[str, float] | None] = ContextVar("account", default=None)  # bytes, by what holds them
_foreseen: ContextVar[float] = ContextVar("foreseen", default=0)  # bytes that a later step of the run may need


def format_size(n_bytes: float) -> str:
    unit = sum(n_bytes >= 0.9995 * 1000**power for power in (2, 3, 4))
    return f"{n_bytes / 1000 ** (unit + 1):.3g} {'kMGT'[unit]}B"


def usable() -> int:
    """Bytes of the budget that data may take."""
    return max(settings.memory - RUNTIME, 0)


def held() -> float:
    """Bytes in the account."""
    return sum((_account.get() or {}).values())


@contextmanager
def holding(sizes: Mapping[str, float]) -> Iterator[None]:
    """Enter these bytes in the account for a `with` block. They replace any entries of the same names."""
    token = _account.set({**(_account.get() or {}), **sizes})
    try:
        yield
    finally:
        _account.reset(token)


@contextmanager
def foreseeing(n_bytes: float) -> Iterator[None]:
    """Make a refusal inside a `with` block name a budget that also suits a later step, which needs `n_bytes`."""
    token = _foreseen.set(n_bytes)
    try:
        yield
    finally:
        _foreseen.reset(token)


def fits(n_bytes: float, share: float = 1.0) -> bool:
    """Whether `n_bytes` take no more than `share` of the usable budget, whatever is held."""
    return n_bytes <= share * usable()


def keeps(n_bytes: float, share: float) -> bool:
    """Whether a result may stay in memory: it takes at most `share`, and with what is held leaves room for work."""
    return fits(n_bytes, share) and (n_bytes <= ALWAYS_KEPT or fits(n_bytes + held(), RESULTS_SHARE))


def enough_for(n_bytes: float) -> float:
    """Return a budget that holds `n_bytes` of data, and leaves room to work beside them."""
    return RUNTIME + SPARE + (1 + SPARE_SHARE) * n_bytes


def require(n_bytes: float, purpose: str) -> None:
    """Refuse, before any work, a step whose `n_bytes` do not fit in the budget beside what is held."""
    if fits(needed := n_bytes + held()):
        return
    large = [f"{name} ({format_size(size)})" for name, size in (_account.get() or {}).items() if size > needed / 10]
    includes = f"That includes {' and '.join(large)}. " if large else ""
    purpose += ", with the steps that follow," * (_foreseen.get() > n_bytes)
    later = _foreseen.get() / (1 - RESULTS_SHARE) / (1 + SPARE_SHARE)  # results will have filled their share by then
    needed = max(needed, later + held())
    raise InputError(
        f"{purpose} needs a memory budget of at least {format_size(enough_for(needed))}, and it is "
        f"{format_size(settings.memory)}. {includes}Raise it with {option('memory')}."
    )


def free() -> int:
    """Bytes of the budget that the process is not using now."""
    return max(settings.memory - psutil.Process().memory_info().rss, 0)


def room(beside: float = 0) -> float:
    """Bytes that one pass may use: what is free and not held, but enough to keep the number of passes small.

    `beside` is the size of a result that is yet to be filled, and so is not resident.
    """
    left = max(usable() - held() - beside, 0)
    return max(min(free() - beside, left), left / 6, min(SPARE, usable()) / 3)


def is_filling() -> bool:
    """Whether the process uses enough of its budget for freeing memory to be worth the time."""
    return free() < 0.7 * usable()


def give_back(collect: bool = True) -> None:
    """When the budget is filling, return freed memory: glibc keeps it for each thread, where no large array fits."""
    if is_filling():
        if collect and usable() > RUNTIME:
            gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def workers_for(task_bytes: float) -> int:
    """How many tasks of this size may run at once."""
    if not task_bytes:
        return settings.workers
    if free() < 3 * settings.workers * task_bytes:  # what earlier tasks freed may not suit these
        give_back(collect=False)
    return max(1, min(settings.workers, int(free() // (HEAP_SLACK * task_bytes))))
