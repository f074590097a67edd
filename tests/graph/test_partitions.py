"""The graph in partitions. They are made small here, so that a few thousand cells fill several levels."""

import os
import pickle
import random
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import anndata as ad
import dask.array as da
import igraph
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from support.embeddings import as_cells, blobs
from support.runs import assert_same_bits

import scdimred as sd
from scdimred.adapter.records import graph as graph_records
from scdimred.clustering import kmeans, partitioned_levels
from scdimred.clustering.leiden import leiden
from scdimred.engine import scratch
from scdimred.engine.cluster.client import active_client
from scdimred.engine.saving import checkpoints, save_meter
from scdimred.graph import effort, layout, regions
from scdimred.graph.connectivities import memberships
from scdimred.partitions import adjacency, storage, tasks
from scdimred.pipeline.config.compute import Compute
from scdimred.pipeline.resume import snapshots

N_CELLS, RARE = 9000, 8
SMALL_PARTITIONS = {  # only the driver reads these
    adjacency: {"UNPARTITIONED": 1000, "PARTITION_NODES": (512, 512)},
    storage: {"FEWEST_CLUSTER_ROWS": 1000},
    partitioned_levels: {"LEVEL_EDGES": 2**11},
    layout: {"TASK_NODES": 512, "FEWEST_CLUSTER_NODES": 1000},
    kmeans: {"SAMPLE_ROWS": 2000},
}


@pytest.fixture(scope="module", autouse=True)
def small_partitions():
    with pytest.MonkeyPatch.context() as patch:
        for module, values in SMALL_PARTITIONS.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        yield


@pytest.fixture
def out_of_core(monkeypatch):
    monkeypatch.setattr(scratch, "IN_MEMORY_SHARE", 0)
    monkeypatch.setattr(graph_records, "IN_MEMORY_SHARE", 0)


@pytest.fixture(scope="module")
def cells():
    """Eight types that touch, and a distinct one of 30 cells."""
    points, types = blobs(N_CELLS, RARE, separation=1.2)
    points[:30], types[:30] = points[:30] - points[:30].mean(axis=0) + 6, RARE
    return points, types


def linked(points):
    adata = ad.AnnData(np.array(points), obsm={"X_pca": points})
    sd.pp.neighbors(adata)
    return adata


def analysed(points):
    return clustered_and_drawn(linked(points))


def clustered_and_drawn(adata):
    sd.tl.leiden(adata)
    sd.tl.leiden(adata, "auto", key_added="tree")
    sd.tl.umap(adata, maxiter=40)
    return adata


@pytest.fixture(scope="module")
def whole(cells, small_partitions):
    return analysed(cells[0])


def loaded(matrix):
    return matrix.compute(scheduler="synchronous") if hasattr(matrix, "compute") else matrix


def assert_same_results(found, expected):
    for key, matrix in expected.obsp.items():
        assert (loaded(found.obsp[key]) != matrix).nnz == 0
    for key in ("leiden", "tree_leaf"):
        np.testing.assert_array_equal(found.obs[key], expected.obs[key])
    np.testing.assert_array_equal(found.obsm["X_umap"], expected.obsm["X_umap"])


def accuracy(points, adata, metric="euclidean"):
    exact = NearestNeighbors(n_neighbors=14, metric=metric).fit(points.astype(float)).kneighbors()[0]
    found = adata.obsp["distances"].data.reshape(exact.shape)
    return (found <= exact[:, -1:] * (1 + 1e-4)).mean(), found.mean() / exact.mean()


