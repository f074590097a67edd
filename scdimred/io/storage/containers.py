"""One interface to HDF5 files and zarr stores, so that each layout is read by one piece of code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import h5py
import numpy as np
import zarr

from ...errors import InputError
from ...matrix.source import Source
from . import hdf5, zarr_arrays
from .deferred import DeferredSource
from .hdf5_links import Hdf5File, name_in_its_file
from .hdf5_strings import read_text

Node: TypeAlias = h5py.Group | h5py.Dataset | zarr.Group | zarr.Array


class Container:
    """An HDF5 file or a zarr store. It holds no open handle, so there can be thousands, and it can be pickled."""

    def __init__(self, location: Path | str, kind: str) -> None:
        self.location, self.kind = location, kind
        self._file = Hdf5File(Path(location)) if kind == "hdf5" else None
        self._root: zarr.Group | None = None  # opened once, so that later changes to the store are noticed

    @contextmanager
    def open(self) -> Iterator[Node]:
        """Yield the root group. An error that a library raises inside the block becomes an `InputError`."""
        try:
            if self._file:
                with self._file.open_root() as root:
                    yield root
            else:
                if self._root is None:
                    self._root = zarr_arrays.open_group(self.location)
                self._root.store.check_unchanged()
                yield self._root
        except (InputError, MemoryError, Warning):
            raise
        except Exception as error:
            where = " ".join(getattr(error, "__notes__", ()))
            raise InputError(
                f"{self.location} cannot be read: {type(error).__name__}: {error}. {where} If it was cut short, copy "
                "it again. If a newer tool wrote it, upgrade anndata, h5py and zarr."
            ) from error

    def _place_of(self, node: Node) -> tuple["Container", str]:
        """Return the container and key of a node. Behind an external link, the container is another file."""
        if self._file and self._file.linked:
            return Container(Path(node.file.filename), "hdf5"), name_in_its_file(node)
        return self, node.name

    def stored_names(self, node: Node) -> "StoredNames":
        return StoredNames(*self._place_of(node), node.shape[0])

    def stored_source(self, node: Node, shape: tuple[int, int]) -> Source:
        """Open a dense array, or a sparse group whose compressed axis is the first of `shape`."""
        backend = hdf5 if self._file else zarr_arrays
        return backend.dense_source(node) if is_array(node) else backend.compressed_source(node, shape)

    def deferred_source(self, node: Node, shape: tuple[int, int], by_genes: bool) -> Source:
        """Return a cells × genes source that is opened, and transposed if `by_genes`, on first use."""
        key, dtype = node.name.lstrip("/"), (node if is_array(node) else node["data"]).dtype
        holder, place = self._place_of(node)
        stored = partial(holder._reopened, place.lstrip("/"), shape[::-1] if by_genes else shape)
        return DeferredSource(f"{self.location}: {key}", shape, dtype, by_genes or not is_array(node), stored, by_genes)

    def _reopened(self, key: str, shape: tuple[int, int]) -> Source:
        with self.open() as root:
            return self.stored_source(root[key], shape)


def is_array(node: Node) -> bool:
    return hasattr(node, "dtype")


@dataclass(frozen=True)
class StoredNames:
    """Names that stay in their file, and are read by slices."""

    container: Container
    key: str
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> np.ndarray:
        with self.container.open() as root:
            return read_text(root[self.key.lstrip("/")], rows)
