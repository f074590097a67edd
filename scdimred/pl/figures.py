"""Creating, saving and showing figures."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text

from ..drawing.charts import literal

Save: TypeAlias = str | os.PathLike[str] | None
Drawn = TypeVar("Drawn")

WIDE_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS", "Microsoft YaHei")  # for what DejaVu lacks
EDITABLE_TEXT: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}
LEGEND_ROWS = 22


def axes(ax: Axes | None, size: tuple[float, float] = (5.5, 3.8)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def legend_beside(ax: Axes, handles: Sequence[Any], names: Collection[object], **options: Any) -> None:
    """Draw a legend in the right margin, in as many columns as it needs. `options` go to matplotlib."""
    style: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "ncols": -(-len(handles) // LEGEND_ROWS) or 1,
    }
    style |= {"frameon": False, "fontsize": 8, "columnspacing": 0.6, "labelspacing": 0.35}
    ax.legend(handles, list(map(literal, names)), **style | options)


def legend_inches(names: Collection[object]) -> float:
    """Return the width that `legend_beside` needs for these names."""
    return -(-len(names) // LEGEND_ROWS) * (0.4 + 0.065 * max((len(str(name)) for name in names), default=0))


def finish(result: Drawn, figure: Any, show: bool | None, save: Save, given_ax: Axes | None) -> Drawn | None:
    """Save and show a figure. As in scanpy, return `result` (the axes) unless the figure was shown."""
    if foreign := [text for text in figure.findobj(Text) if not text.get_text().isascii()]:
        installed = [name for name in WIDE_FONTS if name in font_manager.get_font_names()]
        for text in foreign:
            text.set_fontfamily([*text.get_fontfamily(), *installed])
    if save:
        if isinstance(save, str | os.PathLike):  # matplotlib also takes an open file
            Path(save).parent.mkdir(parents=True, exist_ok=True)
        with mpl.rc_context(EDITABLE_TEXT):
            figure.savefig(save, dpi=300, bbox_inches="tight")
    if show is None:
        show = given_ax is None and not save and mpl.get_backend().lower() not in ("agg", "pdf", "svg", "ps")
    if not show:
        return result
    plt.show()
    return None
