"""The lazy Matrix: a source, the cells and genes kept, and deferred transforms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, takewhile
from typing import Self

import numpy as np

from ..engine.read_meter import note_read
from ..engine.threads import spans
from ..errors import InputError
from .block import ALL_GENES, Block, Buffers, all_finite, filled, take
from .cache import BlockCache
from .offsets import Operation, add_low_rank, chain_of
from .source import BLOCK_ENTRIES, Source, working_dtype
from .stats_cache import StatsCache
from .transforms import Expm1, Index, LowRank, Transform

EVERYTHING = slice(None)

Blocks = Iterator[tuple[slice, Block]]


class NotFiniteError(InputError):
    """A NaN or infinity, with its row and gene in the source. `scan` reports it with their names."""

    def __str__(self) -> str:
        return "The matrix holds {} at row {}, column {}.".format(*self.args)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An immutable view of a source. Its values are those of its `blocks` plus `offset`."""

    source: Source
    rows: range | np.ndarray  # of the source, in any order
    genes: np.ndarray | None  # of the source, in any order but not repeated; None for all
    dtype: np.dtype
    transforms: tuple[Transform, ...] = ()
    values: str | None = None  # what the source was declared to hold
    finite: bool = True  # whether NaN and infinity are refused
    stats: StatsCache = field(default_factory=StatsCache, repr=False)
    cache: BlockCache | None = field(default=None, repr=False)
    describe: Callable[[int, int], str] | None = field(default=None, repr=False)  # names an entry of the source
    listeners: tuple[Operation, ...] = field(default=(), repr=False)  # are shown each block before the transforms

    @classmethod
    def of(cls, source: Source, values: str | None = None) -> Self:
        return cls(source, range(source.shape[0]), None, working_dtype(source.dtype), values=values)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.source.shape[1] if self.genes is None else len(self.genes)

    @property
    def offset(self) -> np.ndarray | None:
        """What must be added to each gene's values in the blocks, zeros included."""
        return chain_of(self.transforms).offset

    @property
    def low_rank(self) -> LowRank | None:
        """The term that `blocks` includes and `sparse_blocks` leaves out."""
        return chain_of(self.transforms).low_rank

    @property
    def has_dense_blocks(self) -> bool:
        chain = chain_of(self.transforms)
        return bool(chain.dense) or chain.low_rank is not None

    @property
    def keeps_zeros(self) -> bool:
        return self.offset is None and not self.has_dense_blocks

    @property
    def is_in_source_order(self) -> bool:
        """Whether the rows and genes keep the source's order, and no row is repeated."""
        return all(bool((each[1:] > each[:-1]).all()) for each in (self.row_numbers(), self.gene_numbers()))

    @property
    def depth_factors(self) -> np.ndarray | None:
        """What each cell's counts are multiplied by, if a deferred transform normalises them."""
        return next((factors for each in self.transforms if (factors := each.depth_factors()) is not None), None)

    def key(self, statistic: str) -> tuple[object, ...]:
        """Return the key in `stats` for a statistic of these values."""
        return statistic, self.dtype, *(transform.key for transform in self.transforms)

    def then(self, transform: Transform) -> Self:
        """Return the Matrix with one more transform."""
        return replace(self, transforms=(*self.transforms, transform), cache=None)

    def before(self, stop: Callable[[Transform], bool] = lambda _: True) -> Self:
        """Return the Matrix as it was before the first transform that meets `stop`; by default, before any."""
        return replace(self, transforms=tuple(takewhile(lambda each: not stop(each), self.transforms)), cache=None)

    def unscaled(self) -> Self:
        """Return the Matrix as it was before any deferred scaling or regression."""
        return self.before(lambda each: each.yields == "scaled")

    def unlogged(self, base: float | None) -> Self:
        """Return the values before the logarithm. The Matrix must hold logged values."""
        if self.transforms and self.transforms[-1].log_base():
            return replace(self, transforms=self.transforms[:-1], cache=None)
        return self.then(Expm1(base))

    def astype(self, dtype: np.typing.DTypeLike) -> Self:
        """Return the Matrix read and transformed in another type. Integers suit only one without transforms."""
        return self if dtype == self.dtype else replace(self, dtype=np.dtype(dtype), cache=None, listeners=())

    def cached(self, allowance: float) -> Self:
        """Return a Matrix that keeps up to `allowance` bytes of what its first scan reads, for later scans."""
        return replace(self, cache=BlockCache(allowance, self.shape[1]))

    def take(self, rows: Index = EVERYTHING, genes: Index = EVERYTHING) -> Self:
        """Return a subset, by slices, masks or positions."""
        some_rows, some_genes = _proper(rows, self.shape[0]), _proper(genes, self.shape[1])
        if some_rows is None and some_genes is None:
            return self
        return replace(
            self,
            rows=self.rows if some_rows is None else take_rows(self.rows, some_rows),
            genes=self.genes if some_genes is None else self.gene_numbers()[some_genes],
            transforms=tuple(each.take(EVERYTHING if some_rows is None else rows, genes) for each in self.transforms),
            stats=self.stats.take(some_rows, some_genes),
            cache=None,
            listeners=(),
        )

    def pilot_rows(self, n_runs: int = 32, run_rows: int = 16) -> np.ndarray:
        """Return the positions of a sample that is cheap to read: a few runs of rows, evenly spread."""
        starts = np.linspace(0, max(self.shape[0] - run_rows, 0), n_runs).astype(int)
        return np.unique(starts[:, None] + np.arange(min(run_rows, self.shape[0])))

    def pilot(self, n_runs: int = 32, run_rows: int = 16) -> Self:
        return self.take(self.pilot_rows(n_runs, run_rows))

    def gene_numbers(self) -> np.ndarray:
        return np.arange(self.source.shape[1]) if self.genes is None else self.genes

    def row_numbers(self) -> np.ndarray:
        return _as_array(self.rows)

    def partitions(self) -> list[Index]:
        """Return the positions of our rows in each partition of the source that has any, in source order."""
        bounds, rows, order = self.source.partition_bounds(), self.rows, None
        if isinstance(rows, range):
            cuts = np.clip(bounds - rows.start, 0, len(rows))
        else:
            if (rows[1:] < rows[:-1]).any():
                order = np.argsort(rows, kind="stable")
            cuts = np.searchsorted(rows, bounds.astype(rows.dtype), sorter=order)
        pieces = [slice(int(start), int(stop)) for start, stop in pairwise(cuts) if stop > start]
        return [piece if order is None else order[piece] for piece in pieces]

    def partition(self, positions: Index) -> Self:
        """Return one of `partitions` as a Matrix that is small enough to send to a worker."""
        bare = replace(self, stats=StatsCache(), describe=None)
        return replace(bare.take(positions), cache=self.cache)

    def blocks(self) -> Blocks:
        """Yield the blocks of a `partition`, with the positions of their rows. A `low_rank` term makes them dense."""
        if (term := self.low_rank) is None:
            return self.sparse_blocks()
        return self._densified(self.sparse_blocks(), [partial(add_low_rank, term)])

    def sparse_blocks(self) -> Blocks:
        """Yield the blocks without the `low_rank` term, for a statistic that adds it by algebra."""
        chain = chain_of(self.transforms)
        blocks = self._read(chain.sparse)
        if chain.dense:
            blocks = self._densified(blocks, chain.dense)
        return self.cache.through(int(self.rows[0]), blocks) if self.cache else blocks

    def _read(self, operations: Sequence[Operation]) -> Blocks:
        if not len(self.rows):
            return
        rows, buffers, done = self.row_numbers().astype(np.int64), Buffers(), 0
        new_index = ALL_GENES
        if self.genes is not None:
            new_index = np.full(self.source.shape[1], -1, np.int32)
            new_index[self.genes] = np.arange(len(self.genes))
        repeats = not np.diff(rows).all()
        for first, block in self.source.blocks(rows, self.dtype):
            if self.source.checksum:
                self.source.checksum.add(first, block)
            here = slice(done, done := int(np.searchsorted(rows, first + block.n_rows)))
            if self.source.inputs:
                note_read(passes=block.n_rows / self.source.shape[0])
            if self.genes is not None or repeats or here.stop - here.start != block.n_rows:
                block = take(block, rows[here] - first, new_index, buffers)
            if self.finite and self.source.dtype.kind == "f" and not all_finite(block.data):
                entry = int(np.isfinite(block.data).argmin())
                row, gene = block.locate(entry)
                raise NotFiniteError(float(block.data[entry]), int(rows[here][row]), int(self.gene_numbers()[gene]))
            for operation in (*self.listeners, *operations):
                operation(block, here)
            yield here, block

    def _densified(self, blocks: Blocks, operations: Sequence[Operation]) -> Blocks:
        """Fill the blocks, a few rows at a time, and apply the operations."""
        buffers = Buffers()
        for here, block in blocks:
            for some in spans(block.n_rows, max(BLOCK_ENTRIES // max(self.shape[1], 1), 1)):
                dense = filled(block, some, self.shape[1], buffers)
                there = slice(here.start + some.start, here.start + some.stop)
                for operation in operations:
                    operation(dense, there)
                yield there, dense

    def name_entry(self, row: int, gene: int) -> str:
        """Describe an entry, given its row and gene in the source."""
        return self.describe(row, gene) if self.describe else f"row {row}, column {gene}"


def _proper(index: Index, length: int) -> Index | None:
    """Return the index, or None if it keeps everything in its order."""
    if isinstance(index, slice):
        return None if range(length)[index] == range(length) else index
    whole = index.all() if index.dtype == bool else len(index) == length and (index == np.arange(length)).all()
    return None if whole else index


def take_rows(rows: range | np.ndarray, index: Index) -> range | np.ndarray:
    if isinstance(rows, range) and isinstance(index, slice):
        return rows[index] if rows[index].step == 1 else _as_array(rows[index])
    return _as_array(rows)[index]


def _as_array(rows: range | np.ndarray) -> np.ndarray:
    if isinstance(rows, np.ndarray):
        return rows
    return np.arange(rows.start, rows.stop, rows.step, dtype="i4" if max(rows.start, rows.stop) < 2**31 else "i8")
