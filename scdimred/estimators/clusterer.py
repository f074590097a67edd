"""The neighbour graph and Leiden clustering, as a scikit-learn clusterer."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from ..clustering.auto import Pieces, join_pieces
from ..clustering.leiden import leiden_each
from ..clustering.sizes import renumber_by_size
from ..clustering.tree import LEVELS
from ..decomposition.pca import PCA
from ..errors import InputError, check_choice, check_numbers
from ..graph.build import SMALLEST_SKETCH, Graph, sketch_graph, whole_graph
from ..graph.effort import Accuracy
from ..graph.placement import vote_labels
from ..graph.points import METRICS, Points
from ..integration.transfer import landmarks, neighbors_in
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding
from ..matrix.scan import load_dense
from ..stats.moments import Groups
from .base import Data, MatrixEstimator, Seed, kind_of, renaming, seed_from

WIDEST_EMBEDDING = 200  # columns; a wider X is taken for expression


class Leiden(ClusterMixin, MatrixEstimator):
    """Cluster the cells by their neighbour graph, as `pp.neighbors` and `tl.leiden` do.

    `fit` sets `labels_`, with 0 for the largest cluster, and `n_clusters_`. `recall_` is the measured share of the true
    neighbours that were found. `route_` is "whole", or "sketch" with `sketch_size`.

    Parameters
    ----------
    resolution
        Higher gives more clusters. "auto" chooses the clusters itself, keeping the splits that are likely to separate
        cell types. It judges them by marker genes if X holds logged expression, and otherwise by the gaps between
        clusters.
    n_neighbors
        The number of neighbours, counting the cell itself.
    n_pcs
        Search for neighbours in this many principal components of X, or with 0 in X itself. Default: X itself if it
        has up to 200 columns, and otherwise 50 components.
    metric, sketch_size
        As for `pp.neighbors`.
    n_iterations
        Rounds of the algorithm; -1 goes on while modularity rises.
    random_state
        Seed of the search and of the order in which cells are visited.
    """

    def __init__(
        self,
        resolution: float | Literal["auto"] = 1.0,
        *,
        n_neighbors: int = 15,
        n_pcs: int | None = None,
        metric: str = "euclidean",
        sketch_size: int | None = None,
        n_iterations: int = 2,
        random_state: Seed = 0,
    ) -> None:
        self.resolution = resolution
        self.n_neighbors = n_neighbors
        self.n_pcs = n_pcs
        self.metric = metric
        self.sketch_size = sketch_size
        self.n_iterations = n_iterations
        self.random_state = random_state

    def fit(self, X: Data, y: object = None) -> Self:
        """Cluster the cells. `y` is ignored."""
        self._check_parameters()
        _, matrix = self._read(X, reset=True, min_cells=2)
        self._seed, self._k = seed_from(self.random_state), min(self.n_neighbors, matrix.shape[0]) - 1
        if self.n_neighbors > matrix.shape[0]:
            warnings.warn(
                f"n_neighbors={self.n_neighbors} was lowered to {matrix.shape[0]}, the number of samples in X.",
                stacklevel=2,
            )
        reduces = matrix.shape[1] > WIDEST_EMBEDDING if self.n_pcs is None else self.n_pcs > 0
        self._pca = PCA(self.n_pcs, seed=self._seed) if reduces else None
        with renaming(n_comps="n_pcs"):
            points = self._pca.fit_transform(matrix) if self._pca else _DenseRows(matrix)
        graph, accuracy = self._graph(points)
        self.recall_, self.route_, self.labels_ = accuracy.recall, graph.route, self._cluster(graph, points, matrix)
        voters = landmarks(points, self._seed) if graph.rows is None else graph.rows
        self._nodes, self._node_labels = Points(points, "euclidean").take(voters), self.labels_[voters]
        self.n_clusters_ = int(self.labels_.max()) + 1
        return self

    def predict(self, X: Data) -> np.ndarray:
        """Return each cell's cluster, by a vote of its nearest fitted cells. It may differ from `labels_`."""
        check_is_fitted(self, "labels_")
        _, matrix = self._read(X, reset=False)
        points = self._pca.transform(matrix) if self._pca else _DenseRows(matrix)
        neighbors, _ = neighbors_in(self._nodes, points, self._k, self._seed, self.metric)
        return vote_labels(self._node_labels, neighbors)

    def _check_parameters(self) -> None:
        if self.resolution != "auto":
            check_numbers(0, resolution=self.resolution)
        check_numbers(2, whole=True, n_neighbors=self.n_neighbors)
        check_numbers(0, whole=True, n_pcs=self.n_pcs or 0)
        check_choice("metric", self.metric, METRICS)
        if self.sketch_size is not None:
            check_numbers(SMALLEST_SKETCH, whole=True, sketch_size=self.sketch_size)
        if not isinstance(self.n_iterations, Integral) or self.n_iterations == 0:
            raise InputError(f"n_iterations={self.n_iterations!r} must be 1 or more, or -1 for no limit.")

    def _graph(self, points: Embedding) -> tuple[Graph, Accuracy]:
        if self.sketch_size and self.sketch_size < points.shape[0]:
            return sketch_graph(points, self.sketch_size, self._k, self.metric, self._seed)
        graph, _, accuracy = whole_graph(points, self._k, self.metric, self._seed)
        return graph, accuracy

    def _cluster(self, graph: Graph, points: Embedding, matrix: Matrix) -> np.ndarray:
        if self.resolution != "auto":
            (labels,) = leiden_each(
                graph.connectivities, [float(self.resolution)], n_iterations=self.n_iterations, seed=self._seed
            )
            renumber_by_size(labels := graph.extend_labels(labels))
            return labels
        values = matrix.unscaled().take(slice(None) if graph.rows is None else graph.rows)
        expression = values.unlogged(held.base) if (held := kind_of(values)).kind == "log" else None
        pieces = Pieces.of(graph.connectivities, graph.in_graph(points), expression, self.n_iterations, self._seed)
        leaves = graph.extend_labels(pieces.labels)
        tree = join_pieces(pieces, Groups(leaves, pieces.labels.max() + 1).sizes()).tree
        return tree.cut(tree.n_clusters_at(LEVELS[""]))[leaves].astype(np.int32)


@dataclass(frozen=True)
class _DenseRows:
    """A Matrix as an embedding, whose rows are loaded as they are asked for."""

    matrix: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return load_dense(self.matrix.take(rows))
