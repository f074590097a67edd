"""The steps of a config: the public functions of `pp`, `tl` and `get`, and `write`, each with its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter
from pathlib import Path
from typing import Any, get_args

from anndata import AnnData

import scdimred

from ...adapter.steps.declaration import Declaration, Key, declaration_of, public_steps
from ...errors import InputError, check_choice
from ...selection.column_conditions import RULES
from .value_types import match_name, parameters_of, validate_arguments

NAMESPACES = {"sd", "sc", "get", "tl", "pp"}
IN_PLACE = {"inplace": True, "copy": False}
SEEDS = ("random_state", "seed")

Adapt = Callable[[AnnData], dict[str, Any] | None]


@cache
def catalogue() -> dict[str, Callable[..., Any]]:
    """Return the function of every step, by its name in a config."""
    return {name.partition(".")[2]: function for name, function in public_steps().items()} | {"write": scdimred.write}


def declared(name: str) -> Declaration:
    return declaration_of(catalogue()[name])


def step_name(written: object) -> str:
    """Return the name of a step that may be written as `pca`, `pp.pca` or `sd.pp.pca`."""
    *namespaces, name = str(written).split(".")
    is_ours = set(namespaces) <= NAMESPACES
    return match_name(name if is_ours else written, [*catalogue(), "defaults"], "a step")


@cache
def step_parameters(name: str) -> dict[str, Parameter]:
    """Return the parameters of a step's function, without the AnnData."""
    return dict(list(parameters_of(catalogue()[name]).items())[1:])


def lone_parameter(name: str) -> Parameter | None:
    """Return the parameter that takes a lone value, as in `kmeans: 30`: the first one, if it has no default."""
    first = next(iter(step_parameters(name).values()), None)
    return first if first and first.default is Parameter.empty else None


def named_arguments(name: str, given: object) -> object:
    """Turn a lone value into a mapping from its parameter's name."""
    lone = lone_parameter(name)
    return {lone.name: given} if lone and not isinstance(given, Mapping | None) else given


def check_arguments(name: str, given: object, base: Path) -> dict[str, Any]:
    """Validate the arguments of a step, and return them converted to the types of its signature."""
    arguments = validate_arguments(named_arguments(name, given), step_parameters(name), name, base)
    declared(name).check_choices(arguments, f"{name}.")
    if name == "subset":
        for column, condition in {**(arguments.get("obs") or {}), **(arguments.get("var") or {})}.items():
            for rule in condition if isinstance(condition, dict) else ():
                check_choice(f"A rule for {column}: rule", rule, RULES)
    for switch, value in IN_PLACE.items():
        if arguments.get(switch, value) != value:
            raise InputError(f"{name}.{switch} cannot be changed: the steps of a run work in place. Leave it out.")
    return arguments


@dataclass(frozen=True)
class Step:
    """One step of a run. A default step has `adapt`, which returns arguments that suit the data, or None to skip it."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    adapt: Adapt | None = None
    # False if only some assays take it, so that checks of the order do not count on it.
    usual: bool = field(default=True, kw_only=True)

    @property
    def needs(self) -> list[Key]:
        return declared(self.name).needed(self.arguments)

    @property
    def makes(self) -> list[Key]:
        return declared(self.name).made(self.arguments)

    def arguments_for(self, adata: AnnData) -> dict[str, Any] | None:
        adapted = self.adapt(adata) if self.adapt else {}
        return None if adapted is None else adapted | self.arguments

    def call(self, adata: AnnData, arguments: dict[str, Any]) -> Any:
        """Call the function in place. A path is opened first where the function takes only an AnnData."""
        parameters = step_parameters(self.name)
        given = arguments | {switch: value for switch, value in IN_PLACE.items() if switch in parameters}
        for name, value in arguments.items():
            annotation = parameters[name].annotation
            if isinstance(value, Path) and AnnData in (types := get_args(annotation) or [annotation]):
                given[name] = value if str in types else scdimred.read(value)
        return catalogue()[self.name](adata, **given)
