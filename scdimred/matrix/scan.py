"""One pass over a Matrix: the only way that statistics read it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.reduce import Task, tree_reduce
from ..engine.scratch import ScratchArray
from ..errors import InputError
from .gene_copy import GeneCopy
from .matrix import Matrix, NotFiniteError
from .riders import Feed, join_pass
from .transforms import Index


def add(left: Any, right: Any) -> Any:
    """Merge two partial results by adding their arrays in place, also inside tuples and dicts. None is skipped."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple(map(add, left, right))
    if isinstance(left, dict):
        # A new key's arrays are copied, since they may be views that would keep all of `right` alive.
        return left | {key: add(left[key], each) if key in left else deepcopy(each) for key, each in right.items()}
    left += right
    return left


def scan(
    matrix: Matrix,
    function: Callable[..., Any],
    *,
    per_cell: Sequence[np.ndarray | None] = (),
    into: Sequence[np.ndarray | ScratchArray] = (),
    merge: Callable[[Any, Any], Any] = add,
    label: str,
    partial_bytes: float = 0,
    work_bytes: float = 0,
    fits: Callable[[Any], bool] | None = None,
) -> Any:
    """Call `function(partition, *slices of per_cell)` on every partition, and merge what it returns.

    With `into`, it returns `(partial, *arrays)`, and each array is written to its partition's rows of that
    output. `function` and `merge` may travel to a cluster: use module-level functions and `functools.partial`.
    `partial_bytes` is the size of one partial, and `work_bytes` whatever else a call holds. Where the result goes
    to a kernel, which checks no bounds, `fits(partial)` must check the shapes of a partial that a checkpoint gives.
    In a run, the pass may also do work for later steps: see `riders.py`.
    """
    partitions = matrix.partitions() or [slice(0, 0)]
    task_bytes = matrix.source.reader_bytes + partial_bytes + work_bytes
    budget.require(task_bytes + partial_bytes * (len(partitions) - 1).bit_length(), label or "Reading the matrix")
    copy, riders = join_pass(matrix, n_partials=1 + len(partitions).bit_length())
    task_bytes += sum(each.partial_bytes + each.work_bytes for each in riders)
    partial_bytes += sum(each.partial_bytes for each in riders)

    def task(number: int) -> Task:
        positions = partitions[number]
        columns = (None if column is None else column[positions] for column in per_cell)
        extras = [(r.start, r.matrix.partition(positions), *(each[positions] for each in r.per_cell)) for r in riders]
        return partial(_call, function, bool(into), copy, extras, matrix.partition(positions), *columns)

    def deliver(number: int, arrays: Sequence[np.ndarray]) -> None:
        for output, array in zip(into, arrays, strict=True):
            if array is not None:
                output[partitions[number]] = array

    def on_worker(number: int) -> Callable[[Any], Any]:
        return partial(_write_to_scratch, scratch, partitions[number])

    scratch = [output if isinstance(output, ScratchArray) else None for output in into]
    try:
        total = tree_reduce(
            len(partitions),
            task,
            partial(_merge_with_riders, merge) if riders else merge,
            deliver,
            label=label,
            task_bytes=task_bytes + partial_bytes,
            partial_bytes=0 if into else partial_bytes,
            on_worker=on_worker if any(scratch) else None,
            fits=(lambda both: fits(both[0])) if riders and fits else fits,
        )
    except NotFiniteError as error:
        value, row, gene = error.args
        raise InputError(
            f"{matrix.source.name} holds {'NaN' if np.isnan(value) else value} at {matrix.name_entry(row, gene)}. "
            "Correct it, or leave that cell or gene out."
        ) from None
    if riders:
        total, results = total
        for rider, result in zip(riders, results, strict=True):
            rider.finish(result)
    return total


def _call(
    function: Callable[..., Any], has_rows: bool, copy: GeneCopy, riders: list[Any], part: Matrix, *columns: Any
) -> tuple[Any, Sequence[np.ndarray]]:
    """Run one task. With riders, its partial result is a pair: the function's, and a tuple of theirs."""
    feeds = tuple(Feed(part, *rider) for rider in riders)
    part = replace(copy.substitute(part), listeners=feeds)
    result = function(part, *columns)
    total, rows = (result[0], result[1:]) if has_rows else (result, ())
    if any(feed.n_done < part.shape[0] for feed in feeds):  # the function read from a cache, or stopped early
        for _ in part.before().blocks():
            pass
    return ((total, tuple(feed.gatherer.result() for feed in feeds)) if feeds else total), rows


def _merge_with_riders(merge: Callable[[Any, Any], Any], left: Any, right: Any) -> tuple[Any, Any]:
    return merge(left[0], right[0]), add(left[1], right[1])


def _write_to_scratch(outputs: Sequence[ScratchArray | None], rows: Index, arrays: Sequence[np.ndarray]) -> list[Any]:
    """On a worker: write the outputs whose files it can see. The others go back to the driver."""
    left: list[Any] = list(arrays)
    for number, output in enumerate(outputs):
        if output is not None and output.path.exists():
            output[rows], left[number] = arrays[number], None
    return left


def _copies(with_low_rank: bool, partition: Matrix) -> list[sp.csr_matrix]:
    blocks = partition.blocks() if with_low_rank else partition.sparse_blocks()
    return [block.to_csr(partition.shape[1]).copy() for _, block in blocks]


def load_sparse(matrix: Matrix, *, with_low_rank: bool = True) -> sp.csr_matrix:
    """Load the Matrix as CSR with sorted indices. Its `offset` is left out."""
    pieces = scan(matrix, partial(_copies, with_low_rank), label="Loading")
    if not pieces:
        return sp.csr_matrix(matrix.shape, dtype=matrix.dtype)
    loaded = sp.vstack(pieces, format="csr") if len(pieces) > 1 else pieces[0]
    if reordered := [each for each in matrix.partitions() if isinstance(each, np.ndarray)]:
        loaded = loaded[np.argsort(np.concatenate(reordered))]
    loaded.sort_indices()
    return loaded


def _dense_rows(partition: Matrix) -> tuple[None, np.ndarray]:
    dense, offset, term = np.empty(partition.shape, partition.dtype), partition.offset, partition.low_rank
    for rows, block in partition.sparse_blocks():
        block.to_csr(partition.shape[1]).toarray(out=dense[rows])
        if term is not None:
            dense[rows] += term.cells[rows] @ term.genes.T
        if offset is not None:
            dense[rows] += offset
    return None, dense


def load_dense(matrix: Matrix) -> np.ndarray:
    """Load the Matrix as a dense array."""
    dense = np.empty(matrix.shape, matrix.dtype)
    scan(matrix, _dense_rows, into=[dense], label="Loading")
    return dense


def load(matrix: Matrix) -> sp.csr_matrix | np.ndarray:
    """Load the Matrix: sparse if the source is and the transforms keep its zeros, otherwise dense."""
    return load_sparse(matrix) if stays_sparse(matrix) else load_dense(matrix)


def stays_sparse(matrix: Matrix) -> bool:
    return matrix.source.sparse and matrix.keeps_zeros
