"""What a result records of its input, so that it can know the same matrices again."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from anndata import AnnData

from ...engine.progress import log
from ...io.combine.concat import JoinedNames
from ...io.dataset import Names
from ...io.discover.samples import Sample, files_of, locate
from ...io.input_digests import content_digest, identity, stamp
from ...io.matrix_digests import StoredMatrix, bytes_digest, names_digest, stored_matrix, values_digest
from ...io.storage.input_file import InputFile
from ...io.storage.locations import is_url
from ...matrix.source import Source
from .entry_digests import index_digest
from .names import names_on_disk
from .origin import Origin


class Fingerprint(TypedDict):
    """Digests of one matrix. It is the same matrix if its names agree, and either its values or its bytes."""

    cells: str
    genes: str
    values: NotRequired[str]
    bytes: NotRequired[str]


class InputRecord(TypedDict):
    """The call that read an input, and its fingerprints. There are none if the input changed while it was in use."""

    source: str | list[str] | dict[str, str]
    arguments: dict[str, Any]
    stamps: list[str] | None  # of each file or store, as are the next two
    identities: NotRequired[list[str]]
    digests: list[str] | None  # of whole files; only older results have them, in place of `matrices`
    matrices: NotRequired[dict[str, Fingerprint]]  # by element


def _places_of(samples: list[Sample]) -> list[str]:
    return [str(each) for sample in samples for each in files_of(sample)]


def has_same_files(source: Any, record: InputRecord) -> bool:
    """Return whether the files of `source` are known to be the recorded ones, with nothing in them changed."""
    places = _places_of(locate(source).samples)
    tests = (stamp, record["stamps"]), (identity, record.get("identities")), (content_digest, record["digests"])
    return any(recorded and list(map(digest, places)) == recorded for digest, recorded in tests)


class Reading:
    """One call of `sd.read`, with the names that it read and the state that its local files had at the time."""

    def __init__(self, origin: Origin, adata: AnnData, cells: Names) -> None:
        self.origin = origin
        self._files = {place: InputFile(Path(place)) for place in origin.inputs if not is_url(place)}
        self._genes, self._raw_genes = adata.var_names, adata.raw and adata.raw.var_names
        self._fingerprints: dict[str, Fingerprint] = {}
        self._cells: Names | str  # names that are on disk, or else their digest, so that they can be freed
        if isinstance(cells, JoinedNames):  # the suffixes would change with the names of the files
            cells = replace(cells, suffixes=())
        if names_on_disk(adata.obs):
            self._cells = cells
        else:
            self._cells = names_digest(cells) if isinstance(cells, JoinedNames) else index_digest(adata.obs_names)

    @cached_property
    def _samples(self) -> list[Sample]:
        return locate(self.origin.source).samples

    def _names(self, element: str) -> Fingerprint:
        if not isinstance(self._cells, str):
            self._cells = names_digest(self._cells)
        return {"cells": self._cells, "genes": index_digest(self._raw_genes if element == "raw" else self._genes)}

    def _stored(self, element: str) -> list[StoredMatrix]:
        layer = self.origin.arguments.get("layer") if element == "X" else element.removeprefix("layer ")
        return [
            stored_matrix(each, layer.get(each.name) if isinstance(layer, dict) else layer) for each in self._samples
        ]

    def _fingerprint(self, element: str, source: Source, is_main: bool) -> Fingerprint:
        """Take the digests that are cheap. That of the values is preferred, as it survives any rewriting."""
        found, stored = self._names(element), self._stored(element)
        is_gathered = source.checksum is not None and not source.checksum.unread.any()
        has_checksums = all(each.ours or is_url(each.sample.location) for each in stored)  # or ETags
        is_worth_reading = not has_checksums and all(each.plain or (is_main and each.keys) for each in stored)
        if is_gathered or is_worth_reading:
            found["values"] = values_digest(source)
        if has_checksums or "values" not in found:
            found["bytes"] = bytes_digest(source, stored)
        return found

    def record(self, sources: Mapping[str, Source]) -> InputRecord:
        """Return the record of these elements of the input. The first is the main one, which the analysis read."""
        origin = self.origin
        record = InputRecord(source=origin.source, arguments=origin.arguments, stamps=None, digests=None)
        try:
            places = _places_of(self._samples)
            stamps, identities = list(map(stamp, places)), list(map(identity, places))
            for number, (element, source) in enumerate(sources.items()):
                if element not in self._fingerprints:
                    self._fingerprints[element] = self._fingerprint(element, source, is_main=not number)
            for place in self._files.keys() & set(places):
                self._files[place].check_unchanged()
        except (ValueError, OSError) as error:
            log.warning(f"The result is saved, but can never be joined to its input again: {error}")
            return record
        matrices = {element: self._fingerprints[element] for element in sources}
        return record | {"stamps": stamps, "identities": identities, "matrices": matrices}

    def matches(self, element: str, source: Source, recorded: Fingerprint) -> bool:
        """Return whether an element that this call read has the recorded names and values."""
        if not self._names(element).items() <= recorded.items():
            return False
        if "bytes" in recorded and bytes_digest(source, self._stored(element)) == recorded["bytes"]:
            return True
        return "values" in recorded and values_digest(source) == recorded["values"]
