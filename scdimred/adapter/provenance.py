"""Which call of `sd.read` opened each source, so that a result can name a matrix in place of copying it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from anndata import AnnData

from ..engine.progress import log
from ..io.files import InputFile
from ..io.fingerprints import content_digest, stamp
from ..io.locating import files_of, locate
from ..io.locations import is_url
from ..matrix.matrix import Matrix
from ..matrix.source import Source
from .lazy import matrix_in
from .origin import Origin, origin_of


def places_of(source: Any) -> list[str]:
    """The files and stores that decide the matrices, in order."""
    return [str(each) for sample in locate(source).samples for each in files_of(sample)]


class Reading:
    """One call of `sd.read`."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._files = {place: InputFile(Path(place)) for place in origin.inputs if not is_url(place)}

    @cached_property
    def record(self) -> dict[str, Any]:
        """As JSON. It has no fingerprints, and so never matches, if the input has changed since the call."""
        record = {"source": self.origin.source, "arguments": self.origin.arguments, "stamps": None, "digests": None}
        try:
            places = places_of(self.origin.source)
            found = {"stamps": list(map(stamp, places)), "digests": list(map(content_digest, places))}
            for place in self._files.keys() & set(places):
                self._files[place].check_unchanged()
        except (ValueError, OSError) as error:
            log.warning(f"The result is saved, but can never be joined to its input again: {error}")
            return record
        return record | found


@dataclass(frozen=True)
class Provenance:
    reading: Reading
    element: str  # of the AnnData that it gave


_known: WeakKeyDictionary[Source, Provenance] = WeakKeyDictionary()


def lazy_matrices(adata: AnnData) -> Iterator[tuple[str, Matrix]]:
    """Those of "X", "raw" and "layer NAME" that are ours."""
    layers = {f"layer {name}": each for name, each in adata.layers.items() if name is not None}
    for element, array in {"X": adata.X, "raw": None if adata.raw is None else adata.raw.X, **layers}.items():
        if matrix := matrix_in(array):
            yield element, matrix


def remember_sources(adata: AnnData) -> None:
    """For `sd.read` to call on what it has just opened."""
    if origin := origin_of(adata):
        reading = Reading(origin)
        for element, matrix in lazy_matrices(adata):
            _known.setdefault(matrix.source, Provenance(reading, element))


def provenance_of(matrix: Matrix) -> Provenance | None:
    return _known.get(matrix.source)


def inputs_behind(adata: AnnData) -> list[str]:
    """The local inputs of its lazy matrices, even where they were taken from another AnnData."""
    found = filter(None, (provenance_of(matrix) for _, matrix in lazy_matrices(adata)))
    return sorted({place for each in found for place in each.reading.origin.inputs if not is_url(place)})
