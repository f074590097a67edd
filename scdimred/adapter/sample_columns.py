"""The samples that quality control works within."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..io.combine.concat import JoinedSource
from ..stats.moments import Groups
from .annotations import batches_of
from .values.matrices import matrix_of

WHOLE = "all"  # the name of the only sample, where no column names any
FEWEST_CELLS = 100  # of the median sample, or a column called "sample" may name wells or cells


def sample_key(adata: AnnData, batch_key: str | None) -> str | None:
    """Return `batch_key`, or without one the column "sample", which `sd.read` makes when it joins files."""
    if batch_key or "sample" not in adata.obs or adata.X is None:
        return batch_key
    if isinstance(matrix_of(adata).source, JoinedSource):
        return "sample"
    column = adata.obs["sample"]
    if column.dtype.kind == "f" or column.isna().any():
        return None
    sizes = column.value_counts()
    return "sample" if sizes[sizes > 0].median() >= FEWEST_CELLS else None


def finer_key(adata: AnnData, batch: str | None) -> str | None:
    """Return whichever of `batch` and the column of samples has more groups, since a batch may pool captures."""
    keys = [key for key in (sample_key(adata, None), batch) if key]
    return max(keys, key=lambda key: adata.obs[key].nunique(), default=None)


def samples_of(adata: AnnData, key: str | None) -> tuple[Groups, pd.Index]:
    """Return each cell's sample and the samples' names. Without a column, all cells are one sample."""
    if key is None:
        return Groups(np.zeros(adata.n_obs, np.int8), 1), pd.Index([WHOLE], object)
    groups, names = batches_of(adata, key)
    return groups, names.astype(str).astype(object)
