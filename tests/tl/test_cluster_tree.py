"""The tree of `resolution="auto"`: its levels, cuts, genes and picture."""

import json
import tracemalloc
from itertools import pairwise

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import pdist, squareform
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.clustering import auto, likeness
from scdimred.clustering.profiles import Profiles
from scdimred.clustering.tree import Tree, average_linkage
from scdimred.engine import budget


@pytest.fixture(scope="module")
def clustered():
    adata = typed_cells(1200)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.pca(adata, 20)
    sd.pp.neighbors(adata)
    sd.tl.leiden(adata, "auto")
    return adata


@pytest.fixture
def adata(clustered):
    return clustered.copy()


def is_nested(finer, coarser):
    return pd.crosstab(finer, coarser).astype(bool).sum(axis=1).eq(1).all()


def test_every_cut_has_its_size_and_is_nested_without_the_matrix(adata):
    adata.X, n_leaves = None, adata.obs["leiden_leaf"].nunique()
    for n_clusters in range(1, n_leaves + 1):
        sd.tl.cut_clusters(adata, n_clusters)
    cuts = [adata.obs[f"leiden_k{n_clusters}"] for n_clusters in range(1, n_leaves + 1)]
    assert n_leaves > 4 and [cut.nunique() for cut in cuts] == list(range(1, n_leaves + 1))
    assert all(is_nested(finer, coarser) for coarser, finer in pairwise(cuts))
    assert all(cut.value_counts(sort=False).is_monotonic_decreasing for cut in cuts)
    assert sd.metrics.rand_index(adata.obs["type"], adata.obs["leiden"]) == 1
    for level, key in {"coarse": "leiden_coarse", "default": "leiden", "fine": "leiden_fine"}.items():
        assert adata.obs[key].equals(cuts[adata.uns["leiden"]["n_clusters"][level] - 1])


def test_splits_name_the_planted_markers_and_noise_has_no_strength(adata):
    tree = pd.DataFrame(adata.uns["leiden"]["tree"])
    assert (tree["strength"][:-3] == 0).all() and (tree["strength"][-3:] > 0.75).all()
    assert (tree["evidence"][:-3] < 1).all() and (tree["evidence"][-3:] > 2).all()
    below = [[leaf] for leaf in range(len(tree) + 1)]
    for split in tree.itertuples():
        below.append(below[split.left] + below[split.right])
        for node, size, genes in (
            (split.left, split.left_cells, split.left_genes),
            (split.right, split.right_cells, split.right_genes),
        ):
            types = adata.obs["type"][adata.obs["leiden_leaf"].isin(below[node])]
            assert len(types) == size
            assert not split.strength or {int(gene[1:]) // 40 for gene in genes.split(", ")} <= set(types.cat.codes)


@pytest.mark.parametrize("name", ["saved.h5ad", "saved.zarr"])
def test_a_saved_tree_cuts_alike(adata, tmp_path, name):
    adata.write_h5ad(tmp_path / name) if "h5ad" in name else sd.write(adata, tmp_path / name)
    for each in (adata, saved := sd.read(tmp_path / name)):
        sd.tl.cut_clusters(each, 6, key_added="six")
    assert saved.obs["six"].tolist() == adata.obs["six"].tolist()
    assert sd.pl.cluster_tree(saved, show=False) is not None


def test_a_shuffled_and_renamed_subset_keeps_its_clusters(adata):
    cells = np.random.default_rng(0).permutation(np.flatnonzero(adata.obs["type"] != "a"))[:300]
    subset = adata[cells].copy()
    subset.obs["leiden"] = subset.obs["leiden"].cat.rename_categories(lambda name: f"type {name}")
    for each in (adata, subset):
        sd.tl.cut_clusters(each, 7, key_added="cut")
    assert subset.obs["cut"].tolist() == adata.obs["cut"].iloc[cells].tolist()
    assert sum("dropped" in text.get_text() for text in sd.pl.cluster_tree(subset, show=False).get_yticklabels()) == 1


def move_a_cell(adata):
    adata.obs.loc[adata.obs_names[adata.obs["leiden"] == "0"][0], "leiden"] = "1"


def merge_two_clusters(adata):
    adata.obs["leiden"] = adata.obs["leiden"].replace("1", "0")


def lose_the_leaves(adata):
    del adata.obs["leiden_leaf"]


def doubled(adata):
    return ad.concat([adata, adata], index_unique="-", uns_merge="first")


@pytest.mark.parametrize("use", [lambda adata: sd.tl.cut_clusters(adata, 2), sd.pl.cluster_tree])
@pytest.mark.parametrize(
    "change",
    [
        move_a_cell,
        doubled,
        merge_two_clusters,
        lose_the_leaves,
        lambda adata: sd.tl.leiden(adata, 3.0),
        lambda adata: sd.tl.kmeans(adata, 6, key_added="leiden"),
        lambda adata: sc.tl.leiden(adata, 3.0, flavor="igraph", n_iterations=2),
    ],
)
def test_a_tree_of_other_clusters_or_cells_is_refused(adata, change, use):
    adata.obs["leiden"] = adata.obs["leiden"].astype(str)
    changed = change(adata)
    with pytest.raises(sd.InputError, match="resolution='auto'"):
        use(adata if changed is None else changed)


def test_a_fixed_resolution_takes_the_levels_away(adata):
    sd.tl.leiden(adata, 1.0)
    assert list(adata.obs.columns) == ["type", "leiden"]


@pytest.mark.parametrize(
    "arguments",
    [*({"n_clusters": value} for value in (0, 1000, 2.5, "3", True, None)), {"n_clusters": 2, "key_added": "leiden"}],
)
def test_bad_cuts_are_refused(adata, arguments):
    with pytest.raises(sd.InputError, match=r"n_clusters=|key_added"):
        sd.tl.cut_clusters(adata, **arguments)


def test_a_restricted_tree_leaves_the_other_cells_alone(adata):
    sd.tl.leiden(adata, "auto", restrict_to=("type", ["a", "b"]))
    for n_clusters in (1, 2):
        sd.tl.cut_clusters(adata, n_clusters, key="leiden_R")
    assert adata.obs["leiden_R_k2"].tolist() == adata.obs["leiden_R"].tolist()
    assert adata.obs["leiden_R_k1"].tolist() == ["a-b,0" if name in "ab" else name for name in adata.obs["type"]]


def test_cells_without_edges_are_roots(adata):
    connected = sp.diags((np.arange(adata.n_obs) >= 3).astype("f4"))
    sd.tl.leiden(adata, "auto", adjacency=connected @ adata.obsp["connectivities"] @ connected)
    sd.tl.cut_clusters(adata, 4)
    assert adata.obs["leiden_k4"].value_counts().tolist() == [adata.n_obs - 3, 1, 1, 1]
    assert len(sd.pl.cluster_tree(adata, show=False).get_yticklabels()) == 7
    with pytest.raises(sd.InputError, match="from 4 to"):
        sd.tl.cut_clusters(adata, 3)


def test_the_picture_shows_each_split_at_its_strength(adata):
    ax, tree = sd.pl.cluster_tree(adata, show=False), adata.uns["leiden"]["tree"]
    sizes = adata.obs["leiden"].value_counts()
    assert {text.get_text() for text in ax.get_yticklabels()} == {f"{name} ({n} cells)" for name, n in sizes.items()}
    assert [line.get_xdata()[1] for line in ax.lines[:3]] == tree["strength"][-3:].tolist()
    assert {", ".join(tree[side][-3].split(", ")[:2]) for side in ("left_genes", "right_genes")} <= {
        text.get_text() for text in ax.texts
    }
    assert [len(sd.pl.cluster_tree(adata, n, show=False).get_yticklabels()) for n in (1, 6)] == [1, 6]
    plt.close("all")


def test_a_run_scores_a_cut(tmp_path):
    typed_cells(400).write_h5ad(tmp_path / "in.h5ad")
    steps = ["normalize_total", "log1p", "pca", "neighbors", {"leiden": {"resolution": "auto"}}, {"cut_clusters": 2}]
    sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "labels": "type", "steps": steps})
    scores = json.loads((tmp_path / "out/metrics.json").read_text())["clusterings"]
    found = {key: (each["n_clusters"], each["rand_index"] == 1, each.get("level_of")) for key, each in scores.items()}
    levels = dict.fromkeys(["leiden_coarse", "leiden_fine"], (4, True, "leiden"))
    assert found == {"leiden": (4, True, None), **levels, "leiden_k2": (2, False, None)}


