"""The decorator that compiles every numba kernel, and `empty` and `zeros` for use inside kernels."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import _empty_nd_impl, _parse_shape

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
