"""Storing and reading the neighbour graph of an AnnData: whole or of a sketch, made by us or by scanpy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from ...engine import budget
from ...engine.scratch import IN_MEMORY_SHARE, read_rows
from ...errors import InputError, suggest
from ...graph.build import Graph
from ...graph.edges import Edges, survey_edges
from ...matrix.matrix import Matrix
from ...matrix.row_arrays import Embedding
from ...matrix.scan import load_sparse
from ...matrix.source import array_source
from ...partitions.adjacency import Adjacency, is_permutation, needs_partitions
from ...partitions.reordering import AdjacencySource, in_memory, partitioned
from ...stats.moments import Groups
from ..annotations import batches_of
from ..lazy.array import as_element, cut, from_element, lazy_array, matrix_in
from ..steps.declaration import Arguments, Key
from ..values.matrices import embedding_of

BYTES_PER_NEIGHBOR = 22  # in obsp: a distance, and about 1.7 connectivities


def graph_of(
    adata: AnnData,
    neighbors_key: str | None = None,
    obsp: str | None = None,
    adjacency: Any = None,
    cells: np.ndarray | None = None,
) -> Graph:
    """Return the graph of `uns[neighbors_key]`, `obsp[obsp]` or a matrix of weights, among all or some `cells`."""
    if sum(each is not None for each in (neighbors_key, obsp, adjacency)) > 1:
        raise InputError("Give only one of adjacency, neighbors_key and obsp.")
    if adjacency is None and obsp is None:
        record = _record(adata, neighbors_key)
        if "sketch" in record and cells is not None:
            raise InputError("restrict_to needs the whole graph, not a sketch. Subset the cells and run pp.neighbors.")
        if "sketch" in record:
            return _sketch(adata, record["sketch"])
        obsp = record.get("connectivities_key", "connectivities")
    if adjacency is None and obsp not in adata.obsp:
        raise InputError(f"There is no obsp[{obsp!r}]. Run pp.neighbors first. {suggest(obsp, adata.obsp)}")
    weights = adata.obsp[obsp] if adjacency is None else adjacency
    if weights.shape != (adata.n_obs, adata.n_obs):
        raise InputError(f"The graph has shape {weights.shape}, but there are {adata.n_obs} cells.")
    order = adata.obsm.get(graph_keys(neighbors_key)[-1].name)
    if cells is not None:
        weights = cut(weights if hasattr(weights, "compute") else _checked(weights), cells, cells)
        order = None if order is None else cut(order, cells)
    return Graph(_adjacency(weights, order))


def _adjacency(weights: Any, order: Any = None) -> Adjacency:
    """Check any matrix of weights, and make it symmetric. With the `order` of its cells, a large one is partitioned."""
    in_partitions = order is not None and needs_partitions(weights.shape[0])
    if hasattr(weights, "compute"):
        matrix = matrix_in(weights) or Matrix.of(array_source("the graph", weights))
        if ours := _made_here(matrix):
            return ours
        if in_partitions and all(_survey(graph := partitioned(matrix, _ranks(order)))):
            return graph
        n_edges = load_sparse(matrix.take(slice(1024))).nnz / 1024 * matrix.shape[0]
        budget.require(32 * n_edges, "Loading a graph that pp.neighbors did not make")
        weights = load_sparse(matrix)
    return partitioned(_checked(weights), _ranks(order)) if in_partitions else Adjacency.of(_checked(weights))


def _made_here(matrix: Matrix) -> Adjacency | None:
    """Return the partitions of connectivities that `pp.neighbors` left in scratch, if they are all of this Matrix."""
    source = matrix.source
    whole = isinstance(matrix.rows, range) and matrix.rows == range(source.shape[0]) and matrix.genes is None
    return source.graph if isinstance(source, AdjacencySource) and source.sort and whole else None


def _checked(weights: Any) -> sp.csr_matrix:
    """Return symmetric, positive weights. A valid float32 CSR matrix is not copied."""
    weights = sp.csr_matrix(weights, dtype=np.float32)
    edges = _survey(Adjacency.of(weights))
    if not edges.symmetric:
        weights = (weights + weights.T) / np.float32(2)
    if not edges.positive:
        weights = weights.copy()
        weights.eliminate_zeros()
    return weights


def _survey(graph: Adjacency) -> Edges:
    edges = survey_edges(graph)
    if not edges.in_range:
        raise InputError("The graph is damaged: it lists cells that do not exist. Run pp.neighbors again.")
    if not edges.finite:
        raise InputError("The graph has negative, NaN or infinite weights. Run pp.neighbors again.")
    return edges


def _ranks(order: Any) -> np.ndarray:
    """Return each cell's place in the stored order, which has gaps if cells were dropped since."""
    ranks = read_rows(from_element(order), slice(None), np.int32).reshape(order.shape[0], -1)[:, 0]
    if is_permutation(ranks):
        return np.ascontiguousarray(ranks)
    places = np.empty(len(ranks), np.int32)
    places[np.argsort(ranks, kind="stable")] = np.arange(len(ranks), dtype=np.int32)
    return places


