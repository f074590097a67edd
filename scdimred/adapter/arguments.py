"""Checks of the numbers that public functions are given."""

from math import inf
from numbers import Integral, Real
from typing import Any

from ..errors import InputError


def check_numbers(least: float, *, whole: bool = False, **arguments: Any) -> None:
    """Each argument must be finite, and `least` or more."""
    for name, value in arguments.items():
        if not (isinstance(value, Integral if whole else Real) and least <= float(value) < inf):
            raise InputError(f"{name}={value!r} must be a {'whole ' * whole}number, {least:g} or more.")
