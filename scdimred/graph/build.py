"""The graph of all cells where it fits the budget, and otherwise that of a sketch, with every cell tied to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..clustering.leiden import BYTES_PER_EDGE, BYTES_PER_NODE
from ..engine import budget
from ..engine.scratch import allocate
from ..engine.threads import spans, thread_map
from .connectivities import connectivities, connectivities_bytes, distance_matrix
from .knn import TASK_BYTES, Index, nearest_neighbors, search_bytes
from .placement import TASK_ROWS, place_points, read_neighbors, vote_labels
from .points import Points
from .sketch import choose_sketch

WHOLE_SHARE, SKETCH_SHARE = 0.75, 0.4  # of the budget; the rest is for the names and other per-cell results
COLUMN_BYTES = 32  # what every cell keeps in memory on either route
SMALLEST_SKETCH, LARGEST_SKETCH = 2000, 2**20
ANCHORS = 8


@dataclass(frozen=True)
class Graph:
    """Symmetric float32 CSR `connectivities` among all cells, or among the ascending `rows` of a sketch.

    With a sketch, `anchors` lists for every cell its nearest nodes. A cell of the sketch lists only itself.
    """

    connectivities: Any
    rows: np.ndarray | None = None
    anchors: Any = None

    def extend_labels(self, labels: np.ndarray) -> np.ndarray:
        """Integer labels of all cells, from those of the nodes."""
        return labels if self.rows is None else vote_labels(labels, self.anchors)

    def extend_layout(self, layout: np.ndarray) -> Any:
        """Places of all cells, from those of the nodes."""
        return layout if self.rows is None else place_points(layout, self.anchors)

    def at_nodes(self, per_cell: Any) -> np.ndarray:
        """The nodes' rows of a numpy, scratch, zarr or dask embedding, as float32."""
        points = Points(per_cell, "euclidean")
        return points[0 : len(points)] if self.rows is None else points.take(self.rows)

    def matches_anchors(self) -> bool:
        """Whether the cells of the sketch are still where `rows` says."""
        nodes = np.asarray(self.rows)

        def matches(block: slice) -> bool:
            first, last = np.searchsorted(nodes, [block.start, block.stop])
            listed = read_neighbors(self.anchors, block)[nodes[first:last] - block.start]
            return bool((listed == np.arange(first, last)[:, None]).all())

        return all(thread_map(matches, spans(self.anchors.shape[0], TASK_ROWS)))


def sketch_size_for(n_cells: int, n_dims: int, k: int) -> int | None:
    """None if the whole graph fits the budget, through clustering and layout, and otherwise how many cells do."""
    graph_bytes = 8 * k + 16 * k  # distances, and connectivities if no neighbour is mutual
    cell_bytes = 4 * n_dims + max(
        search_bytes(1, n_dims, k), connectivities_bytes(1, k), graph_bytes + 2 * k * BYTES_PER_EDGE + BYTES_PER_NODE
    )
    if budget.fits(n_cells * cell_bytes, WHOLE_SHARE):
        return None
    columns = COLUMN_BYTES * n_cells
    budget.require(columns + SMALLEST_SKETCH * cell_bytes / SKETCH_SHARE, f"The neighbour graph of {n_cells:,} cells")
    return min(int(SKETCH_SHARE * (budget.usable() - columns) / cell_bytes), LARGEST_SKETCH)


def whole_graph(embedding: Any, k: int, metric: str, seed: int) -> tuple[Graph, Any, float]:
    """The graph of each cell's `k` nearest others, their distances as CSR, and the recall."""
    indices, distances, recall = nearest_neighbors(embedding, k, metric=metric, seed=seed)
    return Graph(connectivities(indices, distances)), distance_matrix(indices, distances), recall


def sketch_graph(embedding: Any, size: int, k: int, metric: str, seed: int) -> tuple[Graph, float]:
    """The graph of about `size` cells, and the lower of its recall and that of the anchors."""
    points = Points(embedding, metric)
    rows = choose_sketch(points, size, seed)
    budget.require(len(rows) * 4 * points.shape[1] + search_bytes(len(rows), points.shape[1], k), "The sketch")
    index = Index(points.take(rows), metric=metric, seed=seed)
    effort = index.tune(embedding, ANCHORS)
    anchors = allocate((len(points), ANCHORS), np.int32)

    def tie(block: slice) -> None:
        first, last = np.searchsorted(rows, [block.start, block.stop])
        listed, outside = (
            np.empty((block.stop - block.start, ANCHORS), np.int32),
            np.ones(block.stop - block.start, bool),
        )
        outside[rows[first:last] - block.start] = False
        listed[outside] = index.search(points[block][outside], effort).indices
        listed[~outside] = np.arange(first, last)[:, None]
        anchors[block] = listed

    thread_map(tie, points.blocks(), label="Matching cells to the sketch", task_bytes=TASK_BYTES)
    indices, distances, recall = index.among_themselves(k)
    return Graph(connectivities(indices, distances), rows, anchors), min(recall, effort.recall)
