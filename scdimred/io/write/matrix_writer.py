"""Streams a Matrix to a sink. Each task reads the rows of one part of the output, and is its only writer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...engine import budget
from ...engine.reduce import Task, active_client, tree_reduce
from ...engine.threads import spans, thread_map
from ...errors import InputError
from ...matrix.block import Block, survey_indices
from ...matrix.matrix import Matrix, NotFiniteError
from ...matrix.offsets import chain_of
from ...matrix.scan import add, load_dense, load_sparse, scan, stays_sparse
from ...matrix.source import BLOCK_ENTRIES, CsrSource, Source
from ..storage.deferred import DeferredSource
from .atomic import require_room
from .elements import encoding, write_rows
from .sinks import OutputArray, Sink

MARK_ROWS = 4096
MOST_NARROW_ENTRIES = 2**31 - 1  # beyond this many, scipy needs 64 bits for both the offsets and the indices
REORDERED_ENTRIES = 2**22  # held at once where the rows are not in the order of the source
DENSE_VALUES = 2**22
TASK_BYTES = 16 * BLOCK_ENTRIES
SPARSE_BELOW = 1 / 3  # share of non-zeros


class _RowLengthError(Exception):
    """Rows are shorter than the source's offsets said, because repeated entries were summed."""


class _PrecisionError(Exception):
    """An integer is too large to be exact in the chosen type of float."""


