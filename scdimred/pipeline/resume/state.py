"""The state of a run between two steps, and the open input that it refers to."""

from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
from anndata import AnnData

from ...adapter.lazy.array import matrix_in
from ...adapter.lazy.names import frame_at, names_on_disk
from ...matrix.source import Source
from ...report.run_metrics import StepRecord


@dataclass
class State:
    """Everything that a snapshot saves."""

    adata: AnnData
    records: list[StepRecord] = field(default_factory=list)  # of reading, and of each step
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # those of the notices that need attention
    clusterings: dict[str, int] = field(default_factory=dict)  # by column of obs: the position of its record
    made: list[str] = field(default_factory=list)  # the entries that steps wrote, such as "obsm/X_pca"
    returned: dict[str, Any] = field(default_factory=dict)  # what steps returned, by the stem of its file name


@dataclass(frozen=True)
class OpenInput:
    """The open readers of a run's input. A checkpoint refers to them by position, and never contains them."""

    sources: list[Source] = field(default_factory=list)
    n_cells: int = 0
    obs: pd.DataFrame | None = None  # if the cells' names stay on disk, an empty frame that reads them

    @classmethod
    def of(cls, adata: AnnData) -> Self:
        """Collect the readers of an AnnData that has just been opened."""
        arrays = [adata.X, adata.raw and adata.raw.X]
        for part in (adata.layers, adata.obsm, adata.varm, adata.obsp, adata.varp):
            arrays += [part[key] for key in sorted(part, key=str)]
        sources = [matrix.source for array in arrays if (matrix := matrix_in(array)) is not None]
        return cls(sources, adata.n_obs, frame_at({}, range(0), adata.obs) if names_on_disk(adata.obs) else None)
