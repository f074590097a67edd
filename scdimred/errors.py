"""The error for problems that the user can fix, and checks of arguments that raise it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib import import_module
from math import inf
from numbers import Integral, Real
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Bad data, arguments or settings. The message names the cause and the way out."""


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that suggests the nearest known name, or else lists the first few."""
    names = {str(each).lower(): str(each) for each in known}
    if nearest := get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    listed = ", ".join(map(repr, list(names.values())[:12])) + (", …" if len(names) > 12 else "")
    return f"Choose from {listed}." if names else "There are none."


def check_choice(argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{argument}={value!r} is not supported. {suggest(value, choices)}")


def check_numbers(least: float, *, whole: bool = False, **arguments: Any) -> None:
    """Check that each argument is a finite number of at least `least`."""
    for name, value in arguments.items():
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and least <= float(value) < inf):
            raise InputError(f"{name}={value!r} must be a {'whole ' * whole}number, {least:g} or more.")


def check_count(name: str, value: object) -> None:
    """Check that an argument is None or a positive integer."""
    if value is not None:
        check_numbers(1, whole=True, **{name: value})


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}: in scdimred's checkout, run pip install '.[{extra}]'.") from error
