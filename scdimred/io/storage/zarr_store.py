"""A read-only store over a Location, through which the zarr library reads the small elements.

zarr alone would read a lost chunk as zeros. Here the files of our own arrays must exist and pass their checksums.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from ...errors import InputError
from . import zarr_format
from .locations import REQUESTS_IN_FLIGHT, ROOT_FILES, FolderLocation, Location, UrlLocation
from .revisions import revision_in, saved_since
from .zarr_format import damaged

METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")
_CHUNK_KEY = re.compile(r"(.+)/c(?:/\d+)*")
_PICKLE_CODEC = re.compile(r'"id": "pickle"|"numcodecs\.pickle"')


class CheckedStore(Store):
    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, location: Location) -> None:
        super().__init__(read_only=True)
        self.location = location
        self._remote = isinstance(location, UrlLocation)
        self._stamps = {key: location.stamp(key) for key in ROOT_FILES}
        self._last: tuple[str, bytes] = "", b""  # zarr asks for a shard piece by piece
        self._chunks_per_shard: dict[str, int] = {}  # of each array of ours
        root = zarr_format.read_json(location, "zarr.json")
        self._revision = revision_in(location) if isinstance(location, FolderLocation) else None
        self._saved_since: set[str] = set()  # the entries of a result that `sd.save` has replaced since it was opened
        if root and zarr_format.mark_of(root):
            self._check_nodes(zarr_format.listed_nodes(location, root))

    def _check_nodes(self, nodes: dict[str, dict[str, Any]]) -> None:
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            each = pool.map if self._remote else map
            for problem in each(lambda path: zarr_format.node_problem(self.location, path, nodes[path]), nodes):
                if problem:
                    saved_meanwhile = self.location.stamp("zarr.json") != self._stamps["zarr.json"]
                    raise self.location.changed("zarr.json") if saved_meanwhile else damaged(self.location, problem)
        for path, node in nodes.items():
            if zarr_format.mark_of(node) and node["node_type"] == "array":
                self._chunks_per_shard[path] = zarr_format.chunks_per_shard(node)

    def check_unchanged(self, key: str = "") -> None:
        """Refuse a store that has changed. Of a result that was saved to, refuse only a `key` in a saved entry."""
        if (stamps := {each: self.location.stamp(each) for each in ROOT_FILES}) != self._stamps:
            present = self._revision and revision_in(FolderLocation(Path(self.location.name)))
            if (saved := saved_since(self._revision, present)) is None:
                raise InputError(f"{self} was changed or removed after it was opened. Read it again.")
            self._saved_since, self._stamps = saved, stamps
        if any(key.startswith(f"{entry}/") for entry in self._saved_since):
            raise self.location.changed(key)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": ("", b"")}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckedStore) and other.location.name == self.location.name

    def __str__(self) -> str:
        return self.location.name

    def _read(self, key: str) -> bytes | None:
        if (last := self._last)[0] == key:
            return last[1]
        content = self.location.read(key)
        if self._revision:
            self.check_unchanged(key)
        if key.rpartition("/")[2] in METADATA_FILES:
            if content is not None:
                parsed = zarr_format.parse_json(self.location, key, content)
                if _PICKLE_CODEC.search(json.dumps(parsed)):
                    raise InputError(f"{self}: {key} holds pickled objects, which could run code. Remove them.")
            return content
        if not self._remote:
            self.check_unchanged()
        if (match := _CHUNK_KEY.fullmatch(key)) and match[1] in self._chunks_per_shard:
            file = None if content is None else np.frombuffer(content, np.uint8)
            if problem := zarr_format.file_problem(key, file, self._chunks_per_shard[match[1]]):
                raise damaged(self.location, problem)
        return content

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        content = await asyncio.to_thread(self._read, key) if self._remote else self._read(key)
        if content is None:
            return None
        self._last = ("", b"") if byte_range is None else (key, content)
        match byte_range:
            case RangeByteRequest():
                content = content[byte_range.start : byte_range.end]
            case OffsetByteRequest():
                content = content[byte_range.offset :]
            case SuffixByteRequest():
                content = content[-byte_range.suffix :]
        return prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return self.location.read(key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.location.children(prefix.strip("/")):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError("Only one folder can be listed at a time.")
        yield

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
