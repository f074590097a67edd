"""Dropping empty droplets and damaged cells, with limits from each sample's own data."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.modalities import feature_noun
from ..adapter.sample_columns import sample_key, samples_of
from ..adapter.steps.decorator import step
from ..adapter.subsetting import EMPTY_DROPLETS, FILTER_RECORDS, apply_filter, filter_entries
from ..adapter.values.depth import counts_for_cell_totals
from ..adapter.values.held import require_counts
from ..engine.progress import log
from ..errors import InputError, counted
from ..qc.by_sample import rows_by_sample
from ..qc.damage import LOWEST_LIMIT, find_damage, outliers, row_noun
from ..qc.droplets import ambient_counts, called_cells
from ..qc.measures import barcode_ranks
from ..stats.composition import Composition
from ..stats.totals import cell_totals, survey
from .quality import gene_sets

NO_LIMITS = (-np.inf, np.inf)


@step(needs=["obs/{batch_key}"], makes=["uns/call_cells", "varm/ambient", "uns/filters"], drops_cells=True)
def call_cells(adata: AnnData, batch_key: str | None = None, *, lower: float | None = None, fdr: float = 0.001) -> None:
    """Drop the empty droplets of each unfiltered sample, in place. Filtered samples stay as they are.

    Barcodes above the knee of the barcode-rank plot are cells. Barcodes below it are cells if their counts differ from
    the ambient RNA. `pl.barcode_ranks` draws the result.

    If any sample is unfiltered, `uns["call_cells"]["samples"]` gets a row for each such sample. `varm["ambient"]` gets
    a column for each, with each gene's share of the ambient RNA.

    Parameters
    ----------
    batch_key
        The column of `obs` that names the samples. Default: `obs["sample"]`, if there is one.
    lower
        Barcodes with at most this many counts are empty. Giving it also treats every sample as unfiltered. Default:
        100, or more where the empty droplets have more counts.
    fdr
        The false discovery rate among the cells below the knee.
    """
    if not 0 <= fdr < 1 or (lower is not None and not lower > 0):
        raise InputError(f"fdr={fdr} must lie between 0 and 1, and lower={lower} must be above 0.")
    groups, names = samples_of(adata, key := sample_key(adata, batch_key))
    counts = counts_for_cell_totals(adata, "call_cells")
    totals, samples = cell_totals(counts.matrix).total, rows_by_sample(groups)
    require_counts(counts, "call_cells")
    if not (called := list(called_cells(counts.matrix, totals, samples, names, lower, fdr))):
        return
    is_cell, records, ranks = np.ones(adata.n_obs, bool), [], []
    for sample, cells, own_lower, knee, _ in called:
        rows = samples[sample]
        is_cell[rows], is_cell[cells] = False, True
        ranks.append(barcode_ranks(totals[rows], is_cell[rows]).assign(sample=names[sample]))
        empty = totals[rows[~is_cell[rows]]]
        records.append(
            {
                "sample": names[sample],
                "barcodes": len(rows),
                "cells": len(cells),
                "cells_below_knee": int((totals[cells] < knee).sum()),
                "lower": own_lower,
                "knee": knee,
                "ambient_share": empty.sum() / max(totals[rows].sum(), 1),
                "ambient_counts": ambient_counts(empty),
            }
        )
    if not is_cell.any():
        raise InputError("No barcode differs from the empty droplets. Check the input, or give a smaller lower=.")
    table = pd.DataFrame(records).astype({"sample": object})
    log.info(
        f"Kept {counted(table['cells'].sum(), 'cell')} of the {table['barcodes'].sum():,} barcodes of unfiltered "
        "samples."
    )
    if failed := table["sample"][table["cells"] == 0].tolist():
        log.warning(f"No cell was found in {key} {', '.join(failed)}: every barcode looks empty, and is dropped.")
    curves = pd.concat(ranks, ignore_index=True).astype({"sample": object})
    adata.uns["call_cells"] = {"samples": table, "ranks": curves, "batch_key": key or "", "fdr": fdr}
    adata.varm["ambient"] = np.column_stack([each.profile for each in called])
    apply_filter(adata, [filter_entries("obs", EMPTY_DROPLETS, is_cell, NO_LIMITS)], cells=is_cell)


def _totals(adata: AnnData) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each cell's total counts, detected genes and mitochondrial counts, from `obs` where they are there."""
    names = ["total_counts", "n_genes_by_counts", "total_counts_mt"]
    known = [adata.obs[name].to_numpy(np.float64, na_value=np.nan) for name in names if name in adata.obs]
    # They are not whole numbers if only some joined files had them, or if they are sums of transformed values.
    complete = all((column == np.rint(column)).all() for column in known)
    if complete and len(known) == 3 and known[2].any():
        return known[0], known[1], known[2]
    genes = list(gene_sets(adata, None).values())
    if complete and not genes and set(names[:2]) <= set(adata.obs):
        return known[0], known[1], None
    counts = counts_for_cell_totals(adata, "filter_damaged")
    sums = survey(counts.matrix, composition=Composition(genes))
    require_counts(counts, "filter_damaged")
    detected, totals = cell_totals(counts.matrix)
    return totals, detected, sums[0] if sums.any() else None


