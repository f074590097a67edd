"""Finds the format of a file, the data sets in a folder, and a name for each."""

import os
import re
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Literal

from natsort import natsorted

from ...errors import InputError
from ..delimited import DECOMPRESSORS
from ..storage.locations import ROOT_FILES
from .vendor_names import (
    ALTERNATIVE,
    CELLBENDER_MARKS,
    GENERIC,
    MATRIX_TABLE,
    NOT_DATA,
    PART_OF_COUNTS,
    PREFERRED,
    SIDE_FILES,
    STAGE,
)

FileKind = Literal["zarr", "hdf5", "mtx", "table", "archive"]

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".loom")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz")
READABLE_SUFFIXES = (".mtx", *HDF5_SUFFIXES, *ARCHIVE_SUFFIXES, *TABLE_SUFFIXES)
UNSUPPORTED = {
    (".rds", ".rda", ".rdata", ".robj", ".qs", ".h5seurat"): "an R object. Write it as h5ad, with anndataR",
    (".xlsx", ".xls", ".ods"): "a spreadsheet. Save the sheet as CSV UTF-8",
    (".h5mu",): "MuData. Write its RNA modality as h5ad",
    (".parquet", ".feather", ".npz", ".npy", ".pkl"): "in a format that is not read. Write it as h5ad",
}

DEEPEST_FOLDER = 8
RESULT, METRICS = "result.zarr", "metrics.json"  # in the output folder of a run
RUNS, SCORES_TABLE = "runs", "scores.csv"  # in that of a sweep; `runs` holds a folder for each run

_SUFFIXES = "|".join(re.escape(each) for each in (*HDF5_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES, *DECOMPRESSORS))
_ROLES = re.compile(
    r"(?<![a-z])(?:(?P<cells>barcodes?|cell_?(?:names|ids|metadata)|cells|(?<=quants_mat_)rows)"
    r"|(?P<genes>features?|gene_?(?:names|ids)|(?:all_)?genes|(?<=quants_mat_)cols))(?![a-z])"
)


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final .gz, .bz2 or .xz."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == ".zarr" or any((path / marker).exists() for marker in ROOT_FILES)
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(marker in archive.NameToInfo for marker in ROOT_FILES)


def kind_of(path: Path) -> FileKind:
    """Return the kind of a file, from its suffix or else its first bytes."""
    if is_zarr(path):
        return "zarr"
    suffix, compressed = suffix_of(path), path.suffix.lower() in DECOMPRESSORS
    for suffixes, remedy in UNSUPPORTED.items():
        if suffix in suffixes:
            raise InputError(f"{path} is {remedy}.")
    if suffix in ARCHIVE_SUFFIXES or (compressed and suffix in HDF5_SUFFIXES):
        return "archive"
    if suffix in HDF5_SUFFIXES or suffix == ".mtx":
        return "mtx" if suffix == ".mtx" else "hdf5"
    with path.open("rb") as file:
        return "hdf5" if file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE else "table"


def _stem(name: str) -> str:
    return re.sub(rf"(?:{_SUFFIXES}|\.mtx|\.zarr)+$", "", name, flags=re.IGNORECASE)


def sample_name(path: Path) -> str:
    """Name a sample after its file, or after the nearest folder whose name is not a pipeline's generic one."""
    if path.parent.parent.name.endswith("gene_bc_matrices"):
        path = path.parent.parent  # past the genome's folder
    return next((name for part in reversed(path.parts[1:]) if (name := GENERIC.sub("", _stem(part)))), path.name)


def _sample_part(name: str) -> str:
    """Remove from a name the words for the format, for raw or filtered, and BD's prefix Combined_."""
    if MATRIX_TABLE.search(name):
        name = name.removeprefix("Combined_")
    return STAGE.sub("", GENERIC.sub("", _stem(name))).strip("-_.")


def _one_per_sample(paths: list[Path]) -> list[Path]:
    """Keep one file of each sample: filtered over raw, molecules over reads, and HDF5 over text."""
    by_sample: dict[str, list[Path]] = {}
    for path in paths:
        by_sample.setdefault(_sample_part(path.name), []).append(path)

    def preference(path: Path) -> tuple[bool, ...]:
        words = _words(path.name)
        called = not words & {"raw", "unfiltered"}, "filtered" in words
        # BD's RSEC counts exist for every assay, and DBEC only for targeted ones.
        return *called, "readspercell" not in words, "dbec" not in words, suffix_of(path) in HDF5_SUFFIXES

    return [max(alike, key=preference) for alike in by_sample.values()]


def _without_side_files(entries: list[Path]) -> list[Path]:
    """Leave out a run's other outputs, which repeat its cells or hold no matrix."""

    def run_of(pattern: re.Pattern[str], path: Path) -> str | None:
        found = pattern.search(path.name)
        return path.name[: found.start()].removeprefix("Combined_").rstrip("-_.") if found else None

    for main, side in SIDE_FILES:
        if runs := {run_of(main, each) for each in entries} - {None}:
            entries = [each for each in entries if run_of(side, each) not in runs]
    # Beside CellBender's output, the raw matrix is its input.
    if any(each.name.endswith((*CELLBENDER_MARKS, "ckpt.tar.gz")) for each in entries):
        entries = [each for each in entries if not each.name.startswith("raw_feature_bc_matrix")]
    return [each for each in entries if each.is_dir() or not NOT_DATA.search(each.name)]


def _is_plain_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES and not MATRIX_TABLE.search(path.name)


