"""Chooses the keys under which columns and entries are stored.

A name is its own key wherever HDF5 and zarr allow it. Any other gets a substitute, which other readers show.
`sd.read` restores the name from an attribute of the group.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from ..formats.anndata_members import TRUE_NAMES
from .sinks import Attributes

LONGEST_KEY = 255  # bytes in a file name
_RESERVED = {"", ".", "..", "zarr.json"}
_SPECIAL = re.compile(r"[/\\\0]")


def folders_of(key: str) -> list[str]:
    """Return the groups that hold a key with slashes, outermost first: "a" and "a/b" for "a/b/c"."""
    return [key[:at] for at, character in enumerate(key) if character == "/"]


def _is_valid(part: str) -> bool:
    return part not in _RESERVED and not _SPECIAL.search(part) and len(part.encode()) <= LONGEST_KEY


def keys_for(names: Sequence[str], reserved: Collection[str] = (), nested: bool = False) -> dict[str, str]:
    """Map each name to a distinct key that is not `reserved`.

    With `nested`, a name such as "NK/T" is a path, as anndata stores columns, unless "NK" is a name too.
    """
    all_names = {*names, *reserved}
    keys = {
        name: name
        for name in names
        if all(map(_is_valid, name.split("/") if nested else [name]))
        and name not in reserved
        and all_names.isdisjoint(folders_of(name))
    }
    taken = {*all_names, *(folder for key in keys for folder in folders_of(key))}
    for name in (name for name in names if name not in keys):
        stem = _SPECIAL.sub("_", name)[: LONGEST_KEY // 5]  # a character takes up to four bytes
        candidates = (f"{stem}_{number}" if number else stem for number in count())
        keys[name] = next(key for key in candidates if _is_valid(key) and key not in taken)
        taken.add(keys[name])
    return keys


def true_names(names_by_key: Mapping[str, str]) -> Attributes:
    """Return the attribute that records the names which have substitutes, if any do."""
    names = {key: name for key, name in names_by_key.items() if key != name}
    return {TRUE_NAMES: json.dumps(names)} if names else {}
