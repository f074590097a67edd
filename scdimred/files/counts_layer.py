"""Choosing which of a file's matrices becomes X, and recording what the user or the file says that it holds."""

from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from ..adapter.values.counts import choose_counts
from ..adapter.values.expression import SPLICING_LAYER
from ..adapter.values.held import DECLARABLE, held_in, write_note
from ..adapter.values.notes import Element, add_note, recorded_kinds
from ..errors import InputError, option
from ..io.dataset import Dataset, names_fit
from ..matrix.matrix import Matrix
from ..matrix.source import array_source

_RECORDS_OF_X = ("normalize_total", "scale")  # in uns


def element_name(layer: str | None) -> str:
    return "X" if layer is None else "raw" if layer == "raw" else f"layer {layer}"


def element_in(dataset: Dataset, layer: str | None = None) -> Element:
    array, name, n = dataset.matrices()[layer], element_name(layer), len(dataset.cells)
    matrix = array if isinstance(array, Matrix) else Matrix.of(array_source(name, array))
    var = dataset.raw.var if dataset.raw and layer == "raw" and layer not in dataset.layers else dataset.var
    return Element(name, matrix, var, dataset.uns, lambda: pd.Index(dataset.cells[:] if names_fit(n) else range(n)))


def _marked(array: Any, kind: str) -> Any:
    """Tag a lazy matrix with its kind, which then survives slicing. One with transforms needs no tag."""
    return replace(array, values=kind) if isinstance(array, Matrix) and not array.transforms else array


def _with_noted_kinds(dataset: Dataset) -> Dataset:
    """Tag each matrix with the kind in the file's notes, if they still apply."""
    recorded, marked = recorded_kinds(dataset.uns), dataset.matrices()
    for layer, array in marked.items():
        if element_name(layer) in recorded and isinstance(array, Matrix) and not (array.transforms or array.values):
            held = held_in(element_in(dataset, layer))
            marked[layer] = _marked(array, held.kind) if held.known_by == "record" else array
    raw = dataset.raw
    if raw and "raw" in marked and "raw" not in dataset.layers:
        raw = replace(raw, X=marked["raw"])
    return replace(dataset, X=marked.get(None), layers={name: marked[name] for name in dataset.layers}, raw=raw)


def with_layer(dataset: Dataset, layer: str | None, values: str | None) -> Dataset:
    """Make a layer, or raw with its own genes, the X of a dataset. `values` overrides what the file says it holds."""
    dataset.check_layer(layer)
    dataset = _with_noted_kinds(dataset)
    if layer is None and values is None:
        return dataset
    stale = _RECORDS_OF_X if layer is not None or values != held_in(element_in(dataset)).kind else ()
    dataset = replace(dataset, uns={key: each for key, each in dataset.uns.items() if key not in stale})
    add_note(dataset.uns, "X", None)
    if layer in dataset.layers:
        dataset = replace(dataset, X=dataset.layers[layer])
    elif layer is not None and (raw := dataset.raw):
        aligned = {part: each for part, each in dataset.aligned.items() if part.startswith("obs")} | raw.aligned
        dataset = replace(dataset, X=raw.X, var=raw.var, layers={}, aligned=aligned)
    if values is not None:
        dataset.X = _marked(dataset.X, values)
    if "log1p" in dataset.uns and held_in(element_in(dataset)).kind != "log":
        del dataset.uns["log1p"]
    return dataset


def declare(dataset: Dataset, values: str) -> None:
    """Record the user's `values=` as a note, so that it also applies to copies of X in memory."""
    element = element_in(dataset)
    if element.matrix.transforms and (held := held_in(element)).kind != values:
        raise InputError(f"values={values!r} does not fit {dataset.name}, whose steps left {held}. Leave it out.")
    write_note(dataset.uns, element, values)


def _if_counts(element: Element) -> Element | None:
    return element if held_in(element).kind == "counts" else None


def find_counts_layer(dataset: Dataset, layer: str | None) -> str | None:
    """Return the `layer=` that a run should read: the one given, or that of the counts, or X if its kind is known."""
    keys, element = list(dataset.matrices()), partial(element_in, dataset)
    if layer is not None or not keys:
        dataset.check_layer(layer)
        keys = [layer]
    if layer in keys and held_in(element(layer)).kind in ("counts", "continuous"):
        return layer
    whole = [key for key in keys if not SPLICING_LAYER.search(key or "")]
    x, raw = element() if None in keys else None, map(element, {"raw"}.intersection(keys))
    if counts := choose_counts(x, [key for key in whole if key and key != "raw"], element, raw, _if_counts):
        return next(key for key in keys if element_name(key) == counts.name)

    found = {key: held_in(element(key)) for key in keys}
    doubtful = [key for key in whole if found[key].kind == "counts"]
    if doubtful and len(keys) == 1:  # the file has no other matrix
        return doubtful[0]
    listed = "; ".join(f"{element_name(key)} holds {held}" for key, held in found.items())
    if doubtful:
        raise InputError(
            f"It is unclear where the counts of {dataset.name} are: {listed}. A layer may hold corrected or ambient "
            f"counts, so name the right one with {option('layer')}, or say what X holds with {option('values')}."
        )
    held = found.get(layer)
    if held and held.known_by in ("record", "mark") and (held.kind in DECLARABLE or held.is_new_kind):
        return layer
    choose = f" Or choose another matrix with {option('layer')}." if len(dataset.matrices()) > 1 else ""
    raise InputError(
        f"No counts were found in {dataset.name}: {listed}. Say what it holds with {option('values')}: log for logged "
        "values, normalized for normalised ones, counts for fractional counts, or continuous for scaled values and "
        "ratios." + choose
    )
