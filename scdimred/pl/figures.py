"""Creating, saving and showing figures."""

import os
from typing import Any, TypeAlias, TypeVar

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text

Save: TypeAlias = str | os.PathLike[str] | None
Drawn = TypeVar("Drawn")

WIDE_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS", "Microsoft YaHei")  # for what DejaVu lacks


def axes(ax: Axes | None, size: tuple[float, float] = (5.5, 3.8)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def finish(result: Drawn, figure: Any, show: bool | None, save: Save, given_ax: Axes | None) -> Drawn | None:
    """Save and show a figure. As in scanpy, return `result` (the axes) unless the figure was shown."""
    if foreign := [text for text in figure.findobj(Text) if not text.get_text().isascii()]:
        installed = [name for name in WIDE_FONTS if name in font_manager.get_font_names()]
        for text in foreign:
            text.set_fontfamily([*text.get_fontfamily(), *installed])
    if save:
        figure.savefig(save, dpi=300, bbox_inches="tight")
    if show is None:
        show = given_ax is None and not save and mpl.get_backend().lower() not in ("agg", "pdf", "svg", "ps")
    if not show:
        return result
    plt.show()
    return None
