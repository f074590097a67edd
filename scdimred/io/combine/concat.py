"""Concatenates many data sets into one, without copying their matrices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from ...engine.progress import log
from ...engine.threads import spans, thread_map
from ...errors import InputError, counted
from ...matrix.block import Block, Buffers, take
from ...matrix.matrix import Matrix
from ...matrix.source import Source, array_source
from ..dataset import Column, Dataset, Names, add_columns, as_text
from ..storage.deferred import DeferredSource
from .gene_alignment import align_genes

JOINS = ("inner", "outer")

SampleSheet = Mapping[str, Mapping[str, object]]  # by the name of each sample, in order: its values for obs


@dataclass(frozen=True)
class _JoinedPart:
    source: Source
    new_index: np.ndarray | None  # where each of its genes goes, or −1; None where they all stay in place


class JoinedSource(Source):
    """Several sources stacked by rows. A task may span many small files, and opens them one at a time."""

    def __init__(self, name: str, parts: Sequence[_JoinedPart], n_genes: int) -> None:
        self._starts = np.cumsum([0, *(part.source.shape[0] for part in parts)])
        self.name, self.shape, self.parts = name, (int(self._starts[-1]), n_genes), parts
        self.dtype = reduce(np.promote_types, (part.source.dtype for part in parts))
        self.sparse = any(part.source.sparse for part in parts)
        self.reader_bytes = max(part.source.reader_bytes for part in parts)
        self._ready = False

    def partition_bounds(self) -> np.ndarray:
        if not self._ready:  # open the deferred parts in parallel now, or the tasks would wait for each
            deferred = [part.source for part in self.parts if isinstance(part.source, DeferredSource)]
            thread_map(DeferredSource.converted, deferred, label="Opening", task_bytes=4 * Source.reader_bytes)
            self.reader_bytes, self._ready = max(part.source.reader_bytes for part in self.parts), True
            self.bound_to_process = any(part.source.bound_to_process for part in self.parts)
        return super().partition_bounds()

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        cuts, buffers = np.searchsorted(rows, self._starts), Buffers()
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            part, start = self.parts[number], int(self._starts[number])
            for first, block in part.source.blocks(rows[cuts[number] : cuts[number + 1]] - start, dtype):
                if part.new_index is not None:
                    block = take(block, np.arange(block.n_rows), part.new_index, buffers)
                yield start + first, block


@dataclass(frozen=True)
class JoinedNames:
    """The names of several samples, one after another."""

    parts: Sequence[Names]
    suffixes: Sequence[str] = ()  # one for each part, added to its names

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        pieces = [np.empty(0, object)]
        for number, part in enumerate(self.parts):
            if start < len(part) and stop > 0:
                names = part[max(start, 0) : min(stop, len(part))]
                pieces.append(names + self.suffixes[number] if self.suffixes else names)
            start, stop = start - len(part), stop - len(part)
        return np.concatenate(pieces)


def hashes_of(names: Names) -> np.ndarray:
    """Hash each name to 64 bits, so that any number of names can be compared in memory."""
    pieces = [pd.util.hash_array(names[rows], categorize=False) for rows in spans(len(names), 2**18)]
    return np.concatenate([np.empty(0, np.uint64), *pieces])


def _names(datasets: Sequence[Dataset], samples: SampleSheet, load: bool) -> JoinedNames:
    """Join the cell names. If any name repeats, every name gets its sample's name as a suffix."""
    names = JoinedNames([dataset.cells[:] if load else dataset.cells for dataset in datasets])
    (hashes := hashes_of(names)).sort()
    repeats = (hashes[1:] == hashes[:-1]).any()
    return replace(names, suffixes=[f"-{sample}" for sample in samples]) if repeats else names


def _concat_column(pieces: list[pd.Series | None], sizes: list[int]) -> Column:
    """Concatenate one column of obs, with missing values for the samples that lack it."""
    present = [piece for piece in pieces if piece is not None]
    if all(piece.dtype.kind in "biuf" for piece in present):
        absent = np.float32 if present[0].dtype.kind != "b" else "boolean"
        filled = [pd.Series(np.nan, range(n), absent) if x is None else x for x, n in zip(pieces, sizes, strict=True)]
        if (column := pd.concat(filled, ignore_index=True)).dtype != object:
            return column.array
    labels = [pd.Categorical([np.nan] * 0) if piece is None else pd.Categorical(piece) for piece in pieces]
    known = [each.categories for each in labels]
    if len({each.dtype for each in known if len(each)}) > 1:
        known = [each.astype(str) for each in known]
    categories = pd.Index(np.concatenate([each.to_numpy(object) for each in known])).unique().infer_objects()
    codes = [
        np.append(categories.get_indexer(names), -1).astype(np.int32)[each.codes]
        if len(each)
        else np.full(n, -1, np.int32)
        for each, names, n in zip(labels, known, sizes, strict=True)
    ]
    return pd.Categorical.from_codes(np.concatenate(codes), categories)


