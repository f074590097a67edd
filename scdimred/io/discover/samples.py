"""Resolves what the user named (a file, folder, glob, list or sample sheet) to samples."""

import glob
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PureWindowsPath

from anndata import AnnData
from natsort import natsorted

from ...errors import InputError, suggest
from ..column_types import typed_columns
from ..delimited import find_column, read_head, read_table
from ..storage.hdf5_links import Hdf5File
from ..storage.locations import is_url
from .archives import unpacked
from .folders import READABLE_SUFFIXES, FileKind, datasets_in, kind_of, name_lists_of, sample_name, suffix_of

PATH_COLUMNS = ("path", "file", "file path", "file name", "matrix", "input", "folder", "directory", "dir", "location")
NAME_COLUMNS = ("sample", "sample id", "sample name", "name", "library", "library id", "id")
DEEPEST_ARCHIVE = 3
MOST_FILES_MEASURED = 50_000

Place = str | os.PathLike[str]  # a path, a glob or a URL
Inputs = Place | Sequence[Place] | Mapping[str, Place]


@dataclass(frozen=True)
class Sample:
    """One data set on disk or at a URL."""

    name: str
    location: Path | str  # a string is a URL
    kind: FileKind
    columns: dict[str, object] = field(default_factory=dict)  # from a sample sheet
    in_scratch: bool = False
    found_in: Path | None = None  # the folder or archive that was searched for it, unless the user named it


@dataclass(frozen=True)
class Samples:
    """The samples of one call of `sd.read`."""

    source: str | list[str] | dict[str, str]  # the input, with absolute paths
    samples: list[Sample]
    named: bool  # whether obs gets a column "sample"

    def inputs(self) -> list[str]:
        """Return every file that is read, which no output may replace."""
        found = [self.source] if isinstance(self.source, str) and not Path(self.source).is_dir() else []
        for sample in self.samples:
            found += map(str, files_of(sample))
        return list(dict.fromkeys(found))

    def unpacked(self) -> "Samples":
        """Return the samples with each archive replaced by its contents."""
        samples = self.samples
        for _ in range(DEEPEST_ARCHIVE):
            samples = [inner for sample in samples for inner in _contents(sample)]
        return replace(self, samples=_with_unique_names(samples), named=self.named or len(samples) > 1)


def files_of(sample: Sample) -> list[Path | str]:
    """Return a sample's own file, followed by its lists of names or the files that it links to."""
    path = Path(sample.location)
    if sample.kind == "hdf5":
        return [sample.location, *(file.path for file in Hdf5File(path).linked)]
    return [sample.location, *name_lists_of(path)] if sample.kind == "mtx" else [sample.location]


def size_of(sample: Sample) -> tuple[int, bool] | None:
    """Return a sample's bytes on disk, and whether every file was counted. None for a URL."""
    if isinstance(sample.location, str):
        return None
    files = islice(sample.location.rglob("*"), MOST_FILES_MEASURED) if sample.location.is_dir() else files_of(sample)
    sizes = [Path(each).stat().st_size if Path(each).is_file() else 0 for each in files]
    return sum(sizes), len(sizes) < MOST_FILES_MEASURED


def _contents(sample: Sample) -> list[Sample]:
    if sample.kind != "archive":
        return [sample]
    folder = unpacked(Path(sample.location))
    paths = datasets_in(folder, shown_as=sample.location)
    names = [sample_name(path) if len(paths) > 1 else sample.name for path in paths]
    return [
        Sample(name, path, kind_of(path), sample.columns, True, sample.found_in or folder)
        for name, path in zip(names, paths, strict=True)
    ]


def _absolute(path: object, base: Path | None = None) -> str:
    if not isinstance(path, str | os.PathLike):
        if isinstance(path, AnnData):
            raise InputError("Paths and AnnData objects cannot be joined directly. Open each path with sd.read first.")
        raise InputError(
            f"An input must be a path or an AnnData, not {type(path).__name__}. Give several in a list, and wrap an "
            "array or a DataFrame as anndata.AnnData(array)."
        )
    if is_url(str(path)):
        return str(path)
    return os.path.abspath((base or Path()) / Path(path).expanduser())  # noqa: PTH100  (a link keeps its name)


def _matches(pattern: str) -> list[str]:
    if is_url(pattern) or Path(pattern).exists():
        return [pattern]
    if matched := natsorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207
        return matched
    parent = Path(pattern).parent
    nearby = suggest(Path(pattern).name, (each.name for each in parent.iterdir())) if parent.is_dir() else ""
    raise InputError(
        f"{pattern} {'matches no file' if glob.has_magic(pattern) else 'does not exist'}. {nearby}".strip()
    )


