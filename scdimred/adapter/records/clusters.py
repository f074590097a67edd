"""The expression values that clustering reads from an AnnData, and the columns of labels that it writes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ...errors import InputError, suggest
from ...matrix.matrix import Matrix
from ...preprocessing.normalization import Normalizer
from ...preprocessing.tfidf import LogTfidf, TermFrequency
from ...stats.totals import gene_totals, numbers_in
from ..annotations import column_of, gene_mask
from ..values.expression import Expression, find_expression
from ..values.held import held_in
from ..values.matrices import element_of, matrix_of
from ..values.preparation import stored_scaler

ROUNDING = 1e-4  # genes whose means are all under this are residuals
MOST_FEATURES = 20_000  # by which clusters are compared; peaks can be ten times as many, and none is marked variable


def cluster_column(labels: np.ndarray) -> pd.Categorical:
    """Return integer labels as scanpy stores them: a categorical of "0", "1" and so on."""
    return pd.Categorical.from_codes(labels, pd.Index([str(n) for n in range(labels.max() + 1)], dtype=object))


class Restriction:
    """The cells that `restrict_to` selects for subclustering: those in some groups of a column."""

    def __init__(self, adata: AnnData, restrict_to: tuple[str, Sequence[str]]) -> None:
        if not isinstance(restrict_to, list | tuple) or len(restrict_to) != 2:
            raise InputError(f"restrict_to={restrict_to!r} must be a column and its groups, as in ('leiden', ['0']).")
        key, groups = restrict_to
        self._column = pd.Categorical(column_of(adata.obs, key)).remove_unused_categories().rename_categories(str)
        self._groups = [str(group) for group in (groups if pd.api.types.is_list_like(groups) else [groups])]
        for group in self._groups or [""]:
            if group not in self._column.categories:
                raise InputError(f"No cell has obs[{key!r}] = {group!r}. {suggest(group, self._column.categories)}")
        self.cells = np.flatnonzero(self._column.isin(self._groups))
        self.prefix = f"{'-'.join(self._groups)},"

    def column(self, labels: np.ndarray) -> pd.Categorical:
        """Return the old column with these cells relabelled as in scanpy: "0-1,2" is part 2 of groups 0 and 1."""
        parts = [f"{self.prefix}{number}" for number in range(labels.max() + 1)]
        old = self._column.categories.tolist()
        place = min(map(old.index, self._groups))
        names = pd.Index(old[:place] + parts + old[place:], dtype=object).unique().drop(self._groups)
        codes = self._column.set_categories(names).codes.copy()
        codes[self.cells] = names.get_indexer(parts)[labels]
        return pd.Categorical.from_codes(codes, names)


def normalized_expression(adata: AnnData) -> tuple[Matrix | None, pd.Index]:
    """Return the normalised counts of the variable genes, from X or else raw (None if absent), and their names."""
    variable = gene_mask(adata, "highly_variable") if "highly_variable" in adata.var else np.ones(adata.n_vars, bool)
    for use_raw in [False] * (adata.X is not None) + [True] * (adata.raw is not None):
        found = find_expression(adata, use_raw=use_raw)
        if found and (matrix := _normalized(found)):
            genes = found.var.index.isin(adata.var_names[variable]) if use_raw else variable
            if found.held.is_new_kind and genes.sum() > MOST_FEATURES:
                genes = _most_detected(found.matrix, genes)
            if genes.any():
                return matrix.take(genes=genes), found.var.index[genes]
    scaled = adata.X is not None and held_in(element_of(adata)).kind == "scaled"
    if scaled and "log1p" in adata.uns and {"mean", "std"} <= set(adata.var):
        return _unclipped(adata, variable), adata.var_names[variable]
    return None, adata.var_names[:0]


def _normalized(found: Expression) -> Matrix | None:
    """Return the values as normalised counts, or None if their kind does not allow that."""
    matrix, held = found.matrix, found.held
    if held.kind == "counts":
        return Normalizer(1e4).fit_transform(matrix)
    if held.kind == LogTfidf.yields:  # the tests between clusters need a count to have the same size in every peak
        return matrix.then(TermFrequency(found.var["idf"].to_numpy())) if "idf" in found.var else None
    if held.kind == "log" or held.logarithm == "log1p":
        return matrix.unlogged(held.log_base)
    return matrix if held.kind in ("normalized", "unlogged") else None


def _most_detected(matrix: Matrix, among: np.ndarray) -> np.ndarray:
    """Return a mask of the `MOST_FEATURES` features, of those `among`, that the most cells have."""
    order = np.argsort(-gene_totals(matrix.before()).detected * among, kind="stable")
    return np.isin(np.arange(len(among)), order[:MOST_FEATURES]) & among


def _unclipped(adata: AnnData, genes: np.ndarray) -> Matrix | None:
    """Recover normalised counts from logged values that were scaled in memory. Clipped values stay too low.

    There are few of those, so clustering is hardly affected.
    """
    matrix = matrix_of(adata).take(genes=genes)
    scaler = stored_scaler(adata, {"zero_center": numbers_in(matrix.pilot()).negative}, genes)
    if scaler is None or not scaler.mean_.max(initial=0) > ROUNDING or not (scaler.std_ > 0).all():
        return None
    return scaler.inverse_transform(matrix, low=0).unlogged(adata.uns["log1p"].get("base"))
