"""The AnnData subclass that `sd.read` returns. It stops anndata's writers from overwriting an input."""

import os
from collections.abc import Callable
from copy import copy
from functools import partial, wraps
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import zarr
from anndata import AnnData, Raw
from dask.array.core import Array

from ...errors import InputError
from ...io.storage.locations import is_url
from ...io.write.atomic import check_not_input
from ..genes import find_genes, match_genes
from . import hooks
from .array import adopt_array
from .names import names_on_disk, text_on_disk
from .provenance import inputs_of

_CSV_OUTPUTS = ("X.csv", "obs.csv", "var.csv", "obsm.csv", "varm.csv", "uns")


def refuse_backed(adata: AnnData) -> None:
    if adata.isbacked:
        raise InputError(f"This AnnData is in backed mode. Open it with sd.read({str(adata.filename)!r}) instead.")


def adopt(adata: AnnData) -> AnnData:
    """Turn a plain AnnData into an OpenedAnnData, in place, and return it. Other subclasses are left unchanged."""
    if type(adata) is AnnData:
        adata.__class__ = OpenedAnnData
    return adata


def _adopting(method: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda *args, **kwargs: adopt(method(*args, **kwargs)))


def _raw_to_adata(raw: Raw) -> AnnData:
    return adopt(Raw.to_adata(raw))


def _loaded_mask(index: Any) -> Any:
    return np.asarray(index) if isinstance(index, Array) else index


def _with_genes_found(var: pd.DataFrame, index: Any) -> Any:
    """Replace names that are not all in `var_names` by positions. Unknown names are left for anndata to refuse."""
    names = [index] if isinstance(index, str) else index
    if not pd.api.types.is_list_like(names, allow_sets=False) or getattr(names, "ndim", 1) != 1:
        return index
    if not all(isinstance(name, str) for name in names) or all(name in var.index for name in names):
        return index
    return index if (match_genes(var, names) < 0).any() else find_genes(var, names)


def _location_of(store: Any) -> str | None:
    """Return the path or URL of anything that zarr accepts as a store, or None for a store in memory."""
    if isinstance(store, str | os.PathLike):
        place = os.fspath(store).rpartition("::")[2]  # an fsspec chain ends with the real location
        return unquote(place.removeprefix("file://")) if place.startswith("file://") else place
    if isinstance(store, zarr.Group | zarr.storage.StorePath):
        return (root := _location_of(store.store)) and f"{root}/{store.path}"
    if isinstance(store, zarr.storage.WrapperStore):
        return _location_of(store._store)
    if isinstance(store, zarr.storage.ObjectStore):
        inner, prefix = store.store, store.store.prefix if hasattr(store.store, "prefix") else None
        bucket = getattr(inner, "config", {}).get("bucket")
        scheme = "gs" if type(inner).__name__ == "GCSStore" else "s3"
        return f"{scheme}://{bucket}/{prefix or ''}" if bucket else prefix and str(prefix)
    path = getattr(store, "root", None) or getattr(store, "path", None)
    return path and _location_of(store.fs.unstrip_protocol(path) if hasattr(store, "fs") else path)


class _OpenedRaw(Raw):
    def __getitem__(self, index: Any) -> Any:
        return adopt_array(super().__getitem__(index))  # anndata returns one gene as a plain dask array