def _outlying(table: pd.DataFrame) -> list[str]:
    """Return in which ways each sample is much worse than the others."""
    marks = {
        "few counts": 1 / np.maximum(table["median_counts"], 1),
        "few genes": 1 / np.maximum(table["median_genes"], 1),
        "high mitochondrial share": table["median_pct_mt"].fillna(0).clip(lower=100 * LOWEST_LIMIT / 3),
        "many damaged cells": (table["damaged"] / table["cells"]).clip(lower=0.05),
    }
    found = pd.DataFrame({mark: outliers(np.asarray(values)) for mark, values in marks.items()})
    return [", ".join(found.columns[row]) for row in found.to_numpy()]


@step(needs=["obs/{batch_key}"], makes=["uns/filter_damaged", *FILTER_RECORDS], drops_cells=True)
def filter_damaged(adata: AnnData, batch_key: str | None = None) -> None:
    """Drop dying and broken cells, in place, and warn of samples that are much worse than the others.

    A cell is dropped if two things hold. Its mitochondrial share is high for its sample. And similar cells have under
    half the usual non-mitochondrial counts. So a cell type that is only rich in mitochondria, or only poor in RNA,
    stays. Nothing is dropped without mitochondrial genes, from samples of under 50 cells, or from bulk samples.

    It uses the columns of `pp.calculate_qc_metrics` if they are there, and otherwise reads the counts.
    `uns["filter_damaged"]["samples"]` has each sample's medians, limits and number of damaged cells.

    Parameters
    ----------
    batch_key
        The column of `obs` that names the samples. Default: `obs["sample"]`, if there is one.
    """
    if not adata.n_obs:
        raise InputError("filter_damaged needs at least one cell.")
    groups, names = samples_of(adata, key := sample_key(adata, batch_key))
    totals, detected, mitochondrial = _totals(adata)
    if row_noun(adata.n_obs, totals) == "samples":
        log.info('By their total counts, these are bulk samples. Wherever a result says "cells", read "samples".')
    elif mitochondrial is None and feature_noun(adata.var) == "genes":
        log.warning(
            "No mitochondrial gene was found, so damaged cells cannot be detected. If the data has such genes, mark "
            "them in var['mt']."
        )
    damaged, records = np.zeros(adata.n_obs, bool), []
    for name, rows in zip(names, rows_by_sample(groups), strict=True):
        own = np.full(len(rows), np.nan) if mitochondrial is None else mitochondrial[rows]
        if found := None if mitochondrial is None else find_damage(totals[rows], own):
            damaged[rows] = found.damaged
        records.append(
            {
                "sample": name,
                "cells": len(rows),
                "damaged": int(damaged[rows].sum()),
                "median_counts": np.median(totals[rows]),
                "median_genes": np.median(detected[rows]),
                "median_pct_mt": 100 * np.median(own / np.maximum(totals[rows], 1)),
                "pct_mt_limit": 100 * found.share_limit if found else np.nan,
                "other_counts_limit": found.count_limit if found else np.nan,
            }
        )
    table = pd.DataFrame(records)
    table = table.assign(outlier=_outlying(table)).astype({"sample": object, "outlier": object})
    if worse := [f"{row.sample} ({row.outlier})" for row in table.itertuples() if row.outlier]:
        log.warning(
            f"These samples are much worse than the others, but were kept: {key} {'; '.join(worse)}. To drop one, use "
            "pp.subset."
        )
    adata.uns["filter_damaged"] = {"samples": table, "batch_key": key or "", "mitochondrial": mitochondrial is not None}
    if damaged.any():
        log.info(f"Dropped {counted(damaged.sum(), 'damaged cell')} of {adata.n_obs:,}.")
        apply_filter(adata, [filter_entries("obs", "damaged cells", ~damaged, NO_LIMITS)], cells=~damaged)
