"""Selecting genes from all the cells, and again without each fold, in passes that all these selections share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..engine import budget
from ..errors import InputError
from ..stats.moments import Moments
from ..stats.pooling import pick, pooled
from .options import NO_GENES, WRAPPERS, SelectionOptions
from .ranking import RANKINGS, best_of_each_class, default_edges, from_moments, mutual_info
from .searches.candidates import Candidates, CandidateSums, gather_sums
from .searches.elimination import DiscriminantSearch
from .searches.greedy import EstimatorSearch, Search, SearchPath, greedy_search, mrmr
from .splits import Cells, Folds, split

CANDIDATES_A_CLASS, FEWEST_CANDIDATES, MOST_CANDIDATES = 50, 500, 2000
SLOW_CANDIDATES = 200  # for a backward search or an estimator
UNNARROWED_VALUES = 2**22  # cells × genes
SHARED_FOLDS = range(4, 11)  # with fewer, those that remain are too few to cross-validate on; with more, sums grow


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


@dataclass(frozen=True)
class _Shortlist:
    """The folds that one selection may learn from, and its candidate genes with their Fisher scores."""

    folds: list[int]
    genes: np.ndarray
    required: np.ndarray  # positions in `genes`
    fisher: np.ndarray
    n_eligible: int


class FoldSelector:
    """A source of selections that each leave out one fold. Sums are kept by fold, and each uses only its own."""

    def __init__(self, cells: Cells, folds: Folds, genes: np.ndarray | None = None) -> None:
        """Only `genes` are read. They must be sorted."""
        self.cells, self.folds = cells, folds
        self.genes = np.arange(cells.matrix.shape[1]) if genes is None else genes
        self._sums: CandidateSums | None = None

    @cached_property
    def moments(self) -> Moments:
        """The moments of each fold, class and gene."""
        return self.cells.of_genes(self.genes).moments(self.folds)

    def can_leave_out(self, options: SelectionOptions) -> bool:
        """Return whether a selection without one fold can use the other folds and their sums as they are."""
        if options.method in WRAPPERS:
            return self.folds.count in SHARED_FOLDS and not (isinstance(options.cv, str) and options.cv == "loo")
        return 1 < self.folds.count < SHARED_FOLDS.stop

    def select(self, options: SelectionOptions, left_out: Sequence[int | None]) -> list[Selection]:
        """Return the selection without each fold of `left_out`. None stands for the one from all the cells."""
        shared = [fold for fold in left_out if fold is None or self.can_leave_out(options)]
        shortlists = [self._shortlist(options, fold) for fold in shared]
        if shortlists and (options.method == "mrmr" or (options.method in WRAPPERS and options.estimator is None)):
            genes, precise = (
                np.unique(np.concatenate([each.genes for each in shortlists])),
                options.method == "backward",
            )
            if precise or self._sums is None or not np.isin(genes, self._sums.genes).all():
                self._sums = None  # make room first
                self._sums = gather_sums(self.cells, self.folds, genes, options.random_state, precise=precise)
        found = {fold: self._choose(options, shortlist) for fold, shortlist in zip(shared, shortlists, strict=True)}
        return [
            found.get(fold) or _select_alone(self.cells.take(self.folds.codes != fold), options) for fold in left_out
        ]

    def _shortlist(self, options: SelectionOptions, left_out: int | None) -> _Shortlist:
        folds = [fold for fold in range(self.folds.count) if fold != left_out]
        classes = pooled(self.moments, folds)
        eligible, required = pooled(classes).scatter > 0, np.searchsorted(self.genes, options.keep)
        if options.max_expression is not None:
            eligible &= classes.mean[classes.n[:, 0] > 0].max(axis=0) <= options.max_expression
        eligible[required] = False
        genes, n_eligible = np.flatnonzero(eligible), int(eligible.sum()) + len(options.keep)
        if not n_eligible:
            raise InputError("No gene that varies is left to choose. Loosen candidates=, exclude= or max_expression=.")
        if options.method not in RANKINGS and n_eligible > (most := _most_candidates(options, classes.n, n_eligible)):
            genes = genes[best_of_each_class(pick(classes, genes=genes), most - len(required))]
        genes = np.union1d(genes, required)
        fisher = from_moments(pick(classes, genes=genes), "fisher").overall
        return _Shortlist(folds, self.genes[genes], np.searchsorted(genes, required), fisher, n_eligible)

    def _training(self, shortlist: _Shortlist) -> tuple[Cells, Folds]:
        rows = np.isin(self.folds.codes, shortlist.folds)
        folds = Folds(np.searchsorted(shortlist.folds, self.folds.codes[rows]), len(shortlist.folds), self.folds.single)
        return self.cells.take(rows), folds

    def _choose(self, options: SelectionOptions, shortlist: _Shortlist) -> Selection:
        columns, backward = np.searchsorted(self.genes, shortlist.genes), options.method == "backward"
        n_scored = int(self.moments.n[shortlist.folds].sum())
        model, scoring = options.model(self.cells.names), options.scorer(self.cells.names)
        search: Search
        budget.give_back(collect=False)
        if options.method in RANKINGS:
            path = self._top(options, shortlist, pick(pooled(self.moments, shortlist.folds), genes=columns))
        elif options.method in WRAPPERS and options.estimator is not None:
            cells, folds = self._training(shortlist)
            cells = cells.of_genes(shortlist.genes)
            search = EstimatorSearch(cells, folds, model.estimator, scoring, backward, options.random_state)
            path = greedy_search(
                search, shortlist.fisher, shortlist.required, backward, options.n_features, options.tol
            )
        else:
            assert self._sums is not None
            candidates = Candidates(
                self._sums, shortlist.folds, shortlist.genes, pick(self.moments, shortlist.folds, columns)
            )
            if options.method == "mrmr":
                path = mrmr(candidates, shortlist.fisher, shortlist.required, options.size)
            else:
                search = DiscriminantSearch(candidates, model, scoring, backward, self.folds.single)
                path = greedy_search(
                    search, shortlist.fisher, shortlist.required, backward, options.n_features, options.tol
                )
                n_scored = sum(len(fold.labels) for fold in candidates.folds)
        moved, steps = shortlist.genes[path.moved], np.arange(len(path.scores))
        genes, sizes, removed = moved, steps + 1, NO_GENES
        if backward:
            by_fisher = shortlist.genes[np.argsort(-shortlist.fisher, kind="stable")]
            genes, sizes, removed = by_fisher[~np.isin(by_fisher, moved)], len(shortlist.genes) - steps, moved
        return Selection(
            genes, np.array(path.scores), sizes, removed, shortlist.n_eligible, len(shortlist.genes), n_scored
        )

    def _top(self, options: SelectionOptions, shortlist: _Shortlist, classes: Moments) -> SearchPath:
        if options.method == "mutual_info":
            cells = self._training(shortlist)[0].of_genes(shortlist.genes)
            scores = mutual_info(cells, default_edges(cells, options.n_bins)).overall
        else:
            scores = from_moments(classes, options.method).overall
        order = np.lexsort((-shortlist.fisher, -scores))
        order = np.append(shortlist.required, order[~np.isin(order, shortlist.required)])[: options.size]
        return SearchPath(order.tolist(), scores[order].tolist())


def _most_candidates(options: SelectionOptions, class_sizes: np.ndarray, n_genes: int) -> int:
    """Return how many genes a search may try. One far down every class's ranking wins a step mostly by luck."""
    if options.method == "backward" or (options.method == "forward" and options.estimator is not None):
        default = SLOW_CANDIDATES
    elif n_genes <= MOST_CANDIDATES or n_genes * class_sizes.sum() <= UNNARROWED_VALUES:
        default = n_genes
    else:
        default = min(max(CANDIDATES_A_CLASS * int((class_sizes > 0).sum()), FEWEST_CANDIDATES), MOST_CANDIDATES)
    size = options.n_features or 0
    return max(options.max_candidates or max(default, 2 * size), size, len(options.keep))


def _select_alone(cells: Cells, options: SelectionOptions) -> Selection:
    """Select from these cells in passes and folds of their own."""
    folds = split(cells, options.cv, options.random_state) if options.method in WRAPPERS else Folds.whole(len(cells))
    return FoldSelector(cells, folds, options.allowed_genes(cells.matrix.shape[1])).select(options, [None])[0]
