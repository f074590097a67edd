"""Building the neighbour graph: of all cells if that fits the budget, otherwise of a sketch (a subsample)."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..clustering.leiden import BYTES_PER_EDGE, BYTES_PER_NODE
from ..engine import budget
from ..engine.scratch import allocate, read_rows
from ..engine.threads import spans, thread_map
from ..matrix.row_arrays import Embedding, RowArray
from .connectivities import connectivities, connectivities_bytes, distance_matrix
from .knn import TASK_BYTES, Index, Neighbors, nearest_neighbors, search_bytes
from .placement import TASK_ROWS, place_points, vote_labels
from .points import Points
from .sketch import choose_sketch

WHOLE_SHARE, SKETCH_SHARE = 0.75, 0.4  # of the budget; the rest is for the names and other per-cell results
COLUMN_BYTES = 32  # what every cell keeps in memory on either route
SMALLEST_SKETCH, LARGEST_SKETCH = 2000, 2**20
ANCHORS = 12


@dataclass(frozen=True)
class Graph:
    """A neighbour graph: symmetric float32 CSR `connectivities` among all cells, or the sorted `rows` of a sketch.

    With a sketch, `anchors` lists every cell's nearest nodes. A cell that is in the sketch lists only itself.
    """

    connectivities: sp.csr_matrix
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

    def at_nodes(self, per_cell: Embedding) -> np.ndarray:
        """Return the rows of an embedding that are nodes of the graph, as float32."""
        points = Points(per_cell, "euclidean")
        return points[0 : len(points)] if self.rows is None else points.take(self.rows)

    def matches_anchors(self) -> bool:
        """Whether `anchors` still has the cells of the sketch at `rows`."""
        nodes, anchors = self.rows, self.anchors
        assert nodes is not None and anchors is not None

        def matches(block: slice) -> bool:
            first, last = np.searchsorted(nodes, [block.start, block.stop])
            listed = read_rows(anchors, block, np.int32)[nodes[first:last] - block.start]
            return bool((listed == np.arange(first, last)[:, None]).all())

        return all(thread_map(matches, spans(anchors.shape[0], TASK_ROWS)))


def sketch_size_for(n_cells: int, n_dims: int, k: int) -> int | None:
    """Return the size of sketch that fits the budget, with clustering and layout; None if the whole graph fits."""
    cell_bytes, columns = _cell_bytes(n_dims, k), COLUMN_BYTES * n_cells
    spare = budget.usable() - budget.held()
    if budget.fits(n_cells * cell_bytes, WHOLE_SHARE) and n_cells * (cell_bytes - 4 * n_dims) + columns <= spare:
        return None
    smallest = SMALLEST_SKETCH * cell_bytes / SKETCH_SHARE
    budget.require(max(columns - budget.held(), 0) + smallest, f"The neighbour graph of {n_cells:,} cells")
    room = min(SKETCH_SHARE * (budget.usable() - columns), WHOLE_SHARE * spare)
    return min(int(room / cell_bytes), LARGEST_SKETCH)


def whole_graph(embedding: Embedding, k: int, metric: str, seed: int) -> tuple[Graph, sp.csr_matrix, float]:
    """Return the graph of each cell's `k` nearest neighbours, their distances as CSR, and the measured recall."""
    _require(embedding.shape[0], embedding.shape[1], k)
    indices, distances, recall = nearest_neighbors(embedding, k, metric=metric, seed=seed)
    return Graph(connectivities(indices, distances)), distance_matrix(indices, distances), recall


def sketch_graph(embedding: Embedding, size: int, k: int, metric: str, seed: int) -> tuple[Graph, float]:
    """Return the graph of a sketch of about `size` cells, and the lower of its recall and that of the anchors."""
    points = Points(embedding, metric)
    _require(size, points.shape[1], k)
    rows = choose_sketch(points, size, seed)
    anchors, (indices, distances, recall) = _search_sketch(points, rows, k, seed)
    return Graph(connectivities(indices, distances), rows, anchors), recall


def _search_sketch(points: Points, rows: np.ndarray, k: int, seed: int) -> tuple[RowArray, Neighbors]:
    """Find the anchors of all cells, and the neighbours within the sketch."""
    index = Index(points.take(rows), metric=points.metric, seed=seed)
    effort = index.tune(points.array, ANCHORS)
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
    found = index.among_themselves(k)
    return anchors, found._replace(recall=min(found.recall, effort.recall))


def _cell_bytes(n_dims: int, k: int) -> int:
    """Return the peak bytes per node over all steps, with its embedding, assuming that no neighbour is mutual."""
    clustering = 8 * k + 2 * k * (8 + BYTES_PER_EDGE) + BYTES_PER_NODE
    return 4 * n_dims + max(search_bytes(1, n_dims, k), connectivities_bytes(1, k), clustering)


def _require(n_nodes: int, n_dims: int, k: int) -> None:
    node_bytes = _cell_bytes(n_dims, k) - 4 * n_dims  # the embedding is in the account already
    budget.require(n_nodes * node_bytes, f"A graph of {n_nodes:,} cells with {k + 1} neighbours")
