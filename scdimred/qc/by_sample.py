"""Loading the cells of each sample into memory, in passes that many samples share. Both doublet methods use it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.threads import spans, thread_map
from ..matrix.block import Block, Buffers, take
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import Normalize
from ..stats.bands import cut_by_weight
from ..stats.moments import Groups
from ..stats.totals import cell_totals

FEWEST_GENES = 3  # of a cell that is scored
SMALLEST_SAMPLE = 30
MOST_PARTS, MOST_VALUES = 64, 2_400_000  # of one pass: its parts, and its parts × genes
TASK_BYTES = 150 * 10**6

Result = TypeVar("Result")
Pieces = dict[int, list[sp.csr_matrix]]


class Part(NamedTuple):
    """Some or all cells of one sample."""

    sample: int
    rows: np.ndarray  # sorted


class LoadedPart(NamedTuple):
    sample: int
    rows: np.ndarray  # in the order of `counts`
    genes: np.ndarray  # a mask
    counts: sp.csr_matrix


def parts_at_once(n_genes: int) -> int:
    """Return how many parts may share a pass, which makes tables of parts × genes."""
    return min(max(MOST_VALUES // max(n_genes, 1), 1), MOST_PARTS)


def rows_by_sample(samples: Groups) -> list[np.ndarray]:
    """Return the sorted row numbers of each sample."""
    return np.split(np.argsort(samples.codes, kind="stable").astype(np.int32), np.cumsum(samples.sizes())[:-1])


def scorable_samples(counts: Matrix, samples: Groups) -> Iterator[Part]:
    """Yield the cells that have enough genes to be scored, for each sample that has enough such cells."""
    usable = cell_totals(counts).detected >= FEWEST_GENES
    for sample, rows in enumerate(rows_by_sample(samples)):
        if usable[rows].sum() >= SMALLEST_SAMPLE:
            yield Part(sample, rows[usable[rows]])


def together(counts: Matrix, parts: list[np.ndarray]) -> tuple[Matrix, np.ndarray, Groups]:
    """Return the cells of several lists of rows in the matrix's order, their rows, and the list that each is from."""
    rows = np.concatenate(parts)
    order = np.argsort(rows, kind="stable")
    codes = np.repeat(np.arange(len(parts), dtype=np.int16), list(map(len, parts)))
    return counts.take(rows[order]), rows[order], Groups(codes[order], len(parts))


def own_genes(chosen: np.ndarray, partition: Matrix, codes: np.ndarray) -> Iterator[tuple[int, np.ndarray, Block]]:
    """Yield each block's cells part by part: the part, their positions, and their counts of its `chosen` genes."""
    buffers = Buffers()
    places = {code: np.where(chosen[code], chosen[code].cumsum() - 1, -1).astype(np.int32) for code in np.unique(codes)}
    for rows, block in partition.blocks():
        for code in np.unique(codes[rows]).tolist():
            own = np.flatnonzero(codes[rows] == code)
            yield code, rows.start + own, take(block, own, places[code], buffers)


def _load(chosen: np.ndarray, partition: Matrix, codes: np.ndarray, numbers: np.ndarray) -> tuple[dict, Pieces]:
    rows: dict[int, list[np.ndarray]] = {}
    pieces: Pieces = {}
    for code, positions, block in own_genes(chosen, partition, codes):
        rows.setdefault(code, []).append(numbers[positions])
        pieces.setdefault(code, []).append(block.to_csr(int(chosen[code].sum())).copy())
    return rows, pieces


def map_parts(
    counts: Matrix,
    parts: list[Part],
    choose_genes: Callable[[Matrix, Groups], tuple[np.ndarray, np.ndarray]],
    function: Callable[[LoadedPart], Result | None],
) -> Iterator[Result]:
    """Load each part, as many at once as the budget allows, and yield the results of `function` that are not None.

    `choose_genes` gets the cells of several parts, each scaled to its part's median total. It returns the genes to
    load as a mask of parts × genes, and the number of entries that each part has among them.
    """
    totals = cell_totals(counts).total
    for some in spans(len(parts), parts_at_once(counts.shape[1])):
        rows = [part.rows for part in parts[some]]
        matrix, numbers, groups = together(counts, rows)
        medians = np.array([np.median(totals[each]) for each in rows])
        chosen, entries = choose_genes(matrix.then(Normalize(medians[groups.codes] / totals[numbers])), groups)
        for wave in cut_by_weight(8 * entries, 0.3 * budget.room()):
            found = _map_wave(counts, parts[some][wave], chosen[wave], TASK_BYTES + 16 * entries[wave].max(), function)
            yield from (each for each in found if each is not None)


def _map_wave(
    counts: Matrix, parts: list[Part], chosen: np.ndarray, task_bytes: float, function: Callable[[LoadedPart], Result]
) -> list[Result]:
    matrix, numbers, groups = together(counts, [part.rows for part in parts])
    rows, pieces = scan(matrix, partial(_load, chosen), per_cell=[groups.codes, numbers], label="Loading samples")

    def task(code: int) -> Result:
        loaded = sp.vstack(pieces.pop(code), format="csr")
        return function(LoadedPart(parts[code].sample, np.concatenate(rows[code]), chosen[code], loaded))

    if len(parts) == 1:  # outside a task, so that its own steps get the threads
        return [task(0)]
    return thread_map(task, range(len(parts)), label="Doublets", task_bytes=task_bytes)
