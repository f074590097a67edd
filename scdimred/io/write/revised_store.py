"""Writes a new revision of a store. It shares the files of every unchanged entry with the old one, by hard links."""

import json
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd

from ..formats.anndata_members import frame_keys, keys_of
from ..storage.containers import Container
from ..storage.revisions import RESULT_KIND, SAVES, Revision
from .atomic import link_or_copy
from .elements import Frame, Streamed, encoding, write_element
from .zarr_sink import ZarrSink

DELETED = "deleted"  # in place of the digest of an entry


class _RevisionSink(ZarrSink):
    def link(self, element: Path, key: str) -> None:
        """Take over an element of another store. Its files and folders keep their dates, so its readers can go on."""
        shutil.copytree(element, self.path / key, copy_function=link_or_copy)
        for file in (self.path / key).rglob("zarr.json"):
            self._nodes[file.parent.relative_to(self.path).as_posix()] = json.loads(file.read_bytes())


def _linked(element: Path) -> Streamed:
    return Streamed(lambda sink, key: cast(_RevisionSink, sink).link(element, key))


def _names_in(part: str, keys: Collection[str]) -> list[str]:
    return [key.removeprefix(f"{part}/") for key in keys if key.startswith(f"{part}/")]


def write_revised(
    old: Path, new: Path, written: Mapping[str, Any], deleted: Collection[str], order: Sequence[str], revision: Revision
) -> None:
    """Write the result `old` to `new`, with some entries `written` and some `deleted`.

    Entries have keys such as "obs/leiden". Columns follow `order`, and those that it lacks come last.
    """
    os.utime(old)  # tells its readers that the ctimes which the links renew are no change of content
    sink, changed = _RevisionSink(new), {key.partition("/")[0] for key in [*written, *deleted]}
    with Container(old, "zarr").open() as root:
        parts = {part: root.get(part) for part in {*root, *changed}}
        frames = {part: frame_keys(parts[part]) for part in ("obs", "var")}
        stored = {part: keys_of(parts[part]) for part in changed - frames.keys()}
    stored |= {part: keys for part, (_, _, keys) in frames.items()}
    for part in sorted(parts):
        if part not in stored:
            sink.link(old / part, part)
            continue
        members = {name: _linked(old / part / key) for name, key in stored[part].items()}
        for name in _names_in(part, deleted):
            members.pop(name, None)
        for name in _names_in(part, written):
            members[name] = Streamed(partial(write_element, value=written[f"{part}/{name}"]))
        members = {name: members[name] for name in [*_names_in(part, order), *members] if name in members}
        if part in frames:
            index_name, index_key, keys = frames[part]
            shared = keys.get(str(index_name)) == index_key and f"{part}/{index_name}" not in {*written, *deleted}
            index = _linked(old / part / str(index_key))
            write_element(sink, part, Frame(pd.DataFrame(), index, index_name, members, shared))
        else:
            write_element(sink, part, members)
    sink.finish(encoding("anndata") | {SAVES: revision}, RESULT_KIND)
    shutil.copymode(old, new)
