"""Cross-validated scores of discriminant analysis with each candidate added or removed, without refitting.

Adding a gene is one step of Gaussian elimination on the covariance. What is left of each candidate then adds one
square to every distance from a cell to a class. Removing a gene is the same step on the inverse, and takes one away.
"""

from dataclasses import dataclass

import numpy as np

from ...engine.jit import kernel
from ...engine.threads import spans, thread_map
from ...metrics.classification import ClassCounts, Scoring
from ..classifiers.models import Model, left_out_distances
from .candidates import Candidates

TILE_GENES = 256  # the class means of a tile stay in the first cache
TASK_CELLS = 1024
TIE_BREAK = 1e-30  # at exactly equal distances, the first class wins
LEFT_OUT_VALUES = 2**16


@kernel(fast=True, inline=True)
def _excess(gap: float, direction: float, step: float, pull: float) -> float:
    """Return how much farther a class is than the cell's own, once the candidate is added or removed."""
    return gap + direction * step * (pull + step)


@kernel(fast=True, inline=True)
def _list_rivals(gaps: np.ndarray, label: int, reach: int, can_skip: bool, rivals: np.ndarray) -> int:
    """List the classes that could become nearest. No candidate moves one by more than `reach` (float32 bits)."""
    count = 0
    for other in range(len(gaps)):
        rivals[count] = other
        count += other != label and not (can_skip and np.float32(gaps[other]).view(np.int32) > reach)
    return count


@kernel(fast=True)
def _classify(
    values: np.ndarray,
    scale: np.ndarray,
    means: np.ndarray,
    gaps: np.ndarray,
    sign: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    hits: np.ndarray,
    called: np.ndarray,
) -> None:
    """Count, for each class and candidate, the cells predicted rightly and, if `called` has rows, as that class."""
    pulls, lowest = np.empty(TILE_GENES, values.dtype), np.empty(TILE_GENES, values.dtype)
    nearest, rivals, direction = np.empty(TILE_GENES, np.uint32), np.empty(len(means) + 3, np.uint32), sign[0]
    for start in range(0, values.shape[1], TILE_GENES):
        stop = min(start + TILE_GENES, values.shape[1])
        scales = scale[start:stop]
        for cell in range(len(labels)):
            label, reach, gap = labels[cell], np.int32(0), gaps[cell]
            line, own, right = values[cell, start:stop], means[label, start:stop], hits[label, start:stop]
            for j in range(len(line)):
                offset = line[j] * scales[j] - own[j]
                pulls[j], lowest[j] = offset + offset, 0
                reach = max(reach, np.float32(offset * offset).view(np.int32))  # as integers, a maximum vectorises
            is_known = gap[label] == 0  # the class has training cells
            count = _list_rivals(gap, label, reach, direction > 0 and is_known, rivals)
            if len(called):
                nearest[:] = label
                if not is_known:
                    lowest[:] = np.inf
                for other in rivals[:count]:
                    theirs, margin = means[other, start:stop], gap[other]
                    for j in range(len(line)):
                        excess = _excess(margin, direction, own[j] - theirs[j], pulls[j])
                        nearest[j] = other if excess < lowest[j] else nearest[j]
                        lowest[j] = min(lowest[j], excess)
                for j in range(len(line)):
                    right[j] += np.int32(nearest[j] == label)
                    called[nearest[j], start + j] += weights[label]
            elif is_known:  # only whether any rival is nearer, four at a time
                rivals[count : count + 3] = rivals[0]
                for first in range(0, count, 4):
                    a, b, c, d = rivals[first], rivals[first + 1], rivals[first + 2], rivals[first + 3]
                    at_a, at_b = means[a, start:stop], means[b, start:stop]
                    at_c, at_d = means[c, start:stop], means[d, start:stop]
                    gap_a, gap_b, gap_c, gap_d = gap[a], gap[b], gap[c], gap[d]
                    for j in range(len(line)):
                        mean, pull = own[j], pulls[j]
                        lowest[j] = min(
                            lowest[j],
                            _excess(gap_a, direction, mean - at_a[j], pull),
                            _excess(gap_b, direction, mean - at_b[j], pull),
                            _excess(gap_c, direction, mean - at_c[j], pull),
                            _excess(gap_d, direction, mean - at_d[j], pull),
                        )
                for j in range(len(line)):
                    right[j] += np.int32(lowest[j] >= 0)