class RowOffsets:
    """A compact `indptr`: the length of each row, and the offset of every `MARK_ROWS`th row."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        sums = [int(lengths[span].sum(dtype=np.int64)) for span in spans(len(lengths), MARK_ROWS)]
        self._marks = np.cumsum([0, *sums], dtype=np.int64)
        self.total = int(self._marks[-1])
        self.dtype = np.dtype(np.int32 if self.total <= MOST_NARROW_ENTRIES else np.int64)

    def __getitem__(self, rows: slice) -> np.ndarray:
        mark, skipped = divmod(rows.start, MARK_ROWS)
        steps = np.append(self._marks[mark], self.lengths[rows.start - skipped : rows.stop - 1].astype(np.int64))
        return steps.cumsum()[skipped:]

    def row_of(self, entry: int) -> int:
        first = (int(np.searchsorted(self._marks, entry, side="right")) - 1) * MARK_ROWS
        return first + int(np.searchsorted(self[first : first + MARK_ROWS], entry, side="right")) - 1


def _as_csr_source(source: Source) -> CsrSource | None:
    source = source.converted() if isinstance(source, DeferredSource) else source
    return source if isinstance(source, CsrSource) else None


def _stored_lengths(source: CsrSource, part: Matrix) -> tuple[None, np.ndarray]:
    rows = part.row_numbers()
    return None, np.diff(source.offsets(int(rows[0]), int(rows[-1]) + 1))[rows - rows[0]]


def _counted_lengths(part: Matrix) -> tuple[None, np.ndarray]:
    return None, np.concatenate([np.diff(block.indptr) for _, block in part.blocks()])


def _row_offsets(matrix: Matrix, count: bool) -> RowOffsets:
    """Return the output's offsets, from the source's own where they apply, or by a pass if not or if `count`."""
    lengths = np.zeros(matrix.shape[0], np.min_scalar_type(matrix.shape[1]))
    if len(lengths):
        source = None if count or matrix.genes is not None else _as_csr_source(matrix.source)
        lengths_of = _counted_lengths if source is None else partial(_stored_lengths, source)
        scan(matrix.before(), lengths_of, into=[lengths], label="Counting")
    return RowOffsets(lengths)


def _check_exact(matrix: Matrix, values: np.ndarray) -> None:
    stored = matrix.source.dtype
    if stored.kind not in "iu" or stored.itemsize <= 2 or values.dtype.kind != "f" or matrix.transforms:
        return
    if max(values.max(initial=0), -values.min(initial=0)) >= 2.0 ** (np.finfo(values.dtype).nmant + 1):
        raise _PrecisionError


def _blocks_in_order(band: Matrix, n_entries: int) -> Iterator[Block]:
    partitions = band.partitions()
    if all(isinstance(each, slice) for each in partitions):
        for positions in partitions:
            yield from (block for _, block in band.partition(positions).blocks())
        return
    for rows in spans(band.shape[0], max(REORDERED_ENTRIES * band.shape[0] // n_entries, 1)):
        loaded = load_sparse(band.take(rows))
        yield Block(loaded.indptr.astype(np.int64), loaded.indices.astype(np.uint32), loaded.data)


def _write_entries(
    band: Matrix, lengths: np.ndarray, at: int, part: slice, indices: OutputArray, *data: OutputArray
) -> tuple[None, None]:
    """Write the entries `part` of the output. They lie in the rows `band`, which start at entry `at`.

    Of two `data` arrays, the second gets the values from before the transforms.
    """
    read, operations = (band.before(), chain_of(band.transforms).sparse) if len(data) > 1 else (band, [])
    row = 0
    with ExitStack() as stack:
        append_indices = stack.enter_context(indices.open(part))
        append_data, *append_untransformed = (stack.enter_context(array.open(part)) for array in data)
        for block in _blocks_in_order(read, part.stop - at):
            rows = slice(row, row := row + block.n_rows)
            if not np.array_equal(np.diff(block.indptr), lengths[rows]):
                raise _RowLengthError
            if not survey_indices(block.indptr, block.indices)[1]:
                (ordered := block.to_csr(band.shape[1])).sort_indices()
                block = Block(block.indptr, ordered.indices.astype(np.uint32), ordered.data)
            wanted = slice(max(part.start - at, 0), max(part.stop - at, 0))
            _check_exact(read, block.data)
            append_indices(block.indices.view(np.int32)[wanted])
            for append in append_untransformed:
                append(block.data[wanted])
            for operation in operations:
                operation(block, rows)
            append_data(block.data[wanted])
            at += len(block.indices)
    return None, None


def _catch_retry_errors(task: Task) -> tuple[list[Exception], None]:
    try:
        task()
    except (_RowLengthError, _PrecisionError) as error:
        return [error], None
    return [], None


def _run_tasks(sink: Sink, key: str, n_tasks: int, task: Callable[[int], Task], task_bytes: float) -> None:
    budget.require(task_bytes, label := f"Writing {key}")
    if not (sink.shared and n_tasks and active_client()):
        thread_map(lambda number: task(number)(), range(n_tasks), label=label, task_bytes=task_bytes)
        return
    # Every task must have ended before a second attempt reuses its file.
    options: dict[str, Any] = {"label": label, "task_bytes": task_bytes}
    if errors := tree_reduce(
        n_tasks, lambda number: partial(_catch_retry_errors, task(number)), add, lambda *_: None, **options
    ):
        raise errors[0]


def _write_sparse(sink: Sink, keys: list[str], matrix: Matrix, dtype: np.dtype, offsets: RowOffsets) -> None:
    """Write a CSR matrix under the first key, and its values from before the transforms under any second."""
    key = keys[0]
    for each in keys:
        sink.group(each, encoding("csr_matrix", shape=list(map(int, matrix.shape))))
    indices = sink.array(f"{key}/indices", (offsets.total,), offsets.dtype, encoding("array"))
    data = [sink.array(f"{each}/data", (offsets.total,), dtype, encoding("array"), like=indices) for each in keys]
    parts = indices.parts()

    def task(number: int) -> Task:
        part = parts[number]
        rows = slice(offsets.row_of(part.start), offsets.row_of(part.stop - 1) + 1)
        at = int(offsets[rows.start : rows.start + 1][0])
        return partial(_write_entries, matrix.partition(rows), offsets.lengths[rows], at, part, indices, *data)

    reordered = not all(isinstance(each, slice) for each in matrix.partitions())
    _run_tasks(
        sink, key, len(parts), task, matrix.source.reader_bytes + TASK_BYTES + reordered * 32 * REORDERED_ENTRIES
    )
    write_rows(sink, f"{key}/indptr", (matrix.shape[0] + 1,), offsets.dtype, offsets.__getitem__)
    for other, array in product(keys[1:], ("indices", "indptr")):
        sink.repeat(f"{other}/{array}", f"{key}/{array}")


def _write_dense_rows(band: Matrix, part: slice, array: OutputArray) -> tuple[None, None]:
    with array.open(part) as append:
        for rows in spans(band.shape[0], max(DENSE_VALUES // band.shape[1], 1)):
            _check_exact(band, values := load_dense(band.take(rows)))
            append(values)
    return None, None


def _write_dense(sink: Sink, key: str, matrix: Matrix, dtype: np.dtype) -> None:
    if matrix.shape[0] * matrix.shape[1] > DENSE_VALUES:
        sample = load_dense(matrix.take(slice(max(BLOCK_ENTRIES // matrix.shape[1], 1)))).astype(dtype)
        remedy = "" if matrix.keeps_zeros else "Scaling made it dense: write before pp.scale, or keep fewer genes."
        require_room(sink.path.parent, sink.size_of(sample) / len(sample) * matrix.shape[0], f"Writing {key}", remedy)
    array = sink.array(key, matrix.shape, dtype, encoding("array"))
    parts = array.parts()

    def task(number: int) -> Task:
        return partial(_write_dense_rows, matrix.partition(parts[number]), parts[number], array)

    _run_tasks(sink, key, len(parts), task, matrix.source.reader_bytes + TASK_BYTES + 3 * DENSE_VALUES * dtype.itemsize)


def _output_types(matrix: Matrix, keep_type: bool) -> list[DTypeLike]:
    """Return the dtypes to try, in order. Counts become floats, as other tools overflow when they square integers."""
    stored = matrix.source.dtype.newbyteorder("=")
    if matrix.transforms or stored.kind == "f":
        return [matrix.dtype]
    return [stored] if keep_type or stored.kind == "b" else [np.float32, np.float64, stored]


def write_matrix(
    sink: Sink,
    key: str,
    matrix: Matrix,
    *,
    finite: bool = False,
    keep_type: bool = False,
    sparsify: bool = False,
    untransformed_key: str | None = None,
) -> None:
    """Write a matrix without loss: as CSR if it is sparse, or if `sparsify` finds mostly zeros.

    `finite` refuses NaN and infinity. `keep_type` keeps integers as integers. The values from before the transforms go
    under `untransformed_key`, if given: in the same pass, where both matrices are sparse.
    """
    keys = [key] if untransformed_key is None else [key, untransformed_key]
    types, offsets = _output_types(matrix.before() if untransformed_key else matrix, keep_type), None
    matrix = replace(matrix, finite=finite or bool(matrix.transforms))
    if stays_sparse(matrix) or (sparsify and matrix.keeps_zeros):
        offsets = _row_offsets(matrix, count=False)
        if not matrix.source.sparse and offsets.total >= SPARSE_BELOW * matrix.shape[0] * matrix.shape[1]:
            offsets = None
    recounted = False
    while True:
        dtype = np.dtype(types[0])
        typed = matrix if dtype.kind == "b" else matrix.astype(dtype)
        try:
            if offsets is not None:
                return _write_sparse(sink, keys, typed, dtype, offsets)
            if untransformed_key:
                _write_dense(sink, untransformed_key, typed.before(), dtype)
            return _write_dense(sink, key, typed, dtype)
        except _PrecisionError:
            del types[0]
        except (_RowLengthError, InputError) as error:
            if isinstance(error, InputError):
                if isinstance(error.__context__ or error, NotFiniteError):
                    _row_offsets(matrix, count=True)  # raises the same error, with the names of the cell and gene
                raise
            if recounted:
                raise InputError(
                    f"{matrix.source.name} gives other values each time it is read. If it is a random dask array, give "
                    "it a seed or compute it first."
                ) from error
            offsets, recounted = _row_offsets(matrix, count=True), True
