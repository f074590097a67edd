"""Notes in `uns` that record what an array holds, each with a sample of its values as a fingerprint.

A note applies to any array that still has those values at those cells and genes, whatever its key. So it survives
copies, slices, layers, raw and files, and stops applying as soon as anyone changes the values.
"""

import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ...matrix.matrix import Matrix
from ...matrix.scan import load_dense, load_sparse
from ...matrix.source import array_source
from ..witnesses import find_witnesses, witnesses

N_ENTRIES = 1024  # enough for some to survive subsetting both the cells and the genes

Note = dict[str, Any]  # "kind", the sampled "entries", and any details of that kind


class Element(NamedTuple):
    """One matrix of an AnnData or a file, with the annotations needed to work out what it holds."""

    name: str  # "X", "raw" or "layer NAME"
    matrix: Matrix
    var: pd.DataFrame
    uns: Mapping[str, Any]
    cells: Callable[[], pd.Index]


def sample_values(matrix: Matrix) -> sp.csr_matrix:
    """Load a small sample of cells, dropping zeros and non-finite values. The steps themselves refuse the latter."""
    sample = load_sparse(replace(matrix.pilot(), finite=False))
    sample.data[~np.isfinite(sample.data)] = 0
    sample.eliminate_zeros()
    return sample


def recognisable_part(matrix: Matrix) -> Matrix:
    """Return the Matrix with only its leading normalisation and logarithm, which the values alone give away."""
    return matrix.before(lambda each: each.depth_factors() is None and each.log_base() is None)


def _values_at(matrix: Matrix, rows: np.ndarray, genes: np.ndarray) -> np.ndarray:
    (rows, down), (genes, across) = (np.unique(each, return_inverse=True) for each in (rows, genes))
    return load_dense(replace(matrix.take(rows, genes), finite=False))[down, across]


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.8g}") for value in values]


def entries_of(element: Element) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sample some values with their cells and genes. Return them as they are, and before any deferred scaling."""
    matrix, plain = element.matrix, recognisable_part(element.matrix)
    sample = sample_values(plain)
    chosen = np.unique(np.linspace(0, sample.nnz - 1, min(N_ENTRIES, sample.nnz)).astype(int))
    rows, genes = np.searchsorted(sample.indptr, chosen, side="right") - 1, sample.indices[chosen]
    places = {
        "cells": witnesses(element.cells(), matrix.pilot_rows()[rows]),
        "genes": witnesses(element.var.index, genes),
    }

    def entries(transformed: Matrix) -> dict[str, Any]:
        """The later transforms are applied to the sample here, which saves reading it again."""
        if len(transformed.transforms) == len(plain.transforms):
            return places | {"values": _rounded(sample.data[chosen])}
        columns, across = np.unique(genes, return_inverse=True)
        later = transformed.take(matrix.pilot_rows(), columns).transforms[len(plain.transforms) :]
        loaded = Matrix.of(array_source(element.name, sample[:, columns].toarray()))
        return places | {"values": _rounded(load_dense(replace(loaded, transforms=later))[rows, across])}

    return entries(matrix), entries(matrix.unscaled())


def holds_for(note: Note, element: Element) -> bool:
    """Whether a note applies: some sampled entries remain, all with their values, and no cells were added."""
    entries, matrix = note["entries"], element.matrix

    def agree(rows: np.ndarray, genes: np.ndarray) -> bool:
        left = (rows >= 0) & (genes >= 0)
        expected = np.array(entries["values"])[left]
        return len(expected) > 0 and np.allclose(_values_at(matrix, rows[left], genes[left]), expected, 1e-5, 0)

    cells, genes = entries["cells"], entries["genes"]
    if matrix.shape[0] > cells["length"]:  # it has been joined to other cells
        return False
    as_noted = [np.array(axis["positions"], int) for axis in (cells, genes)]
    if (same_shape := matrix.shape == (cells["length"], genes["length"])) and agree(*as_noted):
        return True
    found = find_witnesses(element.cells(), cells), find_witnesses(element.var.index, genes)
    return not (same_shape and all(map(np.array_equal, found, as_noted))) and agree(*found)


def _notes(uns: Mapping[str, Any]) -> dict[str, Note]:
    return json.loads(uns.get("scdimred", {}).get("notes", "{}"))


def notes_for(element: Element) -> Iterator[Note]:
    """Yield the notes that apply to the element, latest first."""
    return (note for note in reversed(_notes(element.uns).values()) if holds_for(note, element))


def recorded_kinds(uns: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind last recorded for each element. This summary is meant for people, and may be out of date."""
    return dict(uns.get("scdimred", {}).get("values", {}))


def untied_kind(element: Element) -> str | None:
    """Return the element's recorded kind if there is no note to verify it, as in files of the first release."""
    kind = recorded_kinds(element.uns).get(element.name)
    return None if f"{element.name}: {kind}" in _notes(element.uns) else kind


def add_note(uns: MutableMapping[str, Any], name: str, note: Note | None) -> None:
    """Record what the element `name` holds now. Earlier notes are kept, since copies of their arrays may exist."""
    kinds, notes = recorded_kinds(uns), _notes(uns)
    kinds.pop(name, None)
    if note is not None:
        kinds[name] = note["kind"]
        earlier = notes.pop(key := f"{name}: {note['kind']}", None)
        if earlier and earlier.get("base") != note.get("base"):
            notes[f"{key}, base {earlier.get('base')}"] = earlier
        notes[key] = note
    others = {key: each for key, each in uns.get("scdimred", {}).items() if key not in ("values", "notes")}
    if notes or kinds or "scdimred" in uns:
        uns["scdimred"] = (
            others | ({"values": kinds} if kinds else {}) | ({"notes": json.dumps(notes)} if notes else {})
        )
