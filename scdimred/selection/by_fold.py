"""Choosing a panel of genes: on all the cells, or without a fold that is then free to test it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..engine import budget
from ..errors import InputError
from ..metrics.classification import Scoring
from ..stats.moments import Moments
from ..stats.pooling import pick, pooled
from .classifiers.models import Model
from .ranking import RANKINGS, best_of_each_class, default_edges, from_moments, mutual_info
from .searches.candidates import Candidates, CandidateSums, gather_sums
from .searches.elimination import DiscriminantSearch
from .searches.greedy import EstimatorSearch, Search, SearchPath, greedy_search, mrmr
from .splits import Cells, Folds, split

WRAPPERS = ("forward", "backward")
METHODS = (*RANKINGS, "mrmr", *WRAPPERS)
DEFAULT_SIZE = 50  # for the methods that cannot stop by themselves
CANDIDATES_A_CLASS, FEWEST_CANDIDATES, MOST_CANDIDATES = 50, 500, 2000
SLOW_CANDIDATES = 200  # for a backward search or an estimator
UNNARROWED_VALUES = 2**22  # cells × genes
SHARED_FOLDS = range(4, 11)  # with fewer, those that remain are too few to cross-validate on; with more, sums grow

NO_GENES = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that decides a selection, apart from the cells. Genes are positions in the cells' matrix."""

    method: str
    size: int | None = None
    pool: np.ndarray | None = None  # sorted, with the required genes; None for all
    required: np.ndarray = field(default_factory=lambda: NO_GENES)
    max_expression: float | None = None
    max_candidates: int | None = None
    cv: Any = 5
    scoring: Scoring = field(default_factory=Scoring)
    model: Model = field(default_factory=Model)
    tol: float | None = None
    n_bins: int | None = None
    seed: int = 0

    def most_candidates(self, class_sizes: np.ndarray, n_genes: int) -> int:
        """A gene far down every class's ranking wins a step mostly by luck, so large searches keep only the leaders."""
        if self.method == "backward" or (self.method == "forward" and self.model.estimator is not None):
            default = SLOW_CANDIDATES
        elif n_genes <= MOST_CANDIDATES or n_genes * class_sizes.sum() <= UNNARROWED_VALUES:
            default = n_genes
        else:
            default = min(max(CANDIDATES_A_CLASS * int((class_sizes > 0).sum()), FEWEST_CANDIDATES), MOST_CANDIDATES)
        return max(self.max_candidates or max(default, 2 * (self.size or 0)), self.size or 0, len(self.required))


@dataclass(frozen=True)
class Selection:
    """`scores[i]` belongs to the moment when there were `sizes[i]` genes."""

    genes: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    removed: np.ndarray
    n_eligible: int
    n_candidates: int
    n_scored_cells: int


@dataclass(frozen=True)
class _Shortlist:
    """One selection's folds and genes, with what it may know of them."""

    folds: list[int]
    genes: np.ndarray
    required: np.ndarray  # positions in `genes`
    fisher: np.ndarray
    n_eligible: int


