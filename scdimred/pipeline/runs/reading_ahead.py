"""What the later steps of a run and its output will need from the matrix, as riders for the step in hand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ...adapter.lazy.array import matrix_in
from ...adapter.steps.declaration import Arguments
from ...adapter.values.held import held_in
from ...adapter.values.matrices import element_of
from ...engine import budget
from ...engine.cluster.client import active_client
from ...errors import InputError
from ...markers.cell_tests import EXACT_CELLS
from ...matrix.block import Block
from ...matrix.checksum import row_checksums
from ...matrix.matrix import Matrix
from ...matrix.riders import Lookahead, Rider
from ...report.picture import evenly_drawn
from ...selection.likely_variable import guesser, likely_variable
from ...stats.binned_ranks import bin_counter, waiting_bytes
from ...stats.moments import Groups
from ..config.defaults import N_TOP_GENES
from ..config.steps import Step, declared

FEW_CELLS = 10_000  # up to here all genes are copied, which costs less than guessing


class _Outlook(NamedTuple):
    """The data as it is now, and the steps from the one in hand up to the one that is being prepared for."""

    adata: AnnData
    matrix: Matrix
    ahead: Lookahead
    batch: str | None  # that a default step may take
    between: Sequence[Step]

    def holds(self, kind: str) -> bool:
        return held_in(element_of(self.adata)).kind == kind

    @property
    def keeps_cells(self) -> bool:
        return not any(declared(step.name).drops_cells for step in self.between)

    @property
    def keeps_values(self) -> bool:
        return not any(declared(step.name).gives not in (None, "scaled") for step in self.between)


def _guess_variable_genes(now: _Outlook, arguments: Arguments) -> Rider | None:
    """Guess the variable genes during a pass over the counts, so that the pass that chooses them can copy them."""
    if now.adata.n_obs <= FEW_CELLS or arguments["flavor"] != "seurat" or not now.holds("counts"):
        return None
    key, codes = arguments["batch_key"] or now.batch, np.zeros(now.adata.n_obs, np.int8)
    codes = pd.Categorical(now.adata.obs[key]).codes if key in now.adata.obs else codes
    return guesser(now.matrix, Groups(codes, int(codes.max()) + 1), int(arguments["n_top_genes"] or N_TOP_GENES))


def _copy_variable_genes(now: _Outlook, arguments: Arguments) -> Rider | None:
    """Copy the genes that PCA and the tree of clusters will read, or are likely to, once the cells are final."""
    if not now.keeps_cells:
        return None
    if now.adata.n_obs <= FEW_CELLS:
        return now.ahead.copier(now.matrix)
    if any(step.name == "highly_variable_genes" for step in now.between):
        genes = likely_variable(now.matrix)
    else:
        genes = now.adata.var["highly_variable"].to_numpy(bool) if "highly_variable" in now.adata.var else None
    return None if genes is None or not genes.any() else now.ahead.copier(now.matrix.take(genes=genes))


def _count_rank_bins(now: _Outlook, arguments: Arguments) -> Rider | None:
    """Make the first pass of binned ranks, which does not depend on the groups."""
    if not now.between:  # the step makes that pass itself, and its second pass would only repeat it
        return None
    exact = now.adata.n_obs <= EXACT_CELLS if arguments["exact"] is None else arguments["exact"]
    of_all = arguments["reference"] == "rest" and arguments["mask_var"] is None and arguments["layer"] is None
    if arguments["method"] == "wilcoxon" and not exact and of_all and now.keeps_cells and now.keeps_values:
        return bin_counter(now.matrix.unscaled()) if now.holds("log") else None
    return None


def _copy_drawn_cells(now: _Outlook, arguments: Arguments) -> Rider | None:
    """Copy the cells on which the report will show the markers, once the cells are final."""
    is_copied_whole = now.adata.n_obs <= FEW_CELLS and any(step.name == "pca" for step in now.between)
    on_x = arguments["layer"] is None and (now.adata.raw is None or arguments["use_raw"] is False)
    if now.ahead.for_report and now.keeps_cells and on_x and not is_copied_whole:
        return now.ahead.copier(now.matrix, evenly_drawn(now.adata.n_obs))
    return None


PREPARATIONS: list[tuple[str, Callable[[_Outlook, Arguments], Rider | None]]] = [
    ("highly_variable_genes", _guess_variable_genes),
    ("pca", _copy_variable_genes),
    ("rank_genes_groups", _count_rank_bins),
    ("rank_genes_groups", _copy_drawn_cells),
]


class _RowChecksums:
    def __init__(self, part: Matrix) -> None:
        self._rows, self._total = part.row_numbers(), np.zeros(1, np.uint64)

    def add(self, rows: slice, block: Block) -> None:
        self._total += row_checksums(self._rows[rows], block).sum()

    def result(self) -> np.ndarray:
        return self._total


def _fingerprint_on_workers(matrix: Matrix) -> Rider | None:
    """Gather the input's checksum on a cluster. Threads add to it whenever they read."""
    running = matrix.source.checksum
    if running is None or not running.unread.any() or active_client() is None:
        return None

    def keep(total: np.ndarray) -> None:
        running.total, running.unread[:] = int(total[0]), False

    return Rider(Matrix.of(matrix.source), _RowChecksums, keep)


def _riders(ahead: Lookahead, adata: AnnData, steps: Sequence[Step], batch: str | None) -> list[Rider]:
    if (matrix := matrix_in(adata.X)) is None or not adata.n_obs:
        return []
    found, names = [_fingerprint_on_workers(matrix)], [step.name for step in steps]
    for name, prepare in (each for each in PREPARATIONS if each[0] in names):
        step = steps[number := names.index(name)]
        now = _Outlook(adata, matrix, ahead, batch if step.adapt else None, steps[:number])
        with suppress(InputError):  # a step that needs these values, or the scratch folder, will report it
            found.append(prepare(now, declared(name).with_defaults(step.arguments)))
    return [rider for rider in found if rider]


@contextmanager
def reading_ahead(ahead: Lookahead, adata: AnnData, steps: Sequence[Step], batch: str | None) -> Iterator[None]:
    """Let the passes of the first of `steps`, inside a `with` block, also prepare for the others."""
    held = waiting_bytes(matrix.unscaled()) if (matrix := matrix_in(adata.X)) else 0
    del matrix  # the step may replace it
    with ahead.offering(partial(_riders, ahead, adata, steps, batch)), budget.holding({"bins for ranks": held}):
        yield
