"""What `scdimred info` shows of a sample. It comes from the metadata and the first few values alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from .dataset import as_text
from .storage.containers import Node, is_array

N_FIRST_VALUES = 2000
N_EXAMPLES = 5
MOST_NUMBERED_CLASSES = 30


@dataclass(frozen=True)
class MatrixOutline:
    shape: tuple[int, int] | None  # cells × features
    layout: str
    n_entries: int | None = None
    first_values: np.ndarray | None = None


@dataclass
class Outline:
    format: str
    matrices: dict[str, MatrixOutline]
    labels: dict[str, tuple[int | None, list[str]]] = field(default_factory=dict)  # number of classes, and examples
    others: dict[str, list[str]] = field(default_factory=dict)

    def add_columns(self, columns: Mapping[str, Node | np.ndarray | pd.Categorical]) -> None:
        """List each column of obs, stored or loaded, under the labels or under the other columns."""
        for key, column in columns.items():
            if isinstance(column, pd.Categorical):
                self.labels[key] = len(column.categories), list(map(str, column.categories[:N_EXAMPLES]))
            elif not is_array(column) and "categories" in column:
                self.labels[key] = column["categories"].shape[0], list(as_text(column["categories"][:N_EXAMPLES]))
            elif classes := _classes(values := (column if is_array(column) else column["values"])[:N_FIRST_VALUES]):
                self.labels[key] = len(classes) if len(values) < N_FIRST_VALUES else None, classes[:N_EXAMPLES]
            else:
                self.others.setdefault("other columns", []).append(key)


def _classes(values: np.ndarray) -> list[str]:
    """Return the distinct values if they repeat as labels do, and otherwise an empty list."""
    if values.dtype.kind == "f" or values.ndim > 1:
        return []
    classes = list(dict.fromkeys(as_text(values)))
    is_measurement = values.dtype.kind in "iu" and len(classes) > MOST_NUMBERED_CLASSES
    return [] if is_measurement or 2 * len(classes) > len(values) else classes


def outline_matrix(node: Node, layout: str, shape: tuple[int, int]) -> MatrixOutline:
    if is_array(node):
        return MatrixOutline(shape, f"{layout}, {node.dtype}", None, node[:1, :N_FIRST_VALUES].ravel())
    data = node["data"]
    return MatrixOutline(shape, f"{layout}, {data.dtype}", data.shape[0], data[:N_FIRST_VALUES])


def count_feature_types(types: Iterable[str]) -> dict[str, list[str]]:
    return {"features": [f"{count:,} {kind}" for kind, count in pd.Series(types).value_counts().items()]}


def describe_values(values: np.ndarray) -> str:
    if (values < 0).any():
        return "negative values"
    return "fractional values" if (values % 1 > 0).any() else "whole numbers"
