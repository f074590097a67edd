"""The lazy Matrix: a source, the cells and genes kept, and deferred transforms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..engine.threads import spans
from ..errors import InputError
from .block import ALL_GENES, Block, Buffers, all_finite, filled, take
from .cache import BlockCache
from .source import BLOCK_ENTRIES, Source, working_dtype
from .stats_cache import StatsCache
from .transforms import Expm1, Index, Log1p, Residual, Scale, Transform

EVERYTHING = slice(None)


class NotFiniteError(InputError):
    """Arguments: the value, and its row and gene in the source. A scan words it with their names."""

    def __str__(self) -> str:
        return "The matrix holds {} at row {}, column {}.".format(*self.args)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Immutable. Its values are those of its blocks plus `offset`."""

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

    @classmethod
    def of(cls, source: Source, values: str | None = None) -> Self:
        return cls(source, range(source.shape[0]), None, working_dtype(source.dtype), values=values)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.source.shape[1] if self.genes is None else len(self.genes)

    @property
    def offset(self) -> np.ndarray | None:
        """What each gene's zeros have become, where scaling has moved any."""
        last = self.transforms[-1] if self.transforms else None
        return last.offset if isinstance(last, Scale) and last.offset.any() else None

    @property
    def keeps_zeros(self) -> bool:
        return self.offset is None and not any(isinstance(each, Residual) for each in self.transforms)

    def key(self, statistic: str) -> tuple[object, ...]:
        """Where `stats` keeps a statistic of these very values."""
        return statistic, self.dtype, *(transform.key for transform in self.transforms)

    def then(self, transform: Transform) -> Self:
        """With one more transform. It sees the values of the blocks, without `offset`."""
        return replace(self, transforms=(*self.transforms, transform), cache=None)

    def before(self, kind: type[Transform] | tuple[type[Transform], ...] = Transform) -> Self:
        """As it was before its first transform of this kind."""
        kept = next((n for n, transform in enumerate(self.transforms) if isinstance(transform, kind)), None)
        return replace(self, transforms=self.transforms[:kept], cache=None)

    def unlogged(self, base: float | None) -> Self:
        """Its values before the logarithm, which it must hold."""
        logged_here = self.transforms and isinstance(self.transforms[-1], Log1p)
        return self.before(Log1p) if logged_here else self.then(Expm1(base))

    def astype(self, dtype: np.typing.DTypeLike) -> Self:
        """Read and transformed in another type. An integer type suits only a Matrix without transforms."""
        return self if dtype == self.dtype else replace(self, dtype=np.dtype(dtype), cache=None)

    def cached(self, allowance: float) -> Self:
        """Keeps up to `allowance` bytes of what its first scan reads, for later scans."""
        return replace(self, cache=BlockCache(allowance, self.shape[1]))

    def take(self, rows: Index = EVERYTHING, genes: Index = EVERYTHING) -> Self:
        """A subset, by slices, masks or positions."""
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
        )

    def pilot_rows(self, n_runs: int = 32, run_rows: int = 16) -> np.ndarray:
        """The positions of a sample that is cheap to read: a few runs of rows, evenly spread."""
        starts = np.linspace(0, max(self.shape[0] - run_rows, 0), n_runs).astype(int)
        return np.unique(starts[:, None] + np.arange(min(run_rows, self.shape[0])))

    def pilot(self, n_runs: int = 32, run_rows: int = 16) -> Self:
        return self.take(self.pilot_rows(n_runs, run_rows))

    def gene_numbers(self) -> np.ndarray:
        return np.arange(self.source.shape[1]) if self.genes is None else self.genes

    def row_numbers(self) -> np.ndarray:
        return _as_array(self.rows)

    def partitions(self) -> list[Any]:
        """For each partition of the source that holds any of our rows, their positions here, in source order."""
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
        """One of `partitions`, as a Matrix that is light enough to send to a worker."""
        bare = replace(self, stats=StatsCache(), describe=None)
        return replace(bare.take(positions), cache=self.cache)

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """The blocks of a `partition`, each with the positions of its rows in it."""
        return self.cache.through(int(self.rows[0]), self._read()) if self.cache else self._read()

    def _read(self) -> Iterator[tuple[slice, Block]]:
        if not len(self.rows):
            return
        rows, buffers, done = self.row_numbers().astype(np.int64), Buffers(), 0
        new_index = ALL_GENES
        if self.genes is not None:
            new_index = np.full(self.source.shape[1], -1, np.int32)
            new_index[self.genes] = np.arange(len(self.genes))
        repeats, n_sparse = not np.diff(rows).all(), len(self.before(Residual).transforms)
        for first, block in self.source.blocks(rows, self.dtype):
            here = slice(done, done := int(np.searchsorted(rows, first + block.n_rows)))
            if self.genes is not None or repeats or here.stop - here.start != block.n_rows:
                block = take(block, rows[here] - first, new_index, buffers)
            if self.finite and self.source.dtype.kind == "f" and not all_finite(block.data):
                entry = int(np.isfinite(block.data).argmin())
                row, gene = block.locate(entry)
                raise NotFiniteError(float(block.data[entry]), int(rows[here][row]), int(self.gene_numbers()[gene]))
            for transform in self.transforms[:n_sparse]:
                transform.apply(block, here)
            if n_sparse == len(self.transforms):
                yield here, block
                continue
            for some in spans(block.n_rows, max(BLOCK_ENTRIES // max(self.shape[1], 1), 1)):
                dense = filled(block, some, self.shape[1], buffers)
                there = slice(here.start + some.start, here.start + some.stop)
                for transform in self.transforms[n_sparse:]:
                    transform.apply(dense, there)
                yield there, dense

    def name_entry(self, row: int, gene: int) -> str:
        """Words for an entry, given by its place in the source."""
        return self.describe(row, gene) if self.describe else f"row {row}, column {gene}"


def _proper(index: Any, length: int) -> Index | None:
    """The index, or None where it keeps everything in place."""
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
