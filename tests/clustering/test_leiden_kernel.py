import random

import igraph
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import kneighbors_graph

import scdimred as sd
from scdimred.clustering.leiden import leiden, leiden_each, modularity
from scdimred.partitions.adjacency import Adjacency


def knn_graph(n_cells, n_dims=6):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n_cells, n_dims)) + 2 * rng.normal(size=(6, n_dims))[rng.integers(6, size=n_cells)]
    graph = kneighbors_graph(points, 14, mode="distance")
    graph.data = np.exp(-graph.data)
    return sparse.csr_matrix(graph.maximum(graph.T), dtype=np.float32)


def as_igraph(graph):
    upper = sparse.triu(graph).tocoo()
    return igraph.Graph(
        graph.shape[0], np.c_[upper.row, upper.col].tolist(), edge_attrs={"weight": upper.data.tolist()}
    )


def n_connected_parts(graph, labels):
    edges = graph.tocoo()
    inside = labels[edges.row] == labels[edges.col]
    kept = sparse.coo_matrix((edges.data[inside], (edges.row[inside], edges.col[inside])), graph.shape)
    return connected_components(kept)[0]


@pytest.fixture(scope="module")
def large():
    """Large enough for batches of moves, a capped number of visits, and several tasks."""
    return knn_graph(40_000, 4)


@pytest.mark.parametrize("resolution", [0.3, 1.0, 3.0])
def test_modularity_matches_igraph(resolution):
    graph = knn_graph(3000)
    reference = as_igraph(graph)
    random.seed(0)
    theirs = reference.community_leiden("modularity", "weight", resolution, n_iterations=2).membership
    labels = leiden(Adjacency.of(graph), resolution)
    ours = reference.modularity(labels.tolist(), "weight", resolution)
    assert ours >= 0.995 * reference.modularity(theirs, "weight", resolution)
    assert modularity(Adjacency.of(graph), labels, resolution) == pytest.approx(ours, abs=1e-6)


def test_large_graph_matches_igraph_and_is_connected(large):
    reference = as_igraph(large)
    random.seed(0)
    theirs = reference.community_leiden("modularity", "weight", n_iterations=2).membership
    labels = leiden(Adjacency.of(large))
    assert reference.modularity(labels.tolist(), "weight") >= 0.995 * reference.modularity(theirs, "weight")
    assert n_connected_parts(large, labels) == labels.max() + 1


def test_same_labels_at_any_worker_count(large):
    with sd.settings.override(workers=1):
        alone = leiden(Adjacency.of(large))
    with sd.settings.override(workers=2):
        assert np.array_equal(alone, leiden(Adjacency.of(large)))
        assert np.array_equal(alone, leiden_each(Adjacency.of(large), [0.5, 1.0])[1])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.floats(0, 0.4), st.sampled_from([0.0, 0.1, 1.0, 20.0]), st.sampled_from([1, 2, -1]))
def test_communities_are_connected(n_nodes, density, resolution, n_iterations):
    graph = sparse.random(n_nodes, n_nodes, density, "csr", np.float32, rng=n_nodes)  # with loops and lone nodes
    graph = graph + graph.T
    labels = leiden(Adjacency.of(graph), resolution, n_iterations=n_iterations)
    sizes = np.bincount(labels)
    assert n_connected_parts(graph, labels) == len(sizes)
    assert sizes.min() > 0
    if resolution == 0:
        assert len(sizes) == connected_components(graph)[0]


def test_ring_of_cliques():
    cliques = np.arange(48) // 6
    graph = (cliques[:, None] == cliques) & ~np.eye(48, dtype=bool)
    graph[np.arange(5, 48, 6), np.arange(6, 49, 6) % 48] = True
    labels = leiden(Adjacency.of(sparse.csr_matrix(graph | graph.T, dtype=np.float32)))
    assert sd.metrics.rand_index(cliques, labels) == 1


def test_a_rare_group_that_hangs_by_a_thread_stays_apart():
    """The first iteration joins it to its neighbour, so the second must take it out again."""
    rare = sparse.csr_matrix(1 - np.eye(8, dtype=np.float32))
    graph = sparse.block_diag([knn_graph(150_000, 2), rare], "lil", np.float32)
    graph[0, -1] = graph[-1, 0] = 0.05
    labels = leiden(Adjacency.of(graph.tocsr()))
    assert np.flatnonzero(labels == labels[-1]).tolist() == list(range(150_000, 150_008))
