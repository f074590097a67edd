"""Harmony at the strength that the data needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..clustering.batches import FEWEST_CELLS
from ..matrix.matrix import Matrix
from ..metrics.mixing import POORLY_MIXED, batch_mixing
from ..stats.moments import Groups
from .harmony import Harmonized
from .populations import Populations

THETAS = 2.0, 4.0, 8.0
WELL_MIXED = 0.8
LEAST_GAIN = 0.05  # of mixing, for a higher theta; with less, the batches differ in their types


class Attempt(NamedTuple):
    theta: float
    aligned: bool  # whether each batch was first moved as a whole
    result: Harmonized
    mixing: float
    n_own_cells: int  # of types that only one batch has


def harmonize_as_needed(
    correct: Callable[[Any, float], Harmonized],
    points: Any,
    columns: list[Groups],
    expression: Matrix | None,
    seed: int,
) -> tuple[Attempt, dict[str, np.ndarray]]:
    """The attempt that is kept, and the figures of all. `correct` runs Harmony on an embedding at one theta."""
    columns = [column for column in columns if column.count > 1]
    comparable = columns and points.shape[0] >= 3 * FEWEST_CELLS
    populations = Populations.of(points, expression, seed) if comparable else None
    tried: dict[str, list[Any]] = {"theta": [], "aligned": [], "mixing": []}

    def attempt(start: Any, theta: float) -> Attempt:
        result = correct(start, theta)
        kept = [populations.keep_own_types(points, result.embedding, column) for column in columns if populations]
        mixing = [batch_mixing(result.embedding, column.codes, random_state=seed) for column in columns]
        found = Attempt(theta, start is not points, result, min(mixing, default=np.nan), max(kept, default=0))
        for name, values in tried.items():
            values.append(getattr(found, name))
        return found

    best = attempt(points, THETAS[0])
    if populations and best.mixing < WELL_MIXED:
        aligned = populations.aligned(points, columns)
        for theta in THETAS:
            gained = (stronger := attempt(aligned, theta)).mixing >= best.mixing + LEAST_GAIN
            best = stronger if gained else best
            # Batches that lie quite apart may not move at all until theta is higher still.
            if best.mixing >= WELL_MIXED or (not gained and theta > THETAS[0] and best.mixing >= POORLY_MIXED):
                break
    return best, {name: np.array(values) for name, values in tried.items()}
