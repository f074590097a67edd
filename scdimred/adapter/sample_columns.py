"""The samples that quality control works within."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..io.combine.concat import JoinedSource
from ..stats.moments import Groups
from .annotations import batches_of
from .values.matrices import matrix_of

WHOLE = "all"  # the name of the only sample, where no column names any


def sample_key(adata: AnnData, batch_key: str | None) -> str | None:
    """Return `batch_key`, or without one the column that names the samples that `sd.read` joined."""
    if batch_key or "sample" not in adata.obs or adata.X is None:
        return batch_key
    return "sample" if isinstance(matrix_of(adata).source, JoinedSource) else None


def samples_of(adata: AnnData, key: str | None) -> tuple[Groups, pd.Index]:
    """Return each cell's sample and the samples' names. Without a column, all cells are one sample."""
    if key is None:
        return Groups(np.zeros(adata.n_obs, np.int8), 1), pd.Index([WHOLE], object)
    groups, names = batches_of(adata, key)
    return groups, names.astype(str).astype(object)
