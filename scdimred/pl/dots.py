"""scanpy's dot plot, with the means and shares computed in one pass over the data."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from ..adapter.genes import find_genes, gene_symbols
from ..adapter.records.summaries import categories_of, top_markers
from ..adapter.steps.decorator import step
from ..adapter.values.expression import expression_of, with_true_zeros
from ..drawing.charts import literal
from ..errors import InputError, check_choice
from ..stats.moments import Groups, moments
from .figures import Save, finish


@step
def dotplot(
    adata: AnnData,
    var_names: str | Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    groupby: str | None = None,
    *,
    n_genes: int = 3,
    layer: str | None = None,
    use_raw: bool | None = None,
    mean_only_expressed: bool = False,
    standard_scale: str | None = None,
    swap_axes: bool = False,
    cmap: str | Colormap = "Reds",
    title: str | None = None,
    figsize: tuple[float, float] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> dict[str, Axes] | None:
    """Draw a dot plot of genes by group.

    Colour is the mean expression, from before any scaling. Size is the share of the cells that express the gene.

    Parameters
    ----------
    var_names, n_genes
        A list of genes, or a dict of named lists. Default: the top `n_genes` markers of each group, from
        `tl.rank_genes_groups`.
    groupby
        A column of `obs`. Default: that of `tl.rank_genes_groups`.
    layer, use_raw
        Where genes are read. Default: the logged values, of raw or else of X.
    mean_only_expressed
        Average only the cells that express a gene.
    standard_scale
        "var" scales each gene's means to run from 0 to 1, and "group" each group's.
    swap_axes, cmap, title, figsize
        As in scanpy.
    ax, show, save
        As for `pl.embedding`.
    """
    from scanpy.plotting import DotPlot

    check_choice("standard_scale", standard_scale, (None, "var", "group"))
    if var_names is None:
        var_names = top_markers(adata, n_genes).groupby("group", sort=False)["gene"].agg(list).to_dict()
    if not (groupby := groupby or adata.uns.get("rank_genes_groups", {}).get("params", {}).get("groupby")):
        raise InputError("Name a column of obs with groupby=.")
    lists = var_names if isinstance(var_names, Mapping) else {"": var_names}
    lists = {literal(name): [genes] if isinstance(genes, str) else list(genes) for name, genes in lists.items()}
    genes = [gene for each in lists.values() for gene in each]
    expression = expression_of(adata, "dotplot", layer, use_raw, any_kind=True)
    positions, places = np.unique(find_genes(expression.var, genes), return_inverse=True)
    codes, names, _ = categories_of(adata, groupby)
    found = moments(expression.matrix.take(genes=positions), Groups(codes, len(names)), detected=True)
    detected = found.detected
    if (counts := with_true_zeros(adata, expression)) is not expression.matrix:
        detected = moments(counts.take(genes=positions), Groups(codes, len(names)), detected=True).detected

    used, shown = found.n[:, 0] > 0, list(map(literal, gene_symbols(expression.var)[positions[places]]))
    groups = pd.Index(list(map(literal, names[used])))
    shares = pd.DataFrame((np.asarray(detected) / found.n.clip(1))[used][:, places], groups, shown)
    means = pd.DataFrame(found.mean[used][:, places], groups, shown)
    if mean_only_expressed:
        means = (means / shares).fillna(0)
    if standard_scale:
        across = int(standard_scale == "group")
        means = means.sub(means.min(axis=across), axis=1 - across)
        means = means.div(means.max(axis=across), axis=1 - across).fillna(0)

    distinct = pd.Index(shown).unique()
    obs = pd.DataFrame({"group": pd.Categorical(groups, groups)}, index=groups.rename("name"))
    outline = AnnData(np.zeros((len(groups), len(distinct))), obs=obs, var=pd.DataFrame(index=distinct))
    label_of = dict(zip(genes, shown, strict=True))
    by_list = {name: [label_of[gene] for gene in each] for name, each in lists.items()}
    named = by_list if isinstance(var_names, Mapping) else shown
    tables = {"dot_color_df": means, "dot_size_df": shares}
    plot = DotPlot(outline, named, "group", title=title and literal(title), figsize=figsize, ax=ax, **tables)
    plot.style(cmap=cmap).swap_axes(swap_axes=swap_axes)
    plot.make_figure()
    return finish(plot.ax_dict, plot.ax_dict["mainplot_ax"].figure, show, save, ax)
