"""The error for problems that the user can fix, checks of arguments that raise it, and the wording of messages."""

import json
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from math import inf
from numbers import Integral, Real
from types import ModuleType
from typing import Any

_SETTINGS = ("memory", "scratch")

# What the reader called: the flags of its command (none in Python), and whether it takes a config.
_caller: ContextVar[tuple[Collection[str], bool]] = ContextVar("caller", default=((), False))


class InputError(ValueError):
    """Bad data, arguments or settings. The message names the cause and the way out."""


@contextmanager
def called_with(*, flags: Collection[str] = (), config: bool = False) -> Iterator[None]:
    """Make `option` advise these flags of a command, or the keys of a config."""
    token = _caller.set((flags, config))
    try:
        yield
    finally:
        _caller.reset(token)


def option(name: str, value: object = None) -> str:
    """Spell a setting, `overwrite` or an argument of `sd.read` as the reader would type it."""
    flags, config = _caller.get()
    text = "..." if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if name in flags:
        return f"--{name}" if value is None or value is True else f"--{name} {shlex.quote(text)}"
    if config and name != "input":  # a config's `input` is its data, not the input of a result
        key = f"compute.{name}" if name in _SETTINGS else name
        return f"--set {shlex.quote(f'{key}={text}')}" if flags else f"`{key}: {text}` in the config"
    argument = f"{name}={text if value is None else repr(value)}"
    if name in _SETTINGS:
        argument = f"sd.settings.{name}"
    elif name != "overwrite":
        argument = f"sd.read(..., {argument})"
    return argument + " in Python" * bool(flags)


def counted(count: Any, one: str, many: str | None = None) -> str:
    """Return a count with its noun, as in "1 cell" and "2,700 cells"."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def out_of(count: Any, total: int, many: str) -> str:
    """Return a part of a whole, as in "3 of 12 cells" and "all 12 cells"."""
    return f"all {total:,} {many}" if count == total > 1 else f"{count:,} of {total:,} {many}"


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
