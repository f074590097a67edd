"""Which format a file has, which data sets a folder holds, and what to call them."""

import os
import re
import zipfile
from functools import lru_cache
from pathlib import Path

from natsort import natsorted

from ..errors import InputError
from .locations import ROOT_FILES
from .tables import DECOMPRESSORS

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".loom")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz")
FOREIGN = {
    (".rds", ".rda", ".rdata", ".robj", ".qs", ".h5seurat"): "an R object. Write it as h5ad, with anndataR",
    (".xlsx", ".xls", ".ods"): "a spreadsheet. Save the sheet as CSV UTF-8",
    (".h5mu",): "MuData. Write its RNA modality as h5ad",
    (".parquet", ".feather", ".npz", ".npy", ".pkl"): "in a format that is not read. Write it as h5ad",
}

# Where a pipeline's output folder keeps its matrix, the one of called cells first.
PREFERRED = (
    *("outs", "per_sample_outs", "count", "Solo.out"),
    *("filtered_feature_bc_matrix.h5", "filtered_feature_bc_matrix"),
    *("sample_filtered_feature_bc_matrix.h5", "sample_filtered_feature_bc_matrix"),
    *("filtered_gene_bc_matrices_h5.h5", "filtered_gene_bc_matrices", "cell_feature_matrix.h5"),
    *("Gene", "GeneFull", "GeneFull_Ex50pAS", "GeneFull_ExonOverIntron", "filtered", "DGE_filtered"),
    *("counts_filtered", "counts_unfiltered"),
)
DEEPEST_FOLDER = 8

_SUFFIXES = "|".join(re.escape(each) for each in (*HDF5_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES, *DECOMPRESSORS))
_GENERIC = re.compile(
    r"(?:^|[-_.])(?:(?:sample_)?(?:filtered|raw)_(?:feature|gene)_bc_matri(?:x|ces)(?:_h5)?|(?:cell_feature_|count_)?matrix"
    r"|cells_x_genes|counts_(?:un)?filtered|solo\.out)$"
    r"|^(?:outs|count|filtered|raw|gene|genefull\w*|adata|dge_filtered|dge)$",
    re.IGNORECASE,
)
_STAGE = re.compile(r"[-_.](?:raw|(?:un)?filtered)$", re.IGNORECASE)
_NOT_DATA = re.compile(r"molecule_info|_posterior\.h5|^readme|^filelist", re.IGNORECASE)
_ROLES = re.compile(
    r"(?<![a-z])(?:(?P<cells>barcodes?|cell_?(?:names|ids|metadata)|cells)"
    r"|(?P<genes>features?|gene_?(?:names|ids)|(?:all_)?genes))(?![a-z])"
)
_VELOCITY = re.compile(r"(?:^|[-_.])(?:(?:un)?spliced|ambiguous|nascent|mature|nucleus|cell)\.mtx|^UniqueAndMult")


def suffix_of(path: Path) -> str:
    """The suffix under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def is_zarr(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == ".zarr" or any((path / marker).exists() for marker in ROOT_FILES)
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(marker in archive.NameToInfo for marker in ROOT_FILES)


def kind_of(path: Path) -> str:
    """ "zarr", "hdf5", "mtx", "table" or "archive"."""
    if is_zarr(path):
        return "zarr"
    suffix, compressed = suffix_of(path), path.suffix.lower() in DECOMPRESSORS
    for suffixes, remedy in FOREIGN.items():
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
    """The nearest name, going up, that is more than what a pipeline calls all its outputs."""
    if path.parent.parent.name.endswith("gene_bc_matrices"):
        path = path.parent.parent  # past the genome's folder
    return next((name for part in reversed(path.parts[1:]) if (name := _GENERIC.sub("", _stem(part)))), path.name)


def _without_twins(paths: list[Path]) -> list[Path]:
    """One of each sample: the filtered matrix rather than the raw one, and HDF5 rather than text."""
    twins: dict[str, list[Path]] = {}
    for path in paths:
        twins.setdefault(_STAGE.sub("", _GENERIC.sub("", _stem(path.name))), []).append(path)

    def worth(path: Path) -> tuple[bool, bool, bool]:
        words = _words(path.name)
        return not words & {"raw", "unfiltered"}, "filtered" in words, suffix_of(path) in HDF5_SUFFIXES

    return [max(alike, key=worth) for alike in twins.values()]


def _main_matrices(folder: Path, matrices: list[Path]) -> list[Path]:
    """Spliced and unspliced counts are views of the same cells, not samples."""
    main = [path for path in matrices if not _VELOCITY.search(path.name)]
    if len(matrices) > 1 and not main:
        raise InputError(f"{folder} holds {', '.join(path.name for path in matrices)}. Name the one to read.")
    return main or matrices


def datasets_in(path: Path, depth: int = 0) -> list[Path]:
    """A file or store itself, or those in a folder. Tables count only where there is nothing else."""
    if not path.is_dir() or is_zarr(path):
        return [path]
    entries = natsorted((each for each in path.iterdir() if not each.name.startswith((".", "__MACOSX"))), key=str)
    names = {each.name for each in entries}
    for name in PREFERRED:
        if name in names and (found := datasets_in(path / name, depth + 1)):
            return found
    folders = [each for each in entries if each.is_dir()]
    if path.name.endswith("gene_bc_matrices") and len(folders) > 1:
        raise InputError(f"{path} has a folder for each genome. Name one, or read the .h5 file that holds them all.")
    files = [each for each in entries if each.is_file()]
    matrices = _main_matrices(path, [each for each in files if suffix_of(each) == ".mtx"])
    files = [each for each in files if not _NOT_DATA.search(each.name)]
    found = matrices + [each for each in files if suffix_of(each) in HDF5_SUFFIXES + ARCHIVE_SUFFIXES]
    inside = {each: datasets_in(each, depth + 1) if depth < DEEPEST_FOLDER else [] for each in folders}
    found = [
        inner
        for each in _without_twins(found + [each for each in folders if inside[each]])
        for inner in inside.get(each, [each])
    ]
    matrices = [each for each in found if suffix_of(each) not in TABLE_SUFFIXES]
    return natsorted(matrices or found + [each for each in files if suffix_of(each) in TABLE_SUFFIXES], key=str)


@lru_cache(maxsize=2**14)
def _role(name: str) -> tuple[str, frozenset[str]] | None:
    """Whether a file lists "cells" or "genes", and the other words of its name."""
    matches = list(_ROLES.finditer(stem := _stem(name).lower()))
    if not matches or suffix_of(Path(name)) not in TABLE_SUFFIXES or name.startswith("."):
        return None
    last = matches[-1]
    return str(last.lastgroup), _words(f"{stem[: last.start()]} {stem[last.end() :]}")


def _words(stem: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", stem.lower()))


def companions(matrix: Path) -> tuple[Path, Path]:
    """The files that name the cells and the genes of a Matrix Market file: those whose names are most like its own."""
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