@kernel(fast=True)
def _subtract_outer(values: np.ndarray, pivot: int, row: np.ndarray) -> None:
    for cell in range(len(values)):
        line = values[cell]
        amount = line[pivot]
        for j in range(len(line)):
            line[j] -= amount * row[j]


@dataclass
class _CellRun:
    """A run of scored cells, with squared distances to their own class and the excess over that to each class."""

    fold: int
    labels: np.ndarray
    values: np.ndarray
    own: np.ndarray
    gaps: np.ndarray


class _FoldModel:
    """The model of one fold: its symmetric matrix after the steps so far, and the class means in the same terms."""

    def __init__(self, candidates: Candidates, fold: int | None, model: Model, all_products: np.ndarray | None) -> None:
        self.classes, self._trains = candidates.training(fold), np.arange(len(candidates.folds)) != fold
        self.sizes, self.means = self.classes.n[:, 0], self.classes.mean.copy()
        self._divisor = self.sizes.sum() - (fold is None)
        self._added = self._floor = model.added_variance(candidates.overall)
        self.diagonal = self.classes.scatter.sum(axis=0) / self._divisor + self._added
        self.inverse, self._steps = None, np.empty((0, len(candidates)))
        if all_products is not None:
            self.inverse = np.linalg.inv(self._covariance(np.arange(len(candidates)), all_products))
            self._floor, self.diagonal = 1 / self.diagonal, self.inverse.diagonal().copy()
            self.means = self.classes.mean @ self.inverse
        self.apart = np.zeros((len(self.sizes), len(self.sizes)))  # squared distances between the classes
        if self.inverse is not None:
            self.apart = self.distances(self.classes.mean, self.means)

    def _covariance(self, genes: np.ndarray, products: np.ndarray) -> np.ndarray:
        between = (self.classes.n * self.classes.mean[:, genes]).T @ self.classes.mean
        rows = (products[self._trains].sum(axis=0) - between) / self._divisor
        rows[np.arange(len(genes)), genes] += self._added[genes]
        return rows

    def distances(self, points: np.ndarray, times_inverse: np.ndarray) -> np.ndarray:
        """Return the squared distance from each point to each class, with every candidate in the model."""
        squares = (points * times_inverse).sum(axis=1)[:, None] + (self.classes.mean * self.means).sum(axis=1)
        return squares - 2 * points @ self.means.T

    def eliminate(self, gene: int, products: np.ndarray | None) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the gene's scale, its scaled class means, and the multiple of it that leaves each candidate."""
        if self.inverse is not None:
            row = self.inverse[gene]
        else:
            assert products is not None
            row = self._covariance(np.array([gene]), products)[0]
        scale = self.diagonal[gene] ** -0.5
        step, means = (row - self._steps[:, gene] @ self._steps) * scale, self.means[:, gene] * scale
        self._steps = np.vstack([self._steps, step])
        self.diagonal = np.maximum(self.diagonal - step**2, self._floor)  # rounding must not undercut the bound
        self.means -= np.outer(means, step)
        self.apart += (1 if self.inverse is None else -1) * (means[:, None] - means) ** 2
        return scale, means, step * scale


