"""The measures of a cell's quality, and summaries of them whose size does not grow with the cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..engine.threads import spans

N_BINS = 400
CHUNK_CELLS = 2**17
RANK_POINTS = 120


@dataclass(frozen=True)
class Measure:
    """A measure of quality. Its histograms all have the same bins, so those of different cells can be added."""

    name: str
    columns: tuple[str, ...]  # the names that it may have in obs
    highest: float
    log: bool = False

    def column_in(self, obs: pd.DataFrame) -> str | None:
        return next((column for column in self.columns if column in obs and obs[column].dtype.kind in "iuf"), None)

    def edges(self) -> np.ndarray:
        return np.geomspace(1, self.highest, N_BINS + 1) if self.log else np.linspace(0, self.highest, N_BINS + 1)

    def histogram(self, column: pd.Series, cells: np.ndarray | None = None) -> np.ndarray:
        """Count all the cells, or those under the mask `cells`, by bin. The outer bins take what lies beyond them."""
        counts = np.zeros(N_BINS, np.int64)
        for rows in spans(len(column), CHUNK_CELLS):
            values = np.asarray(column.array[rows] if cells is None else column.array[rows][cells[rows]], float)
            values = values[np.isfinite(values)]
            places = np.log10(values.clip(1)) / np.log10(self.highest) if self.log else values / self.highest
            counts += np.bincount((places * N_BINS).clip(0, N_BINS - 1).astype(int), minlength=N_BINS)
        return counts


GENES = Measure("genes detected", ("n_genes_by_counts", "n_genes"), 1e8, log=True)
COUNTS = Measure("total counts", ("total_counts", "n_counts"), 1e8, log=True)
MITOCHONDRIAL = Measure("mitochondrial %", ("pct_counts_mt",), 100)
DOUBLET_SCORE = Measure("doublet score", ("doublet_score",), 1)
MEASURES = (GENES, COUNTS, MITOCHONDRIAL, DOUBLET_SCORE)


def barcode_ranks(totals: np.ndarray, is_cell: np.ndarray) -> pd.DataFrame:
    """Return points of one sample's barcode-rank curve: `rank`, `total`, and the share of barcodes `called` cells.

    That share is of the barcodes since the point before. Barcodes without a count are left out.
    """
    order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals > 0)]
    cliff = np.count_nonzero(is_cell) + np.array([0, 1])  # the curve can fall far between two neighbouring ranks
    ranks = np.union1d(np.geomspace(1, max(len(order), 1), RANK_POINTS).round().astype(int), cliff)
    ranks = ranks[(ranks >= 1) & (ranks <= len(order))]
    called = np.diff(is_cell[order].cumsum()[ranks - 1], prepend=0) / np.diff(ranks, prepend=0)
    return pd.DataFrame({"rank": ranks, "total": totals[order[ranks - 1]], "called": called})
