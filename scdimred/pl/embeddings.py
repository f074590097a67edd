"""Scatter plots of embeddings, in two or three dimensions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize, to_hex, to_rgba_array
from matplotlib.lines import Line2D

from ..adapter.genes import find_genes, gene_symbols
from ..adapter.records.summaries import categories_of
from ..adapter.steps.decorator import step
from ..adapter.values.expression import expression_of
from ..adapter.values.matrices import embedding_of, matrix_of
from ..drawing.charts import literal
from ..drawing.colors import MISSING
from ..drawing.raster import Channels, View, balanced_sample, category_channels, dot_width, label_places, picture
from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..errors import InputError, check_choice, counted
from ..matrix.scan import load_dense
from ..stats.moments import Groups
from .figures import Save, finish, legend_beside, legend_inches

MOST_DOTS = 50_000  # more cells are binned
PIXELS, VOXELS = 900, 80
MOST_CATEGORIES = 300  # in a legend
MOST_SPLITS = 60

Limit = float | str | None


@dataclass
class _Coloring:
    channels: Channels
    scale: ScalarMappable | None = None  # for numbers
    codes: np.ndarray | None = None
    names: Sequence[Any] = ()
    colors: Sequence[str] = ()

    def rgb(self, means: np.ndarray) -> np.ndarray:
        return means.clip(0, 1) if self.scale is None else self.scale.to_rgba(means[:, 0])[:, :3]


def _by_category(adata: AnnData, key: str, palette: Any, groups: Sequence[str] | str | None) -> _Coloring:
    codes, names, colors = categories_of(adata, key)
    if isinstance(palette, dict):
        colors = [to_hex(palette.get(name, color)) for name, color in zip(names, colors, strict=True)]
    elif palette is not None:
        given = mpl.colormaps[palette].resampled(len(names))(range(len(names))) if isinstance(palette, str) else palette
        colors = [to_hex(given[number % len(given)]) for number in range(len(names))]
    adata.uns[f"{key}_colors"] = np.array(colors, object)
    if groups is not None:
        for group in (groups := [groups] if isinstance(groups, str) else groups):
            check_choice("groups", group, names)
        colors = [color if name in groups else MISSING for name, color in zip(names, colors, strict=True)]
    return _Coloring(category_channels(codes, to_rgba_array([*colors, MISSING])[:, :3]), None, codes, names, colors)


def _limit(name: str, limit: Limit, values: np.ndarray, default: float) -> float:
    if not isinstance(limit, str):
        return default if limit is None else limit
    if not re.fullmatch(r"p(100|\d?\d(\.\d+)?)", limit):
        raise InputError(f"{name}={limit!r} must be a number, or a percentile such as 'p99'.")
    return float(np.percentile(values, float(limit[1:])))


def _by_number(values: np.ndarray, cmap: str | Colormap | None, vmin: Limit, vmax: Limit) -> _Coloring:
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = _limit("vmin", vmin, finite, finite.min()), _limit("vmax", vmax, finite, finite.max())
    if isinstance(vmax, str) and high <= low < finite.max():  # a rare gene, which that percentile would hide
        high = _limit("vmax", vmax, finite[finite > low], high)
    return _Coloring(lambda rows: values[None, rows], ScalarMappable(Normalize(low, high), cmap))


def _antibodies(adata: AnnData, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the values of those keys that name an antibody which `pp.clr` put in `obsm`. A gene's name comes first."""
    found = {}
    for entry in adata.obsm:
        if not (isinstance(record := adata.uns.get(entry), Mapping) and "features" in record):
            continue
        wanted = set(keys).difference(adata.var_names, gene_symbols(adata.var))
        for column, name in enumerate(map(str, record["features"])):
            for key in wanted.intersection([name, f"{entry}:{name}"]):
                ratios, pieces = embedding_of(adata, entry), spans(adata.n_obs, 2**14)
                found[key] = np.concatenate([read_rows(ratios, rows)[:, column].copy() for rows in pieces])
    return found


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    """Return an argument's value for each of `count` panels. One value serves them all."""
    values = list(value) if pd.api.types.is_list_like(value) else [value]
    if len(values) not in (1, count):
        raise InputError(f"{name}= has {len(values)} values. Give one, or one for each of the {count} panels.")
    return values * (count // len(values))


def _splits(adata: AnnData, split_by: str | None) -> list[tuple[str, np.ndarray | None]]:
    """Return the name and the mask of cells of each panel of a colour."""
    if split_by is None:
        return [("", None)]
    codes, names, _ = categories_of(adata, split_by)
    used = np.flatnonzero(Groups(codes, len(names)).sizes())
    if not 0 < len(used) <= MOST_SPLITS:
        raise InputError(f"obs[{split_by!r}] has {len(used):,} values. split_by= takes 1 to {MOST_SPLITS}.")
    return [(str(names[code]), codes == code) for code in used]


def _only(coloring: _Coloring, cells: np.ndarray) -> _Coloring:
    """Return the colouring with no value for the other cells."""
    codes = None if coloring.codes is None else np.where(cells, coloring.codes, -1)
    return replace(coloring, channels=lambda rows: np.where(cells[rows], coloring.channels(rows), np.nan), codes=codes)


def _plain(grey: float) -> _Coloring:
    return _Coloring(lambda rows: np.full((3, rows.stop - rows.start), grey))


def _draw_cells(ax: Any, view: View, coloring: _Coloring, n_cells: int, size: float | None) -> None:
    """Draw the cells. Those without a value are grey, and lie behind the others."""
    flat = len(view.dimensions) == 2
    if n_cells > MOST_DOTS and flat:
        width = dot_width(n_cells, PIXELS) if size is None else max(round(3 * size**0.5), 1)
        sums = view.binned(coloring.channels, PIXELS)
        images = [picture(sums, width, coloring.rgb)]
        if sums[0].sum() < n_cells:
            images.insert(0, picture(view.binned(_plain(to_rgba_array(MISSING)[0, 0]).channels, PIXELS), width))
        for image in images:
            ax.imshow(image, extent=np.c_[view.low, view.high].ravel(), aspect="auto")
        return
    if n_cells > MOST_DOTS:
        sums = view.binned(coloring.channels, VOXELS)
        points = (view.low + (np.argwhere(sums[0] > 0) + 0.5) / VOXELS * (view.high - view.low)).T
        means = (sums[1:, sums[0] > 0] / sums[0, sums[0] > 0]).T
    else:
        order = np.random.default_rng(0).permutation(n_cells)  # so that no group lies on top
        means = coloring.channels(slice(0, n_cells)).T
        order = order[np.argsort(np.isfinite(means[order, 0]), kind="stable")]
        points, means = view.at(np.arange(n_cells))[:, order], means[order]
    colors = np.where(np.isfinite(means).all(axis=1)[:, None], coloring.rgb(means), to_rgba_array(MISSING)[0, :3])
    size = size or float(np.clip(24_000 / len(means), 1, 40))
    ax.scatter(*points, c=colors, s=size, linewidths=0, rasterized=len(means) > 5000)
    if n_cells > MOST_DOTS:  # only the cells with a value were binned
        ax.auto_scale_xyz(*np.c_[view.low, view.high])


def _draw_key(ax: Any, view: View, coloring: _Coloring, legend_loc: str | None) -> None:
    if coloring.scale is not None:
        ax.figure.colorbar(coloring.scale, ax=ax, shrink=0.6, aspect=25)
    if coloring.codes is None or legend_loc in (None, "none") or len(coloring.names) > MOST_CATEGORIES:
        return
    if legend_loc == "on data":
        cells = balanced_sample([coloring.codes], len(coloring.codes), 20_000)
        backing = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.7, "linewidth": 0}
        for code, place in label_places(view.at(cells), coloring.codes[cells]).items():
            ax.text(*place, literal(coloring.names[code]), ha="center", va="center", size=8, bbox=backing)
        return
    handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in coloring.colors]
    anchor = (1 if len(view.dimensions) == 2 else 1.12, 0.5)
    where = {"bbox_to_anchor": anchor} if legend_loc == "right margin" else {"bbox_to_anchor": None, "loc": legend_loc}
    legend_beside(ax, handles, coloring.names, handletextpad=0.1, **where)


