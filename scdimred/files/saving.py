"""Saving what has changed in a result back into its `result.zarr`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from anndata import AnnData

from ..adapter.lazy.array import lazy_array, matrices_behind
from ..adapter.lazy.entry_digests import digest_of, index_digest
from ..adapter.lazy.names import text_on_disk
from ..adapter.lazy.origin import Origin, StoredState, origin_of, record_origin
from ..adapter.steps.outdating import retire_outdated
from ..adapter.steps.rollback import shallow_copy
from ..engine.progress import log
from ..errors import InputError
from ..io.formats.anndata_layout import ALIGNED, layout_of
from ..io.formats.anndata_members import frame_keys, members_of
from ..io.matrix_digests import names_digest
from ..io.storage.containers import Container
from ..io.storage.locations import FolderLocation
from ..io.storage.revisions import Revision, revision_in, saved_since
from ..io.write.atomic import recover, replacement
from ..io.write.revised_store import DELETED, write_revised
from ..io.write.zarr_sink import is_our_store
from ..matrix.matrix import Matrix
from .report_notice import mark_report
from .writing import annotations_of

_WRITE_ANEW = "sd.write saves any AnnData under a new name."


def _entries(adata: AnnData) -> dict[str, Any]:
    """Return everything that can be saved, by keys such as "obs/leiden"."""
    ours = {key: each for key, each in adata.uns.get("scdimred", {}).items() if key != "origin"}
    parts = {
        "obs": dict(adata.obs.items()) | text_on_disk(adata.obs),
        "var": adata.var,
        "uns": {**adata.uns, "scdimred": ours},
    } | {part: getattr(adata, part) for part in ALIGNED}
    for part in parts:
        names = list(getattr(adata, part))
        if wrong := [name for name in names if not isinstance(name, str) or names.count(name) > 1]:
            raise InputError(f"{part} has an entry named {wrong[0]!r}, which is repeated or is not text. Rename it.")
    return {f"{part}/{name}": value for part, members in parts.items() for name, value in members.items()}


def _matrix_names(adata: AnnData) -> dict[str, str]:
    """Return the dask name of each matrix, which any step that changes the matrix replaces."""
    layers = {f"layer {name}": each for name, each in adata.layers.items() if name is not None}
    matrices = {"X": adata.X, **layers, "raw": adata.raw and adata.raw.X}
    return {name: getattr(each, "name", "in memory") for name, each in matrices.items() if each is not None}


def result_at(source: object) -> tuple[Path, Revision] | None:
    """Return the absolute path and the present revision of `source`, if it is the folder of a result."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
    recover(path)
    revision = revision_in(FolderLocation(path)) if os.path.isdir(path) else None  # noqa: PTH112
    return revision and (path, revision)


def remember_stored(adata: AnnData, path: Path, revision: Revision) -> None:
    """Record that an AnnData equals this revision of the result at `path`, so that `save` can tell what changes."""
    state = StoredState(
        path=str(path),
        revision=revision,
        cells=digest_of(adata.obs_names),
        genes=digest_of(adata.var_names),
        matrices=_matrix_names(adata),
        entries={key: digest_of(value) for key, value in _entries(adata).items()},
    )
    record_origin(adata, replace(origin_of(adata) or Origin(str(path), {}, []), stored=state))


def _has_stored_cells(adata: AnnData, state: StoredState) -> bool:
    """Return whether the cells are those of the result. Names are read only if they have moved to or from disk."""
    if digest_of(adata.obs_names) == state["cells"]:
        return True
    with (container := Container(Path(state["path"]), "zarr")).open() as root:
        names = container.stored_names(root["obs"][frame_keys(root["obs"])[1]])
    return len(names) == adata.n_obs and names_digest(names) == index_digest(adata.obs_names)


def _check_axes(adata: AnnData, state: StoredState) -> None:
    if not _has_stored_cells(adata, state):
        raise InputError(
            f"This AnnData has other cells than {state['path']}: some were dropped, reordered or renamed. Put its "
            f"clusters into the whole result with sd.merge_subclusters, and save that. {_WRITE_ANEW}"
        )
    if digest_of(adata.var_names) != state["genes"]:
        raise InputError(
            f"This AnnData has other genes than {state['path']}: some were dropped, reordered or renamed. {_WRITE_ANEW}"
        )