def _samples_at(location: str) -> list[Sample]:
    if is_url(location):
        if suffix_of(path := Path(location.partition("?")[0])) in READABLE_SUFFIXES:
            raise InputError(f"Only a zarr store can be read from a URL. Download {location}, and name the file.")
        return [Sample(sample_name(path), location, "zarr")]
    paths = datasets_in(Path(location), shown_as=location)
    folder = Path(location) if len(paths) > 1 else None
    return [Sample(sample_name(path), path, kind_of(path), found_in=folder) for path in paths]


def _one_sample(name: str | None, pattern: str, columns: dict[str, object]) -> Sample:
    found = [sample for location in _matches(pattern) for sample in _samples_at(location)]
    if len(found) > 1:
        raise InputError(f"{pattern} holds {len(found)} data sets, but stands for one sample. Name one of them.")
    return replace(found[0], name=name or found[0].name, columns=columns)


def _read_sample_sheet(path: Path) -> list[Sample] | None:
    """Return the samples of a table that has a column of paths, or None for any other file."""
    if path.is_dir() or kind_of(path) != "table":
        return None
    head = read_head(path)
    key = find_column(head.header, PATH_COLUMNS)
    if key is None or not head.rows or len(head.header) > 1000:
        return None
    if all(re.fullmatch(r"[-+\d.,eE]*", "".join(row[head.header.index(key) :][:1])) for row in head.rows):
        return None
    table = read_table(path)
    name_key = find_column(table.columns, NAME_COLUMNS)
    for needed in filter(None, (key, name_key)):
        if len(lacking := table[table[needed] == ""]):
            row = head.delimiter.join(lacking.iloc[0])[:80]
            raise InputError(f"The sample sheet {path} has a row without a {needed}: {row!r}. Fill it in or delete it.")
    paths = table.pop(key)
    names = table.pop(name_key) if name_key else [None] * len(paths)
    if name_key and (repeated := [name for name, count in Counter(names).items() if count > 1]):
        raise InputError(f"The sample sheet {path} names {repeated[0]!r} twice. Give each row a name of its own.")
    columns = typed_columns({name: table[name] for name in table if name}, path, head.delimiter)
    places = [each if is_url(each) else PureWindowsPath(each).as_posix() for each in paths]
    return [
        _one_sample(name, _absolute(place, path.parent), {key: column[row] for key, column in columns.items()})
        for row, (name, place) in enumerate(zip(names, places, strict=True))
    ]


def _with_unique_names(samples: list[Sample]) -> list[Sample]:
    """Rename samples that share a name after their folders, and refuse a file that is listed twice."""
    places = [Path(sample.location).resolve() for sample in samples]
    if twice := [place for place, count in Counter(places).items() if count > 1]:
        raise InputError(f"{twice[0]} is named twice, which would count its cells twice.")
    samples, counts = list(samples), Counter(sample.name for sample in samples)
    for name in [name for name, count in counts.items() if count > 1]:
        alike = {at: Path(each.location) for at, each in enumerate(samples) if each.name == name}
        common = os.path.commonpath(list(alike.values()))
        folders = {at: path.relative_to(common).parts for at, path in alike.items()}
        short = len({parts[0] for parts in folders.values()}) == len(folders)
        for at, parts in folders.items():
            samples[at] = replace(samples[at], name=parts[0] if short else "_".join(parts))
    if repeated := [name for name, count in Counter(sample.name for sample in samples).items() if count > 1]:
        raise InputError(f"Two samples would be named {repeated[0]!r}. Name them in a sample sheet.")
    return samples


def locate(source: Inputs) -> Samples:
    """Find the samples in an input, without opening a matrix or unpacking an archive."""
    if isinstance(source, Mapping | list | tuple) and not source:
        raise InputError("The list of inputs is empty.")
    if isinstance(source, Mapping):
        places = {str(name): _absolute(path) for name, path in source.items()}
        return Samples(places, [_one_sample(name, place, {}) for name, place in places.items()], True)
    patterns = [_absolute(each) for each in (source if isinstance(source, list | tuple) else [source])]
    locations = [location for pattern in patterns for location in _matches(pattern)]
    if len(locations) == 1 and not is_url(locations[0]) and (sheet := _read_sample_sheet(Path(locations[0]))):
        return Samples(locations[0], sheet, True)
    samples = [sample for location in locations for sample in _samples_at(location)]
    # A glob also matches the lists of barcodes and features, which are not samples.
    lists = {each for sample in samples if sample.kind == "mtx" for each in files_of(sample)[1:]}
    samples = [sample for sample in samples if sample.location not in lists]
    if isinstance(source, list | tuple) or locations != patterns:
        return Samples(locations, samples, True)
    from_outs = Path(locations[0]).is_dir() and "outs" in Path(samples[0].location).parts[-3:]
    return Samples(locations[0], samples, len(samples) > 1 or from_outs)
