"""What a type annotation allows in a config: the check of a value, and the same rule as a JSON schema."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from inspect import Parameter, signature, unwrap
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ...errors import InputError, suggest
from .yaml_loader import NUMBER, parse

_JSON_TYPES = {NoneType: "null", bool: "boolean", int: "integer", float: "number", str: "string", Path: "string"}
_WORDS = {NoneType: "null", bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_WORDS |= {Path: "a path", list: "a list", dict: "a mapping"}
_KEYWORDS = {"none": None} | dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


class CommandLineText(str):
    """As a path, it is relative to the working folder and not to the config."""


def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Those that can be given by name. An annotation that only a type checker can resolve allows anything."""
    found = {}
    for name, parameter in signature(unwrap(function)).parameters.items():
        if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            vague = parameter.annotation is Parameter.empty or isinstance(parameter.annotation, str)
            found[name] = parameter.replace(annotation=Any) if vague else parameter
    return found


def known_name(name: object, known: Iterable[str], what: str) -> str:
    """The one of `known` that is meant, in any letter case."""
    names = {each.lower(): each for each in known}
    if (folded := str(name).strip().lower()) not in names:
        raise InputError(f"{name!r} is not {what}. {suggest(name, names.values())}")
    return names[folded]


def by_known_names(given: Any, known: Iterable[str], where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{where} takes settings written as `name: value`, not {given!r}.")
    known, found = list(known), {}
    for name, value in (given or {}).items():
        if value is None and str(name).isdigit():
            raise InputError(f"{where} has a stray {name}. Write numbers with a decimal point, and no other separator.")
        if (key := known_name(name, known, f"a setting of {where}")) in found:
            raise InputError(f"{key!r} is given twice in {where}. Keep one.")
        found[key] = value
    return found


def conform_all(given: Any, parameters: Mapping[str, Parameter], where: str, base: Path) -> dict[str, Any]:
    """Arguments for these parameters. Paths become absolute, starting from `base`."""
    named = by_known_names(given, parameters, where).items()
    return {name: conform(value, parameters[name].annotation, f"{where}.{name}", base) for name, value in named}


def _members(annotation: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each alternative that a config can express, as a plain kind with its arguments."""
    if get_origin(annotation) in (Union, UnionType):
        members = [member for each in get_args(annotation) for member in _members(each)]
        return [member for member in members if member[0] is not str or (Path, ()) not in members]
    kind, arguments = get_origin(annotation) or annotation or NoneType, get_args(annotation)
    if kind in (Path, os.PathLike) or getattr(kind, "__name__", "") == "AnnData":
        return [(Path, ())]
    if kind in (dict, Mapping):
        return [(dict, arguments or (Any, Any))]
    if kind in (list, tuple, Sequence, Collection, Iterable):
        return [(list, arguments[:1] or (Any,))]
    if kind in (Any, object):
        return [(Any, ())]
    return [(kind, arguments)] if kind in _JSON_TYPES or kind is Literal or is_dataclass(kind) else []


def conform(value: Any, annotation: Any, where: str, base: Path) -> Any:
    """`value` as the annotation wants it."""
    members = dict(reversed(_members(annotation)))
    if Any in members or any(kind is Literal and value in choices for kind, choices in _members(annotation)):
        return value
    section: Any = next((kind for kind in members if is_dataclass(kind)), None)
    if section:
        if isinstance(value, section):
            return value
        if isinstance(value, Mapping) or (value is None and NoneType not in members):
            parameters = parameters_of(section)
            given = conform_all(value, parameters, where, base)
            require_all(given, parameters, where)
            return section(**given)
    if isinstance(value, Mapping) and dict in members:
        keys, values = members[dict]
        return {
            conform(key, keys, f"A key of {where}", base): conform(each, values, f"{where}.{key}", base)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple) and list in members:
        return [conform(each, members[list][0], f"An item of {where}", base) for each in value]
    if isinstance(value, str | os.PathLike) and Path in members and str(value):
        if "://" in str(value):
            return str(value)
        return Path.cwd() / (Path() if isinstance(value, CommandLineText) else base) / Path(value).expanduser()
    for reading in _readings(value):
        if type(reading) in members and type(reading) in _JSON_TYPES:
            return reading
    if Path in members and type(value) is int:
        return conform(str(value), annotation, where, base)
    if list in members and isinstance(value, str | int | float):
        return conform([value], annotation, where, base)
    raise InputError(f"{where} must be {_in_words(annotation)}, not {value!r}.{_hint(value, members)}")


def require_all(given: Collection[str], parameters: Mapping[str, Parameter], where: str) -> None:
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in given:
            raise InputError(f"{where} needs a value for {name!r}. Add `{name}:` to it.")


def _readings(value: Any) -> list[Any]:
    """What a scalar may stand for without loss, the plainest first."""
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 1) else value
    if isinstance(value, str):
        word = value.strip().lower()
        number = _readings(parse(word, word)) if re.fullmatch(NUMBER, word) else []
        return [str(value), *number, *([_KEYWORDS[word]] if word in _KEYWORDS else [])]
    if type(value) is int:
        return [value, float(value), str(value)]
    return [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]


def _in_words(annotation: Any) -> str:
    words: list[str] = []
    for kind, arguments in _members(annotation):
        words += map(repr, arguments) if kind is Literal else [_WORDS.get(kind, "a mapping")]
    return " or ".join(dict.fromkeys(words)) or "given from Python"


def _hint(value: Any, kinds: Collection[Any]) -> str:
    if isinstance(value, str) and (int in kinds or float in kinds):
        return " Write a number with a decimal point and no other separator."
    return " Put it in quotes." if str in kinds and isinstance(value, bool | float) else ""


def schema_of(annotation: Any) -> dict[str, Any]:
    options: list[dict[str, Any]] = []
    for kind, arguments in _members(annotation):
        if kind is Any:
            return {}
        if kind is Literal:
            option: dict[str, Any] = {"enum": list(arguments)}
        elif kind is list:
            option = {"type": "array", "items": schema_of(arguments[0])}
        elif kind is dict:
            option = {"type": "object", "additionalProperties": schema_of(arguments[1])}
        else:
            option = {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else schema_of_all(parameters_of(kind))
        options += [] if option in options else [option]
    return options[0] if len(options) == 1 else {"anyOf": options} if options else {"not": {}}


def schema_of_all(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    properties = {name: schema_of(parameter.annotation) for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        if isinstance(parameter.default, str | int) or (
            isinstance(parameter.default, float) and not parameter.default * 0
        ):
            properties[name]["default"] = parameter.default
    return {"type": "object", "properties": properties, "additionalProperties": False}
