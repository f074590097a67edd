"""Everything that a run knows between two steps."""

from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
from anndata import AnnData

from ...adapter.lazy.array import matrix_in
from ...adapter.lazy.names import frame_at, names_on_disk
from ...matrix.source import Source


@dataclass
class State:
    adata: AnnData
    shape_read: tuple[int, int]
    records: list[dict[str, Any]] = field(default_factory=list)  # of reading, and of each step
    notices: list[str] = field(default_factory=list)
    clusterings: dict[str, int] = field(default_factory=dict)  # by column of obs: the record of its step
    made: list[str] = field(default_factory=list)  # the entries that steps wrote, such as "obsm/X_pca"
    returned: dict[str, Any] = field(default_factory=dict)  # by steps, under the name to save it by


@dataclass(frozen=True)
class Input:
    """What reads the input of a run. A checkpoint refers to these, and never holds them."""

    sources: list[Source] = field(default_factory=list)
    n_cells: int = 0
    obs: pd.DataFrame | None = None  # where the names stay on disk: an empty frame that leads to them

    @classmethod
    def of(cls, adata: AnnData) -> Self:
        """Of a freshly opened AnnData."""
        arrays = [adata.X, adata.raw and adata.raw.X]
        for part in (adata.layers, adata.obsm, adata.varm, adata.obsp, adata.varp):
            arrays += [part[key] for key in sorted(part, key=str)]
        sources = [matrix.source for array in arrays if (matrix := matrix_in(array)) is not None]
        return cls(sources, adata.n_obs, frame_at({}, range(0), adata.obs) if names_on_disk(adata.obs) else None)
