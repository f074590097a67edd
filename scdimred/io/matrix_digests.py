"""Fingerprints of one matrix of an input. Unlike those of its files, they stay the same when annotations change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import h5py
import numpy as np

from ..engine.threads import spans
from ..matrix.checksum import row_checksums
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import Source
from .combine.concat import JoinedSource
from .dataset import Names
from .discover.samples import Sample, files_of
from .formats.anndata_layout import layout_of
from .formats.anndata_members import members_of
from .input_digests import LABEL, content_digest, digest_of_parts, hash_of
from .storage.containers import Container, Node, is_array
from .storage.locations import FolderLocation, is_url
from .storage.zarr_format import OUR_ATTRIBUTE

NAMES_IN_A_PIECE = 2**18


def names_digest(names: Names) -> str:
    """Return a hash of some names, in their order."""
    hashed = sha256()
    for piece in spans(len(names), NAMES_IN_A_PIECE):
        hashed.update("\0".join([*names[piece].tolist(), ""]).encode(errors="surrogatepass"))
    return hashed.hexdigest()


def _sum_of_checksums(part: Matrix) -> int:
    rows = part.row_numbers()
    return sum(int(row_checksums(rows[here], block).sum()) for here, block in part.blocks())


def values_digest(source: Source) -> str:
    """Return a checksum of all values. What the source's running checksum has gathered is not read again."""
    matrix, total = replace(Matrix.of(source), finite=False), 0
    if (running := source.checksum) and running.unread.mean() < 0.5:  # a longer list of rows is not worth its memory
        matrix, total = matrix.take(np.flatnonzero(running.unread)), running.total
    if matrix.shape[0]:
        total += scan(matrix, _sum_of_checksums, label=LABEL)
    return f"{total % 2**64:016x}"


@dataclass(frozen=True)
class StoredMatrix:
    """Where one sample keeps a matrix."""

    sample: Sample
    keys: list[str]  # of its arrays in an AnnData file; empty if they cannot be told from the rest of the file
    ours: bool = False  # its chunks have checksums
    plain: bool = False  # it is uncompressed and stored by cell, so its values are as quick to read as its bytes

    def bytes_digest(self) -> str:
        """Return a hash of the matrix as it is stored, without decoding it."""
        place = self.sample.location
        if not self.keys:
            return hash_of([content_digest(str(each)) for each in files_of(self.sample)])
        if self.sample.kind == "zarr":
            return content_digest(str(place), self.keys)
        with Container(place, "hdf5").open() as root:
            extents = [extent for key in self.keys for extent in _extents(root[key])]
            forms = [(root[key].shape, root[key].dtype.str) for key in self.keys]
        return hash_of([forms, digest_of_parts(FolderLocation(Path(place).parent), {Path(place).name: extents})])


def _extents(dataset: h5py.Dataset) -> list[slice]:
    """Return the ranges of its file that hold a dataset, in the order of its values."""
    if dataset.chunks is None:
        start = dataset.id.get_offset() or 0
        return [slice(start, start + dataset.id.get_storage_size())]
    chunks: list[h5py.h5d.StoreInfo] = []
    dataset.id.chunk_iter(chunks.append)
    chunks.sort(key=lambda chunk: chunk.chunk_offset)
    return [slice(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks]


def _node_of(root: Node, layer: str | None) -> Node | None:
    if layer is None:
        return root.get("X")
    layers = members_of(root.get("layers"))
    if layer == "raw" and layer not in layers:
        return root.get("raw/X")
    return None if layer == "raw" else layers.get(layer)  # a layer called "raw" could be mistaken for raw


def stored_matrix(sample: Sample, layer: str | None) -> StoredMatrix:
    """Find the matrix that `layer=` chooses in a sample."""
    is_store = sample.kind == "zarr" and (is_url(sample.location) or Path(sample.location).is_dir())
    if not is_store and (sample.kind != "hdf5" or len(files_of(sample)) > 1):
        return StoredMatrix(sample, [])
    with Container(sample.location, sample.kind).open() as root:
        node = _node_of(root, layer) if "obs" in root else None
        if node is None or not (found := layout_of(node)) or (not is_store and root.userblock_size):
            return StoredMatrix(sample, [])
        arrays = [node] if is_array(node) else [node[part] for part in ("indptr", "indices", "data")]
        keys = [array.name.lstrip("/") for array in arrays]
        if is_store:
            return StoredMatrix(sample, keys, ours=all(OUR_ATTRIBUTE in array.attrs for array in arrays))
        if any(array.is_virtual for array in arrays):
            return StoredMatrix(sample, [])
        compressed = any(array.id.get_create_plist().get_nfilters() for array in arrays)
        return StoredMatrix(sample, keys, plain=found[0] != "csc" and not compressed)


def bytes_digest(source: Source, stored: Sequence[StoredMatrix]) -> str:
    """Return a hash of the stored form of a source. For joined samples, it covers how their genes were matched."""
    parts = source.parts if isinstance(source, JoinedSource) else ()
    matches = [None if part.new_index is None else sha256(part.new_index.tobytes()).hexdigest() for part in parts]
    return hash_of([[each.bytes_digest() for each in stored], matches])
