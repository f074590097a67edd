"""The layout, against umap-learn and on graphs that are hard for it."""

import numpy as np
import pytest
import scanpy as sc
from sklearn.manifold import trustworthiness
from sklearn.neighbors import NearestNeighbors
from support import shared
from support.embeddings import as_cells, blobs

import scdimred as sd
from scdimred.graph import spectral
from scdimred.graph.layout import curve_parameters
from scdimred.graph.placement import place_points, vote_labels
from scdimred.graph.spectral import spectral_start
from scdimred.partitions.adjacency import Adjacency


def purity(layout, labels, k=15):
    labels = np.asarray(labels)
    return np.mean(labels[NearestNeighbors(n_neighbors=k).fit(layout).kneighbors()[1]] == labels[:, None])


def with_graph(points, n_neighbors=15):
    return sd.pp.neighbors(as_cells(points), n_neighbors, copy=True)


def assert_as_good_as_umap_learn(adata, labels, n_components):
    sd.tl.umap(adata, n_components=n_components, key_added="ours")
    sc.tl.umap(adata, n_components=n_components)
    points, ours, theirs = (adata.obsm[key] for key in ("X_pca", "ours", "X_umap"))
    assert ours.shape == theirs.shape
    assert trustworthiness(points, ours, n_neighbors=15) >= trustworthiness(points, theirs, n_neighbors=15) - 0.01
    assert purity(ours, labels) >= purity(theirs, labels) - 0.01


@pytest.mark.parametrize("n_components", [2, 3])
def test_quality_on_overlapping_clouds(n_components):
    points, groups = blobs(1000, separation=1)
    assert_as_good_as_umap_learn(with_graph(points), groups, n_components)


def test_quality_on_real_cells():
    adata = sd.read(shared("labelled/pbmc3k.h5ad"))
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=2000)
    sd.pp.pca(adata, scale=True, max_value=10)
    sd.pp.neighbors(adata)
    assert_as_good_as_umap_learn(adata, adata.obs["cell_type"].cat.codes, 2)


@pytest.mark.parametrize(("spread", "min_dist"), [(1, 0.5), (1, 0), (2, 0.1), (0.5, 0.5)])
def test_curve_is_umap_learns(spread, min_dist):
    from umap.umap_ import find_ab_params

    assert curve_parameters(spread, min_dist) == pytest.approx(find_ab_params(spread, min_dist), rel=1e-3)


def test_the_stored_default_curve_is_the_fitted_one():
    a, b = curve_parameters(2, 1)  # the same fit, in units of spread
    assert curve_parameters(1, 0.5) == pytest.approx((a * 2 ** (2 * b), b), rel=1e-7)


def test_spectral_start_unrolls_a_curve():
    along = np.linspace(0, 4 * np.pi, 3000)
    graph = with_graph(np.c_[np.cos(along), np.sin(along), along / 5]).obsp["connectivities"]
    assert abs(np.corrcoef(spectral_start(Adjacency.of(graph), 2)[:, 0], along)[0, 1]) > 0.97


@pytest.mark.parametrize(("n_groups", "k"), [(5, 15), (60, 10)])
def test_components_stay_apart(n_groups, k):
    points, groups = blobs(2000, n_groups, separation=100)
    assert purity(sd.tl.umap(with_graph(points, k), copy=True).obsm["X_umap"], groups, k) > 0.99


def test_duplicates_tiny_graphs_and_isolated_cells_get_finite_places():
    points, groups = blobs(400, 2, separation=100)
    copies = sd.tl.umap(with_graph(points[np.argmax(groups == groups[:, None], axis=1)]), copy=True)
    assert purity(copies.obsm["X_umap"], groups) == 1
    for adata in (with_graph(points[:2], 2), with_graph(points, 2), with_graph(points, 3)[::5]):
        layout = sd.tl.umap(adata, n_components=3, copy=True).obsm["X_umap"]
        assert np.isfinite(layout).all()
        assert len(np.unique(layout, axis=0)) == adata.n_obs


def test_a_star_is_merged_before_its_eigenvectors_are_taken(monkeypatch):
    sizes, eigenvectors = [], spectral._eigenvectors
    monkeypatch.setattr(
        spectral, "_eigenvectors", lambda links, *rest: sizes.append(len(links)) or eigenvectors(links, *rest)
    )
    start = spectral_start(Adjacency.of(with_graph(np.ones((3000, 2), "f4")).obsp["connectivities"]), 2)
    assert np.isfinite(start).all() and max(sizes, default=0) <= spectral.REGIONS


def test_starts_seeds_and_distances_take_effect():
    points, groups = blobs(500)
    adata = with_graph(points)
    adata.obsm["start"] = points[:, :2].copy()

    def layout(**arguments):
        return sd.tl.umap(adata, copy=True, **arguments).obsm["X_umap"]

    def spacing(places):
        return NearestNeighbors(n_neighbors=1).fit(places).kneighbors()[0].mean()

    assert np.corrcoef(layout(init_pos="start", maxiter=0)[:, 1], points[:, 1])[0, 1] > 0.9999
    np.testing.assert_array_equal(layout(init_pos="start"), layout(init_pos=points[:, :2]))
    np.testing.assert_array_equal(adata.obsm["start"], points[:, :2])
    assert purity(layout(init_pos="random"), groups) > 0.99
    assert not np.array_equal(layout(), layout(random_state=1))
    assert spacing(layout(min_dist=0.01)) < spacing(layout()) / 2
    assert spacing(layout(gamma=0)) < spacing(layout()) / 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"min_dist": 2},
        {"spread": 0},
        {"n_components": 0},
        {"maxiter": 1.5},
        {"alpha": np.nan},
        {"gamma": None},
        {"a": 1},
        {"init_pos": "paga"},
        {"init_pos": "X_pca"},
        {"method": "rapids"},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(sd.InputError, match=next(iter(arguments))):
        sd.tl.umap(with_graph(blobs(30)[0]), **arguments)


def test_new_points_join_the_larger_group_of_their_neighbours():
    layout = np.array([[0, 0], [1, 0], [0, 1], [100, 100], [101, 100]], "f4")
    neighbors = np.array([[3, 0, 1, 2], [3, 4, 0, 1], [2, 2, 2, 2]])
    assert vote_labels(np.array([7, 7, 7, 9, 9]), neighbors).tolist() == [7, 9, 7]
    placed = place_points(layout, neighbors)
    assert np.abs(placed[:2] - [[0.3, 0.3], [100.4, 100]]).max() < 2
    assert placed[2].tolist() == [0, 1]
