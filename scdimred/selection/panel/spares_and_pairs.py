"""What the designer of an assay needs beside the genes: spares, and the classes that genes cannot separate."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...stats.moments import Moments
from ..ranking import top_columns
from .class_model import ClassProfiles
from .sample import CellSample, dense_rows, row_moments
from .separation import RIDGE

SEPARATED = 0.8  # the held-out balanced accuracy between two classes
PAIR_SIZES = (2, 10, 50)  # genes; with few cells, many weak ones would drown a strong one
FEWEST_CELLS, MOST_CELLS = 4, 400  # of a class, in the test of a pair
MOST_TESTED = 100
REMEMBERED_CLASSES = 4
ENOUGH_SEPARATED = 3  # after this many pairs in a row, the more distant ones are not tested


class _Half(NamedTuple):
    """Half of the cells of one class."""

    rows: np.ndarray
    moments: Moments


def find_spares(profiles: ClassProfiles, genes: list[int], shares: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return for each gene the unused candidate that is most correlated with it, and that correlation.

    Classes weigh equally. No spare serves two genes, and earlier genes choose first. `shares` is classes ×
    candidates: the part of the limit on total expression that each uses. A spare keeps the limit in its gene's place.
    """
    means = profiles.means
    lengths = np.sqrt(1 + (means**2).mean(axis=0))
    correlations = (profiles.covariance[genes] + means[:, genes].T @ means / len(means)) / lengths
    correlations /= lengths[genes, None]
    correlations[:, genes] = -np.inf
    spares, strengths = np.full(len(genes), -1), np.full(len(genes), np.nan)
    for number, row in enumerate(correlations[: len(lengths) - len(genes)]):
        if shares is not None:
            room = 1 - shares[:, genes].sum(axis=1) + shares[:, genes[number]]
            row[(shares > room[:, None]).any(axis=0)] = -np.inf
        if row.max() > -np.inf:
            spares[number], strengths[number] = row.argmax(), row.max()
            correlations[:, spares[number]] = -np.inf
    return spares, strengths


def unseparated_pairs(
    sample: CellSample, eligible: np.ndarray, closest: list[tuple[int, int]], seed: int
) -> list[tuple[int, int, float]]:
    """Return the pairs that stay confused even with genes that are chosen for that pair alone, the worst first.

    `closest` lists pairs of positions in `sample.classes`, from the closest under the panel.
    """
    rng = np.random.default_rng(seed)
    cells = [sample.rows[rng.permutation(members)[:MOST_CELLS]] for members in sample.members]
    testable = [pair for pair in closest if min(len(cells[line]) for line in pair) >= FEWEST_CELLS]

    @lru_cache(REMEMBERED_CLASSES)
    def halves(line: int) -> list[_Half]:
        return [_Half(rows, row_moments(sample.values, rows)) for rows in (cells[line][::2], cells[line][1::2])]

    found, in_a_row = [], 0
    for first, second in testable[:MOST_TESTED]:
        one, other = zip(halves(first), halves(second), strict=True)
        accuracy = float(max(_accuracies(sample, eligible, one, other) + _accuracies(sample, eligible, other, one)) / 2)
        if accuracy < SEPARATED:
            found.append((int(sample.classes[first]), int(sample.classes[second]), accuracy))
        in_a_row = 0 if accuracy < SEPARATED else in_a_row + 1
        if in_a_row == ENOUGH_SEPARATED:
            break
    return sorted(found, key=lambda pair: pair[2])


def _accuracies(
    sample: CellSample, eligible: np.ndarray, training: tuple[_Half, _Half], tested: tuple[_Half, _Half]
) -> np.ndarray:
    """Return, for each of `PAIR_SIZES`, the balanced accuracy of so many genes from the training halves."""
    first, second = (half.moments for half in training)
    gap = first.mean - second.mean
    variance = (first.scatter / first.n + second.scatter / second.n + gap**2 / (first.n + second.n)) / 2
    variance[variance == 0] = 1
    strengths = np.where(eligible, gap**2 / variance, -1)
    genes = top_columns(strengths[None], min(max(PAIR_SIZES), eligible.sum()))[0]
    covariance = np.diag(RIDGE * variance[genes])
    for rows, found in training:
        residuals = dense_rows(sample.values, rows, genes) - found.mean[genes]
        covariance += residuals.T @ residuals / (2 * len(rows))
    weights = np.zeros((len(genes), len(PAIR_SIZES)))
    for column, size in enumerate(PAIR_SIZES):
        weights[:size, column] = np.linalg.solve(covariance[:size, :size], gap[genes[:size]])
    middle = (first.mean + second.mean)[genes] @ weights / 2
    is_first = [dense_rows(sample.values, rows, genes) @ weights > middle for rows, _ in tested]
    return (is_first[0].mean(axis=0) + 1 - is_first[1].mean(axis=0)) / 2
