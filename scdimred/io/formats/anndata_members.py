"""Finds the members of AnnData's mappings and data frames by name. Since anndata 0.14 they may be stored by number."""

import json

import numpy as np

from ..storage.containers import Node
from ..storage.hdf5_strings import read_text

TRUE_NAMES = "scdimred-names"  # a group's attribute: in JSON, the names that we could not use as keys, by their keys
AS_RECORDS = "scdimred-records"  # marks a data frame that stands for a structured array

# By encoding: the attribute that lists the names, the array that does so instead, and the members' prefix.
_NUMBERED = {
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
}


def text_of(attribute: object) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def encoding_of(node: Node) -> tuple[str, str]:
    return text_of(node.attrs.get("encoding-type")), text_of(node.attrs.get("encoding-version"))


def is_numbered(node: Node) -> bool:
    return encoding_of(node) in _NUMBERED


def _numbered(group: Node) -> list[tuple[str, str]]:
    """Return the name of each member, with the key that it is stored under."""
    attribute, array, prefix = _NUMBERED[encoding_of(group)]
    names = group.attrs[attribute] if attribute in group.attrs else read_text(group[array])
    return [(text_of(name), f"{prefix}_{number}") for number, name in enumerate(names)]


def _named(group: Node, keys: list[str]) -> dict[str, str]:
    names = json.loads(group.attrs.get(TRUE_NAMES, "{}"))
    return {names.get(key, key): key for key in keys}


def keys_of(group: Node | None) -> dict[str, str]:
    """Map each name in a stored mapping to the key that it is stored under."""
    if group is None:
        return {}
    return dict(_numbered(group)) if is_numbered(group) else _named(group, list(group))


def members_of(group: Node | None) -> dict[str, Node]:
    return {} if group is None else {name: group[key] for name, key in keys_of(group).items()}


def frame_keys(group: Node) -> tuple[str | None, str | None, dict[str, str]]:
    """Return a stored data frame's index name and index key (either may be None), and the key of each column."""
    if not is_numbered(group):
        key, order = text_of(group.attrs["_index"]), np.atleast_1d(group.attrs.get("column-order", []))
        return next(iter(_named(group, [key]))), key, _named(group, list(map(text_of, order)))
    columns, at = _numbered(group), group.attrs.get("df:index")
    name, index = (None, None) if at is None else columns.pop(int(at))
    return name or None, index, dict(columns)