@pytest.mark.parametrize(("metric", "recall"), [("euclidean", None), ("cosine", None), ("euclidean", 1)])
def test_the_recall_is_reached_and_honestly_reported(cells, metric, recall):
    points = cells[0][:5000]
    adata = sd.pp.neighbors(as_cells(points), metric=metric, recall=recall, copy=True)
    true_recall, true_ratio = accuracy(points, adata, metric)
    assert true_recall >= (recall or 0.95)
    assert adata.uns["neighbors"]["route"] == "whole"
    assert adata.uns["neighbors"]["recall"] == pytest.approx(true_recall, abs=0.012)
    assert adata.uns["neighbors"]["distance_ratio"] == pytest.approx(true_ratio, abs=0.002)
    for row, listed in list(enumerate(adata.obsp["distances"]))[::500]:
        np.testing.assert_allclose(listed.data, cdist(points[[row]], points[listed.indices], metric)[0], rtol=1e-4)


def test_many_cells_get_the_quicker_search_unless_a_recall_is_given(cells, monkeypatch):
    monkeypatch.setattr(effort, "QUICK_ABOVE", 1000)
    quick, asked = (sd.pp.neighbors(as_cells(cells[0]), recall=each, copy=True) for each in (None, 0.95))
    recall, ratio = accuracy(cells[0], quick)
    assert 0.8 <= recall < 0.95 <= accuracy(cells[0], asked)[0]
    assert ratio <= 1.01


def test_connectivities_are_the_fuzzy_union_of_the_neighbours(whole):
    distances, graph = whole.obsp["distances"], whole.obsp["connectivities"]
    weights = sp.csr_matrix((memberships(distances.data.reshape(-1, 14)).ravel(), distances.indices, distances.indptr))
    weights.resize(graph.shape)
    assert abs(graph - (weights + weights.T - weights.multiply(weights.T))).max() < 1e-6
    assert (graph != graph.T).nnz == 0
    assert graph.has_canonical_format
    assert (np.diff(distances.data.reshape(-1, 14)) >= 0).all()


def test_a_mass_of_duplicates_and_a_hub(cells):
    adata = analysed(np.vstack([np.tile(cells[0][-1], (3000, 1)), cells[0][:1000]]))
    assert not adata.obsp["distances"][:3000].data.any()
    assert np.diff(adata.obsp["connectivities"].indptr).max() > 256
    assert adata.obsp["connectivities"].has_canonical_format
    assert np.isfinite(adata.obsm["X_umap"]).all()


@pytest.mark.parametrize(("resolution", "n_iterations"), [(1, 2), (1, 1), (0.3, -1)])
def test_communities_are_connected_and_as_good_as_igraphs(whole, resolution, n_iterations):
    edges = whole.obsp["connectivities"].tocoo()
    upper = edges.row < edges.col
    reference, weights = igraph.Graph(N_CELLS, np.c_[edges.row, edges.col][upper].tolist()), edges.data[upper].tolist()
    random.seed(0)
    theirs = reference.community_leiden("modularity", weights, resolution, n_iterations=2).membership
    labels = sd.tl.leiden(whole, resolution, n_iterations=n_iterations, copy=True).obs["leiden"].array.codes
    ours, best = (reference.modularity(list(each), weights, resolution) for each in (labels.tolist(), theirs))
    assert ours >= 0.995 * best
    inside = labels[edges.row] == labels[edges.col]
    kept = sp.coo_matrix((edges.data[inside], (edges.row[inside], edges.col[inside])), edges.shape)
    assert connected_components(kept)[0] == labels.max() + 1


