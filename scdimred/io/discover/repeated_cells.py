"""Detects a folder that holds the same cells in two files.

Different 10x samples share barcodes, so equal barcodes prove nothing. A repeat needs equal barcodes with equal
values, or equal barcodes in a file whose name says that it was derived from others.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Dataset
from .samples import Sample
from .vendor_names import CELLBENDER_MARKS, DERIVED

N_PROBES = 32  # this many cells from the start of each sample are looked up in the others
SEARCHED_NAMES = 2**18  # in all samples together, from the start of each
FEWEST_SEARCHED = 256
FEWEST_PLAIN_NAMES = 16  # names such as c1 are shared by chance, so a few matches prove nothing

# A barcode (bases, Parse's wells or Xenium's letters), without any prefix or suffix that names the sample.
_BARCODE = re.compile(r"[ACGT]{8,}(?:[-_][ACGT]{6,})*|^\d\d+_\d\d+_\d\d+(?=__s\d|$)|^[a-p]{8}(?=-\d)")


def _rows_by_barcode(dataset: Dataset, n_names: int) -> dict[str, int]:
    """Map each barcode to its first row. A name that contains no barcode is used whole."""
    rows: dict[str, int] = {}
    for row, name in enumerate(dataset.cells[:n_names]):
        rows.setdefault(found[0] if (found := _BARCODE.search(name)) else name, row)
    return rows


def _values(dataset: Dataset, rows: dict[str, int]) -> dict[str, bytes]:
    """Return each cell's non-zero values in gene order. Genes are ignored, as two files may name them differently."""
    barcodes, found = sorted(rows, key=rows.__getitem__), list[bytes]()
    for _, block in dataset.X.take(np.array([rows[each] for each in barcodes])).blocks():
        values = block.to_csr(dataset.X.shape[1]).sorted_indices().astype(np.float32)
        found += [row[row != 0].tobytes() for row in np.split(values.data, values.indptr[1:-1])]
    return dict(zip(barcodes, found, strict=True))


def _signs_of_derivation(sample: Sample, top: str) -> frozenset[str]:
    """Return the signs that a sample was made from others: words in its path, or files of aggr and CellBender."""
    path = Path(sample.location)
    words = set(DERIVED.findall(str(path.relative_to(top)).lower()))
    if any((above / "aggregation.csv").exists() for above in path.parents[:3] if above.is_relative_to(top)):
        words.add("aggr")
    if any(path.with_name(path.stem.removesuffix("_filtered") + mark).exists() for mark in CELLBENDER_MARKS):
        words.add("cellbender")
    return frozenset(words)


def _samples_by_key(keys: Iterable[Iterable[Hashable]]) -> dict[Hashable, list[int]]:
    """Map each key to the numbers of the samples that have it."""
    found = defaultdict(list)
    for number, its_keys in enumerate(keys):
        for key in its_keys:
            found[key].append(number)
    return found


def _find_repeat(samples: Sequence[Sample], datasets: Sequence[Dataset]) -> tuple[int, int] | None:
    """Return two samples of which the second holds most of the first cells of the first, or None."""
    rows = [_rows_by_barcode(each, max(SEARCHED_NAMES // len(datasets), FEWEST_SEARCHED)) for each in datasets]
    probes = [list(each)[:N_PROBES] for each in rows]
    sought = {barcode for each in probes for barcode in each}
    rows = [{barcode: each[barcode] for barcode in sought & each.keys()} for each in rows]
    by_barcode = _samples_by_key(rows)

    # Filtered matrices of different samples share few barcodes, so usually no values need to be read.
    suspects = {
        one: barcodes
        for one, barcodes in enumerate(probes)
        if 2 * sum(len(by_barcode[each]) > 1 for each in barcodes) > len(barcodes)
    }
    involved = {number for barcode in set().union(*suspects.values()) for number in by_barcode[barcode]}
    top = os.path.commonpath([sample.location for sample in samples])
    derivations = {number: _signs_of_derivation(samples[number], top) for number in involved}
    derived = [number for number, words in derivations.items() if words]
    for one, barcodes in suspects.items():
        for other in involved if derivations[one] else derived:
            if derivations[one] != derivations[other] and 2 * len(rows[other].keys() & barcodes) > len(barcodes):
                return one, other
    values = [_values(each, rows[at]) if at in involved else {} for at, each in enumerate(datasets)]
    by_values = _samples_by_key(each.items() for each in values)
    for one, barcodes in suspects.items():
        filled = [barcode for barcode in barcodes if values[one][barcode]]
        equal = Counter(other for key in filled for other in by_values[key, values[one][key]] if other != one)
        for other, count in equal.most_common(1):
            if 2 * count > len(filled) and (count >= FEWEST_PLAIN_NAMES or _BARCODE.search(filled[0])):
                return one, other
    return None


def refuse_repeated_cells(samples: Sequence[Sample], datasets: Sequence[Dataset]) -> None:
    """Raise an error if two samples found in one folder or archive hold the same cells."""
    folders = defaultdict(list)
    for sample, dataset in zip(samples, datasets, strict=True):
        if sample.found_in is not None and dataset.X is not None:
            folders[sample.found_in].append((sample, dataset))
    for found in folders.values():
        together, their_datasets = zip(*found, strict=True)
        if len(found) > 1 and (pair := _find_repeat(together, their_datasets)):
            one, other = (together[number].location for number in pair)
            raise InputError(
                f"{one} and {other} hold the same cells, which would be counted twice. Name the one to read, or name "
                "each sample's file."
            )
