"""A finished run, as the sections of its report read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData

from ..adapter.modalities import feature_noun
from ..adapter.records.summaries import Symbols, categories_of
from ..adapter.steps.outdating import is_current
from ..adapter.values.matrices import embedding_of
from ..drawing.colors import as_hex
from ..matrix.row_arrays import rows_at
from ..qc.damage import row_noun
from ..stats.moments import Groups
from .run_metrics import Metrics, StepRecord

MOST_GROUPS = 300  # of one column, in a legend or a table
BLOCK_ROWS = 2**15


@dataclass(frozen=True)
class Grouping(Groups):
    """The largest groups of a column of `obs`, in their own order. Cells of the others have the code −1."""

    key: str
    names: list[str]
    colors: list[str]
    cells: np.ndarray
    n_groups: int  # with those that are left out


class FinishedRun:
    """The result and the metrics of a run, with the columns that it was about."""

    def __init__(self, adata: AnnData, metrics: Metrics) -> None:
        self.adata, self.metrics = adata, metrics
        self.config = metrics["provenance"]["config"]
        self.steps = [step for step in metrics["provenance"]["steps"] if not step.get("skipped")]
        self.symbols = Symbols(adata)
        self.features = feature_noun(adata.var)
        self.rows = row_noun(metrics["n_cells_read"], adata.obs.get("total_counts"))
        self._groupings: dict[str, Grouping] = {}

    def record(self, key: str) -> Mapping[str, Any]:
        """Return `uns[key]`, or an empty mapping if it is missing or outdated."""
        return self.adata.uns[key] if key in self.adata.uns and is_current(self.adata, key) else {}

    def steps_named(self, *names: str) -> list[StepRecord]:
        return [step for step in self.steps if step["name"] in names]

    def embedding_at(self, key: str, cells: np.ndarray) -> np.ndarray:
        """Return the rows of `obsm[key]` of these sorted cells."""
        return rows_at(embedding_of(self.adata, key), cells, BLOCK_ROWS)

    def grouping(self, key: str | None) -> Grouping | None:
        """Return the groups of a column of `obs`, or None if there is no such column."""
        if key is None or key not in self.adata.obs:
            return None
        if key not in self._groupings:
            codes, names, colors = categories_of(self.adata, key)
            sizes = Groups(codes, len(names)).sizes()
            n_groups = np.count_nonzero(sizes)
            kept = np.sort(np.argsort(-sizes, kind="stable")[: min(MOST_GROUPS, n_groups)])
            if len(kept) < len(names):
                numbers = np.full(len(names) + 1, -1, np.int16)
                numbers[kept] = np.arange(len(kept))
                codes = numbers[codes]
            shown = list(map(str, names[kept])), [as_hex(colors[code]) for code in kept]
            self._groupings[key] = Grouping(codes, len(kept), key, *shown, sizes[kept], int(n_groups))
        return self._groupings[key]

    @cached_property
    def clusterings(self) -> list[str]:
        """The run's clusterings, without the coarse and fine levels of a tree."""
        return [key for key, scores in self.metrics["clusterings"].items() if "level_of" not in scores]

    @cached_property
    def transferred(self) -> list[str]:
        """The columns of labels that the run took from a reference."""
        given = (step["arguments"].get("obs") or () for step in self.steps_named("ingest"))
        return [key for keys in given for key in ([keys] if isinstance(keys, str) else keys) if key in self.adata.obs]

    @cached_property
    def markers(self) -> Mapping[str, Any]:
        return record if "names" in (record := self.record("rank_genes_groups")) else {}

    @cached_property
    def clusters(self) -> Grouping | None:
        """The groups that the report describes: those that have markers, or else the first clusters or labels."""
        marked = self.grouping(self.markers["params"]["groupby"]) if self.markers else None
        return marked or self.grouping(next(iter(self.clusterings + self.transferred), None))

    @cached_property
    def samples(self) -> Grouping | None:
        """The samples that quality control worked within."""
        return self.grouping(self.record("filter_damaged").get("batch_key") or self.steps[0].get("sample_key"))

    @cached_property
    def design(self) -> list[Grouping]:
        """The batches, conditions, donors and samples, where there are several."""
        corrected = self.record("harmony").get("params", {}).get("key", ())
        keys = [self.metrics["batch"], *corrected, self.config.get("condition"), self.config.get("donor")]
        keys.append(self.samples and self.samples.key)
        return [each for key in dict.fromkeys(keys) if (each := self.grouping(key)) and each.count > 1]
