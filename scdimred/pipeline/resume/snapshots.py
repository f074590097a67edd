"""Snapshots of a run's state between steps, named by fingerprint, and saved when they cost little."""

import re
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from anndata import AnnData
from dask.sizeof import sizeof

from ...adapter.lazy.array import from_element, matrix_in
from ...engine.progress import log, progress_log
from ...engine.saving import archive
from ...engine.saving.checkpoints import Journal
from ...engine.saving.save_meter import Meter
from ...engine.scratch import ScratchArray
from ...io.write.atomic import is_disk_full
from ...partitions.reordering import AdjacencySource
from .array_files import NAME, ArrayFiles
from .state import OpenInput, State
from .state_kinds import state_kinds
from .task_digests import digest_of_tasks

# A snapshot is saved once the work since the last took this many times as long as saving will. The ratio is higher
# before there is an embedding and after the last step, since a changed parameter seldom resumes from there.
WORK_RATIO, HIGH_WORK_RATIO = 5.0, 50.0
MIN_WORK_SECONDS = 0.25
_FILE = re.compile(r"[0-9a-f]{32}\.(state|arrays)(\.partial)?")

Written = TypeVar("Written")


def _size(adata: AnnData) -> int:
    parts = [adata.obs, adata.var, *adata.obsm.values(), *adata.obsp.values(), *adata.varm.values()]
    return sum(map(_stored_size, parts))


def _stored_size(element: Any) -> int:
    if isinstance(array := from_element(element), ScratchArray):
        return array.path.stat().st_size
    if (matrix := matrix_in(element)) and isinstance(matrix.source, AdjacencySource):
        return 8 * matrix.source.graph.n_edges
    return sizeof(element)


class Snapshots:
    """The checkpoints in one folder. The states at which the runs of a sweep branch are saved whatever they cost."""

    def __init__(self, folder: Path, enabled: bool, branch_points: Collection[str]) -> None:
        self.meter, self.branch_points = Meter(), branch_points
        self._folder, self._enabled = folder, enabled
        self._last_seconds, self._last_bytes = 0.0, 0
        self._arrays, self._passes = folder / "arrays", folder / "passes"
        for each in (self._arrays, self._passes):
            each.mkdir(parents=True, exist_ok=True)

    def has(self, key: str) -> bool:
        return (self._folder / f"{key}.state").exists()

    def load(self, key: str, opened: OpenInput) -> State | None:
        """Return a saved state. Delete it and return None if it is damaged or does not fit the input."""
        path = self._folder / f"{key}.state"
        try:
            state = archive.load(path, state_kinds(opened, ArrayFiles(self._arrays)))
            if not (isinstance(state, State) and isinstance(state.adata, AnnData)):
                raise OSError(f"{path} does not hold the state of a run")
            return state
        except OSError as error:
            log.info(f"A checkpoint cannot be used ({error}), so its work is done again.")
            path.unlink(missing_ok=True)
            return None

    def save_if_worthwhile(self, key: str, state: State, opened: OpenInput, work_seconds: float, last: bool) -> bool:
        """Return whether the state was saved. A failure to save is logged, and does not stop the run."""
        if key not in self.branch_points and (not self._enabled or work_seconds < MIN_WORK_SECONDS):
            return False
        n_bytes, ratio = _size(state.adata), WORK_RATIO if state.adata.obsm and not last else HIGH_WORK_RATIO
        new_bytes = max(n_bytes - self._last_bytes, 0)  # arrays that are there already are not written again
        cost = self._last_seconds + self.meter.cost(new_bytes)
        if key not in self.branch_points and not (work_seconds >= ratio * cost and self.meter.affords(cost)):
            return False
        spent = self.meter.spent
        path, arrays = self._folder / f"{key}.state", ArrayFiles(self._arrays)
        try:
            with self.meter.saving(n_bytes):
                archive.save(path, state, state_kinds(opened, arrays))
                with archive.replacing(path.with_suffix(".arrays")) as listing:
                    listing.write_text(" ".join(arrays.used))
        except (OSError, TypeError, ValueError) as error:
            log.info(f"No checkpoint could be saved here: {error}")
            return False
        self._last_seconds, self._last_bytes = self.meter.spent - spent, n_bytes
        return True

    def journal(self, key: str, opened: OpenInput) -> AbstractContextManager[None]:
        """Return a context in which the passes of the step that follows the state `key` save their progress."""
        if not self._enabled and key not in self.branch_points:
            return nullcontext()
        digest = partial(digest_of_tasks, opened.sources)
        return Journal(self._passes / key, self.meter, digest, key in self.branch_points).active()

    def giving_way(self, place: Path, write: Callable[[], Written]) -> Written:
        """Call `write`. If `place` is on a disk that checkpoints have filled, delete them all and call it again."""
        try:
            return write()
        except Exception as error:
            existing = next(each for each in (place, *place.absolute().parents) if each.exists())
            shares_disk = existing.stat().st_dev == self._folder.stat().st_dev
            if not (is_disk_full(error) and shares_disk and any(map(Path.is_file, self._folder.rglob("*")))):
                raise
        progress_log.warning(f"The disk of {place} is full, so the checkpoints are deleted and no more are saved.")
        self._enabled, self.branch_points = False, ()
        self.keep_only(())
        return write()

    def forget_passes(self, keys: Collection[str]) -> None:
        for key in set(keys).difference(self.branch_points):
            shutil.rmtree(self._passes / key, ignore_errors=True)

    def keep_only(self, keys: Collection[str]) -> None:
        """Delete every other checkpoint. Only names of our pattern are deleted, since a folder here may be a link."""
        for path in self._passes.glob("[0-9a-f]" * 32):
            shutil.rmtree(path, ignore_errors=True)
        for path in self._folder.iterdir():
            if _FILE.fullmatch(path.name) and (path.stem not in keys or not self._enabled):
                path.unlink()
        used = {name for path in self._folder.glob("*.arrays") for name in path.read_text("latin-1").split()}
        for path in self._arrays.iterdir():
            if NAME.fullmatch(path.name.removesuffix(".partial")) and path.name not in used:
                path.unlink()
