"""What our stores add to AnnData's zarr layout: an attribute that marks them, checksums, and copied metadata."""

import json
from math import prod
from typing import Any

import google_crc32c
import numpy as np

from ...errors import InputError
from .locations import Location

FORMAT_VERSION = 1
OUR_ATTRIBUTE = "scdimred"  # marks the root, and each array that has every chunk written and checksummed
ABSENT = 2**64 - 1  # a shard's index gives this as the size of a chunk that was left out


def damaged(location: Location, problem: str) -> InputError:
    return InputError(f"{location.name} is damaged: {problem}. Copy or write it again.")


def checksum(content: bytes | np.ndarray) -> bytes:
    return google_crc32c.value(content).to_bytes(4, "little")


def without_checksum(content: np.ndarray) -> np.ndarray:
    """Check and remove the CRC32C at the end of `content`."""
    if len(content) <= 4 or checksum(content[:-4]) != content[-4:].tobytes():
        raise ValueError("its checksum does not match")
    return content[:-4]


def seal(key: str, checksums: list[bytes]) -> bytes:
    """Return the checksum of a shard's coordinates and its chunks' checksums, which is stored before its index."""
    return checksum(b"".join([key.rpartition("/c/")[2].encode(), *checksums]))


def chunks_per_shard(node: dict[str, Any]) -> int:
    """Return the number of chunks in each shard of one of our arrays, or 0 if it has no shards."""
    inner = node["codecs"][0].get("configuration", {}).get("chunk_shape")
    return prod(node["chunk_grid"]["configuration"]["chunk_shape"]) // prod(inner) if inner else 0


def file_problem(key: str, content: np.ndarray | None, n_chunks: int) -> str | None:
    """Check a whole file of one of our arrays. Return what is wrong with it, or None."""
    if content is None:
        return f"{key} is missing"
    try:
        if not n_chunks:
            without_checksum(content)
            return None
        index = without_checksum(content[(end := -16 * n_chunks - 4) :]).view("<u8").reshape(-1, 2).tolist()
        chunks = [content[start : start + size] for start, size in index if size != ABSENT]
        for chunk in chunks:
            without_checksum(chunk)
    except ValueError as error:
        return f"{key} is cut or altered: {error}"
    found = content[sum(map(len, chunks)) : end].tobytes()  # empty if zarr has rewritten the shard
    intact = found in (b"", seal(key, [chunk[-4:].tobytes() for chunk in chunks]))
    return None if intact else f"{key} is altered, or is another shard under its name"


def read_json(location: Location, key: str) -> dict[str, Any] | None:
    if (content := location.read(key)) is None:
        return None
    return parse_json(location, key, content)


def parse_json(location: Location, key: str, content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise damaged(location, f"{key} is not valid JSON") from error


def mark_of(node: dict[str, Any] | None) -> Any:
    """Return our attribute from a parsed zarr.json, or None if we did not write it."""
    attributes = (node or {}).get("attributes")
    return attributes.get(OUR_ATTRIBUTE) if isinstance(attributes, dict) else None


def listed_nodes(location: Location, root: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the metadata of each array and group of one of our stores, from the copies in its root."""
    try:
        version, nodes = int(mark_of(root)["format"]), root["consolidated_metadata"]["metadata"]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(location, "zarr.json lacks its format version or its list of elements") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{location.name} has store format {version}, and this scdimred reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return nodes


def node_problem(location: Location, path: str, listed: dict[str, Any]) -> str | None:
    """Compare a node's metadata with the root's copy of it. Return what is wrong, or None."""
    key = f"{path}/zarr.json"
    try:
        own = read_json(location, key)
    except InputError as error:
        if not isinstance(error.__cause__, ValueError | TypeError):
            raise
        return f"{key} is not valid JSON"
    if own is not None and (own == listed or _agree(own, listed)):
        return None
    edited = "if you edited the store, run zarr.consolidate_metadata on it"
    return f"{key} {'is missing' if own is None else 'differs from its copy in zarr.json'} ({edited})"


def _agree(*nodes: dict[str, Any]) -> bool:
    """Return whether metadata mean the same to zarr, which respells some fields when it consolidates them."""
    from zarr.core.group import GroupMetadata
    from zarr.core.metadata import ArrayV3Metadata

    try:
        kind = GroupMetadata if nodes[0]["node_type"] == "group" else ArrayV3Metadata
        parsed = [kind.from_dict({key: node[key] for key in node.keys() - {"consolidated_metadata"}}) for node in nodes]
        return len({json.dumps(each.to_dict(), sort_keys=True) for each in parsed}) == 1
    except Exception:  # zarr has many kinds for metadata that it cannot parse
        return False
