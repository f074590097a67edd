"""Fingerprints that tell whether an input has changed: a quick one from file dates, and one from the content."""

import json
import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..engine.threads import spans, thread_map
from .storage.locations import FolderLocation, Location, UrlLocation, is_url
from .storage.zarr_arrays import url_inventory
from .storage.zarr_format import checksum, mark_of, read_json

LABEL = "Fingerprinting the input"
PIECE_BYTES = 2**20
PIECES_IN_A_TASK = 64
SHARD_END_BYTES = 2**14  # covers the index of any shard, and the seal before it


def _inventory(place: str) -> tuple[Location, dict[str, tuple[Any, ...]]]:
    """List the files of an input, each with its size and then its dates or ETag. The ctime cannot be forged."""
    if is_url(place):
        return (remote := UrlLocation(place)), url_inventory(remote)
    path = Path(place)
    top = path if path.is_dir() else path.parent
    files = [Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names]
    found = {str(file.relative_to(top)): file.stat() for file in (files if top is path else [path])}
    return FolderLocation(top), {key: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for key, each in found.items()}


def hash_of(content: Any) -> str:
    return sha256(json.dumps(content).encode()).hexdigest()


def stamp(place: str) -> str:
    """Return a hash of the path, sizes and dates of a file, store or URL, without reading the content."""
    return hash_of([place, sorted(_inventory(place)[1].items())])


def identity(place: str) -> str:
    """Return a stamp that stays the same when a folder above `place` is renamed, or moved within its file system."""
    if is_url(place):
        return stamp(place)
    return hash_of([Path(place).stat().st_ino, sorted(_inventory(place)[1].items())])


def digest_of_parts(location: Location, parts: Mapping[str, Sequence[slice]]) -> list[str]:
    """Return the checksums of some ranges of bytes in each of some files."""

    def checksums(task: tuple[str, list[slice]]) -> str:
        with location.reader() as reader:
            pieces = (reader.read(task[0], part) for part in task[1])
            return b"".join(checksum(b"" if piece is None else piece) for piece in pieces).hex()

    tasks = []
    for key, ranges in parts.items():
        pieces = [
            slice(start, min(start + PIECE_BYTES, each.stop))
            for each in ranges
            for start in range(each.start, each.stop, PIECE_BYTES)
        ]
        tasks += [(key, pieces[some]) for some in spans(len(pieces), PIECES_IN_A_TASK)]
    return thread_map(checksums, tasks, label=LABEL, task_bytes=PIECE_BYTES)


def content_digest(place: str, arrays: Sequence[str] = ()) -> str:
    """Return a hash of the content, or of some `arrays` of a store. Of our own arrays, only the checksums are read."""
    location, files = _inventory(place)
    single = not is_url(place) and not Path(place).is_dir()
    prefixes = tuple(f"{array}/" for array in arrays) or ""
    keys = sorted(key for key in files if key.startswith(prefixes) and not key.endswith(".DS_Store"))
    folders = {key.rpartition("/c/")[0] for key in keys} - {""}
    ours = {folder for folder in folders if mark_of(read_json(location, f"{folder}/zarr.json"))}
    if isinstance(location, UrlLocation) and not ours:  # not worth a second download
        return hash_of([(key, files[key]) for key in keys])
    parts = {}
    for key in keys:
        size = files[key][0]
        if key.rpartition("/c/")[0] in ours:  # read the final CRC apart: data plus its own CRC sum to a constant
            parts[key] = [slice(max(size - SHARD_END_BYTES, 0), size - 4), slice(size - 4, size)] if size > 4 else []
        else:
            parts[key] = [slice(0, size)]
    names = [("" if single else key, files[key][0]) for key in keys]
    return hash_of([names, digest_of_parts(location, parts)])
