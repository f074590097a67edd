"""A config, checked as far as that can be done without its data."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from inspect import Parameter
from itertools import product
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files.reading import read
from ...metrics.labels import IGNORED
from . import yaml_loader
from .compute import Compute
from .defaults import default_steps
from .overrides import listed_steps, with_value
from .steps import SEEDS, Step, check_arguments, step_name, step_parameters
from .value_types import by_known_names, conform, known_name, parameters_of, require_all

MOST_RUNS = 10_000
WRITTEN_DATA = "data.zarr"  # in the output folder, for a `write` step without a path
UNSWEPT = ("output", "compute", "sweep", "checkpoints", "overwrite", "keep_results")

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    """The fields up to `steps` are the keys of a config, as are the arguments of `sd.read`."""

    input: Path | list[Path] | dict[str, Path]
    output: Path
    labels: str | None = None
    batch: str | None = None
    donor: str | None = None
    ignore_labels: list[Any] | tuple[str, ...] | None = IGNORED
    seed: int | None = None
    compute: Compute = field(default_factory=Compute)
    checkpoints: bool = True
    overwrite: bool = False
    keep_results: bool | None = None
    steps: tuple[Step, ...] = ()
    reading: dict[str, Any] = field(default_factory=dict)
    sweep: tuple[tuple[dict[str, Any], "Config"], ...] = ()  # each run, with the values that set it apart

    @property
    def runs(self) -> list["Config"]:
        return [each for _, each in self.sweep] or [self]


def plain_keys() -> dict[str, Parameter]:
    return dict(list(parameters_of(Config).items())[: [each.name for each in fields(Config)].index("steps")])


def reading_keys() -> dict[str, Parameter]:
    return {name: each for name, each in parameters_of(read).items() if name not in ("source", "input")}


def load_config(
    source: ConfigSource, overrides: Iterable[tuple[str, Any]] = (), paths_from: Path | None = None
) -> Config:
    """From a YAML file or a mapping. Paths start from the file's folder, or from the working folder."""
    if isinstance(source, Mapping):
        given, base = source, Path.cwd()
    else:
        path = Path(source).expanduser().absolute()
        given, base = yaml_loader.load(path), paths_from or path.parent
    keys = [*plain_keys(), *reading_keys(), "steps", "sweep"]
    given = by_known_names(given, keys, "the config")
    for key, value in overrides:
        given = with_value(given, key, value, keys)
    swept = _swept_values(given.pop("sweep", None))
    if not swept:
        return _single(given, base)
    runs = []
    for values in product(*swept.values()):
        variant, chosen = given, dict(zip(swept, values, strict=True))
        for key, value in chosen.items():
            variant = with_value(variant, key, value, keys)
        runs.append((chosen, _single(variant, base)))
    return replace(runs[0][1], sweep=tuple(runs))


def _swept_values(sweep: Any) -> dict[str, list[Any]]:
    swept, n_runs = conform(sweep or {}, dict[str, list[Any]], "sweep", Path()), 1
    for key, values in swept.items():
        if key.split(".")[0].lower() in UNSWEPT:
            raise InputError(f"sweep cannot vary {key!r}, which all its runs share. Move it out of sweep.")
        if not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"sweep.{key} must list one or more values, each once, not {values!r}.")
        n_runs *= len(values)
    if n_runs > MOST_RUNS:
        raise InputError(f"This sweep has {n_runs:,} runs, and the limit is {MOST_RUNS:,}. Give it fewer values.")
    return swept


def _single(given: dict[str, Any], base: Path) -> Config:
    def part(parameters: dict[str, Parameter]) -> dict[str, Any]:
        present = {key: value for key, value in given.items() if key in parameters}
        require_all(present, parameters, "The config")
        return {key: conform(value, parameters[key].annotation, key, base) for key, value in present.items()}

    config = Config(**part(plain_keys()), reading={k: v for k, v in part(reading_keys()).items() if v is not None})
    if config.labels and config.labels == config.batch:
        raise InputError(
            f"labels and batch are both {config.labels!r}, so the labels would shape the clusters that they score. "
            "Give the column of samples as batch, and that of cell types as labels."
        )
    steps = []
    for name, arguments in listed_steps(given.get("steps")):
        if name == "defaults":
            steps += _defaults(config.batch, arguments, base)
        else:
            steps.append(Step(name, check_arguments(name, arguments, base)))
    return replace(config, steps=tuple(_completed(step, config) for step in steps))


def _defaults(batch: str | None, changes: Any, base: Path) -> list[Step]:
    """The default steps, each with the arguments that `changes` gives it, or left out where that is false."""
    known, more = [step.name for step in default_steps(batch)], dict[str, Any]()
    for written, arguments in conform(changes or {}, dict[str, Any], "defaults", base).items():
        name = known_name(step_name(written), known, "among the default steps")
        more[name] = arguments is not False and check_arguments(name, None if arguments is True else arguments, base)
    clusters = (more.get("leiden") or {}).get("key_added", "leiden")
    steps = default_steps(batch, clusters, corrected=more.get("harmony_integrate") is not False)
    return [
        replace(step, arguments=step.arguments | more.get(step.name, {}))
        for step in steps
        if more.get(step.name) is not False
    ]


def _completed(step: Step, config: Config) -> Step:
    """With what the step takes from the top of the config."""
    parameters = step_parameters(step.name)
    implied: dict[str, Any] = dict.fromkeys(SEEDS, config.seed)
    if step.supervised:
        implied |= {"labels": config.labels, "groups": config.donor}
        implied["ignore_labels"] = None if config.ignore_labels is IGNORED else config.ignore_labels or []
    if step.name == "harmony_integrate":
        implied["key"] = config.batch
    if step.name == "write":
        implied["path"] = config.output / WRITTEN_DATA
    arguments = {name: value for name, value in implied.items() if name in parameters and value is not None}
    if step.adapt is None:
        require_all(arguments | step.arguments, parameters, f"The step {step.name}")
    return replace(step, arguments=arguments | step.arguments)