class DiscriminantSearch:
    """A search that scores every move with linear discriminant analysis.

    It starts with no candidate, or if `backward` with all. With `single`, the one fold is scored by leave-one-out.
    """

    def __init__(self, candidates: Candidates, model: Model, scoring: Scoring, backward: bool, single: bool) -> None:
        self._candidates, self._model, self._scoring, self._single = candidates, model, scoring, single
        self._sign = np.array([-1 if backward else 1], np.float64 if backward or single else np.float32)
        products = candidates.products(np.arange(len(candidates))) if backward else None
        folds = range(len(candidates.folds))
        self._factors = [_FoldModel(candidates, None if single else fold, model, products) for fold in folds]
        self._support = candidates.by_fold.n[:, :, 0]
        scored = [np.bincount(fold.labels, minlength=self._support.shape[1]) for fold in candidates.folds]
        self._weights = self._support / np.maximum(scored, 1)  # how many cells each scored cell stands for
        runs = [(fold, rows) for fold in folds for rows in spans(len(candidates.folds[fold].labels), TASK_CELLS)]
        self._pieces = thread_map(lambda run: self._piece(*run), runs, task_bytes=24 * TASK_CELLS * len(candidates))

    def _piece(self, fold: int, rows: slice) -> _CellRun:
        factor, labels = self._factors[fold], self._candidates.folds[fold].labels[rows]
        values, distances = (
            self._candidates.centred(fold, rows, self._sign.dtype),
            np.zeros((len(labels), len(factor.sizes))),
        )
        if factor.inverse is not None:
            points, values = values, values @ factor.inverse
            distances = factor.distances(points, values)
        own = distances[np.arange(len(labels)), labels]
        return _CellRun(fold, labels, values, own, distances - own[:, None])

    def move(self, gene: int) -> None:
        products = self._candidates.products(np.array([gene])) if self._sign[0] > 0 else None
        steps = [factor.eliminate(gene, products) for factor in self._factors]

        def update(piece: _CellRun) -> None:
            scale, means, row = steps[piece.fold]
            offset, step = piece.values[:, gene] * scale - means[piece.labels], means[piece.labels, None] - means
            piece.own += self._sign[0] * offset**2
            piece.gaps += self._sign[0] * step * (2 * offset[:, None] + step)
            _subtract_outer(piece.values, gene, row.astype(piece.values.dtype))

        thread_map(update, self._pieces)

    def score(self) -> float:
        """Return the score of the present genes."""
        return float(self._scores([np.zeros(1)] * len(self._factors))[0])

    def scores(self, genes: np.ndarray) -> np.ndarray:
        """Return the score that adding or removing each of `genes` would give."""
        movable = np.isin(np.arange(len(self._candidates)), genes)
        return self._scores([movable * factor.diagonal**-0.5 for factor in self._factors])[genes]

    def _scores(self, scales: list[np.ndarray]) -> np.ndarray:
        """Return the scores of the first candidates, one for each scale. A scale of 0 leaves the model as it is."""
        width, dtype = len(scales[0]), self._sign.dtype
        means = [(f.means[:, :width] * scale).astype(dtype) for f, scale in zip(self._factors, scales, strict=True)]

        def count_cells(piece: _CellRun) -> tuple[np.ndarray, np.ndarray]:
            shape, values = means[piece.fold].shape, np.ascontiguousarray(piece.values[:, :width])
            hits, called = np.zeros(shape, np.int32), np.zeros((shape[0] * self._scoring.needs_called, width))
            count = self._count_left_out if self._single else self._count
            count(piece, values, scales[piece.fold].astype(dtype), means[piece.fold], hits, called)
            return hits, called

        hits, called = np.zeros((2, len(means), *means[0].shape))
        for piece, (right, named) in zip(self._pieces, thread_map(count_cells, self._pieces), strict=True):
            hits[piece.fold] += right
            called[piece.fold, : len(named)] += named
        hits *= self._weights[:, :, None]
        return self._scoring(ClassCounts(hits.swapaxes(1, 2), called.swapaxes(1, 2), self._support[:, None])).mean(
            axis=0
        )

    def _count(
        self, piece: _CellRun, values: np.ndarray, scale: np.ndarray, means: np.ndarray, *out: np.ndarray
    ) -> None:
        penalties = self._model.penalties(self._factors[piece.fold].sizes)
        gaps = piece.gaps + (penalties - np.nan_to_num(penalties, posinf=0)[piece.labels, None])
        gaps -= TIE_BREAK * np.maximum(piece.labels[:, None] - np.arange(len(penalties)), 0)
        _classify(
            values, scale, means, gaps.astype(means.dtype), self._sign, piece.labels, self._weights[piece.fold], *out
        )

    def _count_left_out(
        self, piece: _CellRun, values: np.ndarray, scale: np.ndarray, means: np.ndarray, *out: np.ndarray
    ) -> None:
        (hits, called), (factor,), sign = out, self._factors, self._sign[0]
        for label in np.unique(piece.labels):
            step, cells = means[label] - means, np.flatnonzero(piece.labels == label)
            apart = factor.apart[label, :, None] + sign * step**2
            for tile in spans(len(cells), max(LEFT_OUT_VALUES // means.size, 1)):
                rows = cells[tile]
                offset = (values[rows] * scale - means[label])[:, None]
                own = piece.own[rows, None, None] + sign * offset**2
                gaps = piece.gaps[rows, :, None] + sign * step * (2 * offset + step)
                nearest = left_out_distances(self._model, factor.sizes, piece.labels[rows], own, gaps, apart).argmin(1)
                hits[label] += (nearest == label).sum(axis=0)
                for other, line in enumerate(called):
                    line += (nearest == other).sum(axis=0) * self._weights[0, label]
