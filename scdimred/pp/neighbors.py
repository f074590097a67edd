"""The neighbour graph of the cells."""

from dataclasses import asdict
from numbers import Integral, Real

from anndata import AnnData

from ..adapter.records.graph import graph_keys, obsp_in_memory, store_graph
from ..adapter.records.reference import HARMONY
from ..adapter.steps.declaration import Arguments, Cost, Key, Size, embedding_used
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..engine.progress import log
from ..errors import InputError, check_numbers
from ..graph.build import SMALLEST_SKETCH, graph_bytes, scratch_bytes, sketch_graph, whole_graph
from ..graph.points import METRICS


def _graph_keys(arguments: Arguments) -> list[Key]:
    return graph_keys(arguments["key_added"])


def _nodes(n_cells: int, arguments: Arguments) -> int:
    return min(arguments["sketch_size"] or n_cells, n_cells)


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    k = arguments["n_neighbors"] - 1
    in_memory = size.held_after - size.held if obsp_in_memory(size.nodes, k) else 0
    return size.held + 2 * in_memory + graph_bytes(size.nodes, size.width, k)


def _scratch_bytes(size: Size, arguments: Arguments) -> float:
    k = arguments["n_neighbors"] - 1
    return 0 if obsp_in_memory(size.nodes, k) else scratch_bytes(size.nodes, size.width, k) / 2  # the graph is the rest


def _least_bytes(n_nodes: int, width: int, arguments: Arguments) -> float:
    return graph_bytes(n_nodes, min(arguments["n_pcs"] or width, width), max(arguments["n_neighbors"] - 1, 1))


@step(
    needs=[embedding_used],
    makes=[_graph_keys],
    choices={"metric": METRICS, "knn": (True,), "method": ("umap",)},
    computed=True,
    cost=Cost(_peak_bytes, _scratch_bytes, growth=1.25, nodes=_nodes, least_for_cells=_least_bytes),
)
def neighbors(
    adata: AnnData,
    n_neighbors: int = 15,
    n_pcs: int | None = None,
    *,
    use_rep: str | None = None,
    knn: bool = True,
    method: str = "umap",
    metric: str = "euclidean",
    random_state: int = 0,
    recall: float | None = None,
    sketch_size: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Build the nearest-neighbour graph of the cells, for `tl.leiden` and `tl.umap`.

    Writes `obsp["distances"]`, `obsp["connectivities"]` and `uns["neighbors"]`. The two matrices stay on disk if they
    would take too much of the memory budget. Above 65,536 cells it also writes `obsm["neighbors_order"]`, which later
    steps use to read the graph in parts.

    `uns["neighbors"]` holds the measured `recall`, and the `distance_ratio` of the neighbours found to the true ones.
    Its `route` is "whole", or "sketch" with `sketch_size`.

    Parameters
    ----------
    n_neighbors
        The number of neighbours, counting the cell itself.
    n_pcs, use_rep
        Use the first `n_pcs` dimensions of `obsm[use_rep]`, or X if `use_rep="X"`. Default: all the principal
        components.
    knn, method
        Only scanpy's defaults are supported.
    metric
        "euclidean" or "cosine".
    random_state
        Seed of the search and of the sketch.
    recall
        The share of the true neighbours to find; 1 is an exact search. Default: 0.95 up to 2.5 million cells. Beyond
        that it is 0.8, raised if needed to keep the mean distance within 1% of the true one.
    sketch_size
        Build the graph on a subsample (a sketch) of about this many cells. `uns["neighbors"]["sketch"]` then holds the
        graph, and `obsm["neighbors_anchors"]` ties every cell to its nearest cells in the sketch.
    key_added
        Write `uns[key_added]`, and begin the other keys with it.
    copy
        Return a copy with the results.
    """
    if not isinstance(n_neighbors, Integral) or not 2 <= n_neighbors <= adata.n_obs:
        raise InputError(
            f"n_neighbors={n_neighbors!r} must be a whole number from 2 up to the number of cells, {adata.n_obs}. "
            "It counts the cell itself."
        )
    check_numbers(0, whole=True, random_state=random_state)
    if recall is not None and not (isinstance(recall, Real) and 0 < float(recall) <= 1):
        raise InputError(f"recall={recall!r} must be a share above 0 and up to 1, such as 0.95.")
    if sketch_size is not None:
        check_numbers(SMALLEST_SKETCH, whole=True, sketch_size=sketch_size)
    if use_rep is None and n_pcs != 0 and HARMONY in adata.obsm:
        log.warning(
            f"The neighbours are found without batch correction. For Harmony's components, pass use_rep={HARMONY!r}. "
            "To keep the batches uncorrected, pass use_rep='X_pca'."
        )
    adata = adata.copy() if copy else adata
    embedding, k = embedding_of(adata, use_rep, n_pcs), int(n_neighbors) - 1
    if sketch_size is None or sketch_size >= adata.n_obs:
        graph, distances, accuracy = whole_graph(embedding, k, metric, random_state, recall)
    else:
        (graph, accuracy), distances = sketch_graph(embedding, sketch_size, k, metric, random_state, recall), None

    params = {"n_neighbors": k + 1, "method": method, "metric": metric, "random_state": random_state}
    given = {"use_rep": use_rep, "n_pcs": n_pcs, "recall": recall}
    params |= {name: value for name, value in given.items() if value is not None}
    store_graph(adata, key_added, graph, distances, {"params": params, **asdict(accuracy)})
    return adata if copy else None
