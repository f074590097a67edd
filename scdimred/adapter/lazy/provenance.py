"""Tracks which call of `sd.read` opened each source, so that results can refer to inputs and never replace them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...io.combine.concat import JoinedSource
from ...io.discover.samples import files_of, locate
from ...io.formats.anndata_layout import ALIGNED
from ...io.input_digests import content_digest, stamp
from ...io.storage.input_file import InputFile
from ...io.storage.locations import is_url
from ...matrix.matrix import Matrix
from ...matrix.source import DaskSource, Source
from .array import matrices_behind, matrix_in
from .cell_index import NamesDtype
from .names import names_on_disk
from .origin import Origin, origin_of


def places_of(source: Any) -> list[str]:
    """Return the files and stores that the matrices of `source` are read from, in order."""
    return [str(each) for sample in locate(source).samples for each in files_of(sample)]


class Reading:
    """One call of `sd.read`, with the state that its local files had at the time."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._files = {place: InputFile(Path(place)) for place in origin.inputs if not is_url(place)}

    @cached_property
    def record(self) -> dict[str, Any]:
        """The call and the fingerprints of its inputs, as JSON. They are None if an input has changed since."""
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
    element: str  # "X", "raw" or "layer NAME" in the AnnData that the call returned
    var: pd.DataFrame  # of that element, before any gene was dropped
    genes: np.ndarray  # the columns of the source that `var` describes


_known: WeakKeyDictionary[Source, Provenance] = WeakKeyDictionary()


def lazy_matrices(adata: AnnData) -> Iterator[tuple[str, Matrix]]:
    """Yield the name and Matrix of each of "X", "raw" and "layer NAME" that is one of our lazy arrays."""
    layers = {f"layer {name}": each for name, each in adata.layers.items() if name is not None}
    for element, array in {"X": adata.X, "raw": None if adata.raw is None else adata.raw.X, **layers}.items():
        if matrix := matrix_in(array):
            yield element, matrix


def _arrays(adata: AnnData) -> Iterator[Any]:
    """Yield every element of an AnnData that could be lazy."""
    yield adata.X
    for part in ("layers", *ALIGNED):
        yield from getattr(adata, part).values()
    if adata.raw is not None:
        yield from (adata.raw.X, *adata.raw.varm.values())
    pending = [adata.uns]
    while pending:
        for value in pending.pop().values():
            if isinstance(value, Mapping):
                pending.append(value)
            else:
                yield from _arrays(value) if isinstance(value, AnnData) else [value]


def _sources(array: Any) -> Iterator[Source]:
    """Yield the sources that computing an array would read, including those nested inside dask or joined sources."""
    for matrix in matrices_behind(array):
        pending = [matrix.source]
        while pending:
            yield (source := pending.pop())
            if isinstance(source, DaskSource):
                yield from _sources(source.array)
            elif isinstance(source, JoinedSource):
                pending += [part.source for part in source.parts]


def _readers(adata: AnnData) -> list[Source | NamesDtype]:
    """Return everything in an AnnData that still reads from files."""
    dtypes = [dtype for frame in (adata.obs, adata.var) for dtype in (frame.index.dtype, *frame.dtypes)]
    names = [dtype for dtype in dtypes if isinstance(dtype, NamesDtype)]
    return [*names, *(source for array in _arrays(adata) for source in _sources(array))]


def remember_sources(adata: AnnData) -> None:
    """Record which call of `sd.read`, and which files, the sources of a newly opened AnnData come from."""
    if origin := origin_of(adata):
        reading, inputs = Reading(origin), tuple(origin.inputs)
        for element, matrix in lazy_matrices(adata):
            var = (adata.raw if element == "raw" else adata).var.copy()
            _known.setdefault(matrix.source, Provenance(reading, element, var, matrix.gene_numbers()))
        readers = [found.source for array in _arrays(adata) if (found := matrix_in(array))]
        for reader in {*readers, *([adata.obs_names.dtype] if names_on_disk(adata.obs) else [])}:
            reader.inputs += inputs  # a result's matrices already have those of the run's input


def provenance_of(matrix: Matrix) -> Provenance | None:
    return _known.get(matrix.source)


def inputs_of(adata: AnnData) -> list[str]:
    """Return the paths and URLs that an AnnData was read from or still reads, even through another's arrays."""
    origin = origin_of(adata)
    return sorted({*(origin.inputs if origin else ()), *(each for reader in _readers(adata) for each in reader.inputs)})
