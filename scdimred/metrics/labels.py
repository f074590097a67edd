"""Encoding labels as integers, and the contingency table of two labellings."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from ..engine.progress import log
from ..engine.threads import spans
from ..errors import InputError

IGNORED = ("unknown",)  # CELLxGENE's label for a cell without one
CHUNK_CELLS = 2**20

Labels: TypeAlias = pd.Series | pd.Index | pd.api.extensions.ExtensionArray | np.ndarray | Sequence[object]
IgnoreLabels = Collection[object] | str | None


@dataclass(frozen=True)
class Contingency:
    """A contingency table: `counts[i, j]` cells have `true_names[i]` and `predicted_names[j]`. No name is unused."""

    counts: sparse.csr_array
    true_names: pd.Index
    predicted_names: pd.Index
    n_left_out: int = 0

    @property
    def n_cells(self) -> int:
        return int(self.counts.sum())


def encode_labels(
    labels: Labels, ignore_labels: IgnoreLabels = IGNORED, role: str = "labels"
) -> tuple[np.ndarray, pd.Index]:
    """Return each cell's code, and the names of the codes. Missing and ignored labels get -1.

    Names keep the order of a categorical, and are otherwise sorted. Some may have no cell.
    """
    if not pd.api.types.is_list_like(labels) or getattr(labels, "ndim", 1) != 1:
        raise InputError(f"{role} must hold one label for each cell, such as adata.obs['cell_type'].")
    column = pd.Series(labels, copy=False)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, names = column.array.codes, column.array.categories
    else:
        codes, names = _factorize(column, role if column.name is None else f"Column {column.name!r}")
    listed = [ignore_labels] if isinstance(ignore_labels, str) else [] if ignore_labels is None else ignore_labels
    folded = {_fold_case(label) for label in listed}
    kept = np.array([_fold_case(name) not in folded for name in names], bool)
    if kept.all():
        return codes, names
    new_codes = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(codes.dtype)
    return new_codes[codes], names[kept]


def contingency(true: Labels, predicted: Labels, ignore_labels: IgnoreLabels = IGNORED) -> Contingency:
    """Cross-tabulate the cells that have both labels, and log how many are left out."""
    if isinstance(true, pd.Series) and isinstance(predicted, pd.Series):
        predicted = _in_order_of(true.index, predicted)
    rows, true_names = encode_labels(true, ignore_labels, "true")
    columns, predicted_names = encode_labels(predicted, ignore_labels, "predicted")
    if len(rows) != len(columns):
        raise InputError(f"true has {len(rows)} labels and predicted has {len(columns)}. Give both for the same cells.")

    counts = sparse.csr_array((len(true_names), len(predicted_names)), dtype=np.int64)
    for chunk in spans(len(rows), CHUNK_CELLS):
        labelled = (rows[chunk] >= 0) & (columns[chunk] >= 0)
        pairs, sizes = np.unique(
            np.ravel_multi_index((rows[chunk][labelled], columns[chunk][labelled]), counts.shape), return_counts=True
        )
        counts += sparse.csr_array((sizes, np.unravel_index(pairs, counts.shape)), shape=counts.shape)

    n_left_out = len(rows) - int(counts.sum())
    if n_left_out == len(rows):
        raise InputError(
            f"No cell has both a true and a predicted label. Check the columns, and ignore_labels={ignore_labels!r}."
        )
    if n_left_out:
        log.info("Left out %s of %s cells, whose label is missing or ignored.", f"{n_left_out:,}", f"{len(rows):,}")
    used_rows, used_columns = np.flatnonzero(counts.sum(axis=1)), np.flatnonzero(counts.sum(axis=0))
    return Contingency(
        counts[used_rows][:, used_columns], true_names[used_rows], predicted_names[used_columns], n_left_out
    )


def _fold_case(label: object) -> object:
    return label.casefold() if isinstance(label, str) else label


def _factorize(column: pd.Series, described: str) -> tuple[np.ndarray, pd.Index]:
    """Return sorted names and narrow codes, chunk by chunk, since pandas would use eight bytes per cell."""
    distinct = pd.Index(column.unique()).dropna().infer_objects()
    if distinct.dtype.kind == "f" and (distinct.to_numpy(float) != distinct.to_numpy(float).round()).any():
        raise InputError(
            f"{described} holds continuous values, not classes. Choose a column of labels, "
            "bin it with pandas.cut, or, if each value is a class, convert it with .astype('category')."
        )
    names = pd.Categorical(distinct).categories
    codes = np.empty(len(column), np.min_scalar_type(-len(names) - 1))
    for chunk in spans(len(column), CHUNK_CELLS):
        codes[chunk] = names.get_indexer(column.iloc[chunk])
    return codes, names


def _in_order_of(cells: pd.Index, predicted: pd.Series) -> pd.Series:
    if cells.equals(predicted.index):
        return predicted
    if len(cells) == len(predicted) and cells.is_unique and predicted.index.is_unique:
        positions = predicted.index.get_indexer(cells)
        if (positions >= 0).all():
            return predicted.iloc[positions]
    raise InputError(
        f"The indexes of true ({len(cells)} cells) and predicted ({len(predicted)} cells) do not name the same cells, "
        "once each. Select the same cells in both, as in true[predicted.index], or pass .array to match by position."
    )
