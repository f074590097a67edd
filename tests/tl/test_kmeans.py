import tracemalloc

import dask.array as da
import numpy as np
import pytest
from anndata import AnnData
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import scdimred as sd
from scdimred.clustering.kmeans import _lloyd, fit_kmeans, nearest_centers
from scdimred.engine.scratch import ScratchArray


def blobs(n_points, n_blobs=8, n_dims=10, spread=4.0):
    rng = np.random.default_rng(0)
    truth = rng.integers(n_blobs, size=n_points)
    points = spread * rng.normal(size=(n_blobs, n_dims))[truth] + rng.normal(size=(n_points, n_dims))
    return points.astype(np.float32), truth


def on_disk(points):
    stored = ScratchArray(points.shape, points.dtype)
    stored[:] = points
    return stored


@pytest.mark.parametrize("n_clusters", [1, 8, 25])
def test_inertia_is_as_low_as_scikit_learns(n_clusters):
    points, _ = blobs(2000, spread=1.5)
    fit = fit_kmeans(points, n_clusters)
    squared = cdist(points, fit.centers, "sqeuclidean")
    assert np.array_equal(fit.labels, squared.argmin(axis=1))
    assert fit.inertia == pytest.approx(squared.min(axis=1).sum(), rel=1e-5)
    assert fit.inertia <= 1.005 * KMeans(n_clusters, n_init=10, random_state=0).fit(points).inertia_


def test_nearest_centers_far_from_the_origin():
    points = blobs(5000)[0] + np.float32(1e4)
    assert np.array_equal(nearest_centers(points, points[:300]), cdist(points, points[:300]).argmin(axis=1))


def test_same_bits_in_memory_on_disk_and_at_any_worker_count():
    points, truth = blobs(80_000)
    fits = []
    for workers, source in [(1, points), (2, on_disk(points)), (2, da.from_array(points, chunks=(7001, 4)))]:
        with sd.settings.override(workers=workers):
            fits.append(fit_kmeans(source, 8, n_init=3))
    assert sd.metrics.adjusted_rand_index(truth, fits[0].labels) > 0.999
    for fit in fits[1:]:
        assert np.array_equal(fit.labels, fits[0].labels) and np.array_equal(fit.centers, fits[0].centers)


def test_an_embedding_on_disk_is_never_loaded_whole():
    points, _ = blobs(600_000, n_blobs=3, n_dims=30)
    stored = on_disk(points)
    fit_kmeans(points[:10], 3)  # compiles
    tracemalloc.start()
    with sd.settings.override(workers=1):
        fit_kmeans(stored, 3, n_init=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < points.nbytes / 3


def test_an_empty_cluster_restarts():
    points, _ = blobs(500)
    centers = np.r_[points[:3], np.full((2, 10), 1e3, np.float32)]
    assert np.bincount(_lloyd(points, centers, 50).labels, minlength=5).min() > 0


def test_fewer_distinct_points_than_clusters():
    fit = fit_kmeans(np.repeat(np.eye(2), 5, axis=0), 4)
    assert fit.inertia == 0 and len(set(fit.labels)) == 2


@pytest.mark.parametrize("row", [0, 69_999])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_values_that_are_not_finite_are_refused(row, value):
    points, _ = blobs(70_000, n_dims=2)
    points[row, 1] = value
    with pytest.raises(sd.InputError, match="NaN or infinite"):
        fit_kmeans(points, 3, n_init=1)


@pytest.mark.parametrize(("n_clusters", "message"), [(0, "whole number"), (2.5, "whole number"), (11, "from 10 cells")])
def test_impossible_cluster_counts_are_refused(n_clusters, message):
    with pytest.raises(sd.InputError, match=message):
        fit_kmeans(blobs(10)[0], n_clusters)


def test_tool_stores_clusters_by_size_with_their_centres(tmp_path):
    points, truth = blobs(600)
    adata = AnnData(obsm={"X_pca": np.c_[points, 1e3 * np.arange(600)]}, shape=(600, 0))
    sd.tl.kmeans(adata, 8, n_pcs=10)
    column = adata.obs["kmeans"]
    assert sd.metrics.rand_index(truth, column) == 1
    assert list(column.value_counts(sort=False).index) == [*"01234567"]
    assert column.value_counts(sort=False).is_monotonic_decreasing
    means = [points[column == name].mean(axis=0) for name in column.cat.categories]
    np.testing.assert_allclose(adata.uns["kmeans"]["centers"], means, atol=1e-4)
    adata.write_h5ad(tmp_path / "result.h5ad")


def test_tool_refuses_more_clusters_than_distinct_cells():
    with pytest.raises(sd.InputError, match="only 2 clusters"):
        sd.tl.kmeans(AnnData(np.repeat(np.eye(2), 5, axis=0)), 3)