def test_the_types_are_found_and_the_rare_one_gets_its_own_cluster_and_island(cells, whole):
    types, places = cells[1], whole.obsm["X_umap"]
    for key in ("leiden", "tree"):
        clusters = whole.obs[key].to_numpy()
        assert adjusted_rand_score(types, clusters) > 0.9
        np.testing.assert_array_equal(clusters == clusters[0], types == RARE)
    guessed = KNeighborsClassifier(15).fit(places, types).predict(places)
    assert np.mean(guessed == types) > 0.95
    np.testing.assert_array_equal(guessed == RARE, types == RARE)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_type_that_a_border_cuts_is_not_absorbed(seed):
    rng, n_nodes = np.random.default_rng(seed), 4096
    weights = sp.lil_matrix((n_nodes, n_nodes), dtype="f4")
    rare = [np.arange(border - 2, border + 2) for border in range(512, n_nodes, 512)]
    common = np.setdiff1d(np.arange(n_nodes), rare)
    for one_type in (common[::2], common[1::2]):
        weights[one_type[:, None], rng.choice(one_type, (len(one_type), 5))] = 1
    for nodes in rare:
        weights[np.ix_(nodes, nodes)] = 3 - 3 * np.eye(4)
        weights[nodes[[0, -1]], nodes[[0, -1]] + [-1, 1]] = 1  # each half has one edge to a cell beside it
    weights, bounds = weights.tocsr().maximum(weights.T).tocsr(), np.arange(0, n_nodes + 1, 512)
    parts = [weights[rows] for rows in adjacency.slices_of(bounds)]
    rows = [adjacency.Rows(part.indptr.astype("i8"), part.indices, part.data) for part in parts]
    labels = leiden(adjacency.Adjacency(bounds, rows, np.array([part.nnz for part in parts])), seed=seed)
    for nodes in rare:
        own = labels == labels[nodes[0]]
        assert own[nodes].all() and own.sum() <= 2 * len(nodes)  # a loosely tied cell beside it may join


def test_a_continuum_is_drawn_without_seams():
    rng = np.random.default_rng(0)
    along = np.sort(rng.random(N_CELLS))
    adata = linked((np.outer(along, np.full(10, 15)) + rng.normal(size=(N_CELLS, 10))).astype("f4"))
    places = sd.tl.umap(adata, copy=True).obsm["X_umap"]
    steps = np.linalg.norm(np.diff(places.reshape(30, -1, 2).mean(axis=1), axis=0), axis=1)
    assert steps.max() < 1.6 * np.median(steps)


def test_same_bits_from_scratch_on_one_thread_and_after_saving(cells, whole, out_of_core, tmp_path):
    np.save(tmp_path / "pcs.npy", cells[0])
    with sd.settings.override(workers=1, scratch=tmp_path / "scratch"):
        adata = analysed(np.load(tmp_path / "pcs.npy", mmap_mode="r"))
    assert all(isinstance(each, da.Array) for each in adata.obsp.values())
    assert_same_results(adata, whole)
    assert (loaded(pickle.loads(pickle.dumps(adata.obsp["distances"]))) != whole.obsp["distances"]).nnz == 0
    sd.write(adata, tmp_path / "saved.zarr")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scdimred.io.formats.anndata_layout.IN_MEMORY_SHARE", 0)
        on_disk = sd.read(tmp_path / "saved.zarr")
    assert isinstance(on_disk.obsp["connectivities"], da.Array)
    for saved in (on_disk, ad.read_zarr(tmp_path / "saved.zarr")):
        assert_same_results(clustered_and_drawn(saved), whole)


def test_subsets_and_options_give_the_same_on_a_lazy_graph(cells, whole, out_of_core):
    lazy, kept = linked(cells[0]), np.arange(N_CELLS) % 3 > 0
    lazy.obs["leiden"], results = whole.obs["leiden"], []
    for adata in (whole.copy(), lazy):
        sd.tl.leiden(adata, "auto", restrict_to=("leiden", ["0", "1"]))
        sd.tl.leiden(adata, use_weights=False, key_added="plain")
        sd.tl.leiden(adata, obsp="distances", key_added="directed")
        subset = sd.tl.leiden(adata[kept], copy=True)
        sd.tl.umap(subset, init_pos=cells[0][kept, :2], maxiter=0)
        assert np.corrcoef(subset.obsm["X_umap"][:, 1], cells[0][kept, 1])[0, 1] > 0.9999
        assert adjusted_rand_score(cells[1], adata.obs["plain"]) > 0.9
        results.append(
            [*(list(adata.obs[key]) for key in ("leiden_R", "plain", "directed")), list(subset.obs["leiden"])]
        )
    assert results[0] == results[1]


