"""Selections and rankings as fitted objects, with `fit` and `transform`."""

from typing import Self

import numpy as np

from ..engine.scratch import ScratchArray, allocate
from ..errors import InputError, check_choice, check_count
from ..matrix.matrix import Matrix
from .by_fold import select_alone
from .evaluation.cross_validation import Validation
from .evaluation.held_out import select_and_score
from .options import SelectionOptions
from .panel.unlabelled import design_without_labels
from .ranking import RANKINGS, f_test_pvalues, rank_in_bands
from .result import Selection
from .searches.screening import BestByClass
from .splits import Cells, Labels, coded

MOST_BINS = 256
LISTED_BY_CLASS = 100


class GeneSelector:
    """A choice of genes by any method of `tl.select_features`.

    After `fit`, `selection` holds the genes. With `held_out=True`, `held_out` is the cross-validation of the same
    choice, or a sentence on why the rows allow none.
    """

    selection: Selection
    held_out: Validation | str | None = None

    def __init__(self, options: SelectionOptions) -> None:
        self.options = options

    def fit(
        self,
        matrix: Matrix,
        labels: Labels | None = None,
        groups: Labels | None = None,
        *,
        held_out: bool = False,
        n_permutations: int = 0,
        curve: bool = False,
    ) -> Self:
        """Choose the genes. `labels` and `groups` give each row's class and donor. Only "panel" needs no labels."""
        options, self.held_out = self.options, None
        if labels is None:
            if options.method != "panel":
                raise InputError(f"method={options.method!r} needs labels=. Only 'panel' works without them.")
            donors = None if groups is None else coded(groups, matrix.shape[0], "groups")[0]
            self.selection = design_without_labels(matrix, donors, options)
        elif held_out:
            cells = Cells.of(matrix, labels, groups)
            self.selection, self.held_out = select_and_score(cells, options, n_permutations, curve)
        else:
            self.selection = select_alone(Cells.of(matrix, labels, groups), options)
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        """Return the chosen genes of the matrix, in the order of its columns. Nothing is read."""
        return matrix.take(genes=np.sort(self.selection.genes))


class GeneRanker:
    """A score for each gene by itself, by any method of `tl.rank_features`.

    After `fit`, `scores` has one for each gene, `by_class` is genes × classes (on disk if it is too large for the
    budget), and `best` lists each class's best genes. "f_test" also sets `pvalues`, and "mutual_info" its `edges`.
    """

    scores: np.ndarray
    by_class: np.ndarray | ScratchArray
    best: BestByClass
    pvalues: np.ndarray | None = None
    edges: np.ndarray | None = None

    def __init__(self, method: str = "fisher", n_bins: int | None = None) -> None:
        check_choice("method", method, RANKINGS)
        check_count("n_bins", n_bins)
        if n_bins is not None and (method != "mutual_info" or n_bins > MOST_BINS):
            raise InputError(f"n_bins= applies to method='mutual_info', and may be at most {MOST_BINS}.")
        self.method, self.n_bins = method, n_bins

    def fit(self, matrix: Matrix, labels: Labels) -> Self:
        """Score the genes, in one pass. `labels` gives each row's class."""
        cells = Cells.of(matrix, labels)
        n_genes, n_classes, edges = matrix.shape[1], cells.classes.count, []
        self.scores, self.by_class = np.empty(n_genes), allocate((n_genes, n_classes), np.float64)
        self.best = BestByClass(n_classes, LISTED_BY_CLASS)
        for band, ranking in rank_in_bands(cells, self.method, self.n_bins):
            self.scores[band], self.by_class[band] = ranking.overall, ranking.by_class.T
            self.best.add(np.arange(band.start, band.stop), ranking.by_class)
            edges += [] if ranking.edges is None else [ranking.edges]
        if edges:
            self.edges = np.vstack(edges)
        if self.method == "f_test":
            self.pvalues = f_test_pvalues(self.scores, cells.sizes)
        return self

    @property
    def order(self) -> np.ndarray:
        """All genes, from the best to the worst."""
        return np.argsort(-self.scores, kind="stable")

    def transform(self, matrix: Matrix, n_features: int | None = None) -> Matrix:
        """Return the best `n_features` genes of the matrix, in the order of its columns. Nothing is read."""
        return matrix.take(genes=np.sort(self.order[:n_features]))
