"""Room on Python's own stack, for the functions at the root of our processes."""

from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])


def with_stack_room(function: Function) -> Function:
    """Give a function a frame so large that the block of memory made for it also holds all the calls below it.

    CPython keeps frames in blocks of 16 kB. It maps a new block for each call that passes the end of one, and unmaps
    it on return. Imports and numba's compiler call deeply, and pass such an end many thousands of times.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**15)
    return function
