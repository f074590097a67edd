"""The record, in the root of a result, of what `sd.save` has written there since the run."""

from typing import TypedDict, cast

from .locations import Location
from .zarr_format import mark_of, read_json

RESULT_KIND = "result"
SAVES = "scdimred_saves"  # the attribute of the root that holds a Revision


class Revision(TypedDict):
    """The state of a result. Two revisions with the same `first` differ only in the entries that were saved."""

    first: str  # the size and date of the root's metadata, as the run wrote it
    saved: dict[str, str]  # the digest of each entry that was written or deleted since, by a key such as "obs/leiden"


def revision_in(location: Location) -> Revision | None:
    """Return the revision of a result, or None for any other store."""
    stamp, root = location.stamp("zarr.json"), read_json(location, "zarr.json")
    if root is None or not isinstance(mark := mark_of(root), dict) or mark.get("kind") != RESULT_KIND:
        return None
    return cast(Revision, root["attributes"].get(SAVES, {"first": str(stamp), "saved": {}}))


def saved_since(old: Revision | None, new: Revision | None) -> set[str] | None:
    """Return the entries that differ between two revisions, or None if they are not of the same result."""
    if old is None or new is None or old["first"] != new["first"]:
        return None
    return {entry for entry, _ in old["saved"].items() ^ new["saved"].items()}