def _revision_to_build_on(state: StoredState, changes: dict[str, str]) -> Revision:
    """Return the result's present revision. Refuse if these changes would undo what others have saved there."""
    present = revision_in(FolderLocation(path := Path(state["path"])))
    if present is None or (theirs := saved_since(state["revision"], present)) is None:
        raise InputError(
            f"{path} was replaced, moved or edited by other means after it was read, so nothing was saved. Read it "
            "again, copy your changes to that AnnData, and save it. A rerun moves the old result to earlier/."
        )
    if not is_our_store(path):
        raise InputError(f"{path} holds files that scdimred did not write, which a save would lose. Move them out.")
    if clashes := sorted(key for key in theirs & changes.keys() if present["saved"].get(key) != changes[key]):
        raise InputError(
            f"Another save has changed {', '.join(clashes)} in {path} since it was read, so nothing was saved. "
            "Read it again, copy your changes to that AnnData, and save it."
        )
    return present


def _to_write(adata: AnnData, changes: dict[str, str]) -> dict[str, Any]:
    """Return the changed entries in the form that the writer takes."""
    elements, entries, found = annotations_of(adata), _entries(adata), {}
    for key in filter(changes.__contains__, entries):
        part, _, name = key.partition("/")
        found[key] = entries[key] if part in ("obs", "var") else elements[part].get(name, {})
    return found


def _reopen_lazy_entries(adata: AnnData, written: list[str], path: Path) -> dict[str, str]:
    """Point the written entries that read from the result at their new arrays. Return their new digests."""
    container, digests = Container(path, "zarr"), {}
    for key in written:
        part, _, name = key.partition("/")
        behind = matrices_behind(getattr(adata, part).get(name)) if part in ALIGNED else []
        if any(Path(place).resolve() == path.resolve() for matrix in behind for place in matrix.source.inputs):
            with container.open() as root:
                if found := layout_of(node := members_of(root[part])[name]):
                    source = container.deferred_source(node, found[1], by_genes=found[0] == "csc")
                    source.inputs = (str(path),)
                    getattr(adata, part)[name] = array = lazy_array(Matrix.of(source, "continuous"))
                    digests[key] = digest_of(array)
    return digests


def save(result: AnnData) -> None:
    """Write what has changed in a result back into the `result.zarr` that it came from.

    New, changed and deleted columns of `obs` and `var` are saved, as are such entries of `obsm`, `varm`, `obsp`, `varp`
    and `uns`. Nothing else is written. The store changes whole or not at all. What others have saved meanwhile is kept,
    and if they have changed the same entry, the save is refused.

    Parameters
    ----------
    result
        What `sd.run` returned, or `sd.read` of a `result.zarr`, or a copy of either, with the same cells and genes.

    Examples
    --------
    >>> result = sd.read("results/result.zarr")
    >>> result.obs["is_doubtful"] = result.obs["leiden"] == "7"
    >>> sd.save(result)
    """
    origin = origin_of(result) if isinstance(result, AnnData) else None
    if origin is None or (state := origin.stored) is None:
        raise InputError(
            "sd.save updates the result.zarr of a run, so it takes what sd.run returned, or what sd.read opened from "
            f"a local result.zarr with no argument but input=. This is neither. {_WRITE_ANEW}"
        )
    recover(path := Path(state["path"]))
    _revision_to_build_on(state, {})
    _check_axes(result, state)
    if changed := sorted({name for name, _ in _matrix_names(result).items() ^ state["matrices"].items()}):
        log.warning(
            f"sd.save does not save changes to {' and '.join(changed)}. To save changed matrices, use sd.write."
        )
    retire_outdated(current := shallow_copy(result))
    digests = {key: digest_of(value) for key, value in _entries(current).items()}
    if list(digests.items()) == list(state["entries"].items()):
        return
    changes = {key: digest for key, digest in digests.items() if digest != state["entries"].get(key)}
    changes |= dict.fromkeys(state["entries"].keys() - digests.keys(), DELETED)
    written = _to_write(current, changes)
    with replacement(path, lambda folder: revision_in(FolderLocation(folder))) as new:
        present = _revision_to_build_on(state, changes)
        revision = Revision(first=present["first"], saved=present["saved"] | changes)
        write_revised(path, new, written, changes.keys() - written.keys(), list(digests), revision)
        mark_report(path)
    digests |= _reopen_lazy_entries(result, list(written), path)
    # Entries that others have saved keep their old digests here, since this AnnData does not have their values.
    seen = Revision(first=present["first"], saved=state["revision"]["saved"] | changes)
    record_origin(result, replace(origin, stored=state | {"revision": seen, "entries": digests}))
