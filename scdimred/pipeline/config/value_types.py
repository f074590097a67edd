"""Checking the values of a config against the type annotations of the functions that receive them.

An annotation is first narrowed to what YAML can express: any collection becomes a list, and an AnnData a path.
pydantic then validates values against the narrowed type, and gives its JSON schema.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from inspect import Parameter, signature
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from anndata import AnnData
from pydantic import ConfigDict, PlainValidator, Strict, Tag, TypeAdapter, ValidationError, WrapValidator
from pydantic_core.core_schema import ValidationInfo

from ...errors import InputError, suggest
from .yaml_loader import NUMBER, parse_yaml

_SCALARS = {NoneType: "null", bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KEYWORDS = {"none": None} | dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_OPTION = "[option]"  # labels the members of a union, so that they can be told from keys in an error's location


class CommandLineText(str):
    """Text from the command line. As a path, it is relative to the working folder and not to the config."""


def parameters_of(function: Callable[..., object]) -> dict[str, Parameter]:
    """Return the parameters that can be given by name. A missing or quoted annotation becomes `Any`."""
    found = {}
    for name, parameter in signature(function).parameters.items():
        if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            unknown = parameter.annotation is Parameter.empty or isinstance(parameter.annotation, str)
            found[name] = parameter.replace(annotation=Any) if unknown else parameter
    return found


def match_name(name: object, known: Iterable[str], what: str) -> str:
    """Return the known name that `name` spells, in any letter case."""
    names = {each.lower(): each for each in known}
    if (folded := str(name).strip().lower()) not in names:
        raise InputError(f"{name!r} is not {what}. {suggest(name, names.values())}")
    return names[folded]


def match_keys(given: object, known: Collection[str], where: str) -> dict[str, Any]:
    """Return the mapping `given` with each key replaced by the known name that it spells."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{where} takes settings written as `name: value`, not {given!r}.")
    found = {}
    for name, value in (given or {}).items():
        if value is None and str(name).isdigit():
            raise InputError(f"{where} has a stray {name}. Write numbers with a decimal point, and no other separator.")
        if (key := match_name(name, known, f"a setting of {where}")) in found:
            raise InputError(f"{key!r} is given twice in {where}. Keep one.")
        found[key] = value
    return found


def require_all(given: Collection[str], parameters: Mapping[str, Parameter], where: str) -> None:
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in given:
            raise InputError(f"{where} needs a value for {name!r}. Add `{name}:` to it.")


def validate_arguments(given: object, parameters: Mapping[str, Parameter], where: str, base: Path) -> dict[str, Any]:
    named = match_keys(given, parameters, where).items()
    return {name: validate_value(value, parameters[name].annotation, f"{where}.{name}", base) for name, value in named}


def validate_value(value: object, annotation: object, where: str, base: Path) -> Any:
    """Return `value` converted to the annotated type. Relative paths start from `base`."""
    try:
        return type_adapter(annotation).validate_python(value, context=base)
    except ValidationError as error:
        location, refusal = next(_refusals(error))
        raise InputError(f"{'.'.join([where, *location])} {refusal}") from None


@cache
def type_adapter(annotation: object) -> TypeAdapter[Any]:
    return TypeAdapter(_narrowed(annotation), config=ConfigDict(strict=True))


def _narrowed(annotation: object) -> Any:
    options = list(_options(annotation)) or [("given from Python", NoneType)]
    if ("a path", _PATH) in options:
        options = [(words, kind) for words, kind in options if kind is not str]
    if any(kind is Any for _, kind in options):
        return Any
    members = tuple(Annotated[kind, Tag(_OPTION)] for _, kind in options)
    expected = list(dict.fromkeys(words for words, _ in options))
    return Annotated[Union[members], WrapValidator(partial(_first_valid, expected))]  # noqa: UP007


def _options(annotation: object) -> Iterator[tuple[str, Any]]:
    """Yield each member of the annotation that a config can express: its name in messages, and its narrowed type."""
    kind: Any = get_origin(annotation) or annotation or NoneType
    inner = get_args(annotation)
    if kind in (Union, UnionType):
        for member in inner:
            yield from _options(member)
    elif kind in (Any, object):
        yield "anything", Any
    elif kind in _SCALARS:
        yield _SCALARS[kind], kind
    elif kind is Literal:
        yield " or ".join(map(repr, inner)), annotation
    elif kind in (Path, os.PathLike, AnnData):
        yield "a path", _PATH
    elif kind in (dict, Mapping):
        yield "a mapping", GenericAlias(dict, tuple(map(_narrowed, inner or (Any, Any))))
    elif kind is tuple and inner and ... not in inner:
        yield f"a list of {len(inner)}", Annotated[GenericAlias(tuple, tuple(map(_narrowed, inner))), Strict(False)]
    elif kind in (list, tuple, Sequence, Collection, Iterable):
        yield "a list", GenericAlias(list, _narrowed(inner[0] if inner else Any))


def _absolute_path(value: object, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("not a path")
    if "://" in str(value):
        return str(value)
    base = "" if isinstance(value, CommandLineText) else info.context
    return Path.cwd() / Path(base or "") / Path(value).expanduser()


_PATH = Annotated[Path, PlainValidator(_absolute_path, json_schema_input_type=str)]


def _first_valid(expected: list[str], value: object, handler: Callable[[object], object]) -> object:
    """Return the first reading of `value` that is valid. pydantic's own lax mode would take `true` for 1."""
    for reading in _readings(value):
        try:
            return handler(reading)
        except ValidationError as error:
            if isinstance(value, list | tuple | Mapping) and any(_refusals(error)):
                raise  # it names the item that is wrong
    hint = ""
    if isinstance(value, str) and {_SCALARS[int], _SCALARS[float]} & set(expected):
        hint = " Write a number with a decimal point and no other separator."
    elif isinstance(value, bool | float) and _SCALARS[str] in expected:
        hint = " Put it in quotes."
    raise InputError(f"must be {' or '.join(expected)}, not {value!r}.{hint}")


def _readings(value: object) -> list[object]:
    """Return what a value can stand for without loss, the most literal first. A lone value can be a list of one."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, Mapping | tuple):
        return [dict(value) if isinstance(value, Mapping) else list(value)]
    readings = [value]
    if isinstance(value, str):
        word = value.strip().lower()
        readings += _readings(parse_yaml(word, word))[:-1] if re.fullmatch(NUMBER, word) else []
        readings += [_KEYWORDS[word]] if word in _KEYWORDS else []
    elif type(value) is int:
        readings.append(str(value))
    elif isinstance(value, float) and value.is_integer():
        readings.append(int(value))
    return [*readings, [value]] if isinstance(value, str | int | float) else readings


def _refusals(error: ValidationError) -> Iterator[tuple[list[str], InputError]]:
    """Yield the errors that `_first_valid` raised, each with the keys and positions that lead to its value."""
    for each in error.errors():
        if isinstance(refusal := each.get("ctx", {}).get("error"), InputError):
            yield [str(part) for part in each["loc"] if part not in (_OPTION, "[key]")], refusal
