"""Selecting genes from all the cells, and again without each fold, in passes that all these selections share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..engine import budget
from ..stats.grouped import cross_table
from ..stats.moments import Moments
from ..stats.pooling import pick
from .options import NO_GENES, WRAPPERS, SelectionOptions
from .panel.panel_design import design_panels
from .ranking import RANKINGS, rank_in_bands
from .result import Selection
from .searches.candidates import Candidates, CandidateSums, gather_sums
from .searches.elimination import DiscriminantSearch
from .searches.greedy import EstimatorSearch, Search, SearchPath, greedy_search, mrmr
from .searches.screening import Screen, Shortlist
from .splits import Cells, Folds, TooFewError, split

SHARED_FOLDS = range(4, 11)  # with fewer, those that remain are too few to cross-validate on; with more, sums grow
MOST_SHARED = 1.5  # searches share a pass if together they have at most this many times the candidates of one


class FoldSelector:
    """A source of selections that each leave out one fold. Sums are kept by fold, and each uses only its own."""

    def __init__(self, cells: Cells, folds: Folds) -> None:
        self.cells, self.folds = cells, folds
        self._kept: tuple[np.ndarray, Moments] | None = None  # some genes, and their moments by fold and class
        self._sums: CandidateSums | None = None

    def can_leave_out(self, options: SelectionOptions) -> bool:
        """Return whether a selection without one fold can use the other folds and their sums as they are."""
        if options.method in WRAPPERS:
            return self.folds.count in SHARED_FOLDS and not (isinstance(options.cv, str) and options.cv == "loo")
        return 1 < self.folds.count < SHARED_FOLDS.stop

    def select(self, options: SelectionOptions, left_out: Sequence[int | None]) -> list[Selection]:
        """Return the selection without each fold of `left_out`. None stands for the one from all the cells."""
        shared, found = [fold for fold in left_out if fold is None or self.can_leave_out(options)], {}
        if shared and options.method == "panel":
            found = dict(zip(shared, design_panels(self.cells, self.folds, options, shared), strict=True))
        elif shared:
            found = dict(zip(shared, self._search(options, shared), strict=True))
        return [
            found.get(fold) or select_alone(self.cells.take(self.folds.codes != fold), options) for fold in left_out
        ]

    def _moments_by_band(self, genes: np.ndarray, cells: Cells) -> Iterator[tuple[slice, Moments]]:
        """Yield the moments of each fold and class. Those that fit in one band are kept for the next call."""
        if self._kept is not None and np.isin(genes, self._kept[0]).all():
            kept, found = self._kept
            columns = slice(None) if len(genes) == len(kept) else np.searchsorted(kept, genes)
            yield slice(0, len(genes)), pick(found, genes=columns)
            return
        self._kept = None
        for band, found in cells.of_genes(genes).moments_by_band(self.folds):
            if band.stop - band.start == len(genes):
                self._kept = genes, found
            yield band, found

    def _search(self, options: SelectionOptions, left_out: list[int | None]) -> list[Selection]:
        allowed, sizes = options.allowed_genes(self.cells.matrix.shape[1]), cross_table(self.folds, self.cells.classes)
        cells = self.cells.for_moments(self.folds, len(allowed))
        trained_on = [[fold for fold in range(self.folds.count) if fold != each] for each in left_out]
        screens = [Screen(options, folds, allowed, sizes[folds].sum(axis=0)) for folds in trained_on]
        for band, by_fold in self._moments_by_band(allowed, cells):
            for screen in screens:
                screen.add(band, by_fold)
        shortlists = [screen.shortlist() for screen in screens]
        del screens, by_fold
        if options.method in RANKINGS:
            return [_selection(each, self._top(options, each), self._n_cells(each)) for each in shortlists]
        if options.method in WRAPPERS and options.estimator is not None:
            return [_selection(each, self._refit(options, each), self._n_cells(each)) for each in shortlists]

        genes = np.unique(np.concatenate([each.genes for each in shortlists]))
        if self._kept is None:
            self._kept = genes, cells.of_genes(genes).moments(self.folds)
        selections, shared = [], len(genes) <= MOST_SHARED * max(len(each.genes) for each in shortlists)
        for shortlist in shortlists:
            self._gather(genes if shared else shortlist.genes, options)
            selections.append(self._from_sums(options, shortlist))
        return selections

    def _gather(self, genes: np.ndarray, options: SelectionOptions) -> None:
        """Make the pass for the sums of these genes, unless an earlier one will do."""
        precise = options.method == "backward"
        if self._sums is None or (precise and not self._sums.precise) or not np.isin(genes, self._sums.genes).all():
            self._sums = None  # make room first
            self._sums = gather_sums(self.cells, self.folds, genes, options.random_state, precise=precise)

    def _n_cells(self, shortlist: Shortlist) -> int:
        return int(self.folds.sizes()[shortlist.folds].sum())

    def _training(self, shortlist: Shortlist) -> tuple[Cells, Folds]:
        rows = np.isin(self.folds.codes, shortlist.folds)
        folds = Folds(np.searchsorted(shortlist.folds, self.folds.codes[rows]), len(shortlist.folds), self.folds.single)
        return self.cells.take(rows).of_genes(shortlist.genes), folds

    def _top(self, options: SelectionOptions, shortlist: Shortlist) -> SearchPath:
        scores = shortlist.scores
        if options.method == "mutual_info":
            bands = rank_in_bands(self._training(shortlist)[0], options.method, options.n_bins)
            scores = np.concatenate([ranking.overall for _, ranking in bands])
        order = np.lexsort((-shortlist.fisher, -scores))
        order = np.append(shortlist.required, order[~np.isin(order, shortlist.required)])[: options.size]
        return SearchPath(order.tolist(), scores[order].tolist())

    def _refit(self, options: SelectionOptions, shortlist: Shortlist) -> SearchPath:
        (cells, folds), backward = self._training(shortlist), options.method == "backward"
        estimator, scoring = options.model(cells.names).estimator, options.search_scorer(cells.names)
        return _walk(
            EstimatorSearch(cells, folds, estimator, scoring, backward, options.random_state), options, shortlist
        )

    def _from_sums(self, options: SelectionOptions, shortlist: Shortlist) -> Selection:
        assert self._kept is not None
        assert self._sums is not None
        budget.give_back(collect=False)
        (genes, by_fold), names = self._kept, self.cells.names
        by_fold = pick(by_fold, shortlist.folds, np.searchsorted(genes, shortlist.genes))
        candidates = Candidates(self._sums, shortlist.folds, shortlist.genes, by_fold)
        if options.method == "mrmr":
            path = mrmr(candidates, shortlist.fisher, shortlist.required, options.size)
            return _selection(shortlist, path, self._n_cells(shortlist))
        model, scoring, backward = options.model(names), options.search_scorer(names), options.method == "backward"
        path = _walk(DiscriminantSearch(candidates, model, scoring, backward, self.folds.single), options, shortlist)
        return _selection(shortlist, path, sum(len(fold.labels) for fold in candidates.folds))


def _walk(search: Search, options: SelectionOptions, shortlist: Shortlist) -> SearchPath:
    backward = options.method == "backward"
    return greedy_search(search, shortlist.fisher, shortlist.required, backward, options.n_features, options.tol)


def _selection(shortlist: Shortlist, path: SearchPath, n_scored_cells: int) -> Selection:
    moved, steps = shortlist.genes[path.moved], np.arange(len(path.scores))
    genes, sizes, removed = moved, steps + 1, NO_GENES
    if path.backward:
        by_fisher = shortlist.genes[np.argsort(-shortlist.fisher, kind="stable")]
        genes, sizes, removed = by_fisher[~np.isin(by_fisher, moved)], len(shortlist.genes) - steps, moved
    stopped = None if path.last_gain is None else int(sizes[path.last_gain])
    counts = shortlist.n_eligible, len(shortlist.genes), n_scored_cells
    return Selection(genes, np.array(path.scores), sizes, removed, *counts, stopped_gaining_at=stopped)


def select_alone(cells: Cells, options: SelectionOptions) -> Selection:
    """Select from these cells in passes and folds of their own."""
    folds = split(cells, options.cv, options.random_state) if options.method in WRAPPERS else Folds.whole(len(cells))
    return FoldSelector(cells, folds).select(options, [None])[0]


def genes_by_fold(cells: Cells, folds: Folds, options: SelectionOptions) -> list[np.ndarray]:
    """Return, for each fold, the genes that are selected without it."""
    each, options = folds.expanded("the selection"), replace(options, cv=options.repeatable_cv)
    try:
        return [selection.genes for selection in FoldSelector(cells, each).select(options, range(each.count))]
    except TooFewError as error:
        raise TooFewError(
            f"These genes were selected with the same labels, and the {len(cells)} cells or samples are too few to "
            "repeat that inside each fold, so they have no fair score. Add more of them or more donors, or select by "
            "a ranking, such as method='fisher'."
        ) from error
