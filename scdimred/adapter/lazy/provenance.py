"""Tracks which call of `sd.read` opened each source, so that results can refer to inputs and never replace them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from anndata import AnnData

from ...io.combine.concat import JoinedSource
from ...io.dataset import Names
from ...io.formats.anndata_layout import ALIGNED
from ...matrix.checksum import RunningChecksum
from ...matrix.matrix import Matrix
from ...matrix.source import DaskSource, Source, working_dtype
from .array import matrices_behind, matrix_in
from .cell_index import NamesDtype
from .input_record import Reading
from .names import names_on_disk
from .origin import origin_of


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


def remember_sources(adata: AnnData, cells: Names) -> None:
    """Record which call of `sd.read`, and which files, the sources of a newly opened AnnData come from."""
    if origin := origin_of(adata):
        reading, inputs = Reading(origin, adata, cells), tuple(origin.inputs)
        for element, matrix in lazy_matrices(adata):
            var = (adata.raw if element == "raw" else adata).var.copy()
            _known.setdefault(matrix.source, Provenance(reading, element, var, matrix.gene_numbers()))
        readers = [found.source for array in _arrays(adata) if (found := matrix_in(array))]
        for reader in {*readers, *([adata.obs_names.dtype] if names_on_disk(adata.obs) else [])}:
            reader.inputs += inputs  # a result's matrices already have those of the run's input


def provenance_of(matrix: Matrix) -> Provenance | None:
    return _known.get(matrix.source)


def fingerprint_while_reading(adata: AnnData) -> None:
    """Let the coming passes over X gather its checksum, so that writing a result need not read X again."""
    if matrix := matrix_in(adata.X):
        matrix.source.checksum = RunningChecksum(matrix.source.shape[0], working_dtype(matrix.source.dtype))


def inputs_of(adata: AnnData) -> list[str]:
    """Return the paths and URLs that an AnnData was read from or still reads, even through another's arrays."""
    origin = origin_of(adata)
    return sorted({*(origin.inputs if origin else ()), *(each for reader in _readers(adata) for each in reader.inputs)})
