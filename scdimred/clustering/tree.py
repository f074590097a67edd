"""A binary tree of clusters, and its cuts."""

from dataclasses import dataclass

import numpy as np

LEVELS = {"": 0.45, "_coarse": 0.75, "_fine": 0.25}  # each stored level's suffix, and its least split strength


@dataclass(frozen=True)
class Tree:
    """A binary tree of clusters, or several: a leaf that is in no split is a root of its own.

    The leaves are nodes 0 to `n_leaves` − 1. Split i is node `n_leaves` + i, and splits are sorted weakest first.
    """

    leaf_sizes: np.ndarray
    children: np.ndarray  # splits × 2
    strengths: np.ndarray

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_sizes)

    @property
    def n_roots(self) -> int:
        return self.n_leaves - len(self.children)

    def node_sizes(self) -> np.ndarray:
        sizes = np.append(self.leaf_sizes, np.zeros(len(self.children), self.leaf_sizes.dtype))
        for node, children in enumerate(self.children, self.n_leaves):
            sizes[node] = sizes[children].sum()
        return sizes

    def n_clusters_at(self, strength: float) -> int:
        return self.n_roots + int(np.count_nonzero(self.strengths >= strength))

    def tops(self, n_clusters: int) -> np.ndarray:
        """Return each leaf's highest unsplit ancestor, when the strongest splits are made to give `n_clusters`."""
        top = np.arange(self.n_leaves + len(self.children))
        for split in reversed(range(self.n_leaves - n_clusters)):
            top[self.children[split]] = top[self.n_leaves + split]
        return top[: self.n_leaves]

    def cut(self, n_clusters: int) -> np.ndarray:
        """Return each leaf's cluster, from 0 for the largest."""
        clusters = np.unique(self.tops(n_clusters), return_inverse=True)[1]
        by_size = np.argsort(-np.bincount(clusters, self.leaf_sizes), kind="stable")
        return np.argsort(by_size).astype(np.int32)[clusters]


def average_linkage(distances: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cluster by average linkage. Return each merge's two nodes, and its height, in ascending order.

    Leaves are weighted by their numbers of cells, which scipy's linkage cannot do.
    """
    n_leaves, distances, sizes = len(sizes), distances.astype(float), sizes.astype(float)
    np.fill_diagonal(distances, np.inf)
    nodes, children, heights = np.arange(n_leaves), np.empty((n_leaves - 1, 2), np.int64), np.empty(n_leaves - 1)
    for join in range(n_leaves - 1):
        pair = list(divmod(int(distances.argmin()), n_leaves))
        kept, gone = pair
        children[join], heights[join] = nodes[pair], distances[kept, gone]
        distances[kept] = distances[:, kept] = np.average(distances[pair], axis=0, weights=sizes[pair])
        distances[gone] = distances[:, gone] = np.inf
        nodes[kept], sizes[kept] = n_leaves + join, sizes[pair].sum()
    return children, np.maximum.accumulate(heights)  # rounding must not put a parent below its child
