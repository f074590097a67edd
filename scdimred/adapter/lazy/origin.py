"""A record of how an AnnData was read, used to read it again and to keep outputs from overwriting its inputs."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from anndata import AnnData

from ...io.discover.samples import locate
from ...io.storage.locations import is_url
from ...io.storage.revisions import Revision


class StoredState(TypedDict):
    """The result that an AnnData came from, and digests of the AnnData as it was when last read or saved."""

    path: str
    revision: Revision
    cells: str
    genes: str
    matrices: dict[str, str]
    entries: dict[str, str]  # by keys such as "obs/leiden"


@dataclass(frozen=True)
class Origin:
    """The arguments of a call of `sd.read`: `sd.read(origin.source, **origin.arguments)` repeats it."""

    source: str | list[str] | dict[str, str]  # absolute paths; a glob is stored as the list that it matched
    arguments: dict[str, Any]  # only those that were given and that affect X, so not `obs`
    inputs: list[str]  # every file or store that was read, including a table of labels
    stored: StoredState | None = None  # for `sd.save`; it lies in `uns` so that each copy has its own


def origin_of(adata: AnnData) -> Origin | None:
    """Return the recorded origin, or None for an AnnData that `sd.read` did not open."""
    record = adata.uns.get("scdimred", {}).get("origin")
    return None if record is None else Origin(**json.loads(record))


def record_origin(adata: AnnData, origin: Origin) -> None:
    adata.uns["scdimred"] = {**adata.uns.get("scdimred", {}), "origin": json.dumps(asdict(origin))}


def input_paths(source: Any, obs: Any = None) -> list[Path]:
    """Return the local files and stores behind an AnnData, or behind the `source` and `obs` of `sd.read`."""
    if isinstance(source, AnnData):
        inputs = origin.inputs if (origin := origin_of(source)) else []
    else:
        inputs = locate(source).inputs()
    return [Path(each) for each in inputs if not is_url(each)] + table_paths(obs)


def table_paths(obs: Any) -> list[Path]:
    return [Path(obs).expanduser().absolute()] if isinstance(obs, str | os.PathLike) else []
