"""Drawing a tree of clusters, with its root on the left and a row for each cluster of one cut."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..clustering.tree import LEVELS, Tree
from .charts import BLUE, GREY, literal

MOST_ROWS = 60  # by default
MOST_NAMES = 3  # of clusters in a row's label
ROW_INCHES = 0.34
GENE_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5}
GENE_STYLE: dict[str, Any] = {"size": 7, "style": "italic", "va": "bottom", "bbox": GENE_BOX}


def default_rows(tree: Tree) -> int:
    """Return the number of clusters at the fine level, capped at what is readable."""
    return min(tree.n_clusters_at(min(LEVELS.values())), max(MOST_ROWS, tree.n_roots))


def figure_size(n_rows: int) -> tuple[float, float]:
    return 9.5, min(1.3 + ROW_INCHES * max(n_rows, 3), 60)


def draw(
    ax: Axes,
    tree: Tree,
    n_rows: int,
    leaf_names: Sequence[str | None],
    genes: Sequence[Sequence[Sequence[str]]],
    n_genes: int = 2,
) -> None:
    """Draw the tree down to `n_rows` clusters. `genes` has each split's left and right markers."""
    first_split, sizes = tree.n_leaves + tree.n_leaves - n_rows, tree.node_sizes()
    tips = tree.tops(n_rows)
    names = defaultdict[int, list[str]](list)
    for tip, name in zip(tips.tolist(), leaf_names, strict=True):
        names[tip] += [name] if name is not None and name not in names[tip] else []

    rows, waiting = [], sorted(set(tree.tops(tree.n_roots).tolist()), key=sizes.__getitem__)
    while waiting:
        if (node := waiting.pop()) < first_split:
            rows.append(node)
        else:
            waiting += sorted(tree.children[node - tree.n_leaves].tolist(), key=sizes.__getitem__)
    x, y = np.zeros(len(sizes)), np.zeros(len(sizes))
    y[rows] = np.arange(len(rows))
    for node in range(first_split, len(sizes)):
        split = node - tree.n_leaves
        pair = tree.children[split]
        x[node], y[node] = tree.strengths[split], y[pair].mean()
        color = BLUE if x[node] >= LEVELS[""] else GREY
        ax.plot([x[pair[0]], x[node], x[node], x[pair[1]]], y[pair].repeat(2), color=color, linewidth=1.4)
        for child, listed in zip(pair, genes[split], strict=True):
            text = literal(", ".join(listed[:n_genes]))
            if text and (child < first_split or x[node] - x[child] > 0.011 * len(text)):  # else the next would cover it
                ax.annotate(text, (x[node], y[child]), (3, 2), textcoords="offset points", **GENE_STYLE)

    for suffix, strength in LEVELS.items():
        ax.axvline(strength, color=GREY, linestyle="--", linewidth=0.8, zorder=0)
        ax.text(strength, 1.01, suffix.lstrip("_") or "default", ha="center", transform=ax.get_xaxis_transform())
    labels = [f"{_listed(names[row])} ({sizes[row]:,} cells)" for row in rows]
    ax.set_yticks(range(len(rows)), labels, size=8.5)
    ax.yaxis.tick_right()
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(1.02, 0), ylim=(len(rows) - 0.5, -0.9), xlabel="strength of the split")
    ax.spines[["top", "left", "right"]].set_visible(False)
    ax.grid(False)


def _listed(names: list[str]) -> str:
    return literal(", ".join(names[:MOST_NAMES])) + ", …" * (len(names) > MOST_NAMES) if names else "dropped"
