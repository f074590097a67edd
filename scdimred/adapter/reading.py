"""Opening data as an AnnData whose matrices stay on disk."""

import os
from pathlib import Path

import h5py
from anndata import AnnData
from anndata.io import read_elem

from ..io import hdf5
from ..matrix.matrix import Matrix
from .lazy import lazy_array


def read(source: str | os.PathLike[str], values: str | None = None) -> AnnData:
    """Open an h5ad file with CSR or dense X."""
    with hdf5.open_hdf5(Path(source)) as file:
        x = file["X"]
        found = hdf5.dense_source(x) if isinstance(x, h5py.Dataset) else hdf5.compressed_source(x, x.attrs["shape"])
        return AnnData(lazy_array(Matrix.of(found, values)), obs=read_elem(file["obs"]), var=read_elem(file["var"]))
