"""The cell types before any correction: those that batches share show their shift, and the others must be kept."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..clustering.auto import Pieces, join_pieces
from ..clustering.batches import FEWEST_CELLS
from ..clustering.tree import LEVELS
from ..engine.scratch import read_rows
from ..engine.threads import thread_map
from ..graph.build import whole_graph
from ..graph.points import Points
from ..matrix.matrix import Matrix
from ..stats.moments import Groups

SAMPLE_CELLS = 20_000
N_NEIGHBORS = 14
OWN_SHARE = 0.9  # of a cluster's cells in one batch, for a type that only that batch may have
RIVAL_DISTANCE = 1.5  # times a cluster's own distance from the cells of other batches


@dataclass(frozen=True)
class Aligned:
    """An embedding less one shift for each batch of each column, computed as it is read."""

    points: Any
    shifts: list[tuple[Groups, np.ndarray]]

    @property
    def shape(self) -> tuple[int, int]:
        return self.points.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return read_rows(self.points, rows) - sum(table[column.codes[rows]] for column, table in self.shifts)


@dataclass(frozen=True)
class Populations:
    """The clusters of a sample of the cells before correction."""

    rows: np.ndarray
    points: np.ndarray
    clusters: np.ndarray
    piece_centers: np.ndarray
    piece_clusters: np.ndarray
    likeness: np.ndarray  # between clusters, and infinite for a cluster with itself

    @classmethod
    def of(cls, embedding: Any, expression: Matrix | None, seed: int) -> Self:
        source = Points(embedding, "euclidean")
        points = source.take(rows := source.draw(SAMPLE_CELLS, np.random.default_rng(seed)))
        graph = whole_graph(points, min(N_NEIGHBORS, len(rows) - 1), "euclidean", seed)[0]
        pieces = Pieces.of(graph.connectivities, points, expression and expression.take(rows), 2, seed)
        tree = join_pieces(pieces, np.bincount(pieces.labels)).tree
        clusters = tree.cut(tree.n_clusters_at(LEVELS[""]))
        shares = np.eye(clusters.max() + 1)[:, clusters[pieces.joinable]] * pieces.places.sizes
        shares /= shares.sum(axis=1, keepdims=True).clip(1)
        np.fill_diagonal(likeness := shares @ pieces.likeness @ shares.T, np.inf)
        return cls(rows, points, clusters[pieces.labels], pieces.places.means, clusters[pieces.joinable], likeness)

    def aligned(self, embedding: Any, columns: list[Groups]) -> Aligned:
        """With each batch moved by its mean distance from the others within clusters. Unshared clusters have no say."""
        points, shifts, n_clusters = self.points, list[tuple[Groups, np.ndarray]](), self.clusters.max() + 1
        for column in columns:
            codes = column.codes[self.rows]
            counts = sp.coo_array((np.ones(len(codes)), (self.clusters, codes)), (n_clusters, column.count)).toarray()
            shared = counts.max(axis=1) < OWN_SHARE * counts.sum(axis=1)
            cells, table = np.flatnonzero(shared[self.clusters]), np.zeros((column.count, points.shape[1]), np.float32)
            residuals = points[cells] - pd.DataFrame(points[cells]).groupby(self.clusters[cells]).transform("mean")
            np.add.at(table, codes[cells], residuals.to_numpy())
            table /= (counts[shared].sum(axis=0) + FEWEST_CELLS)[:, None]  # a few cells move their batch less
            points, shifts = points - table[codes], [*shifts, (column, table)]
        return Aligned(embedding, shifts)

    def own_types(self, corrected: np.ndarray, batches: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """By batch and cluster, the shift for each type that only that batch has. The arguments are of the sample.

        A cluster of one batch is that batch's own if the cluster of other batches on which it has landed is more like
        another cluster of this batch that landed about as near. It gets that one's shift, and keeps its place
        beside it.
        """
        found = {}
        for cluster in np.unique(self.clusters):
            counts = np.bincount(batches[self.clusters == cluster])
            if counts.max() < max(OWN_SHARE * counts.sum(), FEWEST_CELLS):
                continue
            inside = batches == (batch := int(counts.argmax()))
            ours, theirs = self._centroids(corrected, inside), self._centroids(corrected, ~inside)
            if theirs:
                host = min(theirs, key=lambda other: np.square(theirs[other] - ours[cluster]).sum())
                distances = {other: np.linalg.norm(center - theirs[host]) for other, center in ours.items()}
                rivals = [other for other in ours if distances[other] <= RIVAL_DISTANCE * distances[cluster]]
                partner = max(rivals, key=self.likeness[host].__getitem__)
                if partner != cluster:
                    found[batch, int(cluster)] = ours[partner] - self._centroids(self.points, inside)[partner]
        return found

    def _centroids(self, points: np.ndarray, cells: np.ndarray) -> dict[int, np.ndarray]:
        large = np.flatnonzero(np.bincount(self.clusters[cells]) >= FEWEST_CELLS)
        return {cluster: points[cells & (self.clusters == cluster)].mean(axis=0) for cluster in large.tolist()}

    def keep_own_types(self, original: Any, corrected: Any, batches: Groups) -> int:
        """Give their cells those shifts in `corrected`, in place of Harmony's. Returns how many cells that is."""
        from scipy.spatial.distance import cdist  # slow to import, and most runs do not need it

        shifts = self.own_types(Points(corrected, "euclidean").take(self.rows), batches.codes[self.rows])
        source, owners = Points(original, "euclidean"), [batch for batch, _ in shifts]

        def restore(block: slice) -> int:
            codes = batches.codes[block]
            if not len(rows := np.flatnonzero(np.isin(codes, owners))):
                return 0
            points, moved, count = source[block][rows], np.array(corrected[block]), 0
            clusters = self.piece_clusters[cdist(points, self.piece_centers, "sqeuclidean").argmin(axis=1)]
            sampled = np.isin(rows + block.start, self.rows)
            clusters[sampled] = self.clusters[np.searchsorted(self.rows, rows[sampled] + block.start)]
            for (batch, cluster), shift in shifts.items():
                own = (codes[rows] == batch) & (clusters == cluster)
                moved[rows[own]], count = points[own] + shift, count + int(own.sum())
            corrected[block] = moved
            return count

        task_bytes = 8 * source.blocks()[0].stop * (len(self.piece_centers) + 3 * source.shape[1])
        return sum(thread_map(restore, source.blocks(), task_bytes=task_bytes)) if shifts else 0
