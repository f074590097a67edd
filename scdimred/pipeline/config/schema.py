"""The JSON schema of a config, from the same signatures that check it."""

from typing import Any

from .defaults import default_steps
from .model import plain_keys, reading_keys
from .steps import catalogue, declared, lone_parameter, step_parameters
from .value_types import schema_of, schema_of_all


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _arguments(name: str) -> dict[str, Any]:
    forms: list[dict[str, Any]] = [schema_of_all(step_parameters(name)), {"type": "null"}]
    for argument, choices in declared(name).choices.items():
        forms[0]["properties"][argument]["examples"] = [word for word in choices if word]  # which editors offer
    if lone := lone_parameter(name):
        forms.append({"not": {"type": "object"}} | schema_of(lone.annotation))
    return {"description": (catalogue()[name].__doc__ or "").partition("\n")[0], "anyOf": forms}


def schema() -> dict[str, Any]:
    steps: dict[str, Any] = {name: {"$ref": f"#/$defs/{name}"} for name in sorted(catalogue())}
    changes = {step.name: {"anyOf": [steps[step.name], {"type": "boolean"}]} for step in default_steps("batch")}
    steps["defaults"] = {
        "description": "The default steps, with other arguments for some, or false to leave one out.",
        "anyOf": [_closed(changes), {"type": "null"}],
    }
    step = {"anyOf": [{"enum": list(steps)}, _closed(steps) | {"minProperties": 1, "maxProperties": 1}]}
    config = schema_of_all(plain_keys() | reading_keys())
    config["properties"] |= {
        "steps": {"type": "array", "items": step, "minItems": 1},
        "sweep": {"type": "object", "additionalProperties": {"type": "array", "minItems": 1, "uniqueItems": True}},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A scdimred config",
        **config,
        "$defs": {name: _arguments(name) for name in sorted(catalogue())},
    }
