"""Loading a config from YAML or a mapping, and validating its keys and values."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files.reading import read
from ...metrics.labels import IGNORED
from .compute import Compute
from .defaults import condition_steps, default_steps
from .overrides import listed_steps, with_value
from .steps import SEEDS, Step, check_arguments, step_name, step_parameters
from .value_types import match_keys, match_name, parameters_of, require_all, validate_arguments, validate_value
from .yaml_loader import read_yaml

MAX_RUNS = 10_000
WRITTEN_DATA = "data.zarr"  # in the output folder, for a `write` step without a path
SHARED_BY_A_SWEEP = ("output", "compute", "sweep", "checkpoints", "overwrite", "keep_results")
CONDITION_STEPS = ("differential_expression", "differential_abundance")
SECTIONS = ("compute", "steps", "sweep")

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    """A validated config. `reading` holds the keys that are arguments of `sd.read`."""

    input: Path | list[Path] | dict[str, Path]
    output: Path
    labels: str | None = None
    batch: str | None = None
    donor: str | None = None
    condition: str | None = None
    reference: str | None = None
    covariates: list[str] | None = None
    doublets: bool = False
    ignore_labels: Sequence[Any] | None = IGNORED
    seed: int | None = None
    compute: Compute = field(default_factory=Compute)
    checkpoints: bool = True
    overwrite: bool = False
    keep_results: bool | None = None
    steps: tuple[Step, ...] = ()
    reading: dict[str, Any] = field(default_factory=dict)
    sweep: tuple[tuple[dict[str, Any], "Config"], ...] = ()  # the swept values and the config of each run


def general_keys() -> dict[str, Parameter]:
    """Return the top-level keys that are fields of `Config`, apart from its sections."""
    return {name: each for name, each in parameters_of(Config).items() if name not in (*SECTIONS, "reading")}


def reading_keys() -> dict[str, Parameter]:
    """Return the top-level keys that are passed to `sd.read`."""
    return {name: each for name, each in parameters_of(read).items() if name not in ("source", "input")}


def load_config(
    source: ConfigSource, overrides: Iterable[tuple[str, Any]] = (), paths_from: Path | None = None
) -> Config:
    """Load a YAML file or a mapping. Paths start from the file's folder, or for a mapping from the working folder."""
    if isinstance(source, Mapping):
        given, base = source, Path.cwd()
    else:
        path = Path(source).expanduser().absolute()
        given, base = read_yaml(path), paths_from or path.parent
    keys = [*general_keys(), *reading_keys(), *SECTIONS]
    given = match_keys(given, keys, "the config")
    for key, value in overrides:
        given = with_value(given, key, value, keys)
    swept = _swept_values(given.pop("sweep", None))
    if not swept:
        return _run_config(given, base)
    runs = []
    for values in product(*swept.values()):
        variant, chosen = given, dict(zip(swept, values, strict=True))
        for key, value in chosen.items():
            variant = with_value(variant, key, value, keys)
        runs.append((chosen, _run_config(variant, base)))
    return replace(runs[0][1], sweep=tuple(runs))


def _swept_values(sweep: object) -> dict[str, list[Any]]:
    swept = validate_value(sweep or {}, dict[str, list[Any]], "sweep", Path())
    for key, values in swept.items():
        if key.split(".")[0].lower() in SHARED_BY_A_SWEEP:
            raise InputError(f"sweep cannot vary {key!r}, which all its runs share. Move it out of sweep.")
        if not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"sweep.{key} must list one or more values, each once, not {values!r}.")
    if (n_runs := prod(map(len, swept.values()))) > MAX_RUNS:
        raise InputError(f"This sweep has {n_runs:,} runs, and the limit is {MAX_RUNS:,}. Give it fewer values.")
    return swept


