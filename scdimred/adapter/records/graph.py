"""Storing and reading the neighbour graph of an AnnData: whole or of a sketch, made by us or by scanpy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from ...errors import InputError, suggest
from ...graph.build import Graph
from ...graph.edges import survey_edges
from ...matrix.row_arrays import Embedding
from ...stats.moments import Groups
from ..annotations import batches_of
from ..lazy.array import as_element, from_element
from ..steps.declaration import Arguments, Key
from ..values.matrices import embedding_of


def graph_of(adata: AnnData, neighbors_key: str | None = None, obsp: str | None = None) -> Graph:
    """Return the graph recorded in `uns[neighbors_key]`, or that of the matrix `obsp[obsp]`."""
    if obsp is not None and neighbors_key is not None:
        raise InputError("Give either obsp or neighbors_key, not both.")
    if obsp is None:
        record = _record(adata, neighbors_key)
        if "sketch" in record:
            return _sketch(adata, record["sketch"])
        obsp = record.get("connectivities_key", "connectivities")
    if obsp not in adata.obsp:
        raise InputError(f"There is no obsp[{obsp!r}]. Run pp.neighbors first. {suggest(obsp, adata.obsp)}")
    return graph_from(adata.obsp[obsp], adata.n_obs)


def graph_from(adjacency: Any, n_cells: int) -> Graph:
    """Check any matrix of weights and make it a symmetric Graph. A valid float32 CSR matrix is not copied."""
    adjacency = adjacency.compute() if hasattr(adjacency, "compute") else adjacency
    if adjacency.shape != (n_cells, n_cells):
        raise InputError(f"The graph has shape {adjacency.shape}, but there are {n_cells} cells.")
    weights = sp.csr_matrix(adjacency, dtype=np.float32)
    edges = survey_edges(weights)
    if not edges.in_range:
        raise InputError("The graph is damaged: it lists cells that do not exist. Run pp.neighbors again.")
    if not edges.finite:
        raise InputError("The graph has negative, NaN or infinite weights. Run pp.neighbors again.")
    if not edges.symmetric:
        weights = (weights + weights.T) / np.float32(2)
    if not edges.positive:
        weights = weights.copy()
        weights.eliminate_zeros()
    return Graph(weights)


def embedding_behind(adata: AnnData, neighbors_key: str | None = None) -> Embedding:
    """Return the embedding in which the neighbours were found, for all cells. See also `Graph.at_nodes`."""
    params = _record(adata, neighbors_key).get("params", {})
    return embedding_of(adata, params.get("use_rep"), params.get("n_pcs"))


def batches_behind(adata: AnnData, neighbors_key: str | None = None) -> list[Groups]:
    """Return the batches that Harmony corrected for, if the neighbours were found in its embedding."""
    harmony = adata.uns.get("harmony", {}).get("params", {})
    if not harmony or harmony.get("adjusted_basis") != _record(adata, neighbors_key).get("params", {}).get("use_rep"):
        return []
    return [batches_of(adata, key)[0] for key in harmony["key"] if key in adata.obs and adata.obs[key].notna().all()]


def graph_keys(key_added: str | None) -> list[Key]:
    """Return the keys of a stored graph: its record in `uns`, its two matrices, and the anchors of a sketch."""
    key, prefix = key_added or "neighbors", f"{key_added}_" if key_added else ""
    matrices = [Key("obsp", prefix + name) for name in ("connectivities", "distances")]
    return [Key("uns", key), *matrices, Key("obsm", f"{key}_anchors")]


def graph_used(arguments: Arguments) -> list[Key]:
    """Return the graph that a step needs, given its `neighbors_key`, `obsp` or `adjacency` argument."""
    if arguments.get("adjacency") is not None:
        return []
    return [Key("obsp", arguments["obsp"]) if arguments.get("obsp") else graph_keys(arguments["neighbors_key"])[0]]


def store_graph(
    adata: AnnData, key_added: str | None, graph: Graph, distances: sp.csr_matrix | None, record: dict[str, Any]
) -> None:
    """Store a graph under scanpy's keys, replacing any earlier graph there."""
    key, weights_key, distances_key, anchors_key = (each.name for each in graph_keys(key_added))
    keys = {"connectivities_key": weights_key, "distances_key": distances_key}
    if graph.anchors is None:
        adata.obsm.pop(anchors_key, None)
        adata.obsp[weights_key], adata.obsp[distances_key] = graph.connectivities, distances
        adata.uns[key] = keys | record | {"route": graph.route}
    else:
        for name in keys.values():
            adata.obsp.pop(name, None)
        adata.obsm[anchors_key] = as_element(graph.anchors)
        sketch = {"rows": graph.rows, "connectivities": graph.connectivities}
        sketch |= {"n_cells": adata.n_obs, "anchors_key": anchors_key}
        adata.uns[key] = keys | record | {"route": graph.route, "sketch": sketch}


def _record(adata: AnnData, neighbors_key: str | None) -> Mapping[str, Any]:
    key = neighbors_key or "neighbors"
    if not isinstance(adata.uns.get(key), Mapping):
        how = "" if key == "neighbors" else f" with key_added={key!r}"
        raise InputError(f"There is no neighbour graph in uns[{key!r}]. Run pp.neighbors{how} first.")
    return adata.uns[key]


def _sketch(adata: AnnData, sketch: Mapping[str, Any]) -> Graph:
    """Read the graph of a sketch. Slicing an AnnData changes the anchors but not `uns`, so check that they agree."""
    if sketch["n_cells"] == adata.n_obs and sketch["anchors_key"] in adata.obsm:
        rows, anchors = np.asarray(sketch["rows"]), from_element(adata.obsm[sketch["anchors_key"]])
        graph = Graph(graph_from(sketch["connectivities"], len(rows)).connectivities, rows, anchors)
        if graph.matches_anchors():
            return graph
    raise InputError(
        f"The neighbour graph is of a sketch of {sketch['n_cells']:,} cells, and since then cells were dropped or "
        f"reordered, or obsm[{sketch['anchors_key']!r}] was changed. Run pp.neighbors again."
    )
