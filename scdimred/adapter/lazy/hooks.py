"""Hooks into private parts of anndata, pandas and scanpy, and the library versions that they are tested with.

Each hook acts only on one of our own classes, so other objects are not affected. With an untested version the hooks
stay off: lazy arrays are then plain dask arrays with dense chunks, and cell names are loaded. `SCDIMRED_HOOKS=off`
forces that, and `SCDIMRED_HOOKS=on` skips the version check, as `.ci/prereleases` does.
"""

import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import zarr
from dask.array.core import Array

from ...engine.progress import log

FIRST_UNTESTED = {"anndata": (0, 15), "dask": (2028, 1), "pandas": (4, 0)}
SCANPY_DISPATCHERS = {"scanpy._utils": "axis_mul_or_truediv", "fast_array_utils.stats._generic_ops": "generic_op"}


def _is_tested(library: str) -> bool:
    if forced := os.environ.get("SCDIMRED_HOOKS"):
        return forced == "on"
    installed = version(library)
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < FIRST_UNTESTED[library]:
        return True
    log.warning(f"scdimred is not tested with {library} {installed}, so it takes slower routes. Upgrade scdimred.")
    return False


_anndata_is_tested = _is_tested("anndata")
if _anndata_is_tested:
    from anndata._core import views
    from anndata._io.specs import _REGISTRY, IOSpec

QUERY_PLANNING = da.Array is not Array  # dask then has another array class, which anndata cannot copy or slice
FOR_ARRAYS = _anndata_is_tested and _is_tested("dask") and not QUERY_PLANNING
FOR_NAMES = _anndata_is_tested and _is_tested("pandas")


def write_like(ours: type, theirs: type) -> None:
    """Register the writers of a base class for our subclass, since anndata looks them up by exact class."""

    def swapped(key: Any) -> Any:
        return tuple(map(swapped, key)) if isinstance(key, tuple) else ours if key is theirs else key

    for table in (_REGISTRY.write, _REGISTRY.write_specs) if _anndata_is_tested else ():
        table.update({swapped(key): entry for key, entry in table.items() if swapped(key) != key})


def register_array(array_class: type) -> None:
    """Let anndata write our subclass of dask's Array, and keep its methods in the arrays of a view."""
    if FOR_ARRAYS:
        view_class = type("LazyArrayView", (views.DaskArrayView, array_class), {"__module__": __name__})
        dispatch = getattr(views, "_as_view_dispatch", views.as_view)
        dispatch.register(array_class, lambda array, view_args: view_class(array, view_args=view_args))
        write_like(array_class, Array)
        write_like(view_class, views.DaskArrayView)


def register_with_scanpy(array_class: type, adopt: Callable[[Any], Any]) -> None:
    """If scanpy is imported, make its normalisation and sums of our array class pass the result through `adopt`."""

    def adopting(for_dask: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: adopt(for_dask(*args, **kwargs))

    for module, name in SCANPY_DISPATCHERS.items():
        dispatcher: Any = getattr(sys.modules.get(module), name, None)
        if array_class not in getattr(dispatcher, "registry", [array_class]):
            dispatcher.register(array_class, adopting(dispatcher.dispatch(Array)))


def register_names(array_class: type) -> None:
    """Let anndata write a NamesArray. If it is the index of `obs`, the on-disk text columns are written too."""

    def write(group: Any, key: str, names: Any, *, _writer: Any, dataset_kwargs: Any = ()) -> None:
        pieces, resizable = names.pieces(), {"maxshape": (None,)} if isinstance(group, h5py.Group) else {}
        first = next(pieces, np.empty(0, object))  # anndata writes the first chunk, and we append the rest
        _writer.write_elem(group, key, first, dataset_kwargs=dict(dataset_kwargs) | resizable)
        stored, done = group[key], len(first)
        stored.resize((len(names),))
        for piece in pieces:
            stored[done : done + len(piece)] = piece
            done += len(piece)
        key = key.rpartition("/")[2]  # anndata 0.12 gives the whole path
        if group.name.endswith("/obs") and group.attrs.get("_index") == key:
            columns = list(group.attrs["column-order"])
            for column in [each for each in names.dtype.text if each not in (key, *columns)]:
                group.attrs["column-order"] = columns = [*columns, column]
                _writer.write_elem(group, column, names.column(column), dataset_kwargs=dataset_kwargs)

    for group_class in (h5py.Group, zarr.Group) if FOR_NAMES else ():
        _REGISTRY.register_write(group_class, array_class, IOSpec("string-array", "0.2.0"))(write)


def target_of_calling_writer() -> Any:
    """Return the path that `anndata.io.write_h5ad` or `write_zarr` will write, if one of them called our caller.

    `sc.write` uses these functions. They truncate their target without telling the AnnData, so we read the stack.
    """
    frame = sys._getframe(2)
    argument = {"anndata._io.h5ad": "filepath", "anndata._io.zarr": "store"}.get(frame.f_globals.get("__name__", ""))
    return frame.f_locals.get(argument) if argument else None


class ExtensionIndex(pd.Index):
    """A base class that overrides the private pandas methods needed by an Index over an extension array of text."""

    _can_use_libjoin = False

    @classmethod
    def _simple_new(cls, values: Any, name: Any = None, refs: Any = None) -> pd.Index:
        """Return an ordinary Index if an operation has produced ordinary text."""
        if getattr(values.dtype, "index_class", None) is cls:
            return super()._simple_new(values, name, refs)
        return pd.Index(values, name=name)

    def _get_engine_target(self) -> np.ndarray:
        return np.asarray(self.array)

    def _can_hold_identifiers_and_holds_name(self, name: Any) -> bool:
        return False  # or every `hasattr(series, ...)` would search the names

    @staticmethod
    def _is_aligned_with_empty_index() -> bool:
        """Whether the pandas method two frames up is aligning with an empty index, such as that of a new DataFrame."""
        return any(isinstance(each, pd.Index) and each.empty for each in sys._getframe(2).f_locals.values())
