"""Writing and reading `result.zarr`. It stores all results, but only the source and transforms of lazy matrices."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData

from .. import preprocessing  # noqa: F401 (registers every transform that a result can name)
from ..adapter.lazy.input_record import InputRecord, Reading, has_same_files
from ..adapter.lazy.provenance import lazy_matrices, provenance_of
from ..engine.progress import log
from ..errors import InputError, option
from ..io.dataset import Dataset
from ..io.formats.table_fields import UnclearColumnsError
from ..io.moved_inputs import moved_with
from ..io.storage.locations import is_url, store_location
from ..io.storage.revisions import RESULT_KIND
from ..io.storage.zarr_format import mark_of, read_json
from ..matrix.matrix import Matrix
from ..matrix.recipe import matrix_from, recipe_of
from ..matrix.source import Source
from .writing import PathLike, elements_of, write_output

RECORD = "scdimred_result"  # in uns: `recipe`, a JSON text; the `arrays` that it refers to; and raw's annotations

Arrays = dict[str, np.ndarray]


def _plain(value: Any, arrays: Arrays) -> Any:
    """Convert a value to JSON. An array goes into `arrays`, once, and is replaced by a reference."""
    if isinstance(value, range):
        return {"range": [value.start, value.stop]}
    if not isinstance(value, np.ndarray):
        return value.item() if isinstance(value, np.generic) else value
    equal = (name for name, each in arrays.items() if each.dtype == value.dtype and np.array_equal(each, value))
    arrays.setdefault(name := next(equal, str(len(arrays))), value)
    return {"array": name}


def _restored(value: Any, arrays: Arrays) -> Any:
    if not isinstance(value, dict):
        return value
    return range(*value["range"]) if "range" in value else arrays[value["array"]]


def _converted(recipe: dict[str, Any], convert: Callable[[Any, Arrays], Any], arrays: Arrays) -> dict[str, Any]:
    """Apply `convert` to every field of a matrix's recipe that may hold an array."""
    transforms = [{key: convert(value, arrays) for key, value in each.items()} for each in recipe["transforms"]]
    return recipe | {key: convert(recipe[key], arrays) for key in ("rows", "genes")} | {"transforms": transforms}


def write_result(adata: AnnData, path: PathLike, overwrite: bool = False) -> None:
    """Save everything except the matrices that still come from an input. `sd.read` reattaches those."""
    if Path(path).suffix.lower() == ".h5ad":
        raise InputError(f"A result is a zarr store, not {path}. For h5ad, use sd.write, which saves X too.")
    attached = [element for element, matrix in lazy_matrices(adata) if provenance_of(matrix)]
    elements, readings = elements_of(adata, unwritten=attached), dict[Reading, dict[str, Source]]()
    record: dict[str, Any] = {"arrays": {}}
    matrices = {}
    for element, matrix in lazy_matrices(adata):
        if (known := provenance_of(matrix)) is None:
            continue
        readings.setdefault(known.reading, {})[known.element] = matrix.source
        origin = {"input": list(readings).index(known.reading), "element": known.element}
        matrices[element] = origin | _converted(recipe_of(matrix), _plain, record["arrays"])
        if element == "raw":
            record["raw"] = {key: each for key, each in elements.pop("raw").items() if key != "X"}
        else:
            (elements if element == "X" else elements["layers"]).pop(element.removeprefix("layer "))
    inputs = [reading.record(sources) for reading, sources in readings.items()]
    record["recipe"] = json.dumps({"inputs": inputs, "matrices": matrices})
    elements["uns"][RECORD] = record
    write_output(adata, elements, path, overwrite, RESULT_KIND)


def is_result(dataset: Dataset) -> bool:
    """Whether this is a result store that we wrote. Another tool may have copied its record into other files."""
    if RECORD not in dataset.uns or not (
        is_url(dataset.name) or dataset.name.lower().endswith(".zip") or Path(dataset.name).is_dir()
    ):
        return False
    return (mark_of(read_json(store_location(dataset.name), "zarr.json")) or {}).get("kind") == RESULT_KIND


def _read_again(read: Callable[..., AnnData], shapes: dict[str, list[int]]) -> dict[str, Matrix]:
    """Read the matrices of an input again. Return those that have the recorded `shapes`."""

    def fitting(adata: AnnData) -> dict[str, Matrix]:
        return {name: each for name, each in lazy_matrices(adata) if list(each.source.shape) == shapes.get(name)}

    try:
        return fitting(read())
    except UnclearColumnsError as question:  # the first release did not ask; the shape tells what it chose
        return fitting(read(annotations=question.args[1])) or fitting(read(annotations=[]))


