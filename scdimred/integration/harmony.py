"""Harmony (Korsunsky et al. 2019), as passes over an embedding that need not be in memory.

The paper visits the cells in random blocks and keeps every membership. Here all cells are updated at once from a
table of priors, and the table is damped, which settles at the same balance with no state a cell.
"""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.progress import Progress
from ..engine.threads import thread_map
from ..partitions.storage import SharedArray
from ..stats.grouped import crossed
from ..stats.moments import Groups
from .soft_clusters import SoftClusters, first_centers, task_rows

BALANCING_PASSES = 3  # in each round, before the one that sums the cells
TINY = 1e-9  # keeps a cluster without cells solvable


@dataclass(frozen=True)
class Harmonized:
    embedding: Any
    objective: list[float]  # at the start, and after each round
    converged: bool


class _Design:
    """The batches are the combinations of the columns' levels. The column with most levels comes first."""

    def __init__(self, columns: list[Groups]) -> None:
        self.order = np.argsort([-column.count for column in columns], kind="stable")
        self.counts = np.array([columns[number].count for number in self.order])
        self.batches, members = crossed([columns[number] for number in self.order])
        self.levels = members + (np.cumsum(self.counts) - self.counts)  # batches × columns
        starts = np.arange(0, self.levels.size + 1, len(columns))
        self.indicator = sp.csr_array((np.ones(self.levels.size, np.float32), self.levels.ravel(), starts))
        self.shares = self.indicator.T @ self.batches.sizes() / len(self.batches.codes)
        self.solve_bytes = 32 * self.counts[1:].sum() * self.counts.sum()  # of one cluster's regression

    def by_level(self, by_column: np.ndarray) -> np.ndarray:
        return np.repeat(by_column[self.order], self.counts)[:, None]

    def observed_and_expected(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Levels × clusters: the cells there are, and those there would be if all were mixed."""
        return self.indicator.T @ sizes, np.outer(self.shares, sizes.sum(axis=0))

    def regress(self, sizes: np.ndarray, sums: np.ndarray, ridge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In each cluster, fit an intercept and a penalised shift a level. Returns the intercepts and batches' shifts.

        The first column's block of the normal equations is diagonal, so only the other levels need a solve.
        """
        n_first, n_rest = self.counts[0], 1 + self.counts[1:].sum()
        first = self.levels[:, :1]
        rest = np.column_stack([np.zeros(len(first), int), self.levels[:, 1:] - n_first + 1])  # 0 is the intercept
        first_by_rest, rest_by_rest = first * n_rest + rest, rest[:, :, None] * n_rest + rest[:, None, :]
        centers, shifts = np.empty(sums.shape[1:], np.float32), np.empty_like(sums)
        to_levels = self.indicator.T

        def solve(cluster: int) -> None:
            weights = sizes[:, cluster]
            flat_cross = np.bincount(first_by_rest.ravel(), weights.repeat(rest.shape[1]), n_first * n_rest)
            flat_gram = np.bincount(rest_by_rest.ravel(), weights.repeat(rest.shape[1] ** 2), n_rest**2)
            cross, penalty = flat_cross.reshape(n_first, n_rest), ridge[:, cluster] + TINY
            gram = flat_gram.reshape(n_rest, n_rest) + np.diag(np.append(TINY, penalty[n_first:]))
            totals = to_levels @ sums[:, cluster].astype(np.float64)
            diagonal = cross[:, :1] + penalty[:n_first, None]
            right = np.vstack([totals[:n_first].sum(axis=0), totals[n_first:]])
            scaled = (cross / diagonal).T
            others = np.linalg.solve(gram - scaled @ cross, right - scaled @ totals[:n_first])
            effects = np.vstack([(totals[:n_first] - cross @ others) / diagonal, others[1:]])
            centers[cluster], shifts[:, cluster] = others[0], self.indicator @ effects

        thread_map(solve, range(len(centers)), task_bytes=self.solve_bytes + 8 * sums[:, 0].nbytes)
        return centers, shifts


def harmonize(
    points: Any,
    columns: list[Groups],
    *,
    theta: np.ndarray,
    ridge: np.ndarray | None,
    alpha: float,
    sigma: float,
    n_clusters: int | None,
    max_rounds: int,
    tolerance: float,
    seed: int,
) -> Harmonized:
    """`theta` and `ridge` hold a value for each column. Without `ridge` it is `alpha` times the expected cells."""
    design, (n, n_dims) = _Design(columns), points.shape
    batches, centers = design.batches, first_centers(points, n_clusters, seed)
    n_tables = 4 + (n // task_rows(batches)).bit_length()
    tables = 4 * n_tables * batches.count * len(centers) * n_dims + design.solve_bytes
    budget.require(4 * n + tables, f"Harmony with {batches.count} batches and {len(centers)} clusters")
    damping = 2 / (2 + theta.sum())  # a full step overshoots by up to that sum
    log_priors = np.zeros((design.counts.sum(), len(centers)))
    current = points = SharedArray.of(points)
    objective: list[float] = []
    converged = False
    with closing(Progress("Harmony", max_rounds)) as progress:
        for _ in range(max_rounds):
            for number in range(BALANCING_PASSES + 1):
                clusters = SoftClusters(centers, sigma, np.exp(design.indicator @ log_priors))
                tally = clusters.tally(current, batches, points if number == BALANCING_PASSES else None)
                observed, expected = design.observed_and_expected(tally.sizes)
                wanted = design.by_level(theta) * np.log((2 * expected + 1) / (observed + expected + 1))
                if tally.sums is not None or not objective:
                    objective.append(float(tally.free_energy + sigma * (observed * (log_priors - wanted)).sum()) / n)
                log_priors += damping * (wanted - log_priors)
            assert tally.sums is not None
            penalty = alpha * expected if ridge is None else np.broadcast_to(design.by_level(ridge), expected.shape)
            centers, shifts = design.regress(tally.sizes, tally.sums, penalty)
            current = clusters.shift(current, batches, points, shifts)
            progress.advance()
            if converged := abs(objective[-2] - objective[-1]) < tolerance * abs(objective[-2]):
                break
    return Harmonized(current.result(), objective, converged)
