"""The result of a gene selection."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class PanelNotes:
    """What method="panel" adds. The first four fields have an entry for each gene. Classes are given by their codes."""

    high_in: list[list[int]]
    low_in: list[list[int]]
    spares: np.ndarray  # −1 where no candidate is left
    spare_correlations: np.ndarray
    unseparated: list[tuple[int, int, float]]  # two classes, and the held-out accuracy between them
    total_expression: np.ndarray | None  # of the panel in each class, where it was limited


@dataclass(frozen=True)
class Selection:
    """The chosen genes, and the criterion along the way: it was `scores[i]` with `sizes[i]` genes."""

    genes: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    removed: np.ndarray
    n_eligible: int
    n_candidates: int
    n_scored_cells: int
    stopped_gaining_at: int | None = None  # the size at which a wrapper would have stopped by itself, if it went on
    notes: PanelNotes | None = None
    neighbors_kept: float | None = None  # by a panel without labels
    curve: pd.DataFrame | None = None  # held-out scores by size, of these genes and of plain markers
