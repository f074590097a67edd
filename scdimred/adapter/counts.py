"""Which of a data set's matrices becomes X, and what it holds."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..errors import InputError
from ..io.dataset import FRACTIONAL, NEGATIVE, WHOLE, Dataset, sort_of
from ..io.deferred import DeferredSource
from ..io.joined import JoinedSource
from ..matrix.matrix import Matrix
from ..matrix.source import Source, array_source
from ..stats.values import DECLARABLE, values_in
from .matrices import declare_values, declared_values

GLIMPSED_ROWS = 64  # at each of three places
_COUNT_LIKE = re.compile(r"count|umi|raw", re.IGNORECASE)
_PART_OF_COUNTS = re.compile(r"spliced|ambiguous|nascent|mature|spanning|intron", re.IGNORECASE)
_TRACES_OF_X = ("log1p", "normalize_total", "scale")  # in uns


def element_name(layer: str | None) -> str:
    return "X" if layer is None else "raw" if layer == "raw" else f"layer {layer}"


def with_layer(dataset: Dataset, layer: str | None, values: str | None) -> Dataset:
    """With that layer, or raw and its own genes, as X; declared to hold `values`, or what its file says."""
    dataset.check_layer(layer)
    stored = declared_values(dataset, element_name(layer))
    if layer is not None or values not in (None, stored):
        ours = dataset.uns.get("scdimred", {})
        declared = {key: each for key, each in ours.get("values", {}).items() if key != "X"}
        keeps_base = layer is None and values == "log"
        uns = {key: each for key, each in dataset.uns.items() if keeps_base or key not in _TRACES_OF_X}
        dataset = replace(dataset, uns=uns | {"scdimred": {**ours, "values": declared}})
    if layer in dataset.layers:
        dataset = replace(dataset, X=dataset.layers[layer])
    elif layer is not None and (raw := dataset.raw):
        aligned = {part: each for part, each in dataset.aligned.items() if part.startswith("obs")} | raw.aligned
        dataset = replace(dataset, X=raw.X, var=raw.var, layers={}, aligned=aligned)
    if values := values or stored:
        declare_values(dataset, values)
        if isinstance(dataset.X, Matrix) and not dataset.X.transforms and values in DECLARABLE:
            dataset.X = replace(dataset.X, values=values)
    return dataset


def _glimpse(source: Source) -> list[np.ndarray]:
    """Values from the start, middle and end, read as they lie."""
    if isinstance(source, JoinedSource):
        return [values for part in source.parts for values in _glimpse(part.source)]
    source = source.stored() if isinstance(source, DeferredSource) else source
    n, found = source.shape[0], []
    for start in {0, n // 2, max(n - GLIMPSED_ROWS, 0)} if n > 64 * GLIMPSED_ROWS else {0}:
        rows = np.arange(start, min(start + GLIMPSED_ROWS, n))
        found += [block.data.copy() for _, block in source.blocks(rows, np.dtype(np.float32))] if n else []
    return found


def looks_like(matrix: Any) -> str:
    """The sort of its values, from a few rows. The steps check every value later."""
    if isinstance(matrix, Matrix) and matrix.transforms:
        return NEGATIVE if values_in(matrix) == "scaled" else FRACTIONAL
    if sp.issparse(matrix):
        values = matrix.tocsr().data if matrix.format not in ("csr", "csc") else matrix.data
        values = values[:: len(values) // 2**20 + 1]
    else:
        source = matrix.source if isinstance(matrix, Matrix) else array_source("X", matrix)
        values = np.concatenate([np.empty(0), *_glimpse(source)])
    return sort_of(values)


def find_counts(dataset: Dataset, layer: str | None) -> str | None:
    """The layer with the counts (`layer` itself, if given). Failing that X, if its file says what it holds."""
    matrices = dataset.matrices()
    if layer is not None or not matrices:
        dataset.check_layer(layer)
        matrices = {layer: matrices[layer]}
    # A stable order: X, layers named like counts, raw, the rest.
    ranks = {key: 0 if key is None else 2 if key == "raw" else 1 if _COUNT_LIKE.search(key) else 3 for key in matrices}
    looks: dict[str | None, str] = {}
    for key in sorted(matrices, key=lambda key: (ranks[key], len(key or ""))):
        looks[key] = looks_like(matrices[key])
        if declared_values(dataset, element_name(key)) == "counts" and looks[key] == FRACTIONAL:
            looks[key] = WHOLE
        if key == layer and declared_values(dataset, element_name(key)) == "continuous":
            return key
        if looks[key] == WHOLE and (key == layer or (ranks[key] < 3 and not _PART_OF_COUNTS.search(key or ""))):
            return key
    others = [key for key in looks if looks[key] == WHOLE and not _PART_OF_COUNTS.search(key or "")]
    if len(others) == 1:
        return others[0]
    if not others and looks.get(layer) == FRACTIONAL and declared_values(dataset, element_name(layer)) in DECLARABLE:
        return layer
    held = "; ".join(f"{element_name(key)} holds {look}" for key, look in looks.items())
    choose = " Choose another matrix with `layer:` (--layer)." if len(dataset.matrices()) > 1 else ""
    raise InputError(
        f"No counts were found in {dataset.name}: {held}. Say what it holds with `values:` (--values): log for logged "
        "values, normalized, counts for fractional counts, or continuous for scaled values and ratios." + choose
    )
