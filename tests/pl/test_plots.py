from xml.etree import ElementTree

import anndata as ad
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex
from support import as_form, counts, logged

import scdimred as sd
from scdimred.drawing.colors import palette
from scdimred.drawing.raster import balanced_sample

matplotlib.use("agg")
NAMES = ["<script>", "$5 or $6", '_T "cell\'s" Ж']


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.fixture
def adata(tmp_path):
    obs = pd.DataFrame({"type": pd.Categorical(np.repeat(NAMES, 100), NAMES)}, index=list(map(str, range(300))))
    adata = as_form(counts(), "csr file", tmp_path, obs=obs, var=pd.DataFrame(index=[f"$g{i}$" for i in range(200)]))
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.pca(adata, 5)
    return adata


def drawn_text(ax, tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(tmp_path / "figure.svg")
    return {each.text for each in ElementTree.parse(tmp_path / "figure.svg").iterfind(".//{*}text")}


@pytest.mark.parametrize("options", [{}, {"legend_loc": "on data"}, {"projection": "3d"}])
def test_names_show_as_typed(options, adata, tmp_path):
    axes = sd.pl.embedding(adata, "pca", color=["type", "$g7$"], **options)
    assert {*NAMES, "$g7$"} <= drawn_text(axes[0], tmp_path)


def test_each_cell_has_its_place_and_its_uns_colour(adata):
    adata.uns["type_colors"] = ["#ff0000", "#00ff00", "#0000ff"]
    dots = sd.pl.pca(adata, color="type", dimensions=(1, 2)).collections[0]
    drawn = dict(zip(map(tuple, dots.get_offsets().tolist()), map(to_hex, dots.get_facecolors()), strict=True))
    expected = np.repeat(adata.uns["type_colors"], 100).tolist()
    assert [drawn[tuple(place)] for place in adata.obsm["X_pca"][:, 1:3].tolist()] == expected


def test_a_large_embedding_counts_every_cell_in_any_order():
    rng, n = np.random.default_rng(0), 80_000
    points, types = np.round(rng.normal(size=(n, 3)), 1).astype("f4"), rng.choice(["a", "b"], n)
    points[0], types[0] = 9, "rare"
    images = []
    for order in (np.arange(n), np.argsort(types)):
        obs = pd.DataFrame({"type": types[order]}, index=np.arange(n).astype(str))
        adata = ad.AnnData(obs=obs, obsm={"X_umap": points[order]})
        images.append(np.array(sd.pl.umap(adata, color="type").images[0].get_array(), int))
    assert abs(images[0] - images[1]).max() <= 1
    corner = images[0][:100, -100:]
    assert {to_hex(pixel / 255) for pixel in corner[corner[..., 3] > 0]} == {palette(3)[2]}
    voxels = sd.pl.umap(adata, color="type", projection="3d").collections[0]
    voxels.figure.canvas.draw()
    assert palette(3)[2] in set(map(to_hex, voxels.get_facecolors()))


def test_a_sample_holds_every_category():
    codes = np.zeros(700_000, np.int8)
    codes[[3, 699_999]] = 1, 2
    assert set(codes[balanced_sample([codes], len(codes), 100)]) == {0, 1, 2}


def test_a_hundred_colours_differ():
    assert len(set(palette(100))) == 100


@pytest.mark.parametrize("options", [{}, {"standard_scale": "var"}, {"swap_axes": True}, {"mean_only_expressed": True}])
def test_dotplot_of_lazy_scaled_data_equals_scanpys_of_logged(options, adata, tmp_path):
    genes = ["$g150$", "$g60$", "$g99$"]
    plain = pd.DataFrame({"type": pd.Categorical(np.repeat(list("abc"), 100))}, index=adata.obs_names)
    theirs = sc.pl.dotplot(ad.AnnData(logged(counts()), obs=plain), ["150", "60", "99"], "type", show=False, **options)
    sd.pp.scale(adata)
    ours = sd.pl.dotplot(adata, genes, "type", **options)
    dots, expected = (each["mainplot_ax"].collections[0] for each in (ours, theirs))
    np.testing.assert_allclose(dots.get_sizes(), expected.get_sizes())
    np.testing.assert_allclose(dots.get_facecolors(), expected.get_facecolors(), atol=0.01)
    assert {*NAMES, *genes} <= drawn_text(ours["mainplot_ax"], tmp_path)


def test_dotplot_of_markers_that_repeat(adata):
    sd.tl.rank_genes_groups(adata, "type")
    assert len(sd.pl.dotplot(adata, n_genes=2)["mainplot_ax"].collections[0].get_sizes()) == 3 * 6
    repeated = {"one": ["$g1$", "$g2$"], "two": ["$g2$"]}
    assert len(sd.pl.dotplot(adata, repeated)["mainplot_ax"].collections[0].get_sizes()) == 3 * 3


def test_charts_draw_the_stored_figures(adata, tmp_path):
    sd.tl.kmeans(adata, 4)
    table = sd.tl.compare(adata, "type", methods=["fisher", "random"], n_features=[2, 5])
    validated = sd.tl.cross_validate(adata, "type")
    sd.tl.select_features(adata, "type", "forward", n_features=3)
    assert np.array_equal(sd.pl.variance_ratio(adata).lines[0].get_ydata(), adata.uns["pca"]["variance_ratio"])
    assert np.array_equal(sd.pl.selection_curve(adata).lines[0].get_ydata(), adata.uns["select_features"]["scores"])
    assert np.array_equal(sd.pl.comparison(adata).lines[0].get_ydata(), table["balanced_accuracy"][:2])
    assert np.allclose(sd.pl.confusion(adata).images[0].get_array(), validated.confusion / 100)
    ax = sd.pl.confusion(adata, "type", "kmeans", save=tmp_path / "confusion.pdf")
    assert sum(int(text.get_text()) for text in ax.texts) == 300
    assert set(NAMES) <= drawn_text(ax, tmp_path)
    assert (tmp_path / "confusion.pdf").read_bytes().startswith(b"%PDF")


def test_a_missing_result_names_its_step(adata):
    for plot, words in ((sd.pl.umap, "X_umap"), (sd.pl.comparison, "tl.compare"), (sd.pl.confusion, "cross_validate")):
        with pytest.raises(sd.InputError, match=words):
            plot(adata)