def _legend_inches(coloring: _Coloring, legend_loc: str | None) -> float:
    if legend_loc != "right margin" or not 0 < len(coloring.names) <= MOST_CATEGORIES:
        return 0.6 * (coloring.scale is not None)
    return legend_inches(coloring.names)


@step
def embedding(
    adata: AnnData,
    basis: str | None = None,
    *,
    color: str | Sequence[str] | None = None,
    split_by: str | None = None,
    projection: str = "2d",
    dimensions: Sequence[int] | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    groups: str | Sequence[str] | None = None,
    palette: Any = None,
    cmap: str | Colormap | None = None,
    vmin: Limit | Sequence[Limit] = None,
    vmax: Limit | Sequence[Limit] = None,
    size: float | None = None,
    legend_loc: str | None = "right margin",
    frameon: bool = True,
    title: str | Sequence[str] | None = None,
    ncols: int = 3,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | list[Axes] | None:
    """Draw a scatter plot of the cells in an embedding, coloured by genes or columns of `obs`.

    Above 50,000 cells, each pixel shows the mean colour of its cells.

    Parameters
    ----------
    basis
        A key of `obsm`, with or without "X_". Default: the UMAP, or else the principal components.
    color
        Columns of `obs`, or genes by symbol or id. Each gets a panel. Antibodies that `pp.clr` put in `obsm` work too.
        Write "protein_clr:CD4" for one that shares its name with a gene.
    split_by
        A column of `obs`, such as the condition. Each colour gets a panel for each of its groups, with the other
        cells in grey. The panels share their axes and their colour scale.
    projection, dimensions
        "2d" or "3d", and which dimensions, counted from 0.
    layer, use_raw
        Where genes are read. Default: raw if there is one, unless X is logged and raw is not.
    groups
        Colour only these categories, and draw the others in grey.
    palette
        The colours of the categories: a list, a dict or a colormap's name. They are kept in `uns`.
    cmap, vmin, vmax
        The colour scale of numbers. A limit such as "p99" is a percentile. If that would hide a rare gene, it is taken
        over the cells that express the gene. A list gives each colour its own limit.
    size
        The area of a dot.
    legend_loc
        "right margin", "on data" or None.
    frameon, title, ncols
        As in scanpy.
    ax
        Draw on these matplotlib axes.
    show
        Show the figure, and return None. If False, return its axes. By default it is shown unless `ax` or `save` is
        given.
    save
        Write the figure to this path, such as "umap.pdf".
    """
    check_choice("projection", projection, ("2d", "3d"))
    basis = basis or ("X_umap" if "X_umap" in adata.obsm else "X_pca")
    points = embedding_of(adata, basis if basis in adata.obsm or basis.startswith("X_") else f"X_{basis}")
    dimensions = list(dimensions or range(int(projection[0])))
    if len(dimensions) != int(projection[0]) or not all(0 <= each < points.shape[1] for each in dimensions):
        raise InputError(
            f"{basis} has {counted(points.shape[1], 'dimension')}, so {dimensions} cannot be drawn in {projection}. "
            "dimensions= counts from 0."
        )
    keys = [color] if color is None or isinstance(color, str) else list(color)
    splits = _splits(adata, split_by)
    n_panels = len(keys) * len(splits)
    if ax is not None and (n_panels > 1 or (ax.name == "3d") != (projection == "3d")):
        raise InputError(
            f"With ax=, only one panel can be drawn, and it must be axes for a {projection} plot. Leave out ax=."
        )

    named = [key for key in keys if key is not None and key not in adata.obs]
    numbers, symbols = _antibodies(adata, named), dict[str | None, str]()
    if genes := [key for key in named if key not in numbers]:
        by_default = use_raw is None and layer is None and adata.raw is not None
        raw = expression_of(adata, "embedding", any_kind=True).from_raw if by_default else bool(use_raw)
        var = (adata.raw if raw else adata).var
        found, places = np.unique(find_genes(var, genes, list(adata.obs)), return_inverse=True)
        symbols = dict(zip(genes, gene_symbols(var)[found[places]], strict=True))
        numbers |= dict(zip(genes, load_dense(matrix_of(adata, layer, raw).take(genes=found)).T[places], strict=True))

    def coloring_of(key: str | None, low: Limit, high: Limit) -> _Coloring:
        if key is None:
            return _plain(0.55)
        if key not in numbers and adata.obs[key].dtype.kind not in "iuf":
            return _by_category(adata, key, palette, groups)
        values = numbers[key] if key in numbers else adata.obs[key].to_numpy(np.float32, na_value=np.nan)
        return _by_number(values, cmap, low, high)

    colorings = list(map(coloring_of, keys, _for_each("vmin", vmin, len(keys)), _for_each("vmax", vmax, len(keys))))
    panels = [] if ax is None else [ax]
    if ax is None:
        columns = len(splits) if split_by and len(keys) > 1 else min(ncols, n_panels)
        rows, key_inches = -(-n_panels // columns), max(_legend_inches(each, legend_loc) for each in colorings)
        width = 4.4 * columns + key_inches * (1 if split_by else columns)
        figure = plt.figure(figsize=(width, 4.3 * rows), layout="constrained")
        kind = "3d" if projection == "3d" else None
        panels = [figure.add_subplot(rows, columns, number + 1, projection=kind) for number in range(n_panels)]
    view, name = View.of(points, dimensions), basis.removeprefix("X_").upper().replace("PCA", "PC")
    headings = [": ".join(filter(None, (symbols.get(key, key), part))) for key in keys for part, _ in splits]
    titles = headings if title is None else _for_each("title", title, n_panels)
    panel: Any
    for panel, (whole, (_, cells)), heading in zip(panels, product(colorings, splits), titles, strict=True):
        coloring = whole if cells is None else _only(whole, cells)
        _draw_cells(panel, view, coloring, adata.n_obs, size)
        for axis, dimension in zip("xyz", dimensions, strict=False):
            panel.set(**{f"{axis}label": literal(f"{name}{dimension + 1}"), f"{axis}ticks": []})
        panel.set_title(literal(heading or ""))
        panel.axis("on" if frameon else "off")
        if cells is splits[-1][1] or (legend_loc == "on data" and coloring.scale is None):  # one key for all splits
            _draw_key(panel, view, coloring, legend_loc)
    return finish(panels if len(panels) > 1 else panel, panel.figure, show, save, ax)


def umap(adata: AnnData, **options: Any) -> Axes | list[Axes] | None:
    """Draw the cells in the UMAP. It takes the options of `pl.embedding`."""
    return embedding(adata, "X_umap", **options)


def pca(adata: AnnData, **options: Any) -> Axes | list[Axes] | None:
    """Draw the cells in the principal components. It takes the options of `pl.embedding`."""
    return embedding(adata, "X_pca", **options)
