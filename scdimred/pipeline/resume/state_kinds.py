"""Serialisation of a run's state for checkpoints: the types that it may hold, and how each is checked on loading.

A state that holds any other type is not saved. DataFrames, arrays and AnnData objects need no entry here. A dataclass
that a step returns must be listed in `RECORDS`.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...adapter.lazy.array import as_element, from_element, lazy_array, matrix_in
from ...adapter.lazy.names import frame_at, names_on_disk, source_rows
from ...adapter.lazy.opened import adopt
from ...engine.saving.archive import Kind, expect, instance_of
from ...graph.edges import survey_edges
from ...io.formats.anndata_layout import ALIGNED
from ...matrix.matrix import Matrix
from ...matrix.recipe import are_positions, matrix_from, recipe_of
from ...matrix.source import ArraySource, array_source
from ...matrix.stats_cache import StatsCache
from ...metrics.classification import ClassificationReport
from ...partitions.adjacency import Adjacency, is_permutation, partition_bounds
from ...partitions.reordering import AdjacencySource
from ...partitions.storage import Parts
from ...stats.totals import Numbers
from ...tl.cross_validate import CrossValidation
from .array_files import ArrayFiles
from .frame_kinds import FRAME_KINDS, columns_of
from .state import OpenInput, State

RECORDS = (State, StatsCache, CrossValidation, ClassificationReport)  # dataclasses, saved by their fields


def _record(kind: type) -> Kind:
    def parts(value: Any) -> list[Any]:
        return [{field.name: getattr(value, field.name) for field in fields(kind)}]

    return Kind(kind.__name__, instance_of(kind), parts, lambda values: kind(**values))


def _matrix_parts(matrix: Matrix) -> Sequence[Any]:
    """Keep the cached statistics too, so that a resumed run makes the same passes as an uninterrupted one."""
    return matrix.source, recipe_of(matrix, with_tokens=True), matrix.finite, matrix.stats


def _matrix(source: Any, recipe: dict[str, Any], finite: bool, stats: StatsCache) -> Matrix:
    matrix = matrix_from(recipe, source)
    expect(stats.fits(matrix.shape), "what is known of a matrix does not fit its shape")
    return replace(matrix, finite=finite, stats=stats)


def _graph_parts(source: AdjacencySource) -> Sequence[Any]:
    return source.graph.parts, source.graph.order, source.sort


def _graph_source(parts: Parts, order: np.ndarray, sort: bool) -> AdjacencySource:
    expect(isinstance(parts, Parts) and order.dtype == np.int32 and is_permutation(order), "a graph has no order")
    types = {tuple(array.dtype.str for array in part) for part in parts}
    expect(types == {("<i4", "<i4", "<f4")}, "a graph has other types")
    graph = Adjacency(partition_bounds(len(order)), parts, np.array([len(part[1]) for part in parts]), order)
    expect(len(parts) + 1 == len(graph.bounds) and survey_edges(graph).in_range, "a graph does not fit its cells")
    return AdjacencySource(graph, sort)


def _anndata_parts(adata: AnnData) -> Sequence[Any]:
    parts = {
        part: {key: each for key, each in getattr(adata, part).items() if key is not None}
        for part in ("layers", *ALIGNED)
    }
    parts["obsm"] = {  # a table there has the index of obs, which is saved once
        key: each.reset_index(drop=True) if isinstance(each, pd.DataFrame) else each
        for key, each in parts["obsm"].items()
    }
    raw = adata.raw and {"X": adata.raw.X, "var": adata.raw.var, "varm": dict(adata.raw.varm)}
    return adata.X, adata.obs, adata.var, dict(adata.uns), raw, parts


def _anndata(x: Any, obs: pd.DataFrame, var: pd.DataFrame, uns: Any, raw: Any, parts: dict[str, Any]) -> AnnData:
    """Rebuild an AnnData. Its constructor checks every shape but that of raw."""
    expect(raw is None or raw["X"].shape == (len(obs), len(raw["var"])), "raw does not fit the cells")
    expect(isinstance(obs, pd.DataFrame) and isinstance(var, pd.DataFrame), "obs and var are not tables")
    parts["obsm"] = {
        key: each.set_axis(obs.index) if isinstance(each, pd.DataFrame) else each for key, each in parts["obsm"].items()
    }
    aligned = {part: parts[part] for part in ("layers", *ALIGNED)}
    return adopt(AnnData(x, obs=obs, var=var, uns=uns, raw=raw, **aligned))


def _frame_on_disk(opened: OpenInput, rows: range | np.ndarray, names: list[str], columns: list[Any]) -> pd.DataFrame:
    expect(are_positions(rows, opened.n_cells), "a cell is not in the input")
    return frame_at(dict(zip(names, columns, strict=True)), rows, opened.obs)


def state_kinds(opened: OpenInput, arrays: ArrayFiles) -> tuple[Kind, ...]:
    """Return the types that a snapshot can hold. The first that matches a value is used."""
    numbers = {id(source): number for number, source in enumerate(opened.sources)}
    return (
        *arrays.kinds(),
        Kind("input", lambda each: id(each) in numbers, lambda each: [numbers[id(each)]], opened.sources.__getitem__),
        Kind("array source", instance_of(ArraySource), lambda source: (source.name, source.array), array_source),
        Kind("graph source", instance_of(AdjacencySource), _graph_parts, _graph_source),
        Kind("lazy scratch", lambda each: from_element(each) is not each, lambda a: [from_element(a)], as_element),
        Kind("lazy", lambda each: matrix_in(each) is not None, lambda array: [matrix_in(array)], lazy_array),
        Kind("matrix", instance_of(Matrix), _matrix_parts, _matrix),
        Kind("numbers", instance_of(Numbers), tuple, Numbers),
        Kind("anndata", instance_of(AnnData), _anndata_parts, _anndata),
        Kind(
            "frame with names on disk",
            lambda each: isinstance(each, pd.DataFrame) and names_on_disk(each),
            lambda frame: (source_rows(frame), list(frame), columns_of(frame)),
            partial(_frame_on_disk, opened),
        ),
        *FRAME_KINDS,
        *map(_record, RECORDS),
    )
