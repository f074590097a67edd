"""The one way to compile a kernel."""

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz"}


def kernel(function: Callable[..., Any] | None = None, *, fast: bool = False, inline: bool = False) -> Any:
    """Compile on first call: serial, free of the GIL, and cached on disk where that is writable.

    Threads come from the runner, never from the kernel. The cache is stamped with the kernel's own file, so keep
    a kernel and its callees in one file.
    """

    def compiled(function: Callable[..., Any]) -> Any:
        options = {
            "nogil": True,
            "error_model": "numpy",
            "fastmath": _FAST_MATH if fast else False,
            "forceinline": inline,
            "no_cfunc_wrapper": True,
        }
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # read-only install and home
            return numba.njit(**options)(function)

    return compiled if function is None else compiled(function)