def embedding_behind(adata: AnnData, neighbors_key: str | None = None) -> Embedding:
    """Return the embedding in which the neighbours were found, for all cells. See also `Graph.in_graph`."""
    params = _record(adata, neighbors_key).get("params", {})
    return embedding_of(adata, params.get("use_rep"), params.get("n_pcs"))


def batches_behind(adata: AnnData, neighbors_key: str | None = None) -> list[Groups]:
    """Return the batches that Harmony corrected for, if the neighbours were found in its embedding."""
    harmony = adata.uns.get("harmony", {}).get("params", {})
    if not harmony or harmony.get("adjusted_basis") != _record(adata, neighbors_key).get("params", {}).get("use_rep"):
        return []
    return [batches_of(adata, key)[0] for key in harmony["key"] if key in adata.obs and adata.obs[key].notna().all()]


def graph_keys(key_added: str | None) -> list[Key]:
    """Return the keys of a stored graph: its record in `uns`, its two matrices, a sketch's anchors, and its order."""
    key, prefix = key_added or "neighbors", f"{key_added}_" if key_added else ""
    matrices = [Key("obsp", prefix + name) for name in ("connectivities", "distances")]
    return [Key("uns", key), *matrices, Key("obsm", f"{key}_anchors"), Key("obsm", f"{key}_order")]


def graph_used(arguments: Arguments) -> list[Key]:
    """Return the graph that a step needs, given its `neighbors_key`, `obsp` or `adjacency` argument."""
    if arguments.get("adjacency") is not None:
        return []
    return [Key("obsp", arguments["obsp"]) if arguments.get("obsp") else graph_keys(arguments["neighbors_key"])[0]]


def obsp_in_memory(n_cells: int, k: int) -> bool:
    """Whether the graph of these cells is stored as scipy matrices, and not as lazy ones."""
    return not needs_partitions(n_cells) or budget.keeps(BYTES_PER_NEIGHBOR * k * n_cells, IN_MEMORY_SHARE)


def store_graph(
    adata: AnnData, key_added: str | None, graph: Graph, distances: Adjacency | None, record: dict[str, Any]
) -> None:
    """Store a graph under scanpy's keys, replacing any earlier graph there. That of a sketch has no `distances`."""
    key, weights_key, distances_key, anchors_key, order_key = (each.name for each in graph_keys(key_added))
    record = {"connectivities_key": weights_key, "distances_key": distances_key, **record, "route": graph.route}
    for entry in graph_keys(key_added)[1:]:
        getattr(adata, entry.part).pop(entry.name, None)
    if distances is None:
        assert graph.anchors is not None
        adata.obsm[anchors_key] = as_element(graph.anchors)
        sketch = {"rows": graph.rows, "connectivities": in_memory(graph.connectivities, sort=True)}
        record["sketch"] = sketch | {"n_cells": adata.n_obs, "anchors_key": anchors_key}
    else:
        loaded = obsp_in_memory(distances.n_nodes, distances.n_edges // distances.n_nodes)
        for name, matrix, sort in ((weights_key, graph.connectivities, True), (distances_key, distances, False)):
            adata.obsp[name] = in_memory(matrix, sort) if loaded else _lazy(matrix, sort)
        if distances.is_partitioned:
            adata.obsm[order_key] = distances.ranks()[:, None]
    adata.uns[key] = record


def _lazy(graph: Adjacency, sort: bool) -> Any:
    return lazy_array(Matrix.of(AdjacencySource(graph, sort), "continuous"))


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
        graph = Graph(_adjacency(sketch["connectivities"]), rows, anchors)
        if graph.connectivities.n_nodes == len(rows) and graph.matches_anchors():
            return graph
    raise InputError(
        f"The neighbour graph is of a sketch of {sketch['n_cells']:,} cells, and since then cells were dropped or "
        f"reordered, or obsm[{sketch['anchors_key']!r}] was changed. Run pp.neighbors again."
    )
