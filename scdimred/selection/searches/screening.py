"""Narrowing all the genes to the candidates of a search, one band of genes at a time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...stats.moments import Moments
from ...stats.pooling import pooled
from ..options import SelectionOptions, require_eligible
from ..ranking import RANKINGS, from_moments, top_columns

CANDIDATES_A_CLASS, FEWEST_CANDIDATES, MOST_CANDIDATES = 50, 500, 2000
SLOW_CANDIDATES = 200  # for a backward search or an estimator
UNNARROWED_VALUES = 2**22  # cells × genes
MOST_LISTED = 2**19  # classes × the length of each one's list of best genes


@dataclass(frozen=True)
class Shortlist:
    """The folds that one selection may learn from, and its candidate genes with their scores."""

    folds: list[int]
    genes: np.ndarray  # sorted
    required: np.ndarray  # positions in `genes`
    fisher: np.ndarray
    scores: np.ndarray  # by the method, where that is a ranking from moments
    n_eligible: int


class BestByClass:
    """The `depth` best genes of each class and their scores, among the bands of genes that were added so far."""

    def __init__(self, n_classes: int, depth: int) -> None:
        self._depth = depth
        self.genes, self.scores = np.empty((n_classes, 0), np.int64), np.empty((n_classes, 0))

    def add(self, genes: np.ndarray, scores: np.ndarray) -> None:
        if len(genes):
            own = top_columns(scores, self._depth)
            genes = np.hstack([self.genes, genes[own]])
            scores = np.hstack([self.scores, np.take_along_axis(scores, own, axis=1)])
            best = np.argsort(-scores, axis=1, kind="stable")[:, : self._depth]
            self.genes, self.scores = np.take_along_axis(genes, best, 1), np.take_along_axis(scores, best, 1)


class Screen:
    """What one selection keeps of each band of genes. No table of all classes by all genes is ever held."""

    def __init__(self, options: SelectionOptions, folds: list[int], genes: np.ndarray, class_sizes: np.ndarray) -> None:
        self._options, self._folds, self._genes, self._class_sizes = options, folds, genes, class_sizes
        self._eligible, self._required = np.zeros(len(genes), bool), np.searchsorted(genes, options.keep)
        self._fisher, self._scores = np.zeros((2, len(genes)))
        n_classes, most = int((class_sizes > 0).sum()), self._most_candidates(len(genes))
        self._narrows = options.method not in RANKINGS and most < len(genes)
        self._best = BestByClass(n_classes, min(most, max(MOST_LISTED // n_classes, 1)))

    def _most_candidates(self, n_genes: int) -> int:
        """Return how many genes a search may try. One far down every class's ranking wins a step mostly by luck."""
        options, sizes = self._options, self._class_sizes
        if options.method == "backward" or (options.method == "forward" and options.estimator is not None):
            default = SLOW_CANDIDATES
        elif n_genes <= MOST_CANDIDATES or n_genes * sizes.sum() <= UNNARROWED_VALUES:
            default = n_genes
        else:
            default = min(max(CANDIDATES_A_CLASS * int((sizes > 0).sum()), FEWEST_CANDIDATES), MOST_CANDIDATES)
        size = options.n_features or 0
        return max(options.max_candidates or max(default, 2 * size), size, len(options.keep))

    def add(self, band: slice, by_fold: Moments) -> None:
        """Take in the moments of every fold and class for a band of the genes."""
        classes, options, present = pooled(by_fold, self._folds), self._options, self._class_sizes > 0
        eligible = pooled(classes).scatter > 0
        if options.max_expression is not None:
            eligible &= classes.mean[present].max(axis=0) <= options.max_expression
        self._eligible[band] = eligible
        self._eligible[self._required] = False
        fisher = from_moments(classes, "fisher")
        self._fisher[band] = self._scores[band] = fisher.overall
        if options.method in ("correlation", "f_test"):
            self._scores[band] = from_moments(classes, options.method).overall
        if self._narrows:
            columns = np.flatnonzero(self._eligible[band])
            self._best.add(band.start + columns, fisher.by_class[present][:, columns])

    def shortlist(self) -> Shortlist:
        """Return the eligible genes; or if they are too many, each class's best, then its second best, and so on."""
        columns, required = np.flatnonzero(self._eligible), self._required
        n_eligible = len(columns) + len(required)
        require_eligible(n_eligible)
        if self._narrows and n_eligible > (most := self._most_candidates(n_eligible)):
            columns = pd.unique(self._best.genes.T.ravel())[: most - len(required)]
        columns = np.union1d(columns, required)
        required = np.searchsorted(columns, required)
        return Shortlist(
            self._folds, self._genes[columns], required, self._fisher[columns], self._scores[columns], n_eligible
        )
