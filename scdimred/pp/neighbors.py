"""The neighbour graph of the cells."""

from numbers import Integral

from anndata import AnnData

from ..adapter.records.graph import graph_keys, store_graph
from ..adapter.steps.declaration import Arguments, Cost, Key, Size, embedding_used
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..engine.progress import log
from ..errors import InputError, check_numbers
from ..graph.build import SMALLEST_SKETCH, sketch_graph, sketch_size_for, whole_graph
from ..graph.connectivities import connectivities_bytes
from ..graph.knn import search_bytes
from ..graph.points import METRICS


def _graph_keys(arguments: Arguments) -> list[Key]:
    return graph_keys(arguments["key_added"])


def _nodes(n_cells: int, width: int, arguments: Arguments) -> int:
    size = arguments["sketch_size"] or sketch_size_for(n_cells, width, int(arguments["n_neighbors"]) - 1)
    return min(size or n_cells, n_cells)


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    k = arguments["n_neighbors"] - 1
    return size.held + max(search_bytes(size.nodes, size.width, k), connectivities_bytes(size.nodes, k))


@step(
    needs=[embedding_used],
    makes=[_graph_keys],
    choices={"metric": METRICS, "knn": (True,), "method": ("umap",)},
    computed=True,
    cost=Cost(_peak_bytes, growth=1.25, nodes=_nodes),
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
    sketch_size: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Link each cell to its nearest neighbours.

    Writes `obsp["distances"]`, `obsp["connectivities"]` and `uns["neighbors"]`, which holds the measured `recall`
    and the `route`. That is "whole", or "sketch" if the graph of all cells would not fit the memory budget: then
    `uns["neighbors"]["sketch"]` holds the graph of a subset, and `obsm["neighbors_anchors"]` ties every cell to it.

    Parameters
    ----------
    n_neighbors
        The size of a neighbourhood, the cell itself included.
    n_pcs, use_rep
        Search in this many dimensions of `obsm[use_rep]`, or in "X". Default: all the principal components.
    knn, method
        Only scanpy's defaults are supported.
    metric
        "euclidean" or "cosine".
    random_state
        Seed of the index and of the sketch.
    sketch_size
        Use a sketch of about this many cells if there are more, whatever the budget would allow.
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
    if sketch_size is not None:
        check_numbers(SMALLEST_SKETCH, whole=True, sketch_size=sketch_size)
    adata = adata.copy() if copy else adata
    embedding, k = embedding_of(adata, use_rep, n_pcs), int(n_neighbors) - 1
    size = _nodes(adata.n_obs, embedding.shape[1], {"sketch_size": sketch_size, "n_neighbors": n_neighbors})
    if size == adata.n_obs:
        graph, distances, recall = whole_graph(embedding, k, metric, random_state)
    else:
        if sketch_size is None:
            log.info(f"The graph of {adata.n_obs:,} cells exceeds the memory budget: using a sketch of about {size:,}.")
        (graph, recall), distances = sketch_graph(embedding, size, k, metric, random_state), None

    params = {"n_neighbors": k + 1, "method": method, "metric": metric, "random_state": random_state}
    params |= {name: value for name, value in {"use_rep": use_rep, "n_pcs": n_pcs}.items() if value is not None}
    store_graph(adata, key_added, graph, distances, {"params": params, "recall": recall})
    return adata if copy else None
