"""Reads a whole store and reports every file that is missing, truncated or altered."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import zarr

from ..engine.threads import thread_map
from ..errors import InputError
from ..matrix.source import Source
from .formats.anndata_layout import layout_of, read_anndata
from .storage.containers import Container, Node, is_array
from .storage.locations import WHOLE, Location
from .storage.zarr_arrays import file_coordinates
from .storage.zarr_format import OUR_ATTRIBUTE, chunks_per_shard, damaged, file_problem

MOST_NAMED = 20
TASK_BYTES = 2**27  # a shard

Check = Callable[[], str | None]


@dataclass(frozen=True)
class Verified:
    name: str
    n_arrays: int
    n_unchecked: int  # arrays that another tool wrote

    def __str__(self) -> str:
        if not self.n_unchecked:
            return f"{self.name} is intact: every file of its {self.n_arrays} arrays passes its checksums."
        return (
            f"{self.name} reads without error. Another tool wrote {self.n_unchecked} of its {self.n_arrays} arrays, "
            "where an altered value or a lost chunk may not show. `scdimred convert` writes a store in which it does."
        )


def _check_file(location: Location, key: str, n_chunks: int) -> str | None:
    with location.reader() as reader:
        return file_problem(key, reader.read(key, WHOLE), n_chunks)


def _check_decoding(array: zarr.Array, file: tuple[int, ...]) -> str | None:
    steps = array.shards or array.chunks
    try:
        array[tuple(slice(n * step, (n + 1) * step) for n, step in zip(file, steps, strict=True))]
    except Exception as error:  # each codec has its own
        return f"{array.path}/{array.metadata.encode_chunk_key(file)} is cut or altered: {error}"
    return None


def _check_rows(source: Source, start: int, stop: int) -> str | None:
    try:
        for _ in source.blocks(np.arange(start, stop), np.dtype(np.float32)):
            pass
    except InputError as error:
        return str(error)
    return None


def _arrays(node: Node) -> list[zarr.Array]:
    return [node] if is_array(node) else [array for _, member in node.members() for array in _arrays(member)]


def _is_ours(array: zarr.Array) -> bool:
    return OUR_ATTRIBUTE in array.attrs


def _checks(container: Container, node: Node, in_our_store: bool) -> Iterator[Check]:
    """Yield the checks of a node. Our arrays in our store need only their checksums; the rest are decoded."""
    if in_our_store and all(map(_is_ours, arrays := _arrays(node))):
        for array in arrays:
            n_chunks = chunks_per_shard(array.metadata.to_dict())
            keys = (f"{array.path}/{array.metadata.encode_chunk_key(file)}" for file in file_coordinates(array))
            yield from (partial(_check_file, array.store.location, key, n_chunks) for key in keys)
    elif found := layout_of(node):
        layout, shape = found
        source = container.stored_source(node, shape[::-1] if layout == "csc" else shape)
        yield from (partial(_check_rows, source, *rows) for rows in pairwise(source.partition_bounds()))
    elif is_array(node):
        yield from (partial(_check_decoding, node, file) for file in file_coordinates(node))
    else:
        for _, member in node.members():
            yield from _checks(container, member, in_our_store)


def verify(path: str | os.PathLike[str]) -> Verified:
    """Check a zarr store in a folder, in a zip file or at a URL. Damage is an `InputError` that lists the files."""
    container = Container(str(path), "zarr")
    with container.open() as root:
        location = root.store.location
        checks = list(_checks(container, root, OUR_ATTRIBUTE in root.attrs))
        found = thread_map(lambda check: check(), checks, label="Verifying", task_bytes=TASK_BYTES)
        if problems := sorted(set(filter(None, found))):
            more = [f"and {len(problems) - MOST_NAMED} more"] * (len(problems) > MOST_NAMED)
            raise damaged(location, "".join(f"\n  {each}" for each in problems[:MOST_NAMED] + more))
        read_anndata(container, root, n_samples=1)  # the parts fit together
        arrays = _arrays(root)
    return Verified(location.name, len(arrays), len(arrays) - sum(map(_is_ours, arrays)))
