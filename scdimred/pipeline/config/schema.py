"""The JSON schema of a config, built from the same signatures that validate it."""

from collections.abc import Mapping
from inspect import Parameter
from math import isfinite
from typing import Any

from .compute import Compute
from .defaults import default_steps
from .model import general_keys, reading_keys
from .steps import catalogue, declared, lone_parameter, step_parameters
from .value_types import parameters_of, type_adapter

Schema = dict[str, Any]


def _object(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _properties(parameters: Mapping[str, Parameter]) -> dict[str, Schema]:
    properties = {name: type_adapter(each.annotation).json_schema() for name, each in parameters.items()}
    for name, each in parameters.items():
        if isinstance(each.default, str | int) or (isinstance(each.default, float) and isfinite(each.default)):
            properties[name]["default"] = each.default
    return properties


def _step(name: str) -> Schema:
    properties = _properties(step_parameters(name))
    for argument, choices in declared(name).choices.items():
        properties[argument]["examples"] = [word for word in choices if word]  # editors offer these
    forms = [_object(properties), {"type": "null"}]
    if lone := lone_parameter(name):
        forms.append({"not": {"type": "object"}} | type_adapter(lone.annotation).json_schema())
    return {"description": (catalogue()[name].__doc__ or "").partition("\n")[0], "anyOf": forms}


def schema() -> Schema:
    steps: dict[str, Schema] = {name: {"$ref": f"#/$defs/{name}"} for name in sorted(catalogue())}
    defaults = default_steps("batch", doublets=True)
    changes = {step.name: {"anyOf": [steps[step.name], {"type": "boolean"}]} for step in defaults}
    steps["defaults"] = {
        "description": "The default steps, with other arguments for some, or false to leave one out.",
        "anyOf": [_object(changes), {"type": "null"}],
    }
    step = {"anyOf": [{"enum": list(steps)}, _object(steps) | {"minProperties": 1, "maxProperties": 1}]}
    sections = {
        "compute": _object(_properties(parameters_of(Compute))),
        "steps": {"type": "array", "items": step, "minItems": 1},
        "sweep": {"type": "object", "additionalProperties": {"type": "array", "minItems": 1, "uniqueItems": True}},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A scdimred config",
        **_object(_properties(general_keys() | reading_keys()) | sections),
        "$defs": {name: _step(name) for name in sorted(catalogue())},
    }
