"""The expression that colours the report's picture: top markers cell by cell, and other genes by their group's mean."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..adapter.genes import match_genes
from ..adapter.values.expression import find_expression
from ..engine.jit import kernel
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..stats.moments import Groups
from .encoding import numbers, packed
from .finished_run import FinishedRun
from .picture import evenly_drawn

TOP_MARKERS = 300
MOST_GENES, MOST_MEANS = 30_000, 1_500_000  # of the other genes, and of those times the groups
LEVELS = 15  # above the lowest, so that two values fit in a byte


@dataclass(frozen=True)
class GeneValues:
    """Expression on the drawn cells. Genes are in order: each group's best marker, then its second best, and so on."""

    names: pd.Index
    by_cell: np.ndarray  # cells × the first genes
    means: np.ndarray  # groups × genes
    groups: Groups  # of the drawn cells


@kernel
def _gather(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, codes: np.ndarray, sums: np.ndarray, by_cell: np.ndarray
) -> None:
    for row in range(len(codes)):
        for entry in range(indptr[row], indptr[row + 1]):
            if codes[row] >= 0:
                sums[codes[row], indices[entry]] += data[entry]
            if indices[entry] < by_cell.shape[1]:
                by_cell[row, indices[entry]] = data[entry]


def _partition_values(n_groups: int, n_top: int, part: Matrix, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sums, by_cell = np.zeros((n_groups, part.shape[1]), np.float32), np.zeros((part.shape[0], n_top), np.float32)
    for rows, block in part.blocks():
        _gather(*block, codes[rows].astype(np.int32), sums, by_cell[rows])
    return sums, by_cell


def read_gene_values(run: FinishedRun, cells: np.ndarray) -> GeneValues | None:
    """Read the values that the markers were tested on. It is the report's only use of the matrix, and reads `cells`.

    Those that are evenly drawn are read apart from the few others, since a run has a copy of them in scratch.
    """
    params, clusters = run.markers.get("params"), run.clusters
    if not params or clusters is None or clusters.key != params["groupby"]:
        return None
    if (expression := find_expression(run.adata, params.get("layer"), bool(params["use_raw"]))) is None:
        return None
    table, most = run.markers["names"], min(MOST_GENES, MOST_MEANS // clusters.count)
    ranked = np.column_stack([table[group][:most] for group in table.dtype.names[: clusters.count]])
    names = pd.Index(pd.unique(ranked.ravel()), object)
    names = names[names.isin(expression.var.index)][:most]  # a later step may have dropped some
    del ranked
    if names.empty:
        return None
    matrix = expression.matrix.take(cells, match_genes(expression.var, names))
    groups, n_top = Groups(clusters.codes[cells], clusters.count), min(TOP_MARKERS, len(names))
    by_cell, function = np.empty((len(cells), n_top), np.float32), partial(_partition_values, groups.count, n_top)
    sums, is_even = np.zeros((groups.count, len(names)), np.float32), np.isin(cells, evenly_drawn(run.adata.n_obs))
    for some in filter(np.any, (is_even, ~is_even)):
        part, codes = matrix.take(some), groups.codes[some]
        own = np.empty((len(codes), n_top), np.float32)
        sums += scan(part, function, per_cell=[codes], into=[own], label="Report", partial_bytes=sums.nbytes)
        by_cell[some] = own
    offset = np.zeros(len(names), np.float32) if matrix.offset is None else matrix.offset
    by_cell += offset[:n_top]
    return GeneValues(names, by_cell, sums / groups.sizes().clip(1)[:, None] + offset, groups)


def _quantised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column as a row of 4-bit levels, and its range. Only the lowest value, usually 0, has level 0."""
    low, high = np.minimum(values.min(axis=0), 0), values.max(axis=0)
    scaled = (values - low) * (LEVELS / np.where(high > low, high - low, 1))
    levels = np.zeros((len(values) + len(values) % 2, values.shape[1]), np.uint8)
    levels[: len(values)] = np.maximum(scaled.round(), scaled > 0)
    return (levels[::2] | levels[1::2] << 4).T, np.column_stack([low, high])


def gene_data(run: FinishedRun, found: GeneValues, room: int) -> dict[str, Any]:
    """Return the data of scripts/genes.js, with as many markers cell by cell as fit in `room` bytes."""
    means, ranges = _quantised(found.means)
    names = [[run.symbols[name], name] if name in run.symbols else [name] for name in found.names.tolist()]
    text = np.frombuffer(json.dumps(names, separators=(",", ":")).encode(), np.uint8)
    data = {"names": packed(text, "u1"), "means": packed(means, "u1"), "ranges": packed(ranges, "<f4")}
    room -= sum(map(len, data.values()))
    markers = []
    for values in found.by_cell.T:
        levels, (limits,) = _quantised(values[:, None])
        marker = {"levels": packed(levels, "u1"), "range": numbers(limits)}
        if (room := room - len(json.dumps(marker))) < 0:
            break
        markers.append(marker)
    return data | {"markers": markers}
