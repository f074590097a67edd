"""Each cell's total over all its genes, once some have been dropped since it was normalised."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ...errors import InputError, counted
from ...stats.totals import cell_totals
from .expression import counts_of, counts_under, find_unscaled
from .held import held_in, traces_of
from .matrices import element_of, elements_in
from .notes import Element, entries_of, holds_for, sample_values
from .preparation import Preparation, stored_normalization

COLUMN, RECORD = "n_counts_of_all_genes", "restore_counts"  # in obs and in uns
DEPTH_COLUMNS = (COLUMN, "total_counts", "n_counts", "nCount_RNA")  # ours, scanpy's and Seurat's
LARGEST_TARGET, PRECISION = 10**5, 2e-6  # of the search for a total; the rounding of logged float32 values
CLOSE = 0.02  # totals this close are taken for the same, since rare genes may have been dropped in between


def _share_left(adata: AnnData) -> float:
    """Return the share of the normalised genes that is left; 0 if it seems small but is not on record."""
    if record := stored_normalization(adata):
        return adata.n_vars / len(record.genes)
    if adata.X is None or "highly_variable" not in adata.var or adata.var["highly_variable"].mean() < 0.5:
        return 1
    values = find_unscaled(adata)
    return 0 if values is None or traces_of(values.element).total is None else 1


def counts_for_cell_totals(adata: AnnData, step: str) -> Element:
    """Return the counts. Refuse if X was normalised and then cut to a few genes, whose totals say little."""
    if _share_left(adata) < 0.5 and adata.X is not None and held_in(element_of(adata)).kind != "counts":
        raise InputError(
            f"{step} needs each cell's total counts, but most genes were dropped after normalising, so it would total "
            f"only the {counted(adata.n_vars, 'gene')} left. Do this step before dropping genes; or call "
            "pp.restore_counts first, to total the genes that are left."
        )
    return counts_of(adata, step)


def _earlier_totals(adata: AnnData, counts: Element) -> tuple[np.ndarray, np.ndarray]:
    """Return the totals that X was normalised by (NaN if they are lost), and the genes that they are of."""
    record, values = stored_normalization(adata), find_unscaled(adata) if adata.X is not None else None
    if record and values and (target := Preparation.of(adata).target_sum):
        if (factors := values.matrix.depth_factors) is not None:
            return target / factors.astype(np.float64), record.genes
        unlogged = values.matrix.unlogged(values.held.base) if values.held.base else values.matrix
        left, normalized = (cell_totals(each).total for each in (counts.matrix, unlogged))
        return left * target / np.where(normalized > 0, normalized, 1), record.genes
    if adata.raw is not None and (raw := counts_under(element_of(adata, use_raw=True))):
        counted = raw.var.index.isin(record.genes) if record else np.ones(len(raw.var), bool)
        if counted.sum() >= (len(record.genes) if record else adata.n_vars + 1):
            return cell_totals(raw.matrix.take(genes=counted)).total, raw.var.index[counted].to_numpy(object)
    return np.full(adata.n_obs, np.nan), np.empty(0, object)


def keep_earlier_totals(adata: AnnData, counts: Element) -> None:
    """Before X becomes `counts` again, store the totals that it was normalised by, tied to those counts."""
    if _share_left(adata) < 1:
        adata.obs[COLUMN], genes = _earlier_totals(adata, counts)
        adata.uns[RECORD] = {"genes": genes, "entries": json.dumps(entries_of(counts)[0])}


def earlier_totals(adata: AnnData, counts: Element) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the totals that were stored for these counts, and the genes that they are of."""
    record: Mapping[str, Any] | None = adata.uns.get(RECORD)
    if record is None or COLUMN not in adata.obs or not holds_for({"entries": json.loads(record["entries"])}, counts):
        return None
    if not np.isfinite(totals := adata.obs[COLUMN].to_numpy(np.float64)).all():
        raise InputError(
            "Genes were dropped after these cells were first normalised, so their totals are gone. Start from all the "
            f"genes, with the counts in raw or from sd.read; or delete obs[{COLUMN!r}] to total the genes left."
        )
    return totals, np.asarray(record["genes"], object)


def unlogged(sample: sp.csr_matrix, base: float | None) -> sp.csr_matrix:
    return sample if base is None else (sample.astype(np.float64) * np.log(base)).expm1()


def smallest_values(sample: sp.csr_matrix) -> np.ndarray:
    """Return each cell's smallest stored value, or NaN. In normalised cells, it nearly always is one count."""
    smallest, filled = np.full(sample.shape[0], np.nan), np.diff(sample.indptr) > 0
    smallest[filled] = np.minimum.reduceat(sample.data, sample.indptr[:-1][filled])
    return smallest


def _shared_by_most(totals: np.ndarray) -> float | None:
    totals = totals[totals > 0]
    if len(totals) < 5:
        return None
    return usual if np.mean(np.abs(totals / (usual := float(np.median(totals))) - 1) < CLOSE) > 0.8 else None


def _with_whole_depths(units: np.ndarray) -> float | None:
    """Return the least total that makes most cells' depths whole numbers, given the value of one count in each."""
    units = pd.unique(units[units > 0])[:32]
    targets, votes = np.arange(2, 2 * LARGEST_TARGET + 1) / 2, 0  # a median may end in a half
    for unit in units:
        depths = targets / unit
        votes += (np.abs(depths - np.rint(depths)) < PRECISION * depths) & (PRECISION * depths < 0.1)
    agreed = targets[votes > 0.8 * len(units)]
    return float(agreed[0]) if len(agreed) and len(units) >= 20 else None


def earlier_target(adata: AnnData, normalized: sp.csr_matrix) -> float | None:
    """Infer the total that cells were normalised to before genes were dropped, from their `sample_values`, unlogged.

    The value of one count is that total over the cell's depth, which `obs` or a matrix of counts may still hold, and
    which is a whole number. A total is believed only if most cells agree on it.
    """
    elements, units, left = elements_in(adata), smallest_values(normalized), normalized.sum(axis=1).A1
    columns = adata.obs.filter(DEPTH_COLUMNS).select_dtypes("number").iloc[elements[0].matrix.pilot_rows()]
    depths = list(columns.to_numpy(np.float64, na_value=np.nan).T)
    depths += [sample_values(each.matrix).sum(axis=1).A1 for each in elements if held_in(each).kind == "counts"]
    rough = max(filter(None, map(_shared_by_most, [*(units * each for each in depths), left])), default=None)
    exact = _with_whole_depths(units)
    target: float | None
    if rough:
        target = exact if exact and abs(exact / rough - 1) < CLOSE else rough
    else:  # depths that disagree show that some genes were left out of the totals
        target = exact if columns.empty else None
    return target if target and left.max() < (1 + 2 * CLOSE) * target else None
