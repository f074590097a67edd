"""Selections and rankings as fitted objects, with `fit` and `transform`."""

from typing import Self

import numpy as np

from ..errors import InputError, check_choice, check_count
from ..matrix.matrix import Matrix
from ..stats.pooling import pooled
from .by_fold import FoldSelector, Selection
from .evaluation.held_out import HeldOut, select_and_score
from .options import SelectionOptions
from .ranking import RANKINGS, Ranking, default_edges, f_test_pvalues, from_moments, mutual_info
from .splits import Cells, Folds, Labels, TooFewError

MOST_BINS = 256


class GeneSelector:
    """A choice of genes by any method of `tl.select_features`.

    After `fit`, `selection` holds the genes. With `held_out=True`, `held_out` is the score of the same choice on
    cells that it never saw, or a sentence on why the rows allow no such score.
    """

    selection: Selection
    held_out: HeldOut | str | None

    def __init__(self, options: SelectionOptions) -> None:
        self.options = options

    def fit(self, matrix: Matrix, labels: Labels, groups: Labels | None = None, *, held_out: bool = False) -> Self:
        """Choose the genes. `labels` and `groups` give each row's class and donor."""
        self.selection, self.held_out = select_and_score(Cells.of(matrix, labels, groups), self.options, held_out)
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        """Return the chosen genes of the matrix, in the order of its columns. Nothing is read."""
        return matrix.take(genes=np.sort(self.selection.genes))

    def genes_by_fold(self, cells: Cells, folds: Folds) -> list[np.ndarray]:
        """Return, for each fold, the genes that `fit` chooses without it. The folds share their passes."""
        each = folds.expanded("the selection")
        selector = FoldSelector(cells, each, self.options.allowed_genes(cells.matrix.shape[1]))
        try:
            return [selection.genes for selection in selector.select(self.options, range(each.count))]
        except TooFewError as error:
            raise TooFewError(
                f"These genes were selected with the same labels, and the {len(cells)} rows are too few to repeat "
                "that inside each fold, so they have no fair score. Add rows or donors, or select by a ranking."
            ) from error


class GeneRanker:
    """A score for each gene by itself, by any method of `tl.rank_features`.

    After `fit`, `scores` holds them. "f_test" also sets `pvalues`, and "mutual_info" the `edges` of its bins.
    """

    scores: Ranking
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
        if self.method == "mutual_info":
            self.edges = default_edges(cells, self.n_bins)
            self.scores = mutual_info(cells, self.edges)
        else:
            self.scores = from_moments(pooled(cells.moments(Folds.whole(len(cells)))), self.method)
        if self.method == "f_test":
            self.pvalues = f_test_pvalues(self.scores.overall, cells.sizes)
        return self

    @property
    def order(self) -> np.ndarray:
        """All genes, from the best to the worst."""
        return np.argsort(-self.scores.overall, kind="stable")

    def transform(self, matrix: Matrix, n_features: int | None = None) -> Matrix:
        """Return the best `n_features` genes of the matrix, in the order of its columns. Nothing is read."""
        return matrix.take(genes=np.sort(self.order[:n_features]))