def test_linkage_of_weighted_leaves_is_scipys_of_their_cells():
    rng = np.random.default_rng(0)
    points, sizes = rng.normal(size=(9, 3)), rng.integers(1, 6, 9)
    children, heights = average_linkage(squareform(pdist(points)), sizes)
    ours = squareform(cophenet(np.c_[children, heights, Tree(np.ones(9), children, heights).node_sizes()[9:]]))
    firsts = np.cumsum(sizes) - sizes
    theirs = squareform(cophenet(linkage(points.repeat(sizes, axis=0), "average")))[np.ix_(firsts, firsts)]
    np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("spread", [lambda part: part.var(axis=0), lambda part: np.cov(part.T, ddof=0)])
def test_joined_profiles_are_those_of_the_joined_cells(spread):
    points = np.random.default_rng(0).normal(size=(30, 3)) + np.arange(30)[:, None]
    parts = np.split(points, [10, 14])
    profiles = Profiles(*(np.array([f(part) for part in parts], float) for f in (len, lambda p: p.mean(0), spread)))
    joined = profiles.joined(np.array([[0, 2], [1, 3]]))
    np.testing.assert_allclose(joined.means[-1], points.mean(axis=0))
    np.testing.assert_allclose(joined.spreads[-1], spread(points))


def test_tables_of_pieces_and_genes_that_exceed_the_budget_give_the_same_tree(adata, monkeypatch):
    monkeypatch.setattr(auto, "RESOLUTIONS", (5, 5))
    rare = sp.random_array((adata.n_obs, 30_000), density=0.002, dtype=np.float32, random_state=0)
    wide = ad.AnnData(sp.hstack([adata.X, rare], "csr"), obsm=adata.obsm, obsp=adata.obsp, uns=adata.uns)
    sd.tl.leiden(wide, "auto", key_added="ample")
    with sd.settings.override(memory=budget.RUNTIME + (room := 50 * 10**6)):
        tracemalloc.start()
        sd.tl.leiden(wide, "auto", key_added="tight")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    tables = (24 + 16) * wide.obs["tight_leaf"].nunique() * wide.n_vars  # the profiles, and their copies in float32
    assert peak < room < tables
    np.testing.assert_equal(wide.uns["tight"]["tree"], wide.uns["ample"]["tree"])


def test_pieces_compared_in_tiles_are_as_alike_as_when_compared_at_once(adata, monkeypatch):
    monkeypatch.setattr(likeness, "TILE_VALUES", 2 * adata.n_vars)
    sd.tl.leiden(adata, "auto", key_added="tiled")
    pd.testing.assert_frame_equal(*(pd.DataFrame(adata.uns[key]["tree"]) for key in ("tiled", "leiden")), rtol=1e-12)
