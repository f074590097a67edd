"""Working out what kind of values an array holds, and the checks that steps make of it.

The evidence, strongest first: the deferred transforms of a lazy array; a declaration or note that matches the array and
is consistent with its values; whole numbers; traces of earlier steps in the values; and their range.
"""

from collections.abc import Collection, MutableMapping
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from ... import preprocessing  # noqa: F401 (registers the transforms, and so their kinds)
from ...errors import InputError, option
from ...io.combine.concat import JoinedSource
from ...io.storage.deferred import DeferredSource
from ...matrix.matrix import Matrix
from ...matrix.scan import scan
from ...matrix.source import Source
from ...matrix.transforms import TRANSFORMS, Transform
from ...stats.totals import Numbers, known_numbers, numbers_in
from ...stats.traces import Traces, traces_in
from ..steps.declaration import public_steps
from .notes import Element, Note, add_note, entries_of, notes_for, sample_values, untied_kind

DECLARABLE = ("counts", "normalized", "log", "continuous")
DESCRIPTIONS = {
    "counts": "counts",
    "normalized": "values that are already normalised",
    "log": "values that are already logged",
    "logged twice": "values that were logged twice",
    "scaled": "scaled values",
    "continuous": "continuous values",
    "unlogged": "values that are not whole numbers, and may be fractional counts or normalised",
    "mixed": "cells that were transformed in different ways",
}
USUAL_BASES = (np.e, 2.0, 10.0)
GLIMPSED_ROWS, GLIMPSED_FILES = 64, 8


def _new_kinds() -> dict[str, type[Transform]]:
    """Return the kinds beyond `DESCRIPTIONS`, each with a transform that declares it."""
    declared = {each.yields: each for each in TRANSFORMS.values() if hasattr(each, "yields")}
    return {kind: each for kind, each in declared.items() if kind not in DESCRIPTIONS}


def kinds_except(*unwanted: str) -> set[str]:
    """Return all other kinds, those that transforms declare included."""
    return {*DESCRIPTIONS, *_new_kinds()}.difference(unwanted)


@dataclass(frozen=True)
class Held:
    """The kind of values that an array holds, and how that is known."""

    kind: str  # a key of DESCRIPTIONS, or whatever a transform `yields`
    known_by: Literal["record", "values", "mark", "guess"]  # a mark is `uns["log1p"]`, which may be of another array
    base: float | None = None  # of logged values
    before: "Held | None" = None  # what scaled values were before, if we scaled them
    scaling: dict[str, Any] | None = None  # `zero_center` and `max_value`, if a single pp.scale was applied
    note: Note | None = None

    @classmethod
    def of(cls, note: Note) -> "Held":
        before = cls.of(note["before"]) if "before" in note else None
        return cls(note["kind"], note.get("known_by", "record"), note.get("base"), before, note.get("scaling"), note)

    @property
    def is_new_kind(self) -> bool:
        """Whether only a transform's declaration says what these values are, as for TF-IDF."""
        return self.kind not in DESCRIPTIONS

    @property
    def logarithm(self) -> str | None:
        """The `Transform.logarithm` of a new kind."""
        return transform.logarithm if (transform := _new_kinds().get(self.kind)) else None

    @property
    def log_base(self) -> float | None:
        """The base of logged values, or of a new kind that is a logarithm."""
        return np.e if self.logarithm else self.base

    @property
    def lost_zeros(self) -> bool:
        """Whether a transform has changed the zeros of undetected genes."""
        return self.kind == "scaled" or (self.is_new_kind and self.logarithm != "log1p")

    def __str__(self) -> str:
        if self.known_by == "guess" and self.kind == "log":
            return "values that are not whole numbers, and may be logged already"
        whole = self.kind == "counts" and self.known_by == "values"
        return DESCRIPTIONS.get(self.kind, f"{self.kind} values") + " (all values are whole numbers)" * whole


def held_in(element: Element) -> Held:
    """Work out what an element holds, from a few hundred cells at most. `require` checks every value."""
    matrix = element.matrix
    if matrix.transforms:
        return _after_transforms(element)
    if matrix.values == "continuous":
        return Held("continuous", "record")
    numbers, sample = _numbers(matrix)
    stated = [Held(matrix.values, "record")] if matrix.values else map(Held.of, notes_for(element))
    held = next((each for each in stated if _may_be(each.kind, numbers)), None)
    if held and held.note and _has_other_cells(element, held.note) and traces_of(element, sample).kind == "mixed":
        held = None
    if held is None:
        held = _without_note(element, numbers, sample)
    elif held.kind in ("log", "scaled") and matrix.values:  # a note may have the details
        held = next((Held.of(note) for note in notes_for(element) if note["kind"] == held.kind), held)
    if held.kind == "scaled" and held.note is None and untied_kind(element) == "scaled":
        return _scaled_by_first_release(element)
    if held.kind == "log" and held.base is None:
        held = replace(held, base=traces_of(element, sample).base or _recorded_base(element))
    return held