def _run_config(given: dict[str, Any], base: Path) -> Config:
    """Build the config of one run."""

    def validated(keys: dict[str, Parameter]) -> dict[str, Any]:
        require_all(given, keys, "The config")
        return {key: validate_value(given[key], keys[key].annotation, key, base) for key in given if key in keys}

    if not isinstance(compute := given.get("compute"), Compute):
        compute = Compute(**validate_arguments(compute, parameters_of(Compute), "compute", base))
    reading = {key: value for key, value in validated(reading_keys()).items() if value is not None}
    config = Config(**validated(general_keys()), compute=compute, reading=reading)
    if config.labels and config.labels == config.batch:
        raise InputError(
            f"labels and batch are both {config.labels!r}, so the labels would shape the clusters that they score. "
            "Give the column of samples as batch, and that of cell types as labels."
        )
    steps = []
    for name, arguments in listed_steps(given.get("steps")):
        if name == "defaults":
            steps += _defaults(config, arguments, base)
        else:
            steps.append(Step(name, check_arguments(name, arguments, base)))
    _check_condition(config, steps)
    if config.doublets and "doublets" not in (step.name for step in steps):
        raise InputError(
            "doublets adds a filter to the default steps, which this config does not run. "
            "Add the steps `doublets` and `subset: {obs: {predicted_doublet: false}}` instead."
        )
    return replace(config, steps=tuple(_with_shared_arguments(step, config) for step in steps))


def _check_condition(config: Config, steps: list[Step]) -> None:
    """Refuse a condition that cannot be tested, or keys for its tests that no step would use."""
    tests = [step for step in steps if step.name in CONDITION_STEPS]
    if config.condition and not config.donor and not all("donor" in step.arguments for step in tests):
        raise InputError(
            "condition needs donor, since donors are the replicates of its tests. "
            "Add --donor COLUMN, or donor: in a config."
        )
    if not tests and (config.condition or config.reference or config.covariates):
        remedy = (
            f"Add {' or '.join(CONDITION_STEPS)} to steps."
            if config.condition
            else "Add --condition COLUMN, or condition: in a config."
        )
        raise InputError(f"No step compares conditions, so condition, reference and covariates do nothing. {remedy}")


def _defaults(config: Config, changes: object, base: Path) -> list[Step]:
    """Return the default steps, with the arguments in `changes`. A step that is set to false is left out."""
    steps_with = partial(default_steps, config.batch, doublets=config.doublets)
    known, more = [step.name for step in steps_with()], dict[str, Any]()
    known += CONDITION_STEPS if config.condition else ()
    for written, arguments in validate_value(changes or {}, dict[str, Any], "defaults", base).items():
        name = match_name(step_name(written), known, "among the default steps")
        more[name] = arguments is not False and check_arguments(name, None if arguments is True else arguments, base)
    clusters = (more.get("leiden") or {}).get("key_added", "leiden")
    steps = steps_with(clusters, corrected=more.get("harmony_integrate") is not False)
    if config.condition:
        steps += condition_steps(*((more.get(name) or {}).get("groupby", clusters) for name in CONDITION_STEPS))
    return [
        replace(step, arguments=step.arguments | more.get(step.name, {}))
        for step in steps
        if more.get(step.name) is not False
    ]


def _with_shared_arguments(step: Step, config: Config) -> Step:
    """Fill in the arguments that come from top-level keys, such as `seed` and `labels`."""
    parameters = step_parameters(step.name)
    implied: dict[str, Any] = dict.fromkeys(SEEDS, config.seed)
    if "labels" in parameters:
        implied |= {"labels": config.labels, "groups": config.donor}
        implied["ignore_labels"] = None if config.ignore_labels is IGNORED else config.ignore_labels or []
    if step.name in CONDITION_STEPS:
        implied |= {key: getattr(config, key) for key in ("condition", "donor", "reference", "covariates")}
    if step.name == "harmony_integrate":
        implied["key"] = config.batch
    if step.name == "select_features":
        implied["curve"] = True  # for the report
    if step.name == "write":
        implied["path"] = config.output / WRITTEN_DATA
    arguments = {name: value for name, value in implied.items() if name in parameters and value is not None}
    if step.adapt is None:
        require_all(arguments | step.arguments, parameters, f"The step {step.name}")
    return replace(step, arguments=arguments | step.arguments)
