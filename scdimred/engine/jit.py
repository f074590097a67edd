"""The decorator that compiles every numba kernel."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz"}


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
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # read-only install and home
            return numba.njit(**options)(function)

    return compiled if function is None else compiled(function)