def _has_other_cells(element: Element, note: Note) -> bool:
    return element.matrix.shape[0] != note["entries"]["cells"]["length"]


def _without_note(element: Element, numbers: Numbers, sample: sp.csr_matrix | None) -> Held:
    if untied_kind(element) == "continuous":
        return Held("continuous", "record")
    if numbers.negative or not numbers.fractional:
        return Held("scaled" if numbers.negative else "counts", "values")
    return _from_traces(element, numbers, traces_of(element, sample))


def _scaled_by_first_release(element: Element) -> Held:
    """Describe values scaled by the first release, which wrote no notes, from its records in `uns`."""
    uns = element.uns
    if element.name != "X" or "scale" not in uns or "regress_out" in uns:
        return Held("scaled", "record")
    before = Held("log", "mark", _recorded_base(element)) if "log1p" in uns else Held("unlogged", "guess")
    scaling = {"zero_center": bool(uns["scale"]["zero_center"]), "max_value": float(uns["scale"]["max_value"])}
    return Held("scaled", "record", before=before, scaling=scaling)


def _after_transforms(element: Element) -> Held:
    matrix, last = element.matrix, element.matrix.transforms[-1]
    if last.yields != "scaled":
        return Held(last.yields, "record", last.log_base())
    earlier = held_in(element._replace(matrix=matrix.unscaled()))
    if earlier.kind == "scaled":
        return Held("scaled", "record", before=earlier.before)
    scaled_once = len(matrix.unscaled().transforms) + 1 == len(matrix.transforms)
    return Held("scaled", "record", before=earlier, scaling=last.scaling() if scaled_once else None)


def _may_be(kind: str, numbers: Numbers) -> bool:
    if kind == "log":
        return numbers.fractional and not numbers.large
    return kind != "scaled" or numbers.fractional or numbers.negative


def _recorded_base(element: Element) -> float:
    return float(element.uns.get("log1p", {}).get("base") or np.e)


def traces_of(element: Element, sample: sp.csr_matrix | None = None) -> Traces:
    std = element.var.get("std")
    std = std.to_numpy(np.float64) if std is not None and std.dtype.kind == "f" and (std > 0).all() else None
    sample = sample_values(element.matrix) if sample is None else sample
    return Traces() if (sample.data < 0).any() else traces_in(sample, (_recorded_base(element), *USUAL_BASES), std)


def _from_traces(element: Element, numbers: Numbers, traces: Traces) -> Held:
    """Classify fractional, non-negative values that match no note."""
    untied, marked = untied_kind(element), "log1p" in element.uns
    if untied == "counts" and traces.kind in ("normalized", "unlogged") and not np.isfinite(traces.total or np.nan):
        return Held("counts", "record")
    if traces.kind == "log" and numbers.large:
        return Held("mixed", "values")
    if traces.kind:
        recorded = traces.kind == untied or (traces.kind == "log" and marked)
        return Held(traces.kind, "record" if recorded else "values", traces.base)
    logged_since = marked and untied in ("counts", "normalized") and not numbers.large
    if untied and _may_be(untied, numbers) and not logged_since:
        return Held(untied, "record", _recorded_base(element) if untied == "log" else None)
    if numbers.large:
        return Held("unlogged", "values")
    return Held("log", "mark" if marked else "guess", _recorded_base(element))


def _numbers(matrix: Matrix) -> tuple[Numbers, sp.csr_matrix | None]:
    """Return the kinds of numbers in a matrix, and the sample that was read to find out, if any."""
    if known := known_numbers(matrix):
        return known, None
    if matrix.shape == matrix.source.shape and (
        isinstance(matrix.source, DeferredSource | JoinedSource) or not matrix.source.bound_to_process
    ):
        values = np.concatenate([np.empty(0, np.float32), *_glimpse(matrix.source)])
        if values.any():
            return Numbers.of(values), None
    sample = sample_values(matrix)
    return (Numbers.of(sample.data) if sample.nnz else numbers_in(replace(matrix, finite=False))), sample


