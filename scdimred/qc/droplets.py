"""Telling cells from empty droplets: by the knee of the barcode ranks, and below it by a test against ambient RNA."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..engine import budget
from ..engine.progress import log
from ..engine.threads import spans
from ..markers.cell_tests import benjamini_hochberg
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..stats.grouped import grouped_sums
from .ambient import ambient_test, departures
from .by_sample import parts_at_once, rows_by_sample, together

FEWEST_BARCODES = 100  # of a sample that may be unfiltered, and of the empty droplets behind a profile
OUTLIERS = 5  # the largest barcodes, which have no more say in the size of cells than the next
FEW_CELLS = 30  # the same, where the cells are so few that the empty droplets would otherwise set their size
STRAY_TOTAL, STRAY_SHARE = 3, 0.2  # a raw matrix with no valley below its cells still has many nearly empty barcodes
# Signs of an unfiltered sample: a share of its barcodes have at most a total, and at most a share of a cell's.
MAYBE_UNFILTERED = 0.5, 500, 1 / 8
SURELY_UNFILTERED = (0.5, 30, 1 / 50), (0.1, 10, 1 / 200)
LEAST_LIKENESS, MOST_EXCESS = 0.9, 0.5  # where that is in doubt: of the small barcodes' profile, and of their statistic
LOWER = 100  # barcodes up to this total are taken to be empty, as in emptyDrops
LOWEST_PLATEAU, HIGHEST_PLATEAU = 10, 2000
DROPLET_SHARE = 0.2  # of the ambient counts, that barcodes from LOWEST_PLATEAU up must hold to be the droplets
PLATEAU_BARCODES = 20_000  # more than a channel has cells of one size
POOL_BARCODES, POOL_CELLS = 50_000, 2_000  # that are read for the two profiles
BIN, SMOOTHING = 0.05, 0.1  # in natural logarithms of the total
VALLEY_DEPTH = 0.25  # a valley's density, as a share of the lower of the peaks beside it
# The knee is lowered for as long as this many barcodes have so small a p-value for each one that has not.
CELLS_PER_EMPTY, UNLIKE_AMBIENT = 15, 0.01


class Plan(NamedTuple):
    """What the totals of one unfiltered sample decide. The arrays hold row numbers."""

    sample: int
    name: str
    lower: float
    knee: float
    in_doubt: bool  # whether the small barcodes may be cells
    pool: np.ndarray  # the empty droplets that give the ambient profile
    plateau: np.ndarray  # those of them that calibrate the test
    tested: np.ndarray  # between `lower` and `knee`
    large: np.ndarray  # from `knee` up


class Called(NamedTuple):
    """The cells of one unfiltered sample."""

    sample: int
    cells: np.ndarray  # row numbers
    lower: float
    knee: float
    profile: np.ndarray  # each gene's share of the ambient RNA


def _middle_by_weight(totals: np.ndarray, power: int, outliers: int = OUTLIERS) -> float:
    """Return the median of the totals, each weighed by this power of itself. A few huge barcodes do not decide it."""
    ordered = np.sort(totals[totals > 0])
    if not len(ordered):
        return 0.0
    weights = np.minimum(ordered, ordered[-min(outliers, len(ordered))], dtype=np.float64) ** power
    return float(ordered[np.searchsorted(np.cumsum(weights, out=weights), weights[-1] / 2)])


def _typical_cell(totals: np.ndarray) -> float:
    usual, among_few = _middle_by_weight(totals, 2), _middle_by_weight(totals, 3, FEW_CELLS)
    return among_few if among_few > 4 * usual else usual


def ambient_counts(empty_totals: np.ndarray) -> float:
    """Return the total of a typical empty droplet. Millions of stray barcodes with a few counts do not decide it."""
    droplets = empty_totals[empty_totals >= LOWEST_PLATEAU]
    return _middle_by_weight(droplets if droplets.sum() > DROPLET_SHARE * empty_totals.sum() else empty_totals, 1)


def _many_small(totals: np.ndarray, share: float, most: float, share_of_cell: float) -> bool:
    def many_below(limit: float) -> bool:
        return bool(np.count_nonzero(totals <= limit) > share * len(totals))

    return many_below(most) and many_below(share_of_cell * _typical_cell(totals))


def looks_unfiltered(totals: np.ndarray) -> bool:
    """Return whether most barcodes of a sample are far smaller than its cells, and not just the shallow end of them."""
    if len(totals) <= FEWEST_BARCODES or not totals.any():
        return False
    mostly_small = _many_small(totals, *MAYBE_UNFILTERED)
    if np.mean(totals <= STRAY_TOTAL) >= STRAY_SHARE:
        return mostly_small or _typical_cell(totals) >= 100 * STRAY_TOTAL
    if not mostly_small:
        return False
    grid, density = _density(totals, min(np.median(totals) / 2, LOWEST_PLATEAU), totals.max())
    return bool((_in_valley(density) & (grid > np.median(totals)) & (grid < _typical_cell(totals))).any())


def _density(totals: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a logarithmic grid of totals, and the smoothed number of barcodes at each."""
    edges = np.exp(np.arange(np.log(low), np.log(max(high, low)) + 2 * BIN, BIN))
    heights = np.histogram(totals[totals >= low], edges)[0]
    distances = BIN * np.subtract.outer(np.arange(len(heights)), np.arange(len(heights)))
    return edges[:-1], np.exp(-((distances / SMOOTHING) ** 2) / 2) @ heights


