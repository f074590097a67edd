"""Conversion between the Dataset of `io` and an AnnData."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.lazy import hooks
from ..adapter.lazy.array import lazy_array, matrix_in
from ..adapter.lazy.cell_index import ReadNames
from ..adapter.lazy.names import cell_names, columns_on_disk, frame_at, frame_without_names, names_on_disk, source_rows
from ..adapter.lazy.opened import adopt, refuse_backed
from ..engine import budget
from ..engine.progress import log
from ..io.dataset import BYTES_A_NAME, Dataset, Names, names_fit
from ..io.formats.anndata_layout import ALIGNED
from ..matrix.matrix import Matrix
from ..matrix.source import array_source


def _read_range(names: Names, start: int, stop: int) -> np.ndarray:
    return names[start:stop]


def _lazy(element: Any) -> Any:
    return lazy_array(element) if isinstance(element, Matrix) else element


def _obs_without_names(dataset: Dataset) -> pd.DataFrame:
    columns, cells = {name: column.array for name, column in dataset.obs.items()}, dataset.cells
    if isinstance(cells, _NamesOf) and names_on_disk(cells.adata.obs):  # keep the index, so that the two still align
        return frame_at(columns, source_rows(cells.adata.obs), cells.adata.obs)
    text: dict[str, ReadNames] = {name: partial(_read_range, column) for name, column in dataset.text.items()}
    obs = frame_without_names(columns, len(cells), partial(_read_range, cells), text)
    obs.index.name = dataset.obs.index.name
    return obs


def to_anndata(dataset: Dataset) -> AnnData:
    """Build an AnnData with lazy matrices. Cell names stay on disk if they do not fit the budget."""
    n_cells = len(dataset.cells)
    if (fit := names_fit(n_cells * (1 + len(dataset.text)))) or not hooks.FOR_NAMES:
        if not fit:
            budget.require(BYTES_A_NAME * n_cells, "Loading the cell names, with this version of anndata or pandas,")
        obs = dataset.obs.copy(deep=False)  # pandas 2 would copy the columns in set_axis
        obs.index = pd.Index(dataset.cells[:], dtype=str, name=dataset.obs.index.name)
        for name, column in dataset.text.items():
            if name not in obs:
                obs[name] = column[:]
    else:
        obs = _obs_without_names(dataset)
        if stored := columns_on_disk(obs):
            log.info(f"The text of {', '.join(stored)} is too large for obs. It stays on disk, and outputs have it.")
    aligned = {part: {key: _lazy(each) for key, each in held.items()} for part, held in dataset.aligned.items()}
    for part, index in (("obsm", obs.index), ("varm", dataset.var.index)):
        for key, element in aligned.get(part, {}).items():
            if isinstance(element, pd.DataFrame):
                aligned[part][key] = element.set_axis(index)
    raw = dataset.raw and {"X": _lazy(dataset.raw.X), "var": dataset.raw.var, **dataset.raw.aligned}
    layers = {name: _lazy(matrix) for name, matrix in dataset.layers.items()}
    adata = AnnData(_lazy(dataset.X), obs=obs, var=dataset.var, uns=dataset.uns, layers=layers, raw=raw, **aligned)
    return adopt(adata)


@dataclass(frozen=True)
class _NamesOf:
    adata: AnnData
    column: str | None = None

    def __len__(self) -> int:
        return self.adata.n_obs

    def __getitem__(self, rows: slice) -> np.ndarray:
        return cell_names(self.adata, rows, self.column)


def to_dataset(adata: AnnData, name: str = "The AnnData") -> Dataset:
    """Return an AnnData as a Dataset that shares its arrays and has copies of its annotations."""
    refuse_backed(adata)
    adata = adata.copy() if adata.is_view else adata
    cells, obs = _NamesOf(AnnData(obs=adata.obs[[]])), adata.obs.reset_index(drop=True)
    obs.attrs, obs.index.name = {}, adata.obs.index.name
    raw = None
    if adata.raw is not None:
        varm = {"varm": dict(adata.raw.varm)}
        raw = Dataset(name, matrix_in(adata.raw.X) or adata.raw.X, cells, obs, adata.raw.var.copy(), aligned=varm)
    layers = {key: matrix_in(each) or each for key, each in adata.layers.items() if key is not None}
    aligned = {part: dict(getattr(adata, part)) for part in ALIGNED}
    x, uns = matrix_in(adata.X) or adata.X, deepcopy(dict(adata.uns))
    text: dict[str, Names] = {column: _NamesOf(cells.adata, column) for column in columns_on_disk(adata.obs)}
    return Dataset(name, x, cells, obs, adata.var.copy(), layers, raw, aligned, uns, text)


def _joinable(name: str, array: Any) -> Matrix:
    """Return any array as a Matrix that reads every row of its source unchanged, as a join needs."""
    if not isinstance(array, Matrix):
        return Matrix.of(array_source(name, array))
    if not array.transforms and isinstance(array.rows, range) and array.rows == range(array.source.shape[0]):
        return array
    kind = array.transforms[-1].yields if array.transforms else array.values
    return Matrix.of(array_source(name, lazy_array(array)), kind)


def to_sample(adata: AnnData, sample: str) -> Dataset:
    """Return an AnnData as a Dataset that can be joined with others."""
    dataset = to_dataset(adata, name := f"The AnnData {sample!r}")
    obsm = dataset.aligned["obsm"]
    obsm |= {key: _joinable(key, each) for key, each in obsm.items() if matrix_in(each)}
    return replace(
        dataset,
        X=None if dataset.X is None else _joinable(name, dataset.X),
        layers={key: _joinable(name, each) for key, each in dataset.layers.items()},
        raw=dataset.raw and replace(dataset.raw, X=_joinable(name, dataset.raw.X)),
    )
