"""Charts of samples and of the make-up of groups. Each takes `ax`, `show` and `save`, as `pl.embedding` does."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from ..adapter.records.summaries import categories_of
from ..adapter.sample_columns import sample_key, samples_of
from ..adapter.steps.decorator import step
from ..adapter.values.depth import counts_for_cell_totals
from ..drawing.charts import GREY, label_axes, literal
from ..drawing.colors import palette
from ..errors import InputError, check_choice
from ..qc import measures
from ..qc.by_sample import rows_by_sample
from ..stats.grouped import cross_table
from ..stats.moments import Groups
from ..stats.totals import cell_totals
from .figures import Save, axes, finish, legend_beside, legend_inches

MOST_PARTS = 300


def composition(
    adata: AnnData,
    groupby: str,
    color: str,
    *,
    normalize: bool = True,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Draw a stacked bar for each group of cells, such as each sample's share of each cluster.

    Cells that lack a value in either column are left out.

    Parameters
    ----------
    groupby, color
        Columns of `obs`: one for the bars, such as the sample, and one for their parts, such as the cluster.
    normalize
        Draw shares of each bar. If False, draw numbers of cells.
    ax, show, save
        As for `pl.embedding`.
    """
    (rows, bars, _), (columns, parts, colors) = (categories_of(adata, key) for key in (groupby, color))
    for key, names in ((groupby, bars), (color, parts)):
        if not 0 < len(names) <= MOST_PARTS:
            raise InputError(f"obs[{key!r}] has {len(names):,} values. Choose a column with 1 to {MOST_PARTS} groups.")
    counts = cross_table(Groups(rows, len(bars)), Groups(columns, len(parts)))
    counts, bars = counts[counts.any(axis=1)], bars[counts.any(axis=1)]
    widths = counts / counts.sum(axis=1, keepdims=True) if normalize else counts
    starts = widths.cumsum(axis=1) - widths
    name_inches = 0.075 * max((len(str(name)) for name in bars), default=0)
    height = max(0.9 + 0.25 * len(bars), 0.8 + 0.18 * min(len(parts), 22))
    panel, handles, used = axes(ax, (4.5 + name_inches + legend_inches(parts), height)), [], counts.any(axis=0)
    for part in np.flatnonzero(used):
        filled = np.flatnonzero(counts[:, part])
        handles.append(panel.barh(filled, widths[filled, part], left=starts[filled, part], color=colors[part]))
    panel.set_yticks(range(len(bars)), list(map(literal, bars)))
    panel.set_ylim(len(bars) - 0.4, -0.6)
    if normalize:
        panel.set_xlim(0, 1)
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    label_axes(panel, "share of the cells" if normalize else "cells", literal(groupby))
    legend_beside(panel, handles, parts[used], title=literal(color))
    return finish(panel, panel.figure, show, save, ax)


def _rank_curves(adata: AnnData, batch_key: str | None) -> pd.DataFrame:
    called = adata.uns.get("call_cells", {})
    if "ranks" in called and batch_key in (None, called["batch_key"]):
        return called["ranks"]
    groups, names = samples_of(adata, sample_key(adata, batch_key))
    totals = cell_totals(counts_for_cell_totals(adata, "barcode_ranks").matrix).total
    curves = (measures.barcode_ranks(totals[rows], np.ones(len(rows), bool)) for rows in rows_by_sample(groups))
    return pd.concat(curve.assign(sample=name) for name, curve in zip(names, curves, strict=True))


@step
def barcode_ranks(
    adata: AnnData,
    batch_key: str | None = None,
    *,
    samples: str | Sequence[str] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Draw the barcode-rank (knee) plot of each sample: total counts against rank, on logarithmic axes.

    After `pp.call_cells`, it draws the unfiltered samples as they were read, with their empty droplets in grey.
    Otherwise it draws the barcodes that the data now has.

    Parameters
    ----------
    batch_key
        The column of `obs` that names the samples. Default: that of `pp.call_cells`, or `obs["sample"]`.
    samples
        Draw only these.
    ax, show, save
        As for `pl.embedding`.
    """
    curves = dict(list(_rank_curves(adata, batch_key).groupby("sample", sort=False)))
    names = list(curves) if samples is None else [samples] if isinstance(samples, str) else list(samples)
    for name in names:
        check_choice("samples", name, list(curves))
    panel, handles = axes(ax, (4.8 + legend_inches([*names, "empty droplets"]), 3.8)), []
    for name, color in zip(names, palette(len(names)), strict=True):
        curve = curves[name]
        panel.loglog(curve["rank"], curve["total"], color=GREY, linewidth=1)
        handles += panel.loglog(curve["rank"], curve["total"].where(curve["called"] >= 0.5), color=color, linewidth=2)
    if any((curves[name]["called"] < 0.5).any() for name in names):
        handles, names = [*handles, Line2D([], [], color=GREY, linewidth=1)], [*names, "empty droplets"]
    label_axes(panel, "barcode rank", "total counts")
    legend_beside(panel, handles, names)
    return finish(panel, panel.figure, show, save, ax)
