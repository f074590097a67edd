"""The decorator that compiles every numba kernel, its cache, and `empty` and `zeros` for use inside kernels.

To start faster, this uses internals of numba. tests/engine/test_jit.py notices if they change.
"""

import fcntl
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any
from zlib import crc32

import numba
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import _empty_nd_impl, _parse_shape

from .locks import ForkSafeLock

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz"}


class KernelCache(FunctionCache):
    """numba's disk cache of one kernel, made quicker to load, and safe for two processes to fill together.

    Processes that share an open file as `turns` lock one byte of it for each kernel, from looking it up until it is
    saved. So one compiles the kernel, and the other waits and loads it.
    """

    turns: IO[bytes] | None = None
    saving = ForkSafeLock()  # an exit between the writing of the index and of the code could leave old code listed

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._byte = crc32(f"{function.__module__}.{function.__name__}".encode()) // 2

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # numba's own method starts the whole compiler here, which takes 0.1 s longer
        self._lock(fcntl.LOCK_EX)
        if (found := self._load_overload(signature, context)) is not None:
            self._lock(fcntl.LOCK_UN)
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with self.saving.lock:
            super().save_overload(signature, compiled)
        self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> None:
        if self.turns:
            fcntl.lockf(self.turns, operation, 1, self._byte)


def kernel(function: Callable[..., Any] | None = None, *, fast: bool = False, inline: bool = False) -> Any:
    """Compile a function on its first call: serial, free of the GIL, and cached on disk where that is writable.

    Threads come from `thread_map` or the cluster, never from the kernel. The cache notices edits only to the
    kernel's own file, so keep a kernel and the kernels that it calls in one file. An `inline` kernel is compiled
    only as a part of the kernels that call it.
    """

    def compiled(function: Callable[..., Any]) -> Any:
        options = {
            "nogil": True,
            "error_model": "numpy",
            "fastmath": _FAST_MATH if fast else False,
            "forceinline": inline,
            "no_cfunc_wrapper": True,
        }
        if inline:  # unlike njit, this builds no wrapper for Python, and no second copy for a constant argument
            return register_jitable(**options)(function)
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # read-only install and home
            dispatcher._cache = KernelCache(function)
        return dispatcher

    return compiled if function is None else compiled(function)


def _allocation(shape: Any, dtype: Any, zeroed: bool) -> Any:
    """Emit an allocation in place. numpy's own is compiled apart for each type and shape, which takes 0.1 s each."""
    kind = types.Array(dtype.dtype, len(shape) if isinstance(shape, types.BaseTuple) else 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = _empty_nd_impl(context, builder, kind, _parse_shape(context, builder, shape, arguments[0]))
        if zeroed:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()

    return kind(shape, dtype), emit


@intrinsic
def empty(typing: Any, shape: Any, dtype: Any) -> Any:
    """Return `np.empty(shape, dtype)`."""
    return _allocation(shape, dtype, zeroed=False)


@intrinsic
def zeros(typing: Any, shape: Any, dtype: Any) -> Any:
    """Return `np.zeros(shape, dtype)`."""
    return _allocation(shape, dtype, zeroed=True)
