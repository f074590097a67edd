"""Charts of what the other steps stored. Each takes `ax`, `show` and `save`, as `pl.embedding` does."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from ..adapter.annotations import column_of
from ..adapter.records.summaries import Symbols, crosstab, stored, stored_confusion
from ..drawing import charts
from ..drawing.count_tables import along_diagonal
from ..errors import InputError
from .figures import Save, axes, finish


def variance_ratio(
    adata: AnnData,
    n_pcs: int | None = None,
    *,
    log: bool = False,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Plot the share of the variance that each principal component explains.

    Parameters
    ----------
    n_pcs
        Plot only the first this many.
    log
        Use a logarithmic axis.
    ax, show, save
        As for `pl.embedding`.
    """
    ratios = stored(adata, "pca")["variance_ratio"][:n_pcs]
    charts.variance_ratio(panel := axes(ax), ratios, log)
    return finish(panel, panel.figure, show, save, ax)


def confusion(
    data: Any,
    true: str | None = None,
    predicted: str | None = None,
    *,
    key: str = "cross_validate",
    cmap: str | Colormap = "Blues",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Plot a confusion matrix: the number of cells by true label and by predicted label or cluster.

    Parameters
    ----------
    data
        An AnnData, the result of `tl.cross_validate`, or a table from `metrics.confusion_matrix`.
    true, predicted
        Two columns of `obs`, such as the labels and the clusters.
    key
        Without `true` and `predicted`, plot the held-out predictions in this entry of `uns`: "cross_validate" or
        "select_features".
    ax, show, save
        As for `pl.embedding`.
    """
    if not isinstance(data, AnnData):
        counts = data if isinstance(data, pd.DataFrame) else data.confusion
    elif true and predicted:
        counts = along_diagonal(crosstab(data, true, predicted))
    elif true or predicted or (counts := stored_confusion(stored(data, key) if key in data.uns else {})) is None:
        raise InputError("Name two columns of obs, as true= and predicted=, or run tl.cross_validate first.")
    height, width = np.clip(np.array(counts.shape) * 0.36, 2, 11)
    names = [0.075 * max(len(str(name)) for name in side) for side in (counts.index, counts.columns)]
    charts.confusion(panel := axes(ax, (width + names[0] + 1.6, height + names[1] + 0.6)), counts, cmap)
    return finish(panel, panel.figure, show, save, ax)


def selection_curve(
    adata: AnnData, *, ax: Axes | None = None, show: bool | None = None, save: Save = None
) -> Axes | None:
    """Plot the score of `tl.select_features` against the number of genes.

    After `curve=True` it shows the held-out score, beside that of plain markers.

    Parameters
    ----------
    ax, show, save
        As for `pl.embedding`.
    """
    record = stored(adata, "select_features")
    charts.selection_curve(panel := axes(ax), record, Symbols(adata).of(record["genes"]))
    return finish(panel, panel.figure, show, save, ax)


def comparison(
    data: AnnData | pd.DataFrame,
    score: str = "balanced_accuracy",
    *,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Plot the scores of `tl.compare` against the number of genes or components, with a line for each method.

    Parameters
    ----------
    data
        An AnnData after `tl.compare`, or the table that it returned.
    score
        The column of that table to plot.
    ax, show, save
        As for `pl.embedding`.
    """
    table = data if isinstance(data, pd.DataFrame) else stored(data, "compare")["table"]
    column_of(table, score, "the comparison")
    charts.comparison(panel := axes(ax, (7, 3.8)), table, score)
    return finish(panel, panel.figure, show, save, ax)
