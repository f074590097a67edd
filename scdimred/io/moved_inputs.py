"""Finds where an input may be, after it has moved together with the output that refers to it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .storage.locations import is_url


def moved_with(output: str | Path, places: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yield each way in which the absolute paths `places` may have moved, as the new path of each old one.

    The end of each path is looked for under the folders above `output`: the longest end and the nearest folder first.
    The files exist, but may hold other data.
    """
    if not places or any(map(is_url, [output, *places])):
        return
    common = Path(os.path.commonpath([Path(place).parent for place in places]))
    new_tops = dict.fromkeys([*Path(os.path.abspath(output)).parents, *Path(output).resolve().parents])  # noqa: PTH100
    tried = [list(places)]
    for old_top in [*reversed(common.parents), common]:
        for new_top in new_tops:
            moved = {place: str(new_top / Path(place).relative_to(old_top)) for place in places}
            if all(map(os.path.exists, moved.values())) and list(moved.values()) not in tried:
                tried.append(list(moved.values()))
                yield moved