class OpenedAnnData(AnnData):
    """An AnnData whose matrices or names are read from files. Its views and copies are of this class too."""

    copy = _adopting(AnnData.copy)
    transpose = _adopting(AnnData.transpose)
    T = property(transpose)

    def __getitem__(self, index: Any) -> Any:
        """As in anndata, but genes may be named by symbol or id, and a mask may be a lazy array."""
        if isinstance(index, tuple) and len(index) == 2:
            index = _loaded_mask(index[0]), _with_genes_found(self.var, _loaded_mask(index[1]))
        return adopt_array(adopt(super().__getitem__(_loaded_mask(index))))

    def to_memory(self, *args: Any, **kwargs: Any) -> AnnData:
        loaded = super().to_memory(*args, **kwargs)
        return adopt(loaded) if names_on_disk(loaded.obs) else loaded

    # scanpy replaces X and layers by plain dask arrays, which numpy could not read.
    def _get_x(self) -> Any:
        return adopt_array(super().X)

    def _get_layers(self) -> Any:
        layers = super().layers
        for array in () if self.is_view else layers.values():
            adopt_array(array)
        return layers

    def _get_raw(self) -> Raw | None:
        if (raw := super().raw) is not None:
            raw.to_adata = partial(_raw_to_adata, raw)
            if hooks.FOR_ARRAYS and type(raw) is Raw:
                raw.__class__ = _OpenedRaw
        return raw

    def _set_keeping_text(self, attribute: Any, value: Any) -> None:
        """Set `obs` or `obs_names`. On-disk text columns hang on the old index, so move them into `obs`."""
        text = text_on_disk(self.obs)
        attribute.__set__(self, value)
        for name, column in () if names_on_disk(self.obs) else text.items():
            if name not in self.obs:
                self.obs[name] = column

    X = property(_get_x, AnnData.X.__set__, AnnData.X.__delete__)
    layers = property(_get_layers, AnnData.layers.__set__, AnnData.layers.__delete__)
    raw = property(_get_raw, AnnData.raw.__set__, AnnData.raw.__delete__)
    obs = AnnData.obs.setter(lambda self, value: self._set_keeping_text(AnnData.obs, value))
    obs_names = AnnData.obs_names.setter(lambda self, value: self._set_keeping_text(AnnData.obs_names, value))

    def obs_names_make_unique(self, join: str = "-") -> None:
        """As in anndata, but load names that are on disk only if there are duplicates."""
        if names_on_disk(self.obs):
            hashes = self.obs_names.array.by_pieces(lambda names: pd.util.hash_array(names.to_numpy()))
            hashes.sort()
            if (hashes[1:] != hashes[:-1]).all():
                return
            self.obs_names = self.obs_names.astype(str)
        super().obs_names_make_unique(join)

    def _refuse_input(self, target: Any) -> None:
        if (place := _location_of(target)) is None:
            return
        inputs = inputs_of(self)
        if not is_url(place):
            return check_not_input(place, (each for each in inputs if not is_url(each)))
        for each in inputs:
            shorter, longer = sorted((f"{place.rstrip('/')}/", f"{each.rstrip('/')}/"), key=len)
            if longer.startswith(shorter):
                raise InputError(f"Writing {place} would change the input {each}. Choose an output elsewhere.")

    def strings_to_categoricals(self, df: Any = None) -> None:
        """Also guard the inputs here, since anndata's writing functions call this before opening their target."""
        self._refuse_input(hooks.target_of_calling_writer())
        super().strings_to_categoricals(df)

    @wraps(AnnData.write_h5ad)
    def write_h5ad(self, filename: Any = None, *args: Any, **options: Any) -> None:
        self._refuse_input(filename)
        super().write_h5ad(filename, *args, **options)

    write = write_h5ad

    @wraps(AnnData.write_zarr)
    def write_zarr(self, store: Any, *args: Any, **options: Any) -> None:
        self._refuse_input(store)
        plain = self.copy() if self.is_view else copy(self)
        plain.__class__ = AnnData  # without the hooks, anndata has no zarr writer for a subclass
        plain.write_zarr(store, *args, **options)

    def write_loom(self, filename: Any, *args: Any, **options: Any) -> None:
        self._refuse_input(filename)
        super().write_loom(filename, *args, **options)

    def write_csvs(self, dirname: Any, *args: Any, **options: Any) -> None:
        folder = Path(dirname).with_suffix("") if Path(dirname).suffix == ".csv" else Path(dirname)
        for name in _CSV_OUTPUTS:
            self._refuse_input(folder / name)
        super().write_csvs(dirname, *args, **options)


hooks.write_like(OpenedAnnData, AnnData)
hooks.write_like(_OpenedRaw, Raw)
