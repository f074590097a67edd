"""Running the steps of a config on a sample of its cells, to measure what each costs. No output is written."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
from anndata import AnnData
from dask.sizeof import sizeof

from ..adapter.lazy.array import lazy_array, matrix_in
from ..adapter.values.matrices import matrix_of
from ..engine.progress import log
from ..engine.settings import settings
from ..errors import InputError
from ..markers.cell_tests import EXACT_CELLS
from ..matrix.block import Block
from ..matrix.riders import Lookahead
from ..matrix.scan import load_sparse
from ..matrix.source import Source
from ..matrix.stats_cache import StatsCache
from .config.steps import Step
from .resume.state import State
from .runs.execution import take_step
from .runs.reading_ahead import reading_ahead

THREADS = 2  # the fewest at which work that spreads over threads can be told from work that does not
N_STRETCHES = 16  # a sample is this many stretches of consecutive cells, spread over the input


class _SampledSource(Source):
    """A source whose sampled rows fall in one partition for each thread. `reads` lists the size of each read."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.name, self.shape, self.dtype, self.sparse = source.name, source.shape, source.dtype, source.sparse
        self._source, self._bounds, self.reader_bytes = source, source.partition_bounds(), source.reader_bytes
        self._cuts = np.unique([0, *np.sort(rows)[np.arange(1, THREADS) * len(rows) // THREADS], self.shape[0]])
        self.reads: list[int] = []

    def partition_bounds(self) -> np.ndarray:
        return self._cuts

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        self.reads.append(len(rows))
        for piece in np.split(rows, np.searchsorted(rows, self._bounds)):
            if len(piece):
                yield from self._source.blocks(piece, dtype)


@dataclass(frozen=True)
class Measurement:
    """What one step cost on the sample, and the size of what it left."""

    name: str
    arguments: dict[str, Any] | None  # None for a step that was skipped
    error: str | None
    passes: float
    serial: float  # CPU seconds on the main thread
    parallel: float  # and on the others
    resident: int  # what the process holds afterwards
    work_bytes: int  # above what the process held before
    cells_before: int
    cells: int
    genes: int
    column_bytes: int  # obs, and other results that always stay in memory
    embeddings: dict[str, tuple[int, int]]  # the width and item size of each
    graph_bytes: int
    edges: int
    pca_genes: int
    entries_a_cell: float  # stored values per cell, in the genes that the step uses; only for pca and write
    copy_bytes: int  # of the genes that are kept in scratch


def _sample_cells(adata: AnnData, n_cells: int) -> tuple[AnnData, _SampledSource]:
    """Return a sample of about `n_cells`, and the source that its X reads from."""
    n_stretches = min(N_STRETCHES, n_cells := min(n_cells, adata.n_obs)) or 1
    length = n_cells // n_stretches if n_cells < adata.n_obs else -(-n_cells // n_stretches)
    starts = np.linspace(0, adata.n_obs - length, n_stretches).astype(int)
    sample = adata[np.unique(starts[:, None] + np.arange(length))].copy()
    matrix = matrix_in(sample.X) or matrix_of(sample)
    source = _SampledSource(matrix.source, matrix.row_numbers())
    sample.X = lazy_array(replace(matrix, source=source, stats=StatsCache()))
    return sample, source


def rehearse(steps: Sequence[Step], adata: AnnData, n_cells: int, batch: str | None) -> list[Measurement]:
    sample, source = _sample_cells(adata, n_cells)
    method = {"exact": adata.n_obs <= EXACT_CELLS}  # the method that all the cells would get
    steps = [replace(s, arguments=method | s.arguments) if s.name == "rank_genes_groups" else s for s in steps]
    state, level, ahead, measurements = State(sample), log.level, Lookahead(), []
    log.setLevel(logging.ERROR)
    try:
        with settings.override(workers=THREADS):
            for number, step in enumerate(steps):
                with nullcontext() if step.name == "write" else reading_ahead(ahead, sample, steps[number:], batch):
                    measurements.append(_rehearse_step(step, state, source.reads, ahead))
        return measurements
    finally:
        log.setLevel(level)


def _rehearse_step(step: Step, state: State, reads: list[int], ahead: Lookahead) -> Measurement:
    adata, error, record = state.adata, None, dict[str, Any](arguments=step.arguments)
    cells_before, held = adata.n_obs, psutil.Process().memory_info().rss
    reads.clear()
    on_main, on_all = time.thread_time(), time.process_time()
    try:
        if step.name == "write":  # it costs about what reading does, and must leave no file
            load_sparse(matrix_of(adata))
        else:
            take_step(step, state)
            record = state.records[-1]
    except InputError as refusal:
        error = str(refusal)
    serial, total = time.thread_time() - on_main, time.process_time() - on_all
    passes = sum(reads) / max(cells_before, 1)
    used = np.flatnonzero(np.any(adata.varm["PCs"], axis=1)) if "PCs" in adata.varm else np.arange(adata.n_vars)
    entries = 0.0
    if step.name in ("pca", "write"):
        few = matrix_of(adata).take(slice(None, None, max(adata.n_obs // 512, 1)))
        entries = load_sparse(few.take(genes=used) if step.name == "pca" else few).nnz / few.shape[0]
    embeddings = {key: each for key, each in adata.obsm.items() if isinstance(each, np.ndarray) and each.ndim == 2}
    graphs = [each for each in adata.obsp.values() if hasattr(each, "indptr")]
    return Measurement(
        name=step.name,
        arguments=record.get("arguments"),
        error=error,
        passes=passes,
        serial=serial,
        parallel=max(total - serial, 0),
        work_bytes=max(record.get("peak_memory", held) - held, 0),
        resident=psutil.Process().memory_info().rss,
        cells_before=cells_before,
        cells=adata.n_obs,
        genes=adata.n_vars,
        column_bytes=sizeof(adata.obs.index) + int(adata.obs.memory_usage(index=False).sum()),
        embeddings={key: (each.shape[1], each.dtype.itemsize) for key, each in embeddings.items()},
        graph_bytes=sum(map(sizeof, graphs)),
        edges=max((each.nnz for each in graphs), default=0),
        pca_genes=len(used),
        entries_a_cell=entries,
        copy_bytes=ahead.copy.n_bytes,
    )
