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
from support.droplets import cells, empties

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


def colours_of(ax):
    dots = ax.collections[0]
    return dict(zip(map(tuple, dots.get_offsets().tolist()), map(to_hex, dots.get_facecolors()), strict=True))


def test_a_percentile_does_not_hide_a_rare_gene():
    adata = ad.AnnData(np.r_[np.full(5, 3.5), np.zeros(995)][:, None], var=pd.DataFrame(index=["rare"]))
    adata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(1000, 2))
    drawn = pd.Series(colours_of(sd.pl.umap(adata, color="rare", vmax="p99")).values())
    assert drawn.value_counts().tolist() == [995, 5]


def test_each_colour_can_have_its_own_limit(adata):
    panels = sd.pl.pca(adata, color=["$g1$", "$g2$"], vmax=[2, 5])
    assert [bar.get_ylim()[1] for bar in panels[0].figure.axes if bar not in panels] == [2, 5]
    for limit, words in (([1, 2, 3], "3 values"), ("99%", "percentile"), ("p101", "percentile")):
        with pytest.raises(sd.InputError, match=f"vmax.*{words}"):
            sd.pl.pca(adata, color=["$g1$", "$g2$"], vmax=limit)


@pytest.mark.parametrize("color", ["type", "$g199$"])
def test_a_split_colours_only_its_own_cells_as_the_whole_does(color, adata, tmp_path):
    adata.obs["dose"] = np.tile(["$low$", "high"], 150)
    whole = colours_of(sd.pl.pca(adata, color=color))
    panels = sd.pl.pca(adata, color=color, split_by="dose")
    places = list(map(tuple, adata.obsm["X_pca"][:, :2].tolist()))
    for panel, dose in zip(panels, ["$low$", "high"], strict=True):
        expected = {
            at: whole[at] if own == dose else "#d9d9d9" for at, own in zip(places, adata.obs["dose"], strict=True)
        }
        assert colours_of(panel) == expected
        assert f"{color}: {dose}" in drawn_text(panel, tmp_path)


def test_a_split_of_many_cells_has_the_others_behind_it():
    points = np.random.default_rng(0).random((60_000, 2), "f4")
    obs = pd.DataFrame({"side": np.where(points[:, 0] < 0.5, "left", "right")}, np.arange(60_000).astype(str))
    for number, panel in enumerate(sd.pl.umap(ad.AnnData(obs=obs, obsm={"X_umap": points}), split_by="side")):
        behind, own = (np.array(image.get_array())[..., 3] for image in panel.images)
        halves = [own[:, :440].any(), own[:, 460:].any()]
        assert halves == [number == 0, number == 1] and behind[:, :440].any() and behind[:, 460:].any()


@pytest.mark.parametrize("normalize", [True, False])
def test_composition_equals_a_crosstab(normalize, adata, tmp_path):
    adata.obs["sample"] = np.random.default_rng(0).choice(["s1", "s2", None], 300)
    ax = sd.pl.composition(adata, "sample", "type", normalize=normalize)
    expected = pd.crosstab(adata.obs["sample"], adata.obs["type"], normalize="index" if normalize else False)
    np.testing.assert_allclose([[bar.get_width() for bar in part] for part in ax.containers], expected.T)
    np.testing.assert_allclose([bar.get_x() + bar.get_width() for bar in ax.containers[-1]], expected.sum(axis=1))
    assert {*NAMES, "s1", "s2"} <= drawn_text(ax, tmp_path)


def test_barcode_ranks_are_the_same_before_and_after_calling_cells():
    adata = ad.concat([empties(), cells()])
    totals = np.sort(np.ravel(adata.X.sum(axis=1)))[::-1]
    for is_called in (False, True):
        if is_called:
            sd.pp.call_cells(adata)
        (ranks, heights), (_, of_cells) = (np.array(line.get_data()) for line in sd.pl.barcode_ranks(adata).lines)
        assert np.array_equal(heights, totals[ranks.astype(int) - 1]) and ranks[-1] == np.count_nonzero(totals)
        assert ranks[np.isfinite(of_cells)].max() == (adata.n_obs if is_called else ranks[-1])
    with pytest.raises(sd.InputError, match="all"):
        sd.pl.barcode_ranks(adata, samples="al")


def test_genes_are_shown_by_their_symbols(adata, tmp_path):
    adata.var["feature_name"] = [f"SYM{number}" for number in range(200)]
    adata.var_names = [f"ENSG{number:011}" for number in range(200)]
    sd.tl.rank_genes_groups(adata, "type")
    sd.tl.select_features(adata, "type", n_features=3)
    dots = sd.pl.dotplot(adata, n_genes=2)["mainplot_ax"]
    for ax in (sd.pl.pca(adata, color="ENSG00000000007"), dots, sd.pl.selection_curve(adata)):
        texts = " ".join(filter(None, drawn_text(ax, tmp_path)))
        assert "SYM" in texts and "ENSG" not in texts


def test_saved_text_can_be_edited(adata, tmp_path):
    for name in ("cells.pdf", "cells.svg"):
        sd.pl.pca(adata, color="type", save=tmp_path / name)
    assert b"/Type3" not in (pdf := (tmp_path / "cells.pdf").read_bytes()) and b"/FontFile2" in pdf
    assert set(NAMES) <= {each.text for each in ElementTree.parse(tmp_path / "cells.svg").iterfind(".//{*}text")}


def test_a_shared_marker_is_drawn_twice_in_silence(adata, caplog):
    sc.settings._root_logger.addHandler(caplog.handler)
    try:
        dots = sd.pl.dotplot(adata, {"one": ["$g9$", "$g2$"], "two": ["$g9$"]}, "type")["mainplot_ax"].collections[0]
    finally:
        sc.settings._root_logger.removeHandler(caplog.handler)
    colours = dots.get_facecolors().reshape(3, 3, 4)
    assert np.array_equal(colours[:, 0], colours[:, 2]) and not np.array_equal(colours[:, 0], colours[:, 1])
    assert not caplog.records


def test_all_genes_do_not_squeeze_a_comparison(adata):
    table = sd.tl.compare(adata, "type", methods=["all", "fisher"], n_features=[2, 5])
    ax = sd.pl.comparison(adata)
    assert ax.get_xlim()[1] < 6 and set(ax.lines[-1].get_ydata()) == {table["balanced_accuracy"][0]}


def test_an_embedding_is_coloured_by_antibodies():
    values = np.random.default_rng(0).poisson(20, (50, 6)).astype("f4")
    cells = ad.AnnData(values[:, :2], var=pd.DataFrame(index=["CD4", "LYZ"]), obsm={"X_umap": values[:, :2]})
    cells.obsm["protein"] = pd.DataFrame(values[:, 2:], cells.obs_names, ["CD3", "CD4", "CD8", "CD19"])
    sd.pp.clr(cells, obsm="protein")
    ratios = np.log1p(values[:, 2:]) - np.log1p(values[:, 2:]).mean(axis=1, keepdims=True)
    for key, expected in {"CD8": ratios[:, 2], "protein_clr:CD4": ratios[:, 1], "CD4": values[:, 0]}.items():
        colorbar = sd.pl.umap(cells, color=key, show=False).figure.axes[-1]
        assert colorbar.get_ylim() == pytest.approx((expected.min(), expected.max()), abs=1e-5)