def _matrices_at(
    source: Any, record: InputRecord, shapes: dict[str, list[int]], read: Callable[..., AnnData]
) -> dict[str, Matrix]:
    """Return the matrices of `source` that are as recorded. Raise an error if the first, which is X, is not."""
    other_content = InputError(f"the content of {source} is not what the result was computed from")
    same_files, fingerprints = has_same_files(source, record), record.get("matrices")
    if not same_files and not fingerprints:
        raise other_content
    matrices = _read_again(partial(read, source, **record["arguments"]), shapes)
    for name in shapes:
        if name in matrices and not same_files and fingerprints:
            known = provenance_of(matrices[name])
            if not (known and known.reading.matches(known.element, matrices[name].source, fingerprints[name])):
                del matrices[name]
        if name not in matrices and name == next(iter(shapes)):
            other_cells = InputError("the run read other cells or genes from it than are read now, so run it again")
            raise other_cells if same_files else other_content
    return matrices


def _places_to_look(result: str, source: Any) -> Iterator[Any]:
    """Yield the recorded source of an input, and then what it would be if it had moved together with the result."""
    yield source
    places = [source] if isinstance(source, str) else list(source.values() if isinstance(source, dict) else source)
    for moved in moved_with(result, places):
        if isinstance(source, dict):
            yield {sample: moved[place] for sample, place in source.items()}
        else:
            yield moved[source] if isinstance(source, str) else [moved[place] for place in source]


def _opened(
    name: str, record: InputRecord, shapes: dict[str, list[int]], read: Callable[..., AnnData], given: Any
) -> dict[str, Matrix]:
    """Open the matrices of one input. If it is gone or changed, warn and return none, or raise if it was `given`."""
    problems = []
    for source in _places_to_look(name, record["source"]) if given is None else [given]:
        try:
            matrices = _matrices_at(source, record, shapes, read)
        except (InputError, OSError) as error:
            if given is not None:
                raise InputError(
                    f"That input cannot be attached to {name}: {error}. Name an unchanged copy."
                ) from error
            problems.append(str(error).rstrip("."))
            continue
        if lost := [element for element in shapes if element not in matrices]:
            log.warning(f"{name} opens without {' and '.join(lost)} of {source}, which has changed or is gone.")
        return matrices
    log.warning(
        f"{name} opens without the matrices of its input: {'; '.join(problems)}. To attach them, name an unchanged "
        f"copy with {option('input')}."
    )
    return {}


def reattach(dataset: Dataset, read: Callable[..., AnnData], input: Any = None) -> Dataset:
    """Reattach a result's lazy matrices, from `input` if the input has moved. Other Datasets only lose the record."""
    if not is_result(dataset):
        if input is not None:
            raise InputError(f"input= is for the result of a run, and {dataset.name} is not one. Leave it out.")
        return replace(dataset, uns={key: each for key, each in dataset.uns.items() if key != RECORD})
    uns = dict(dataset.uns)
    record = uns.pop(RECORD)
    recipe, matrices = json.loads(record["recipe"]), {}
    inputs = []
    for number, reading in enumerate(recipe["inputs"]):
        shapes = {each["element"]: each["of"] for each in recipe["matrices"].values() if each["input"] == number}
        inputs.append(_opened(dataset.name, reading, shapes, read, None if number else input))
    for element, each in recipe["matrices"].items():
        if each["element"] in (opened := inputs[each["input"]]):
            try:
                source = opened[each["element"]].source
                matrices[element] = matrix_from(_converted(each, _restored, record["arrays"]), source)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{element} of {dataset.name} cannot be rebuilt: {error}. Run it again.") from error
    raw = dataset.raw
    if "raw" in matrices:
        var, varm = record["raw"]["var"], {"varm": record["raw"]["varm"]}
        raw = Dataset(dataset.name, matrices.pop("raw"), dataset.cells, dataset.obs, var, aligned=varm)
    x = matrices.pop("X", dataset.X)
    layers = dataset.layers | {element.removeprefix("layer "): each for element, each in matrices.items()}
    return replace(dataset, X=x, layers=layers, raw=raw, uns=uns)
