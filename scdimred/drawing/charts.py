"""Charts of results, each drawn on a matplotlib Axes that the caller supplies."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from .colors import FIRST, palette

BLUE, RED, GREY = FIRST[0], FIRST[2], "#b4b9c2"
MOST_NAMED_GENES = 30
MOST_ANNOTATED_SIDE = 25


def literal(text: object) -> str:
    """Escape text so that matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def words(name: object) -> str:
    return literal(name).replace("_", " ")


def _label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)


def _log_x(ax: Axes, low: float, high: float) -> None:
    """Make the x axis logarithmic, with plain numbers as labels, if the range is wide."""
    if low > 0 and high / low > 20:
        ax.set_xscale("log")
        ax.xaxis.set(major_formatter=StrMethodFormatter("{x:,.10g}"), minor_formatter=NullFormatter())


def variance_ratio(ax: Axes, ratios: np.ndarray, log: bool = False) -> None:
    ax.plot(np.arange(1, len(ratios) + 1), ratios, "o-", color=BLUE, markersize=3.5, linewidth=1)
    ax.set_yscale("log") if log else ax.set_ylim(bottom=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=2 if log else None))
    _label_axes(ax, "principal component", "share of the variance")


def distribution(ax: Axes, values: np.ndarray, limits: Sequence[float], name: str) -> None:
    """Draw a histogram, with lines at the filters' limits."""
    if len(values := values[np.isfinite(values)]):
        low, high = min([float(values.min()), *limits]), max([float(values.max()), *limits])
        _log_x(ax, low, high)
        edges = np.geomspace(low, high, 51) if ax.get_xscale() == "log" else np.linspace(low, high + (low == high), 51)
        if values.dtype.kind != "f":  # put edges between integers, or the bars look like a comb
            edges = np.unique(np.round(np.append(edges, high + 1))) - 0.5
        ax.stairs(*np.histogram(values, edges), fill=True, color=BLUE)
    for limit in limits:
        ax.axvline(limit, color=RED, linestyle="--", linewidth=1)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    _label_axes(ax, name, "cells")


def mean_variance(ax: Axes, mean: np.ndarray, spread: np.ndarray, chosen: np.ndarray, name: str) -> None:
    for mask, color, label in ((~chosen, GREY, "other genes"), (chosen, BLUE, "chosen")):
        ax.plot(
            mean[mask], spread[mask], "o", markersize=2, markeredgewidth=0, color=color, label=label, rasterized=True
        )
    _log_x(ax, mean.min(), mean.max())
    ax.legend(frameon=False, markerscale=3, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    _label_axes(ax, "mean expression", name)


def selection_curve(ax: Axes, record: Mapping[str, Any]) -> None:
    sizes, scores, genes = np.asarray(record["sizes"]), np.asarray(record["scores"], float), record["genes"]
    ax.plot(sizes, scores, "o-", color=BLUE, markersize=4, label="while choosing")
    wrapper = record["params"]["method"] in ("forward", "backward")
    if wrapper and "held_out_score" in record:
        ax.plot(len(genes), record["held_out_score"], "D", color=RED, label="on held-out cells")
        ax.legend(frameon=False, loc="lower right")
    if len(genes) <= MOST_NAMED_GENES and np.array_equal(sizes, np.arange(1, len(genes) + 1)):
        ax.set_xticks(sizes, list(map(literal, genes)), rotation=90)
        _label_axes(ax, "genes, in the order chosen", words(record["criterion"]))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        _label_axes(ax, "genes", words(record["criterion"]))


def comparison(ax: Axes, table: pd.DataFrame, score: str) -> None:
    methods = table["method"].unique()
    for method, color, marker in zip(methods, palette(len(methods)), cycle("os^DvP<X>*"), strict=False):
        rows = table[table["method"] == method].sort_values("dimensions")
        ax.plot(rows["dimensions"], rows[score], marker=marker, color=color, linewidth=1.2, label=words(method))
    _log_x(ax, table["dimensions"].min(), table["dimensions"].max())
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    _label_axes(ax, "dimensions", f"held-out {words(score)}")


def along_diagonal(counts: pd.DataFrame) -> pd.DataFrame:
    """Sort the clusters (columns) by the label (row) that most of their cells have."""
    return counts.iloc[:, np.lexsort((-counts.max().to_numpy(), counts.to_numpy().argmax(axis=0)))]


def row_shares(counts: pd.DataFrame) -> np.ndarray:
    return counts.to_numpy() / counts.to_numpy().sum(axis=1, keepdims=True).clip(1)


def confusion(ax: Axes, counts: pd.DataFrame, cmap: str | Colormap = "Blues") -> None:
    """Draw a confusion matrix, shaded by the share of each true class, with the counts where they fit."""
    shares, side = row_shares(counts), max(counts.shape)
    image = ax.imshow(shares, cmap=cmap, vmin=0, vmax=1, aspect="auto")
    size = float(np.clip(400 / side, 5, 9))
    upright = max(len(str(name)) for name in counts.columns) <= 2
    ax.set_xticks(range(counts.shape[1]), list(map(literal, counts.columns)), rotation=0 if upright else 90, size=size)
    ax.set_yticks(range(counts.shape[0]), list(map(literal, counts.index)), size=size)
    for row, column in np.argwhere(shares > 0) if side <= MOST_ANNOTATED_SIDE else ():
        count, dark = counts.iat[row, column], np.mean(image.cmap(shares[row, column])[:3]) < 0.55
        text = f"{count / 1e6:.2g}M" if count >= 995_000 else f"{count / 1e3:.0f}k" if count >= 10_000 else str(count)
        ax.text(column, row, text, ha="center", va="center", size=7, color="white" if dark else "black")
    ax.set(xlabel=literal(counts.columns.name or "predicted"), ylabel=literal(counts.index.name or "true"))
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label="share of the row", format=PercentFormatter(1), shrink=0.7, aspect=30)
