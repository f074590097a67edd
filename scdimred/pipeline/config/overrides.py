"""Changing one value of a config by a dotted key, as `--set` and sweeps do."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import InputError
from .steps import catalogue, named_arguments, step_name, step_parameters
from .value_types import CommandLineText, match_name
from .yaml_loader import parse_yaml


def listed_steps(steps: object) -> list[tuple[str, Any]]:
    """Return the name of each step, with its arguments as they were written."""
    if steps is None:
        return [("defaults", None)]
    if not isinstance(steps, list | tuple) or not steps:
        raise InputError("steps must be a list: one `- name` or `- name: {argument: value}` a line.")
    listed = []
    for number, step in enumerate(steps, 1):
        if isinstance(step, Mapping) and len(step) != 1:
            raise InputError(
                f"Step {number} holds {list(step)}, and must hold one name. "
                "Start each step with `- `, and indent its arguments further than its name."
            )
        name, arguments = next(iter(step.items())) if isinstance(step, Mapping) else (step, None)
        listed.append((step_name(name), arguments))
    return listed


def with_value(config: dict[str, Any], key: str, value: Any, keys: Sequence[str]) -> dict[str, Any]:
    """Return a copy with `key` set, such as `labels`, `compute.workers`, `pca.n_comps` or `steps.3.n_comps`."""
    first, *rest = key.split(".")
    if first not in (*keys, *catalogue()) and (
        takers := [each for each in catalogue() if first in step_parameters(each)]
    ):
        raise InputError(
            f"{first} is an argument of a step. Name the step too: {' or '.join(f'{each}.{key}' for each in takers)}."
        )
    first = match_name(first, [*keys, *catalogue(), "defaults"], "a setting or a step")
    if first == "sweep" and rest:
        rest = [".".join(rest)]
    if first in keys and not (rest and first in ("steps", *catalogue())):  # `doublets` is both a key and a step
        return _replaced(config, [first, *rest], value)
    steps = listed_steps(config.get("steps"))
    number, path = _find_step([name for name, _ in steps], rest if first == "steps" else [first, *rest], key)
    name, arguments = steps[number]
    steps[number] = name, _replaced(arguments if name == "defaults" else named_arguments(name, arguments), path, value)
    kept = [{name: arguments} for name, arguments in steps if arguments is not False]
    return config | {"steps": kept}


def _find_step(names: list[str], path: list[str], key: str) -> tuple[int, list[str]]:
    """Return the position of the step that a key names, and the rest of the key."""
    first, *rest = path
    if first.isdigit():
        if int(first) >= len(names):
            raise InputError(f"{key}: the config has {len(names)} steps, numbered from 0.")
        return int(first), rest[1:] if rest[:1] == [names[int(first)]] else rest
    name = step_name(first)
    numbers = [number for number, each in enumerate(names) if each == name]
    if len(numbers) > 1:
        raise InputError(f"{key}: the config has several {name} steps. Choose one by number, as steps.{numbers[0]}.")
    if numbers:
        return numbers[0], rest
    if "defaults" not in names:
        raise InputError(f"{key}: the config has no {name} step. Add it to steps.")
    return names.index("defaults"), [name, *rest]


def _replaced(tree: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    branches = dict(tree) if isinstance(tree, Mapping) else {}
    key = next((each for each in branches if str(each) == path[0]), path[0])
    return branches | {key: _replaced(branches.get(key), path[1:], value)}


def from_command_line(value: Any) -> Any:
    """Mark all text in `value` as `CommandLineText`."""
    if isinstance(value, dict):
        return {key: from_command_line(each) for key, each in value.items()}
    if isinstance(value, list):
        return [from_command_line(each) for each in value]
    return CommandLineText(value) if isinstance(value, str) else value


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `key=value`. The value is YAML if it is one word, a list, a mapping or in quotes, and otherwise text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"--set {text} must be written as key=value, such as --set pca.n_comps=30.")
    is_yaml = value.startswith(("[", "{", "'", '"')) or not re.search(r"[^\w.+~-]|^-+$", value)
    return key, from_command_line(parse_yaml(value, f"--set {key}") if is_yaml else value)
