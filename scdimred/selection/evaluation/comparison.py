"""Several ways of reducing the genes, scored on the same folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from ...clustering.kmeans import fit_kmeans
from ...decomposition.pca import PCA
from ...engine import budget
from ...matrix.matrix import Matrix
from ...matrix.scan import load_sparse
from ...matrix.source import array_source
from ...metrics.agreement import clustering_scores
from ...metrics.classification import ClassCounts, Scoring
from ...stats.moments import moments
from ..by_fold import FoldSelector
from ..classifiers.prediction import GenesByFold, needs_diagonal, predict_folds
from ..options import METHODS, SelectionOptions
from ..ranking import most_variable
from ..splits import Cells, Folds

COMPARABLE = ("all", "variance", "highly_variable", *METHODS, "pca", "random")
SCORES = ("balanced_accuracy", "accuracy", "f1_macro")
PCA_GENES = 2000
CLUSTERED_CELLS = 5000  # over all the folds
FEWEST_CLUSTERED = 10  # in a fold
SHARED_GENES = 1500  # rows are scored together until their genes come to this many


@dataclass(frozen=True)
class _Row:
    method: str
    size: int
    genes: GenesByFold  # columns of the embedding, for PCA
    seconds: float


class _Comparison:
    def __init__(self, cells: Cells, folds: Folds, options: SelectionOptions, sizes: Sequence[int]) -> None:
        self.cells, self.folds, self.options, self.sizes = cells, folds, options, sizes
        self.tested, self.selector = range(folds.count), FoldSelector(cells, folds)
        self.model = options.model(cells.names)
        started = perf_counter()
        self.spread = moments(cells.matrix).scatter
        self.shared_seconds = perf_counter() - started
        self.varying = np.flatnonzero(self.spread > 0)
        self.embedded = cells

    def _by_variance(self) -> np.ndarray:
        return most_variable(self.cells.matrix, self.spread, None)

    def _by_dispersion(self) -> np.ndarray:
        return most_variable(self.cells.matrix, self.spread, self.options.log_base)

    def _components(self) -> np.ndarray:
        genes = self._by_dispersion()[:PCA_GENES]
        matrix = self.cells.matrix.take(genes=np.sort(genes))
        wanted = min(max(self.sizes), len(self.cells) - 1, len(genes))
        embedding = PCA(wanted if wanted > 50 else None, scale=True, seed=self.options.random_state).fit_transform(
            matrix
        )
        self.embedded = replace(self.cells, matrix=Matrix.of(array_source("the principal components", embedding)))
        return np.arange(embedding.shape[1])

    def _orders(self, method: str, size: int) -> list[np.ndarray]:
        """Return, for each fold, the columns in the order that the method takes them."""
        if method in METHODS:
            return [
                each.genes
                for each in self.selector.select(replace(self.options, method=method, n_features=size), self.tested)
            ]
        if method == "random":
            return [
                rng.permutation(self.varying)
                for rng in np.random.default_rng(self.options.random_state).spawn(self.folds.count)
            ]
        unsupervised = {"variance": self._by_variance, "highly_variable": self._by_dispersion, "pca": self._components}
        return [unsupervised[method]()] * self.folds.count

    def rows(self, method: str) -> list[_Row]:
        if method == "all":
            return [_Row(method, n := len(self.spread), dict.fromkeys(self.tested, np.arange(n)), 0.0)]
        orders: list[np.ndarray] = []
        rows, seconds = {}, 0.0
        for size in sorted(self.sizes, reverse=True):
            if not orders or method == "backward":  # in every other method, a smaller panel begins a larger one
                started, orders = perf_counter(), self._orders(method, size)
                seconds = perf_counter() - started
            size = min(size, *map(len, orders))
            rows[size] = _Row(method, size, dict(enumerate(order[:size] for order in orders)), seconds)
        return list(rows.values())[::-1]

    def kind(self, row: _Row) -> tuple[bool, bool]:
        """Return whether the row is of components, and whether its model is diagonal."""
        diagonal = row.method == "all" or needs_diagonal(self.cells, self.folds, row.size, self.model)
        return row.method == "pca", diagonal

    def evaluate(self, rows: list[_Row]) -> list[dict[str, Any]]:
        """Score rows of one `kind`, in passes that they share."""
        is_pca, diagonal = self.kind(rows[0])
        cells = self.embedded if is_pca else self.cells
        predictions = predict_folds(cells, self.folds, [row.genes for row in rows], self.model, diagonal=diagonal)
        results = []
        for number, (row, agreement) in enumerate(zip(rows, self._agreements(cells, rows), strict=True)):
            confusions = predictions.confusions(cells, self.folds, number)
            result: dict[str, Any] = {"method": row.method, "dimensions": row.size, "bytes": 4 * len(cells) * row.size}
            result |= {name: float(Scoring(name)(ClassCounts.of(confusions.sum(axis=0)))) for name in SCORES}
            result |= {"balanced_accuracy_std": Scoring()(ClassCounts.of(confusions)).std(ddof=1)} | agreement
            results.append(result | {"seconds": row.seconds, "model": self.model.name(diagonal)})
        return results

    def _agreements(self, cells: Cells, rows: list[_Row]) -> list[dict[str, float]]:
        """Return how well k-means on each fold's held-out cells matches their classes, averaged over the folds."""
        found: list[list[dict[str, Any]]] = [[] for _ in rows]
        rng, most = np.random.default_rng(self.options.random_state), CLUSTERED_CELLS // max(self.folds.count, 5)
        samples = [np.sort(rng.permutation(np.flatnonzero(self.folds.codes == fold))[:most]) for fold in self.tested]
        genes, chosen = _union(rows), np.sort(np.concatenate(samples))
        budget.require(12 * (len(chosen) + most) * len(genes) // 4, "Clustering the held-out cells")
        values = load_sparse(cells.matrix.take(chosen, genes))
        for fold, sample in enumerate(samples):
            labels, own = cells.classes.codes[sample], values[np.searchsorted(chosen, sample)]
            if len(sample) >= FEWEST_CLUSTERED and 1 < (count := len(np.unique(labels))) < len(sample):
                for row, scores_by_fold in zip(rows, found, strict=True):
                    points = _compact(own[:, np.searchsorted(genes, row.genes[fold])])
                    clusters = fit_kmeans(points, count, n_init=3, seed=self.options.random_state).labels
                    scores_by_fold.append(clustering_scores(labels, clusters))
        names = ["rand_index", "adjusted_rand_index"]
        return [pd.DataFrame(each, columns=names, dtype=float).mean().to_dict() for each in found]


def _compact(values: Any) -> np.ndarray:
    """Return dense points with the same distances, in no more dimensions than there are points."""
    points = values.toarray()
    points -= points.mean(axis=0, dtype=np.float64)
    if points.shape[1] <= len(points):
        return points
    lengths, directions = np.linalg.eigh(points @ points.T)
    return directions * np.sqrt(np.maximum(lengths, 0))


def _union(rows: list[_Row]) -> np.ndarray:
    return np.unique(np.concatenate([genes for row in rows for genes in row.genes.values()]))


def compare_methods(
    cells: Cells,
    folds: Folds,
    methods: Sequence[str],
    sizes: Sequence[int],
    options: SelectionOptions,
) -> tuple[pd.DataFrame, float]:
    """Return the table of scores, and the seconds of the pass that its rows share."""
    comparison = _Comparison(cells, folds, options, sizes)
    batches: dict[tuple[bool, bool], list[list[_Row]]] = {}
    for row in (row for method in methods for row in comparison.rows(method)):
        alike = batches.setdefault(comparison.kind(row), [])
        if alike and len(_union([*alike[-1], row])) <= SHARED_GENES:
            alike[-1].append(row)
        else:
            alike.append([row])
    del comparison.selector  # its sums are large
    results = [result for alike in batches.values() for batch in alike for result in comparison.evaluate(batch)]
    results.sort(key=lambda result: (methods.index(result["method"]), result["dimensions"]))
    return pd.DataFrame(results).astype({"method": object, "model": object}), comparison.shared_seconds
