"""How much of each gene's counts in a group of cells the ambient RNA that `pp.call_cells` recorded would explain."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ...stats.grouped import cross_table, grouped_sums
from ...stats.moments import Groups
from ..sample_columns import samples_of
from ..values.expression import find_counts

LIKELY_AMBIENT = 0.5  # the share from which a marker is flagged


def ambient_shares(adata: AnnData, codes: np.ndarray, names: list[str], genes: np.ndarray) -> pd.DataFrame | None:
    """Return the shares as genes × groups, from one pass; None without a record of ambient RNA, or without counts.

    `codes` gives each cell's place in `names`; cells with any other code are left out. `genes` is a mask. Each cell is
    taken to hold as much ambient RNA as an empty droplet of its sample.
    """
    if "call_cells" not in adata.uns or "ambient" not in adata.varm:
        return None
    unfiltered, key = adata.uns["call_cells"]["samples"], adata.uns["call_cells"]["batch_key"] or None
    if (key and (key not in adata.obs or adata.obs[key].isna().any())) or (counts := find_counts(adata)) is None:
        return None
    samples, sample_names = samples_of(adata, key)
    grouped = (codes >= 0) & (codes < len(names))
    columns = pd.Index(unfiltered["sample"]).get_indexer(sample_names)[samples.codes]  # −1 for a filtered sample
    n_cells = cross_table(Groups(columns, len(unfiltered)), Groups(np.where(grouped, codes, -1), len(names)))
    expected = np.asarray(adata.varm["ambient"])[genes] @ (unfiltered["ambient_counts"].to_numpy()[:, None] * n_cells)
    observed = grouped_sums(counts.matrix.take(grouped, genes), Groups(codes[grouped], len(names))).T
    shares = np.minimum(expected / np.maximum(observed, 1), 1)
    return pd.DataFrame(shares.astype(np.float32), index=adata.var_names[genes], columns=names)
