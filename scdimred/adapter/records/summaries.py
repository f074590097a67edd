"""Stored results, reshaped for plots and the report."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...drawing.colors import palette
from ...errors import InputError
from ...metrics.labels import IGNORED, IgnoreLabels, contingency, encode_labels
from ..annotations import column_of
from ..genes import gene_symbols
from ..steps.declaration import Key, hint_for
from ..steps.outdating import OUTDATED, is_current, present_names
from .ambient import LIKELY_AMBIENT


def stored(adata: AnnData, key: str) -> Mapping[str, Any]:
    """Return the result in `uns[key]`, or raise an InputError if it is missing or outdated."""
    if key in adata.uns and is_current(adata, key):
        return adata.uns[key]
    outdated = key in adata.uns or key in adata.uns.get(OUTDATED, ())
    problem = f"uns[{key!r}] describes groups that have since changed" if outdated else f"There is no uns[{key!r}]"
    raise InputError(f"{problem}. {hint_for(Key('uns', key), adata.uns)}")


def categories_of(adata: AnnData, key: str) -> tuple[np.ndarray, pd.Index, list[str]]:
    """Return the codes, names and colours of a column. Colours come from `uns` if it has enough of them."""
    codes, names = encode_labels(column_of(adata.obs, key), None)
    own = list(adata.uns.get(f"{key}_colors", ()))
    return codes, names, (own if len(own) >= len(names) else list(palette(len(names))))[: len(names)]


class Symbols(dict[str, str]):
    """The symbols of the genes of X and raw that are named otherwise. Any other name stands for itself."""

    def __init__(self, adata: AnnData) -> None:
        for var in (adata.var,) if adata.raw is None else (adata.raw.var, adata.var):
            pairs = zip(var.index.tolist(), gene_symbols(var).tolist(), strict=True)
            self.update((name, symbol) for name, symbol in pairs if name != symbol)

    def __missing__(self, name: str) -> str:
        return name

    def of(self, names: Iterable[str]) -> list[str]:
        return [self[name] for name in names]


def crosstab(adata: AnnData, true: str, predicted: str, ignore_labels: IgnoreLabels = IGNORED) -> pd.DataFrame:
    table = contingency(column_of(adata.obs, true).array, column_of(adata.obs, predicted).array, ignore_labels)
    return pd.DataFrame(table.counts.toarray(), table.true_names.rename(true), table.predicted_names.rename(predicted))


def stored_confusion(record: Mapping[str, Any]) -> pd.DataFrame | None:
    """Return the held-out confusion matrix in the record of `tl.cross_validate` or `tl.select_features`."""
    counts, classes = record.get("confusion", record.get("held_out_confusion")), record.get("classes")
    if counts is None:
        return None
    return pd.DataFrame(counts, pd.Index(classes, name="true"), pd.Index(classes, name="predicted"))


def top_markers(adata: AnnData, count: int) -> pd.DataFrame:
    """Return the top `count` markers of every group, one gene per row."""
    record, frames = stored(adata, "rank_genes_groups"), []
    renamed = present_names(adata, "rank_genes_groups")
    for number, group in enumerate(groups := record["names"].dtype.names):
        fields = ("names", "scores", "logfoldchanges", "pvals", "pvals_adj")
        frame = pd.DataFrame({field: record[field][group][:count] for field in fields})
        frame.insert(0, "group", renamed.get(group, group))
        for shares in ("pts", "pts_rest", "ambient_share"):
            if shares in record and record[shares].index.is_unique:
                # AnnData.rename_categories renames the groups everywhere but in these tables.
                column = group if set(groups) <= set(record[shares]) else record[shares].columns[number]
                frame[shares] = record[shares][column].reindex(frame["names"]).to_numpy()
        if "ambient_share" in frame:
            frame["likely_ambient"] = frame["ambient_share"] >= LIKELY_AMBIENT
        frames.append(frame.rename(columns={"names": "gene"}))
    return pd.concat(frames, ignore_index=True)
