"""Greedy searches among candidate genes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ...engine import budget
from ...engine.reduce import tree_reduce
from ...matrix.scan import add, load_dense
from ...metrics.classification import ClassCounts, Scoring
from ...stats.grouped import cross_table
from ...stats.moments import Groups
from ..classifiers.models import Classifier, class_names, fitted
from ..splits import Cells, Folds
from .candidates import Candidates

SAME_SCORE = 1e-12
GENES_IN_A_TASK = 4


class Search(Protocol):
    """A set of genes under cross-validation. A gene moves into it, or in a backward search out of it."""

    def score(self) -> float: ...
    def scores(self, genes: np.ndarray) -> np.ndarray: ...
    def move(self, gene: int) -> None: ...


@dataclass
class SearchPath:
    """The genes moved, and the score after each move. A backward search has the starting score first."""

    moved: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    backward: bool = False
    last_gain: int | None = None  # the position in `scores` before the first move that gained too little


def greedy_search(
    search: Search, fisher: np.ndarray, required: np.ndarray, backward: bool, size: int | None, tol: float | None
) -> SearchPath:
    """Make the best move until `size` genes are left or taken; without a size, while that gains `tol`.

    By default, a gene must raise the score to be added, and must not lower it to be removed. Of equally good moves,
    the one that keeps the higher Fisher score wins.
    """
    path, movable = SearchPath(backward=backward), np.ones(len(fisher), bool)
    movable[required] = False
    if backward:
        path.scores.append(search.score())
    for gene in [] if backward else required.tolist():
        search.move(gene)
        path.moved.append(gene)
        path.scores.append(search.score())
    n_moves = len(fisher) - (size or 1) if backward else size or len(fisher)
    least_gain = (0 if backward else 2 * SAME_SCORE) if tol is None else tol
    while len(path.moved) < n_moves and movable.any():
        genes = np.flatnonzero(movable)
        scores = search.scores(genes)
        best = np.flatnonzero(scores >= scores.max() - SAME_SCORE)
        choice = best[(fisher[genes[best]].argmin if backward else fisher[genes[best]].argmax)()]
        if path.scores and scores[choice] - path.scores[-1] < least_gain - SAME_SCORE:
            if size is None:
                break
            if path.last_gain is None:
                path.last_gain = len(path.scores) - 1
        search.move(gene := int(genes[choice]))
        movable[gene] = False
        path.moved.append(gene)
        path.scores.append(float(scores[choice]))
    return path


def mrmr(candidates: Candidates, fisher: np.ndarray, required: np.ndarray, size: int) -> SearchPath:
    """Take the gene with the highest η · (1 − max |r| with those taken), where η² is its between-class share."""
    with np.errstate(divide="ignore"):
        relevance = (1 + 1 / fisher) ** -0.5
    lengths = np.sqrt(np.where(candidates.overall.scatter > 0, candidates.overall.scatter, np.inf))
    path, redundancy = SearchPath(), np.zeros(len(fisher))
    for number in range(min(size, len(fisher))):
        merit = relevance * (1 - np.minimum(redundancy, 1))
        merit[path.moved] = -1
        gene = int(required[number] if number < len(required) else merit.argmax())
        path.moved.append(gene)
        path.scores.append(float(merit[gene]))
        correlation = candidates.products(np.array([gene])).sum(axis=0)[0] / (lengths[gene] * lengths)
        redundancy = np.maximum(redundancy, np.abs(correlation))
    return path


@dataclass(frozen=True)
class _SubsetScorer:
    """A function that cross-validates a scikit-learn classifier on some columns."""

    estimator: Classifier
    classes: Groups
    names: np.ndarray
    folds: Folds
    scoring: Scoring
    pooled: bool
    seed: int

    def __call__(self, values: np.ndarray) -> float:
        count = self.classes.count
        confusions = np.empty((self.folds.count, count, count))
        for fold in range(self.folds.count):
            test = self.folds.codes == fold
            model = fitted(self.estimator, values[~test], self.classes.codes[~test], self.names, self.seed)
            predicted = pd.Index(self.names).get_indexer(model.predict(values[test]))
            confusions[fold] = cross_table(Groups(self.classes.codes[test], count), Groups(predicted, count))
        return float(self.scoring(ClassCounts.of(confusions.sum(axis=0) if self.pooled else confusions)).mean())


def _try(trial: _SubsetScorer, values: np.ndarray, subsets: list[np.ndarray]) -> tuple[list[float], None]:
    return [trial(values[:, subset]) for subset in subsets], None


class EstimatorSearch:
    """A search that refits a scikit-learn classifier for every move and fold. All genes of `cells` are candidates."""

    def __init__(
        self, cells: Cells, folds: Folds, estimator: Classifier, scoring: Scoring, backward: bool, seed: int
    ) -> None:
        self._bytes = cells.matrix.dtype.itemsize * len(cells) * cells.matrix.shape[1]
        budget.require(4 * self._bytes, f"estimator= on {cells.matrix.shape[1]:,} candidates")
        self._values, self._inside = load_dense(cells.matrix), np.full(cells.matrix.shape[1], backward)
        names, expanded = class_names(cells.names), folds.expanded("the estimator's fit")
        self._trial = _SubsetScorer(estimator, cells.classes, names, expanded, scoring, folds.single, seed)

    def move(self, gene: int) -> None:
        self._inside[gene] ^= True

    def score(self) -> float:
        return self._trial(self._values[:, self._inside])

    def scores(self, genes: np.ndarray) -> np.ndarray:
        def task(number: int) -> Any:
            moves = genes[number * GENES_IN_A_TASK :][:GENES_IN_A_TASK]
            subsets = self._inside ^ (moves[:, None] == np.arange(len(self._inside)))
            used = subsets.any(axis=0)
            return partial(_try, self._trial, self._values[:, used], list(subsets[:, used]))

        n_tasks, share = -(-len(genes) // GENES_IN_A_TASK), (self._inside.sum() + GENES_IN_A_TASK) / len(self._inside)
        return np.array(tree_reduce(n_tasks, task, add, lambda *_: None, label="", task_bytes=4 * share * self._bytes))