def test_an_edited_graph_is_obeyed_and_a_wrong_order_does_no_harm(cells, whole):
    adata = whole.copy()
    adata.obsm["neighbors_order"] = np.zeros((N_CELLS, 1), np.int32)
    assert adjusted_rand_score(cells[1], sd.tl.leiden(adata, copy=True).obs["leiden"]) > 0.9
    ring = sp.diags([1.0], [3], (N_CELLS, N_CELLS))
    adata.obsp["connectivities"] = sp.csr_matrix(ring + ring.T)
    assert adjusted_rand_score(np.arange(N_CELLS) % 3, sd.tl.leiden(adata, 0, copy=True).obs["leiden"]) == 1


def test_too_little_scratch_is_refused_before_any_work(cells, out_of_core, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * 10**6))
    monkeypatch.setattr(regions.Regions, "of", None)
    with pytest.raises(sd.InputError, match=r"Cannot put 5\.\d+ MB in the scratch folder .* it has 4 MB free"):
        sd.pp.neighbors(as_cells(cells[0]))


def stopping_once(function, call):
    """`function`, but for one call that is interrupted as a wall time would."""
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments)

    return counted, calls


def test_a_run_stopped_in_the_search_and_in_the_layout_resumes_with_the_same_bits(
    cells, out_of_core, monkeypatch, tmp_path
):
    monkeypatch.setattr(save_meter, "SHARE", np.inf)
    for module, name in ((checkpoints, "PATIENCE"), (snapshots, "WORK_RATIO"), (snapshots, "MIN_WORK_SECONDS")):
        monkeypatch.setattr(module, name, 0)
    as_cells(cells[0]).write_h5ad(tmp_path / "cells.h5ad")
    config = {"input": tmp_path / "cells.h5ad", "steps": ["neighbors", {"umap": {"maxiter": 20}}, "leiden"]}
    config |= {"compute": {"workers": 1}}
    sd.run(config | {"output": tmp_path / "unbroken"})

    search, searched = stopping_once(regions.Regions.neighbors_of, 10)
    epoch, epochs = stopping_once(layout.task_map, 12)
    monkeypatch.setattr(regions.Regions, "neighbors_of", search)
    search.__name__ = "neighbors_of"
    monkeypatch.setattr(layout, "task_map", epoch)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            sd.run(config | {"output": tmp_path / "out"})
    sd.run(config | {"output": tmp_path / "out"})
    assert (len(searched), len(epochs)) == (-(-N_CELLS // 512) + 1, 20 + 1)
    assert_same_bits(tmp_path / "out", tmp_path / "unbroken")


def test_same_bits_on_worker_processes_though_one_is_killed_in_the_search(cells, whole, monkeypatch, tmp_path):
    def other_steps(adata):
        adata.obs["batch"] = np.arange(N_CELLS) % 2
        sd.tl.kmeans(adata, 5, n_init=1)
        sd.pp.harmony_integrate(adata, "batch", nclust=10, max_iter_harmony=2, epsilon_harmony=0)
        return adata.obs["kmeans"].array.codes.tobytes(), adata.obsm["X_pca_harmony"].tobytes()

    def dying_once(mark, driver, search, nodes):
        if os.getpid() != driver and nodes.start == 2048 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return search(nodes)

    def for_each(search, *arguments, **options):
        tasks.for_each(partial(dying_once, tmp_path / "killed", os.getpid(), search), *arguments, **options)

    expected = other_steps(whole.copy())
    monkeypatch.setattr(regions, "for_each", for_each)
    with Compute(cluster="local", workers=2, memory="2GB").apply(tmp_path):
        active_client().wait_for_workers(2, timeout=120)
        adata = analysed(cells[0])
        assert other_steps(adata) == expected
    assert (tmp_path / "killed").exists()
    assert_same_results(adata, whole)
