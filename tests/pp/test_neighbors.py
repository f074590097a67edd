"""Nearest neighbours and connectivities, against brute force in float64 and against scanpy."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scanpy as sc
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support.embeddings import as_cells, blobs

import scdimred as sd
from scdimred.adapter.records.graph import graph_of
from scdimred.graph.knn import EXACT_POINTS, Index, nearest_neighbors
from scdimred.partitions.reordering import in_memory

MANY = EXACT_POINTS + 3000


def true_recall(points, indices, rows, metric="euclidean", queries=None):
    """The share of the neighbours listed for `rows` that are no farther than the true k-th."""
    apart = cdist((points if queries is None else queries)[rows], points, metric)
    if queries is None:
        apart[np.arange(len(rows)), rows] = np.inf
    k = indices.shape[1]
    radii = np.partition(apart, k - 1, axis=1)[:, k - 1 : k]
    return np.mean(np.take_along_axis(apart, indices[rows], axis=1) <= radii)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 150), st.integers(1, 9), st.integers(1, 80), st.booleans())
def test_exact_search_equals_a_stable_sort(n_points, n_dims, k, with_offset):
    """Small whole numbers make duplicates and ties, and an offset makes |p|² − 2 p·q + |q|² cancel."""
    points = np.random.default_rng(n_points).integers(4, size=(n_points, n_dims)) + 100_000.0 * with_offset
    k = min(k, n_points - 1)
    apart = cdist(points, points) + np.diag(np.full(n_points, np.inf))
    found = nearest_neighbors(points, k)
    np.testing.assert_array_equal(found.indices, np.argsort(apart, axis=1, kind="stable")[:, :k])
    np.testing.assert_allclose(found.distances, np.sort(apart, axis=1)[:, :k], rtol=1e-6)


@pytest.mark.parametrize(
    ("metric", "separation"), [("euclidean", 3), ("cosine", 3), ("euclidean", 0), ("euclidean", 10_000)]
)
def test_recall_is_reached_and_honestly_reported(metric, separation):
    points, _ = blobs(MANY, separation=separation)
    found, rows = nearest_neighbors(points, 14, metric=metric), np.arange(0, MANY, 25)
    recall = true_recall(points, found.indices, rows, metric)
    assert recall >= 0.95
    assert found.accuracy.recall == pytest.approx(recall, abs=0.012)
    assert (np.diff(np.sort(found.indices, axis=1), axis=1) > 0).all()
    for row in rows[:20]:
        expected = cdist(points[[row]], points[found.indices[row]], metric)[0]
        np.testing.assert_allclose(found.distances[row], expected, rtol=1e-4)


def test_queries_from_elsewhere_and_more_neighbours_than_a_list_holds():
    points, _ = blobs(MANY)
    queries = points[:1500] + np.float32(1.5)
    index = Index(da.from_array(points, chunks=5000))
    effort = index.tune(queries, 300)
    found = index.search(queries, effort)
    assert true_recall(points, found.indices, np.arange(0, 1500, 5), queries=queries) >= 0.95
    alone = index.search(queries[7:8], effort)
    np.testing.assert_array_equal(alone.indices, found.indices[7:8])


def test_a_mass_of_duplicates_are_each_others_neighbours():
    points, _ = blobs(MANY)
    points = np.vstack([np.tile(points[0], (60_000, 1)), points[1:2000]])
    found = nearest_neighbors(points, 14)
    assert not found.distances[:60_000].any()
    assert (found.indices[:60_000] < 60_000).all()
    assert (found.indices != np.arange(len(points))[:, None]).all()
    assert true_recall(points, found.indices, np.arange(60_000, len(points), 20)) >= 0.95


@pytest.mark.parametrize(("k", "unit"), [(14, 1), (1, 1), (40, 1e-4), (5, 1e4)])
def test_connectivities_equal_umaps_given_the_same_neighbours(k, unit):
    from umap.umap_ import fuzzy_simplicial_set

    points = blobs(1000)[0] * np.float32(unit)
    points[:30], points[30:34], points[34] = points[0], points[30], points[35] * np.float32(1.00001)
    indices, distances, _ = nearest_neighbors(points, k)
    with_self = np.c_[np.arange(1000), indices], np.c_[np.zeros(1000, "f4"), distances]
    expected = fuzzy_simplicial_set(points, k + 1, None, None, {}, *with_self)[0]
    graph = sd.pp.neighbors(as_cells(points), k + 1, copy=True).obsp["connectivities"]
    assert abs(graph - expected).max() <= 1e-5
    assert (graph != graph.T).nnz == 0
    assert graph.has_canonical_format
    assert graph.data.min() > 0


def test_results_and_keys_are_scanpys():
    ours = as_cells(blobs(600)[0])
    theirs = ours.copy()
    sd.pp.neighbors(ours, 10, 12, key_added="near")
    sc.pp.neighbors(theirs, 10, 12, key_added="near")
    assert abs(ours.obsp["near_distances"] - theirs.obsp["near_distances"]).max() <= 1e-5
    assert abs(ours.obsp["near_connectivities"] - theirs.obsp["near_connectivities"]).max() <= 2e-5
    assert ours.uns["near"] == theirs.uns["near"] | {"recall": 1.0, "distance_ratio": 1.0, "route": "whole"}
    assert (
        in_memory(graph_of(theirs, "near").connectivities, sort=True) != theirs.obsp["near_connectivities"]
    ).nnz == 0
    sc.tl.leiden(ours, neighbors_key="near", flavor="igraph", n_iterations=2)
    assert ours.obs["leiden"].nunique() == 8


def test_same_bits_with_one_and_two_workers():
    results = []
    for workers in (1, 2):
        with sd.settings.override(workers=workers):
            adata = sd.pp.neighbors(as_cells(blobs(MANY)[0]), copy=True)
            sd.tl.umap(adata, maxiter=10)
        parts = [getattr(matrix, name) for matrix in adata.obsp.values() for name in ("data", "indices", "indptr")]
        results.append([array.tobytes() for array in [*parts, adata.obsm["X_umap"]]])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_neighbors": 21}, "number of cells, 20"),
        ({"n_neighbors": 1}, "from 2"),
        ({"metric": "manhattan"}, "metric='manhattan'"),
        ({"method": "gauss"}, "method='gauss'"),
        ({"knn": False}, "knn=False"),
        ({"use_rep": "X_scvi"}, "X_scvi"),
        ({"recall": 95}, "recall=95"),
        ({"sketch_size": 10}, "sketch_size=10"),
        ({"random_state": None}, "random_state=None"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    adata = as_cells(blobs(20)[0])
    with pytest.raises(sd.InputError, match=message):
        sd.pp.neighbors(adata, **arguments)
    assert not adata.uns


@pytest.mark.parametrize(("value", "metric"), [(np.nan, "euclidean"), (-np.inf, "cosine"), (0, "cosine")])
def test_cells_without_a_distance_are_refused(value, metric):
    points, _ = blobs(MANY)
    points[-1] = value
    with pytest.raises(sd.InputError, match=f"Row {MANY - 1} "):
        sd.pp.neighbors(as_cells(points), metric=metric)


def test_a_missing_or_damaged_graph_is_refused():
    adata = ad.AnnData(blobs(50)[0])
    with pytest.raises(sd.InputError, match=r"Run pp\.neighbors first"):
        graph_of(adata)
    sd.pp.neighbors(adata)
    directed = in_memory(graph_of(adata, obsp="distances").connectivities, sort=True)
    assert (directed != directed.T).nnz == 0
    adata.obsp["connectivities"].data[3] = np.nan
    with pytest.raises(sd.InputError, match="NaN"):
        graph_of(adata)
    adata.obsp["connectivities"].indices[3] = 50
    with pytest.raises(sd.InputError, match="damaged"):
        graph_of(adata)