class FoldSelector:
    """Cells in folds. Selections that leave out different folds share its passes, and read only their own folds."""

    def __init__(self, cells: Cells, folds: Folds, genes: np.ndarray | None = None) -> None:
        """With `genes`, sorted, the others are not read."""
        self.cells, self.folds = cells, folds
        self.genes = np.arange(cells.matrix.shape[1]) if genes is None else genes
        self._sums: CandidateSums | None = None

    @cached_property
    def moments(self) -> Moments:
        """Folds × classes × `genes`."""
        return self.cells.of_genes(self.genes).moments(self.folds)

    def can_leave_out(self, recipe: Recipe) -> bool:
        """Whether a selection without one fold can work from the sums of the others, as its own folds."""
        if recipe.method in WRAPPERS:
            return self.folds.count in SHARED_FOLDS and not (isinstance(recipe.cv, str) and recipe.cv == "loo")
        return 1 < self.folds.count < SHARED_FOLDS.stop

    def panels(self, recipe: Recipe, left_out: Sequence[int | None]) -> list[Selection]:
        """For each of `left_out`, the panel chosen without that fold; for None, from all the cells."""
        shared = [fold for fold in left_out if fold is None or self.can_leave_out(recipe)]
        shortlists = [self._shortlist(recipe, fold) for fold in shared]
        if shortlists and (recipe.method == "mrmr" or (recipe.method in WRAPPERS and recipe.model.estimator is None)):
            genes, precise = np.unique(np.concatenate([each.genes for each in shortlists])), recipe.method == "backward"
            if precise or self._sums is None or not np.isin(genes, self._sums.genes).all():
                self._sums = None  # make room first
                self._sums = gather_sums(self.cells, self.folds, genes, recipe.seed, precise=precise)
        found = {fold: self._choose(recipe, shortlist) for fold, shortlist in zip(shared, shortlists, strict=True)}
        return [
            found.get(fold) or _select_alone(self.cells.take(self.folds.codes != fold), recipe) for fold in left_out
        ]

    def _shortlist(self, recipe: Recipe, left_out: int | None) -> _Shortlist:
        folds = [fold for fold in range(self.folds.count) if fold != left_out]
        classes = pooled(self.moments, folds)
        eligible, required = pooled(classes).scatter > 0, np.searchsorted(self.genes, recipe.required)
        if recipe.max_expression is not None:
            eligible &= classes.mean[classes.n[:, 0] > 0].max(axis=0) <= recipe.max_expression
        eligible[required] = False
        genes, n_eligible = np.flatnonzero(eligible), int(eligible.sum()) + len(recipe.required)
        if not n_eligible:
            raise InputError("No gene that varies is left to choose. Loosen candidates=, exclude= or max_expression=.")
        if recipe.method not in RANKINGS and n_eligible > (most := recipe.most_candidates(classes.n, n_eligible)):
            genes = genes[best_of_each_class(pick(classes, genes=genes), most - len(required))]
        genes = np.union1d(genes, required)
        fisher = from_moments(pick(classes, genes=genes), "fisher").overall
        return _Shortlist(folds, self.genes[genes], np.searchsorted(genes, required), fisher, n_eligible)

    def _training(self, shortlist: _Shortlist) -> tuple[Cells, Folds]:
        rows = np.isin(self.folds.codes, shortlist.folds)
        folds = Folds(np.searchsorted(shortlist.folds, self.folds.codes[rows]), len(shortlist.folds), self.folds.single)
        return self.cells.take(rows), folds

    def _choose(self, recipe: Recipe, shortlist: _Shortlist) -> Selection:
        columns, backward = np.searchsorted(self.genes, shortlist.genes), recipe.method == "backward"
        n_scored = int(self.moments.n[shortlist.folds].sum())
        search: Search
        budget.give_back(collect=False)
        if recipe.method in RANKINGS:
            path = self._top(recipe, shortlist, pick(pooled(self.moments, shortlist.folds), genes=columns))
        elif recipe.method in WRAPPERS and recipe.model.estimator is not None:
            cells, folds = self._training(shortlist)
            cells = cells.of_genes(shortlist.genes)
            search = EstimatorSearch(cells, folds, recipe.model.estimator, recipe.scoring, backward, recipe.seed)
            path = greedy_search(search, shortlist.fisher, shortlist.required, backward, recipe.size, recipe.tol)
        else:
            assert self._sums is not None
            candidates = Candidates(
                self._sums, shortlist.folds, shortlist.genes, pick(self.moments, shortlist.folds, columns)
            )
            if recipe.method == "mrmr":
                path = mrmr(candidates, shortlist.fisher, shortlist.required, _size(recipe))
            else:
                search = DiscriminantSearch(candidates, recipe.model, recipe.scoring, backward, self.folds.single)
                path = greedy_search(search, shortlist.fisher, shortlist.required, backward, recipe.size, recipe.tol)
                n_scored = sum(len(fold.labels) for fold in candidates.folds)
        moved, steps = shortlist.genes[path.moved], np.arange(len(path.scores))
        genes, sizes, removed = moved, steps + 1, NO_GENES
        if backward:
            by_fisher = shortlist.genes[np.argsort(-shortlist.fisher, kind="stable")]
            genes, sizes, removed = by_fisher[~np.isin(by_fisher, moved)], len(shortlist.genes) - steps, moved
        return Selection(
            genes, np.array(path.scores), sizes, removed, shortlist.n_eligible, len(shortlist.genes), n_scored
        )

    def _top(self, recipe: Recipe, shortlist: _Shortlist, classes: Moments) -> SearchPath:
        if recipe.method == "mutual_info":
            cells = self._training(shortlist)[0].of_genes(shortlist.genes)
            scores = mutual_info(cells, default_edges(cells, recipe.n_bins)).overall
        else:
            scores = from_moments(classes, recipe.method).overall
        order = np.lexsort((-shortlist.fisher, -scores))
        order = np.append(shortlist.required, order[~np.isin(order, shortlist.required)])[: _size(recipe)]
        return SearchPath(order.tolist(), scores[order].tolist())


def _size(recipe: Recipe) -> int:
    return recipe.size or max(DEFAULT_SIZE, len(recipe.required))


def _select_alone(cells: Cells, recipe: Recipe) -> Selection:
    """From these cells alone, in folds of their own."""
    folds = split(cells, recipe.cv, recipe.seed) if recipe.method in WRAPPERS else Folds.whole(len(cells))
    return FoldSelector(cells, folds, recipe.pool).panels(recipe, [None])[0]
