"""The graph of a sketch."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier
from support.embeddings import as_cells, blobs

import scdimred as sd
from scdimred.engine import scratch

N_CELLS, SKETCH, RARE = 100_000, 10_000, 12


@pytest.fixture(scope="module")
def atlas():
    """Twelve types that touch, and a distinct one of 0.05% of the cells."""
    points, types = blobs(N_CELLS, RARE, separation=1.2, n_dims=16)
    rare = np.flatnonzero(types == 0)[:: np.sum(types == 0) // 50][:50]
    points[rare, 0] += 12
    types[rare] = RARE
    return points, types


@pytest.fixture(scope="module")
def sketched(atlas):
    adata = as_cells(atlas[0])
    sd.pp.neighbors(adata, sketch_size=SKETCH)
    sd.tl.leiden(adata)
    sd.tl.umap(adata, maxiter=100)
    return adata


def test_sketch_clusters_as_well_as_the_whole_graph_and_keeps_the_rare_type(atlas, sketched):
    (points, types), clusters = atlas, sketched.obs["leiden"].to_numpy()
    whole = sd.pp.neighbors(as_cells(points), copy=True)
    sd.tl.leiden(whole)
    assert [adata.uns["neighbors"]["route"] for adata in (whole, sketched)] == ["whole", "sketch"]
    assert len(sketched.uns["neighbors"]["sketch"]["rows"]) == pytest.approx(SKETCH, rel=0.05)
    assert adjusted_rand_score(types, clusters) >= adjusted_rand_score(types, whole.obs["leiden"]) - 0.03
    np.testing.assert_array_equal(clusters == clusters[types == RARE][0], types == RARE)


def test_every_cell_is_placed_among_its_type(atlas, sketched):
    types, layout, rows = atlas[1], sketched.obsm["X_umap"], sketched.uns["neighbors"]["sketch"]["rows"]
    guessed = KNeighborsClassifier().fit(layout[rows], types[rows]).predict(layout)
    assert np.mean(guessed == types) > 0.95
    assert (guessed[types == RARE] == RARE).all()


def test_same_bits_from_disk_with_one_worker_and_after_saving(atlas, sketched, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "IN_MEMORY_SHARE", 0)
    adata = as_cells(da.from_array(atlas[0], chunks=(30_000, -1)))
    with sd.settings.override(workers=1, scratch=tmp_path):
        sd.pp.neighbors(adata, sketch_size=SKETCH)
        assert isinstance(adata.obsm["neighbors_anchors"], da.Array)
        sd.tl.umap(adata, maxiter=100)
    np.testing.assert_array_equal(adata.obsm["X_umap"], sketched.obsm["X_umap"])
    sd.write(adata, tmp_path / "saved.zarr")
    for saved in (sd.read(tmp_path / "saved.zarr"), ad.read_zarr(tmp_path / "saved.zarr")):
        sd.tl.leiden(saved)
        np.testing.assert_array_equal(saved.obs["leiden"], sketched.obs["leiden"])


@pytest.mark.parametrize("cells", [slice(1, None), slice(None, None, -1)])
def test_a_sketch_of_other_cells_is_refused(sketched, cells):
    for step in (sd.tl.leiden, sd.tl.umap):
        with pytest.raises(sd.InputError, match=r"Run pp\.neighbors again"):
            step(sketched[cells])


def test_a_new_graph_leaves_nothing_of_the_other_route():
    adata = as_cells(np.ones((4000, 3), "f4"))
    sd.pp.neighbors(adata)
    sd.pp.neighbors(adata, sketch_size=2000)
    assert not adata.obsp
    sd.pp.neighbors(adata)
    assert list(adata.obsm) == ["X_pca"]
    assert "sketch" not in adata.uns["neighbors"]
