"""Building the neighbour graph, of all cells or of a sketch (a subsample)."""

from dataclasses import dataclass

import numpy as np

from ..engine import budget
from ..engine.scratch import allocate, read_rows, require_scratch, stays_in_memory
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import Embedding, RowArray
from ..partitions.adjacency import Adjacency, Rows, needs_partitions, partition_bounds
from ..partitions.storage import for_cluster
from .connectivities import connectivities, connectivities_bytes
from .effort import Accuracy, target_for
from .knn import TASK_BYTES, Index, Neighbors, nearest_neighbors, search_bytes
from .placement import TASK_ROWS, place_points, vote_labels
from .points import Points
from .regions import neighbor_graph, search_task_bytes
from .sketch import choose_sketch

SMALLEST_SKETCH = 2000
ANCHORS = 12
ORDER_BYTES = 12  # for each cell of a partitioned graph: its node, the reverse, and a copy of one of them


@dataclass(frozen=True)
class Graph:
    """A neighbour graph: symmetric `connectivities` among all cells, or the sorted `rows` of a sketch.

    With a sketch, `anchors` lists every cell's nearest nodes. A cell that is in the sketch lists only itself.
    """

    connectivities: Adjacency
    rows: np.ndarray | None = None
    anchors: RowArray | None = None

    @property
    def route(self) -> str:
        return "whole" if self.rows is None else "sketch"

    def extend_labels(self, labels: np.ndarray) -> np.ndarray:
        """Extend integer labels from the graph's nodes to all cells."""
        return labels if self.anchors is None else vote_labels(labels, self.anchors)

    def extend_layout(self, layout: np.ndarray) -> Embedding:
        """Extend a layout from the graph's nodes to all cells."""
        return layout if self.anchors is None else place_points(layout, self.anchors)

    def in_graph(self, per_cell: Embedding) -> Embedding:
        """Return the rows of an embedding whose cells are in the graph. They are checked as they are read."""
        points = Points(per_cell, "euclidean")
        return points if self.rows is None else points.take(self.rows)

    def matches_anchors(self) -> bool:
        """Whether `anchors` still has the cells of the sketch at `rows`."""
        nodes, anchors = self.rows, self.anchors
        assert nodes is not None and anchors is not None

        def matches(block: slice) -> bool:
            first, last = np.searchsorted(nodes, [block.start, block.stop])
            listed = read_rows(anchors, block, np.int32)[nodes[first:last] - block.start]
            return bool((listed == np.arange(first, last)[:, None]).all())

        return all(thread_map(matches, spans(anchors.shape[0], TASK_ROWS)))


def whole_graph(
    embedding: Embedding, k: int, metric: str, seed: int, recall: float | None = None
) -> tuple[Graph, Adjacency, Accuracy]:
    """Return the graph of each cell's `k` nearest neighbours, their distances, and the search's measured accuracy."""
    n_cells, n_dims = Points(embedding, metric).shape
    purpose, target = f"A graph of {n_cells:,} cells with {k + 1} neighbours", target_for(n_cells, recall)
    budget.require(graph_bytes(n_cells, n_dims, k), purpose)
    if not needs_partitions(n_cells):
        found = nearest_neighbors(embedding, k, metric=metric, seed=seed, target=target)
        distances, accuracy = _as_graph(found), found.accuracy
    else:
        n_bytes = scratch_bytes(n_cells, n_dims, k)
        if for_cluster(n_cells) or not stays_in_memory((n_bytes // 2, 1), np.uint8):
            require_scratch(n_bytes)
        distances, accuracy = neighbor_graph(embedding, k, metric, seed, target)
    return Graph(connectivities(distances)), distances, accuracy


def graph_bytes(n_cells: int, n_dims: int, k: int) -> float:
    """Return the least memory in which the graph of all cells can be built."""
    if not needs_partitions(n_cells):
        return _in_memory_bytes(n_cells, n_dims, k)
    linking = connectivities_bytes(int(partition_bounds(n_cells)[1]), k)
    return ORDER_BYTES * n_cells + max(search_task_bytes(n_cells, n_dims, k), linking)


def scratch_bytes(n_cells: int, n_dims: int, k: int) -> int:
    """Return the most scratch that a partitioned graph takes: as it is indexed, searched, or linked."""
    return round(n_cells * max(10.6 * n_dims + 16, 6.6 * n_dims + 8 * k + 4, 41 * k + 12))


def _in_memory_bytes(n_cells: int, n_dims: int, k: int) -> int:
    return max(search_bytes(n_cells, n_dims, k), connectivities_bytes(n_cells, k))


def _as_graph(found: Neighbors) -> Adjacency:
    """Return lists of neighbours as a graph, without copying. As in scanpy, each row stays nearest first."""
    indptr = np.arange(0, found.indices.size + 1, found.indices.shape[1])
    return Adjacency.of(Rows(indptr, found.indices.reshape(-1), found.distances.reshape(-1)).to_csr(len(indptr) - 1))


def sketch_graph(
    embedding: Embedding, size: int, k: int, metric: str, seed: int, recall: float | None = None
) -> tuple[Graph, Accuracy]:
    """Return the graph of a sketch of about `size` cells, and the worse of its accuracy and that of the anchors."""
    points = Points(embedding, metric)
    n_bytes = 4 * size * points.shape[1] + _in_memory_bytes(size, points.shape[1], k)
    budget.require(n_bytes, f"A sketch of {size:,} cells with {k + 1} neighbours")
    rows = choose_sketch(points, size, seed)
    anchors, found = _search_sketch(points, rows, k, seed, target_for(0, recall))
    return Graph(connectivities(_as_graph(found)), rows, anchors), found.accuracy


def _search_sketch(points: Points, rows: np.ndarray, k: int, seed: int, target: Accuracy) -> tuple[RowArray, Neighbors]:
    """Find the anchors of all cells, and the neighbours within the sketch."""
    index = Index(points.take(rows), metric=points.metric, seed=seed)
    effort = index.tune(points.array, ANCHORS, target)
    anchors = allocate((len(points), ANCHORS), np.int32)

    def find_anchors(block: slice) -> None:
        first, last = np.searchsorted(rows, [block.start, block.stop])
        cells = points[block]
        listed, outside = np.empty((len(cells), ANCHORS), np.int32), np.ones(len(cells), bool)
        outside[rows[first:last] - block.start] = False
        listed[outside] = index.search(cells[outside], effort).indices
        listed[~outside] = np.arange(first, last)[:, None]
        anchors[block] = listed

    thread_map(find_anchors, points.blocks(), label="Matching cells to the sketch", task_bytes=TASK_BYTES)
    found = index.among_themselves(k, target)
    return anchors, found._replace(accuracy=min(found.accuracy, effort.accuracy, key=lambda each: each.recall))
