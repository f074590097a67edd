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
from .count_tables import row_shares

BLUE, RED, GREY = FIRST[0], FIRST[2], "#b4b9c2"
MOST_NAMED_GENES = 30
MOST_ANNOTATED_SIDE = 25


def literal(text: object) -> str:
    """Escape text so that matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def words(name: object) -> str:
    return literal(name).replace("_", " ")


def label_axes(ax: Axes, x: str, y: str) -> None:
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
    label_axes(ax, "principal component", "share of the variance")


def selection_curve(ax: Axes, record: Mapping[str, Any], genes: Sequence[str]) -> None:
    """Draw the held-out curve of a selection if it has one, and otherwise the scores that guided the search."""
    if (curve := record.get("curve")) is not None:
        ax.plot(curve["genes"], curve["panel"], "o-", color=BLUE, markersize=4, label="the panel's first genes")
        ax.plot(curve["genes"], curve["markers"], "s--", color=RED, markersize=4, label="plain markers")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(frameon=False, loc="lower right")
        label_axes(ax, "genes", f"held-out {words(curve['scoring'].iloc[0])}")
        return
    sizes, scores = np.asarray(record["sizes"]), np.asarray(record["scores"], float)
    ax.plot(sizes, scores, "o-", color=BLUE, markersize=4, label="while choosing")
    wrapper = record["params"]["method"] in ("forward", "backward")
    if wrapper and "held_out_score" in record:
        ax.plot(len(genes), record["held_out_score"], "D", color=RED, label="on held-out cells")
        ax.legend(frameon=False, loc="lower right")
    if len(genes) <= MOST_NAMED_GENES and np.array_equal(sizes, np.arange(1, len(genes) + 1)):
        ax.set_xticks(sizes, list(map(literal, genes)), rotation=90)
        label_axes(ax, "genes, in the order chosen", words(record["criterion"]))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        label_axes(ax, "genes", words(record["criterion"]))


def comparison(ax: Axes, table: pd.DataFrame, score: str) -> None:
    """Draw a line for each method, within its standard deviation over folds. All genes together are a level line."""
    reduced = table[table["method"] != "all"]
    methods = reduced["method"].unique()
    for method, color, marker in zip(methods, palette(len(methods)), cycle("os^DvP<X>*"), strict=False):
        rows = reduced[reduced["method"] == method].sort_values("dimensions")
        ax.plot(rows["dimensions"], rows[score], marker=marker, color=color, linewidth=1.2, label=words(method))
        if (spread := rows.get(f"{score}_std")) is not None:
            ax.vlines(rows["dimensions"], rows[score] - spread, rows[score] + spread, color=color, linewidth=0.8)
    for _, row in table[table["method"] == "all"].iterrows():
        ax.axhline(row[score], color="black", linestyle="--", linewidth=1, label=f"all {row['dimensions']:,} genes")
    _log_x(ax, reduced["dimensions"].min(), reduced["dimensions"].max())
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    label_axes(ax, "dimensions", f"held-out {words(score)}")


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