def _obs(datasets: Sequence[Dataset]) -> pd.DataFrame:
    sizes = [len(dataset.cells) for dataset in datasets]
    keys = dict.fromkeys(key for dataset in datasets for key in dataset.obs)
    columns = {key: _concat_column([dataset.obs.get(key) for dataset in datasets], sizes) for key in keys}
    return pd.DataFrame(columns, index=pd.RangeIndex(sum(sizes)), copy=False)


def _text_on_disk(datasets: Sequence[Dataset]) -> dict[str, Names]:
    """Join the text columns that any sample has left on disk. They are empty for the samples that lack them."""

    def part(dataset: Dataset, key: str) -> Names:
        if key in dataset.obs:
            return as_text(dataset.obs[key].astype(object).fillna("").to_numpy(str))
        return dataset.text.get(key, np.broadcast_to(np.array("", object), len(dataset.cells)))

    keys = dict.fromkeys(key for dataset in datasets for key in dataset.text)
    return {key: JoinedNames([part(dataset, key) for dataset in datasets]) for key in keys}


def _sample_columns(datasets: Sequence[Dataset], samples: SampleSheet) -> dict[str, Column]:
    """Return the column "sample" and the columns of the sample sheet, with a value for each cell."""
    numbers = np.repeat(np.arange(len(samples), dtype=np.int32), [len(dataset.cells) for dataset in datasets])
    sheet = pd.DataFrame(list(samples.values()))
    columns = {
        key: each.to_numpy() if each.dtype.kind in "biuf" else pd.Categorical(each) for key, each in sheet.items()
    }
    names = pd.Categorical.from_codes(numbers, list(samples))
    return {"sample": names} | {key: each[numbers] for key, each in columns.items()}


def _joined_matrix(name: str, matrices: Sequence[Matrix], places: Sequence[np.ndarray], n_genes: int) -> Matrix:
    parts, made = [], dict[tuple[int, int], np.ndarray | None]()
    for matrix, place in zip(matrices, places, strict=True):
        if matrix.transforms or not isinstance(matrix.rows, range) or len(matrix.rows) != matrix.source.shape[0]:
            raise InputError(
                f"{matrix.source.name} belongs to the result of a run, which cannot be joined with other files. Save "
                "the result with sd.write, and join that file."
            )
        key = id(place), 0 if matrix.genes is None else hash((matrix.source.shape[1], matrix.genes.tobytes()))
        if key not in made:  # samples of one reference share one index
            new_index = np.full(matrix.source.shape[1], -1, np.int32)
            new_index[matrix.gene_numbers()] = place
            made[key] = None if np.array_equal(new_index, np.arange(len(new_index))) else new_index
        parts.append(_JoinedPart(matrix.source, made[key]))
    declared = {matrix.values for matrix in matrices}
    return Matrix.of(JoinedSource(name, parts, n_genes), declared.pop() if len(declared) == 1 else None)


def join(datasets: Sequence[Dataset], samples: SampleSheet, how: str, load_names: bool) -> Dataset:
    """Join samples, with the layers and embeddings that all have. Graphs, raw and uns are dropped."""
    columns = _sample_columns(datasets, samples)
    if len(datasets) == 1:
        return replace(datasets[0], obs=add_columns(datasets[0].obs, columns))
    name = f"{next(iter(samples))} and {len(samples) - 1} more sample{'s' * (len(samples) > 2)}"
    var, places = align_genes([dataset.var for dataset in datasets], list(samples), how)
    x = _joined_matrix(f"X of {name}", [dataset.X for dataset in datasets], places, len(var))
    layers = {
        key: _joined_matrix(f"layer {key} of {name}", [dataset.layers[key] for dataset in datasets], places, len(var))
        for key in datasets[0].layers
        if all(key in dataset.layers for dataset in datasets)
    }
    obsm: dict[str, Any] = {}
    for key in datasets[0].aligned.get("obsm", {}):
        arrays: list[Any] = [dataset.aligned.get("obsm", {}).get(key) for dataset in datasets]
        if not all(isinstance(each, np.ndarray | Matrix) and each.shape[1:] == arrays[0].shape[1:] for each in arrays):
            continue
        if any(isinstance(each, Matrix) for each in arrays):
            parts = [
                _JoinedPart(each.source if isinstance(each, Matrix) else array_source(key, each), None)
                for each in arrays
            ]
            obsm[key] = Matrix.of(JoinedSource(f"{key} of {name}", parts, arrays[0].shape[1]), "continuous")
        else:
            obsm[key] = np.concatenate(arrays)
    log.info(
        f"Joined {counted(len(samples), 'sample')}: {counted(x.shape[0], 'cell')} and {counted(len(var), 'gene')}."
    )
    text, names = _text_on_disk(datasets), _names(datasets, samples, load_names)
    obs = add_columns(_obs(datasets).drop(columns=list(text), errors="ignore"), columns)
    return Dataset(name, x, names, obs, var, layers, aligned={"obsm": obsm}, text=text)