def result_in(path: Path) -> Path:
    """Return the result of a run's output folder, and any other path as it is."""
    return path / RESULT if os.path.isfile(path / METRICS) and os.path.isdir(path / RESULT) else path  # noqa: PTH112, PTH113


def _is_sweep(path: Path) -> bool:
    return os.path.isfile(path / SCORES_TABLE) and any(path.glob(f"{RUNS}/*/{METRICS}"))  # noqa: PTH113


def _search(path: Path, depth: int) -> list[Path]:
    """Return the data sets at or below a path."""
    path = result_in(path)  # beside it are earlier results and exports, which are not samples
    if not path.is_dir() or is_zarr(path):
        return [path]
    if _is_sweep(path):
        if depth:
            return []
        raise InputError(
            f"{path} is the output of a sweep, which has many runs. Name one of them, as {path / RUNS / 'NAME'}. "
            f"A run keeps its {RESULT} if the config has keep_results: true."
        )
    entries = natsorted((each for each in path.iterdir() if not each.name.startswith((".", "__MACOSX"))), key=str)
    names = {each.name for each in entries}
    for name in PREFERRED:
        if name in names and (found := _search(path / name, depth + 1)):
            return found
    entries = _without_side_files(entries)
    folders = [each for each in entries if each.is_dir()]
    if path.name.endswith("gene_bc_matrices") and len(folders) > 1:
        raise InputError(f"{path} has a folder for each genome. Name one, or read the .h5 file that holds them all.")
    files = [each for each in entries if each.is_file() and suffix_of(each) in READABLE_SUFFIXES]
    # Spliced and unspliced counts are parts of the same cells, not samples.
    parts = [each for each in files if suffix_of(each) == ".mtx" and PART_OF_COUNTS.search(each.name)]
    whole = [each for each in files if each not in parts and not _is_plain_table(each)]
    if len(parts) > 1 and not any(suffix_of(each) == ".mtx" or _stem(each.name) == "adata" for each in whole):
        raise InputError(f"{path} holds {', '.join(each.name for each in parts)}. Name the one to read.")
    if len(parts) == 1 and not any(suffix_of(each) == ".mtx" for each in whole):
        whole += parts
    whole.sort(key=lambda each: suffix_of(each) != ".mtx")  # on a tie, the first file is kept
    inside = {each: _search(each, depth + 1) if depth < DEEPEST_FOLDER else [] for each in folders}
    holding = [each for each in folders if not all(map(_is_plain_table, inside[each]))]
    chosen = _one_per_sample(whole + holding) or [
        *_one_per_sample([each for each in folders if inside[each]]),
        *_one_per_sample([each for each in files if _is_plain_table(each)]),
    ]
    return natsorted((inner for each in chosen for inner in inside.get(each, [each])), key=str)


def datasets_in(path: Path, shown_as: Path | str) -> list[Path]:
    """Return the file or store itself, or the data sets in a folder. Errors call the path `shown_as`.

    Each sample is returned once. Tables count only where there is nothing else.
    """
    if not (found := _search(path, 0)):
        raise InputError(f"{shown_as} holds no matrix: no h5ad, zarr, 10x, Matrix Market, loom or table file.")
    variants: dict[tuple[str, ...], list[str]] = {}
    for each in found if len(found) > 1 else ():
        name = each.relative_to(path).as_posix()
        sample = " ".join(ALTERNATIVE.sub("", _sample_part(part)) for part in name.split("/"))
        variants.setdefault(tuple(re.findall(r"[^\W_]+", sample)), []).append(name)
    for names in variants.values():
        if len({tuple(ALTERNATIVE.findall(name)) for name in names}) > 1:
            raise InputError(
                f"{path} holds one sample in {len(names)} forms, which differ in bin size, segmentation or settings: "
                f"{', '.join(names)}. Name the one to read. If they are different samples, name each of them."
            )
    return found


@lru_cache(maxsize=2**14)
def _role(name: str) -> tuple[str, frozenset[str]] | None:
    """Return whether a file lists "cells" or "genes", and the other words of its name. None if it lists neither."""
    matches = list(_ROLES.finditer(stem := _stem(name).lower()))
    if not matches or suffix_of(Path(name)) not in TABLE_SUFFIXES or name.startswith("."):
        return None
    last = matches[-1]
    return str(last.lastgroup), _words(f"{stem[: last.start()]} {stem[last.end() :]}")


def _words(stem: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", stem.lower()))


def name_lists_of(matrix: Path) -> tuple[Path, Path]:
    """Find the lists of cells and of genes for a Matrix Market file: those named most like it."""
    names, words, found = sorted(os.listdir(matrix.parent)), _words(_stem(matrix.name)), []  # noqa: PTH208
    for wanted, example in (("cells", "barcodes.tsv"), ("genes", "features.tsv")):
        lists = {name: role[1] for name in names if (role := _role(name)) and role[0] == wanted}
        fitting = [name for name in lists if lists[name] <= words]
        if not fitting and len(lists) == 1 and (wanted == "genes" or sum(".mtx" in name for name in names) == 1):
            fitting = list(lists)  # one list of genes often serves a whole series
        if not fitting:
            raise InputError(
                f"{matrix} has no list of {wanted} beside it. Put its {example} there, with the same prefix."
            )
        best = max(fitting, key=lambda name: (len(lists[name]), "barcodes" in name or "features" in name))
        found.append(matrix.parent / best)
    return found[0], found[1]