def _in_valley(density: np.ndarray) -> np.ndarray:
    peak_below, peak_above = np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1]
    return density < VALLEY_DEPTH * np.minimum(peak_below, peak_above)


def _plateau(totals: np.ndarray, cell_total: float, lower: float) -> float:
    """Return the usual total of an empty droplet. It exceeds `lower` only where so many barcodes cannot be cells."""
    grid, density = _density(totals, LOWEST_PLATEAU, min(HIGHEST_PLATEAU, cell_total / 2))
    level = float(grid[np.argmax(density * np.minimum(grid, lower))])
    n_larger = int(np.count_nonzero(totals > 2 * level))
    n_there = int(np.count_nonzero(totals > level / 2)) - n_larger
    return level if n_larger and n_there >= max(PLATEAU_BARCODES, 2 * n_larger) else min(level, lower)


def _knee(totals: np.ndarray, plateau: float, lower: float) -> float:
    """Return the upper edge of the last valley below the typical cell, or that cell's total if there is no valley."""
    cell_total = max(_typical_cell(totals[totals > 2 * lower]), 2 * lower)
    grid, density = _density(totals, plateau / 2, totals.max())
    in_valley = _in_valley(density) & (grid > lower) & (grid < cell_total)
    if not in_valley.any():
        return cell_total
    bins = np.flatnonzero(in_valley)
    last = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)[-1]
    return float(grid[last[density[last] <= 2 * density[last].min() + 1][-1]])


def _warn_of_doubt(name: str, reason: str) -> None:
    log.warning(
        f"Most barcodes of sample {name} have few counts, but {reason}, so they are kept as cells. If they are empty "
        "droplets, run pp.call_cells on that sample, with lower= set to an empty droplet's usual total count."
    )


def _plan(sample: int, name: str, rows: np.ndarray, totals: np.ndarray, given_lower: float | None) -> Plan | None:
    """Return None for a sample that is filtered already, or has too few empty droplets to give a profile."""
    if given_lower is None and not looks_unfiltered(totals):
        return None
    in_doubt = given_lower is None and not any(_many_small(totals, *sign) for sign in SURELY_UNFILTERED)
    rows, totals = rows[totals > 0], totals[totals > 0]
    cell_total = _typical_cell(totals)
    lower = min(LOWER, cell_total / 10) if given_lower is None else given_lower
    plateau = _plateau(totals, cell_total, lower)
    lower = max(lower, plateau) if given_lower is None else lower
    small = np.flatnonzero(totals <= lower)
    if in_doubt and len(small) < FEWEST_BARCODES:
        _warn_of_doubt(name, f"too few have under {lower:.0f} counts to show the ambient RNA")
        return None
    pool = np.sort(small[np.argsort(totals[small], kind="stable")[-POOL_BARCODES:]])
    on_plateau = (totals[pool] >= min(plateau, lower) / 2) & (totals[pool] <= 2 * plateau)
    knee = _knee(totals, plateau, lower) if len(pool) >= FEWEST_BARCODES else np.floor(lower) + 1
    tested, large = rows[(totals > lower) & (totals < knee)], rows[totals >= knee]
    return Plan(sample, name, lower, knee, in_doubt, rows[pool], rows[pool[on_plateau]], tested, large)


