"""Leiden clustering of the neighbour graph."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.lazy.array import as_element, cut
from ..adapter.records.clusters import Restriction, cluster_column, normalized_expression
from ..adapter.records.graph import batches_behind, embedding_behind, graph_of, graph_used
from ..adapter.records.trees import COLUMNS, drop_tree, store_tree
from ..adapter.steps.declaration import Arguments, Cost, Key, Size
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..clustering.auto import Pieces, join_pieces
from ..clustering.leiden import LABEL_BYTES, leiden_each
from ..clustering.levels import BYTES_PER_EDGE, BYTES_PER_NODE
from ..clustering.partitioned_levels import LEVEL_EDGES, TASK_BYTES_PER_EDGE
from ..clustering.sizes import renumber_by_size
from ..engine.progress import log
from ..errors import InputError
from ..partitions.adjacency import needs_partitions
from ..partitions.reordering import with_unit_weights
from ..stats.moments import Groups


def _resolutions_by_key(arguments: Arguments) -> dict[str, Any]:
    """Return the key of each clustering that these arguments ask for, with its resolution."""
    resolution, key = arguments["resolution"], arguments["key_added"]
    key = "leiden_R" if arguments["restrict_to"] is not None and key == "leiden" else key
    if isinstance(resolution, str) and resolution == "auto":
        return {key: "auto"}
    several = pd.api.types.is_list_like(resolution)
    values = list(resolution) if several else [resolution]
    if not values or not all(isinstance(value, Real) and 0 <= float(value) < np.inf for value in values):
        raise InputError(f"resolution={resolution!r} must be a number that is not negative, a list of them, or 'auto'.")
    return {f"{key}_{value:.12g}" if several else key: float(value) for value in values}


def _clusterings(arguments: Arguments) -> list[Key]:
    resolutions = _resolutions_by_key(arguments)
    suffixes = COLUMNS if "auto" in resolutions.values() else [""]
    columns = [Key("obs", key + suffix) for key in resolutions for suffix in suffixes]
    return columns + [Key("uns", key) for key in resolutions]


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    if needs_partitions(size.nodes):
        return size.held_after + LABEL_BYTES * size.nodes + size.threads * TASK_BYTES_PER_EDGE * LEVEL_EDGES
    return size.held_after + BYTES_PER_EDGE * size.edges + BYTES_PER_NODE * size.nodes


def _least_bytes(n_nodes: int, width: int, arguments: Arguments) -> float:
    return 0 if arguments["restrict_to"] else LABEL_BYTES * n_nodes


@step(
    needs=[graph_used],
    makes=[_clusterings],
    choices={"flavor": ("igraph",), "directed": (False,)},
    clusters=True,
    cost=Cost(_peak_bytes, growth=1.05, least_for_cells=_least_bytes),
)
def leiden(
    adata: AnnData,
    resolution: float | Sequence[float] | Literal["auto"] = 1.0,
    *,
    restrict_to: tuple[str, Sequence[str]] | None = None,
    random_state: int = 0,
    key_added: str = "leiden",
    adjacency: Any = None,
    directed: bool | None = None,
    use_weights: bool = True,
    n_iterations: int = 2,
    neighbors_key: str | None = None,
    obsp: str | None = None,
    copy: bool = False,
    flavor: str = "igraph",
) -> AnnData | None:
    """Cluster the cells with the Leiden algorithm, on the graph of `pp.neighbors`.

    Writes `obs[key_added]`, with "0" for the largest cluster, and `uns[key_added]`, which holds `params` and the
    `route` of the graph, "whole" or "sketch". "auto" adds the `tree` there, and to `obs` a coarser and a finer level
    of it, as `leiden_coarse` and `leiden_fine`, and each cell's leaf, as `leiden_leaf`.

    Parameters
    ----------
    resolution
        Higher gives more clusters. A list writes one clustering for each value, as `leiden_0.5`, `leiden_1` and so
        on. "auto" builds a tree of small clusters, and keeps the splits that are likely to separate cell types.
        `tl.cut_clusters` gives any other cut of that tree.
    restrict_to
        A column of `obs` and some of its groups. Only their cells are clustered, and the others keep their labels.
        The default key becomes "leiden_R".
    random_state
        Seed of the order in which cells are visited.
    key_added
        The key in `obs` and `uns`.
    adjacency, neighbors_key, obsp
        Use this matrix of weights, the graph of `uns[neighbors_key]`, or `obsp[obsp]`. Default: that of
        `pp.neighbors`.
    use_weights
        If False, every edge counts the same.
    n_iterations
        Rounds of the algorithm; −1 goes on while modularity rises. Above 65,536 cells there are at least 2.
    copy
        Return a copy with the results.
    flavor, directed
        Only "igraph" and an undirected graph: the same objective as scanpy's with those arguments.
    """
    if not isinstance(n_iterations, Integral) or n_iterations == 0:
        raise InputError(f"n_iterations={n_iterations!r} must be a whole number: 1 or more, or -1 for no limit.")
    if not adata.n_obs:
        raise InputError("There are no cells to cluster. Check the filters.")
    resolutions = _resolutions_by_key({"resolution": resolution, "key_added": key_added, "restrict_to": restrict_to})

    adata = adata.copy() if copy else adata
    restriction = None if restrict_to is None else Restriction(adata, restrict_to)
    graph = graph_of(adata, neighbors_key, obsp, adjacency, restriction.cells if restriction else None)
    nodes = restriction.cells if restriction else slice(None) if graph.rows is None else graph.rows
    weights = graph.connectivities if use_weights else with_unit_weights(graph.connectivities)

    def record(resolution: Any) -> dict[str, Any]:
        params = {"resolution": resolution, "random_state": random_state, "n_iterations": n_iterations}
        return {"params": params, "route": graph.route}

    for key in resolutions:
        drop_tree(adata, key)
    if "auto" not in resolutions.values():
        partitions = leiden_each(weights, list(resolutions.values()), n_iterations=n_iterations, seed=random_state)
        for (key, value), labels in zip(resolutions.items(), partitions, strict=True):
            renumber_by_size(labels := graph.extend_labels(labels))
            adata.obs[key] = restriction.column(labels) if restriction else cluster_column(labels)
            adata.uns[key] = record(value)
    else:
        (key,), recorded = resolutions, adjacency is None and obsp is None
        embedding = embedding_behind(adata, neighbors_key) if recorded else embedding_of(adata)
        embedding = graph.in_graph(cut(as_element(embedding), restriction.cells) if restriction else embedding)
        expression, genes = normalized_expression(adata)
        columns = batches_behind(adata, neighbors_key) if recorded else []
        corrected = [Groups(column.codes[nodes], column.count) for column in columns]
        expression = expression and expression.take(nodes)
        pieces = Pieces.of(weights, embedding, expression, n_iterations, random_state, corrected)
        if pieces.rule == "embedding":
            log.info("No gene is on in some cells and off in others, so clusters are told apart by distance alone.")
        leaves = graph.extend_labels(pieces.labels)
        splits = join_pieces(pieces, Groups(leaves, pieces.labels.max() + 1).sizes())
        adata.uns[key] = record("auto") | {"evidence": pieces.rule}
        store_tree(adata, key, splits, leaves, genes, restriction)
    return adata if copy else None