def _glimpse(source: Source) -> list[np.ndarray]:
    """Read some values from the start, middle and end of a file, in its stored layout, to avoid converting it."""
    if isinstance(source, JoinedSource):
        parts = source.parts[:: -(-len(source.parts) // GLIMPSED_FILES)]
        return [values for part in parts for values in _glimpse(part.source)]
    source = source.stored() if isinstance(source, DeferredSource) else source
    n, found = source.shape[0], []
    for start in {0, n // 2, max(n - GLIMPSED_ROWS, 0)} if n > 64 * GLIMPSED_ROWS else {0}:
        rows = np.arange(start, min(start + GLIMPSED_ROWS, n))
        found += [block.data.copy() for _, block in source.blocks(rows, np.dtype(np.float32))] if n else []
    return found


def _note(element: Element, held: Held) -> Note:
    entries, unscaled = entries_of(element)
    note: Note = {"kind": held.kind, "base": held.base, "scaling": held.scaling, "entries": entries}
    if (before := held.before) is not None:
        as_it_was = {"kind": before.kind, "known_by": before.known_by, "base": before.base, "entries": unscaled}
        note["before"] = before.note or as_it_was
    return note


def write_note(uns: MutableMapping[str, Any], element: Element, kind: str | None = None) -> None:
    """Record in `uns` what the element holds, or the `kind` that the user declared."""
    held = held_in(element) if kind is None else Held(kind, "record")
    if held.kind == "scaled" and untied_kind(element) == "scaled" and not element.matrix.transforms and not held.note:
        return  # keep the first release's record, which says what the values were before scaling
    add_note(uns, element.name, _note(element, held) if held.known_by == "record" else None)


def note_marked_base(uns: MutableMapping[str, Any], element: Element) -> None:
    """Record the log base of an element that relies on `uns["log1p"]`, before that entry is changed."""
    if (held := held_in(element)).known_by == "mark":
        add_note(uns, element.name, _note(element, held))


def _first_negative(part: Matrix) -> list[tuple[float, int, int]]:
    for rows, block in part.blocks():
        if (block.data < 0).any():
            row, gene = block.locate(entry := int((block.data < 0).argmax()))
            return [(float(block.data[entry]), int(part.rows[rows][row]), int(part.gene_numbers()[gene]))]
    return []


def _other_matrix(step: str) -> str:
    """Return how the caller of a step can choose another matrix. Not every step takes a layer."""
    found = [each for name, each in public_steps().items() if name.endswith(f".{step.split()[0]}")]
    return "layer=" if found and "layer" in signature(found[0]).parameters else option("layer")


def refusal(element: Element, step: str, needs: str, remedy: str) -> InputError:
    """Build the error for a step that cannot use these values. It locates an unexplained negative value."""
    matrix, held = element.matrix, held_in(element)
    ours = held.known_by == "record" and held.lost_zeros
    if not ours and not matrix.transforms and numbers_in(matrix).negative:
        value, row, gene = scan(matrix, _first_negative, label="Searching")[0]
        return InputError(
            f"{step} cannot work on negative values, and {matrix.source.name} holds {value:g} at "
            f"{matrix.name_entry(row, gene)}. Correct it; or, if the values are scaled or are ratios, choose others "
            f"with {_other_matrix(step)}, declare them with {option('values', 'continuous')}, or skip this step."
        )
    if held.kind == "scaled":
        return InputError(f"{step} cannot work on scaled values. Run it before pp.scale and pp.regress_out.")
    remedy = remedy or f"If they are in another matrix, choose it with {_other_matrix(step)}."
    if held.kind == "mixed":
        remedy = "Join the samples' counts, and then normalise them together."
    elif held.kind == "logged twice":
        remedy = "Start again from the counts."
    elif held.known_by in ("values", "guess") and held.kind != "counts":
        remedy += f" If the values are misjudged, declare them with {option('values')}: counts, normalized or log."
    return InputError(f"{step} needs {needs}, but {matrix.source.name} holds {held}. {remedy}")


def require(element: Element, kinds: Collection[str], step: str, needs: str, remedy: str) -> Held:
    """Check every value and return what the element holds. Refuse other `kinds`, and negative values."""
    negative = not element.matrix.transforms and numbers_in(element.matrix).negative
    held = held_in(element)
    if held.kind not in kinds or negative:
        raise refusal(element, step, needs, remedy)
    return held


def require_counts(element: Element, step: str) -> None:
    require(element, ["counts"], step, "counts", "")


def checked_counts(element: Element, step: str, check_values: bool = True) -> Matrix:
    """Return the counts for a transform. Without `check_values`, fractions pass unless on record as something else."""
    if not check_values and held_in(element).known_by != "record":
        element = element._replace(matrix=replace(element.matrix, values="counts"))
    require_counts(element, step)
    # Fractional counts are known only by their note, so mark the Matrix that the transform will cover.
    return replace(element.matrix, values="counts") if held_in(element).known_by == "record" else element.matrix


def require_logged(element: Element, step: str) -> Held:
    return require(element, ["log"], step, "logged values", "Run pp.normalize_total and pp.log1p first.")
