"""Fingerprints of a run's work: hashes that change whenever its input, its arguments or the code does."""

import json
import sys
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import scdimred

from ...io.discover.samples import locate
from ...io.input_digests import stamp
from ..config.model import Config
from ..config.steps import Step

LIBRARIES = ("anndata", "dask", "numba", "numpy", "pandas", "scikit-learn", "scikit-misc", "scipy", "zarr")

Stamps = dict[str, str | None]  # by path: a hash of the sizes and times of its files


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python and the libraries. `code` is a hash of our source, which any edit changes."""
    package = Path(scdimred.__file__).parent
    code = sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:16]
    ours = {"scdimred": scdimred.__version__, "code": code, "python": sys.version.split()[0]}
    return ours | {name: version(name) for name in LIBRARIES}


def stamp_of(place: str | Path) -> str | None:
    """Return a hash of the sizes and times of a file or store, or None if it does not exist."""
    try:
        return stamp(str(place))
    except FileNotFoundError:
        return None


def paths_in(value: object) -> list[Path]:
    if isinstance(value, dict | list):
        return [path for each in (value.values() if isinstance(value, dict) else value) for path in paths_in(each)]
    return [value] if isinstance(value, Path) else []


def input_stamps(config: Config) -> Stamps:
    """Return the stamp of each file or store that the input consists of."""
    return {each: stamp_of(each) for each in [*locate(config.input).inputs(), *map(str, paths_in(config.reading))]}


def files_read_by(step: Step) -> list[Path]:
    return [] if step.name == "write" else paths_in(step.arguments)


def step_fingerprints(config: Config, inputs: Stamps) -> list[str]:
    """Return the fingerprint of the data as it is read, then that of the state after each step."""
    keys = [digest(versions(), inputs, config.input, config.reading)]
    for step in config.steps:
        adapted_to = step.adapt and ["default", config.batch]
        stamps = [stamp_of(path) for path in files_read_by(step)]
        keys.append(digest(keys[-1], step.name, sorted(step.arguments.items()), adapted_to, stamps))
    return keys