def _profiles(counts: Matrix, plans: list[Plan]) -> tuple[np.ndarray, np.ndarray]:
    """Return the profiles of the empty droplets and those of the cells, each as samples × genes."""
    cells = [plan.large[:: 1 + len(plan.large) // POOL_CELLS] for plan in plans]
    matrix, _, groups = together(counts, [plan.pool for plan in plans] + cells)
    sums = grouped_sums(matrix, groups)
    sums /= np.maximum(sums.sum(axis=1, keepdims=True), 1)
    return sums[: len(plans)].astype(np.float32), sums[len(plans) :].astype(np.float32)


def _decide(plan: Plan, totals: np.ndarray, pvalues: np.ndarray, fdr: float) -> tuple[np.ndarray, float]:
    """Return which tested barcodes are cells, and the knee, lowered to where empty droplets become common."""
    order = np.argsort(-totals, kind="stable")
    n_above = int(np.argmax(np.r_[0, np.where(pvalues[order] < UNLIKE_AMBIENT, 1, -CELLS_PER_EMPTY).cumsum()]))
    knee = float(totals[order[n_above - 1]]) if n_above else plan.knee
    is_cell = totals >= knee
    is_cell[~is_cell] = benjamini_hochberg(pvalues[~is_cell]) <= fdr
    return is_cell, knee


def _call(counts: Matrix, totals: np.ndarray, plans: list[Plan], fdr: float) -> Iterator[Called]:
    profiles, cell_profiles = _profiles(counts, plans)
    matrix, numbers, groups = together(counts, [np.r_[plan.plateau, plan.tested] for plan in plans])
    statistics = np.empty(len(numbers))
    if len(numbers):
        scan(matrix, partial(departures, profiles), per_cell=[groups.codes], into=[statistics], label="Testing")
    for plan, own, profile, of_cells in zip(plans, rows_by_sample(groups), profiles, cell_profiles, strict=True):
        rows, pvalues, excess = numbers[own], np.ones(len(own)), 0.0
        empty = totals[rows] <= plan.lower
        if not empty.all() or (plan.in_doubt and len(rows)):
            pvalues, excess = ambient_test(statistics[own], totals[rows], profile, totals[plan.pool].sum(), empty)
        if plan.in_doubt and (excess > MOST_EXCESS or np.sqrt(profile * of_cells).sum() < LEAST_LIKENESS):
            _warn_of_doubt(plan.name, "they differ from each other or from a blend of its large ones")
            continue
        is_cell, knee = _decide(plan, totals[rows[~empty]], pvalues[~empty], fdr)
        yield Called(plan.sample, np.r_[plan.large, rows[~empty][is_cell]], plan.lower, knee, profile)


def called_cells(
    counts: Matrix, totals: np.ndarray, samples: list[np.ndarray], names: Sequence[str], lower: float | None, fdr: float
) -> Iterator[Called]:
    """Yield the cells of each unfiltered sample, given the rows of every sample. Only those samples are read."""
    plans = [
        plan for number, rows in enumerate(samples) if (plan := _plan(number, names[number], rows, totals[rows], lower))
    ]
    passes = spans(len(plans), parts_at_once(counts.shape[1]))
    if passes:
        read = max(sum(len(plan.pool) + len(plan.tested) for plan in plans[some]) for some in passes)
        tables = (8 * len(plans) + 24 * passes[0].stop) * counts.shape[1]  # every sample's profile; one pass's sums
        budget.require(24 * len(totals) + 48 * read + tables, "Calling cells")
    for some in passes:
        yield from _call(counts, totals, plans[some], fdr)
