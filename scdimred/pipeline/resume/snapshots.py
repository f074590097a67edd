"""The state of a run after its steps, each under its fingerprint, saved when that is cheap beside the work done."""

import re
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from anndata import AnnData
from dask.sizeof import sizeof

from ...adapter.lazy.array import from_element
from ...engine.archive import load, replacing, save
from ...engine.checkpoints import Journal
from ...engine.progress import log
from ...engine.save_meter import Meter
from ...engine.scratch import ScratchArray
from .array_files import NAME, ArrayFiles
from .state import Input, State
from .state_kinds import state_kinds
from .task_digests import digest_of_tasks

# The work since the last snapshot must be this many times the cost of the next. The early steps and the last are held
# to far more, to leave the allowance to the embeddings and graphs, from which a changed parameter usually starts.
PATIENCE, LONG_PATIENCE = 5.0, 50.0
LEAST_WORK = 0.25  # seconds
_FILE = re.compile(r"[0-9a-f]{32}\.(state|arrays)(\.partial)?")


def _size(adata: AnnData) -> int:
    parts = [adata.obs, adata.var, *adata.obsm.values(), *adata.obsp.values(), *adata.varm.values()]
    arrays = map(from_element, parts)
    return sum(each.path.stat().st_size if isinstance(each, ScratchArray) else sizeof(each) for each in arrays)


class Snapshots:
    """`shared` holds the fingerprints at which the runs of a sweep part. Those are saved whatever the cost."""

    def __init__(self, folder: Path, enabled: bool, shared: Collection[str]) -> None:
        self.meter = Meter()
        self._folder, self._enabled, self._shared = folder, enabled, shared
        self._last_seconds, self._last_bytes = 0.0, 0
        self._arrays, self._passes = folder / "arrays", folder / "passes"
        for each in (self._arrays, self._passes):
            each.mkdir(parents=True, exist_ok=True)

    def has(self, key: str) -> bool:
        return (self._folder / f"{key}.state").exists()

    def is_shared(self, key: str) -> bool:
        return key in self._shared

    def load(self, key: str, opened: Input) -> State | None:
        path = self._folder / f"{key}.state"
        try:
            state = load(path, state_kinds(opened, ArrayFiles(self._arrays)))
            if not (isinstance(state, State) and isinstance(state.adata, AnnData)):
                raise OSError(f"{path} does not hold the state of a run")
            return state
        except OSError as error:
            log.info(f"A checkpoint cannot be used ({error}), so its work is done again.")
            path.unlink(missing_ok=True)
            return None

    def offer(self, key: str, state: State, opened: Input, unsaved_seconds: float, last: bool) -> bool:
        """Save the state if that is worth it. A failure to save costs only time, so it stops nothing."""
        if key not in self._shared and (not self._enabled or unsaved_seconds < LEAST_WORK):
            return False
        n_bytes, patience = _size(state.adata), PATIENCE if state.adata.obsm and not last else LONG_PATIENCE
        new_bytes = max(n_bytes - self._last_bytes, 0)  # arrays that are there already are not written again
        cost = self._last_seconds + self.meter.cost(new_bytes)
        if key not in self._shared and not (unsaved_seconds >= patience * cost and self.meter.affords(cost)):
            return False
        spent = self.meter.spent
        path, arrays = self._folder / f"{key}.state", ArrayFiles(self._arrays)
        try:
            with self.meter.saving(n_bytes):
                save(path, state, state_kinds(opened, arrays))
                with replacing(path.with_suffix(".arrays")) as listing:
                    listing.write_text(" ".join(arrays.used))
        except (OSError, TypeError, ValueError) as error:
            log.info(f"No checkpoint could be saved here: {error}")
            return False
        self._last_seconds, self._last_bytes = self.meter.spent - spent, n_bytes
        return True

    def journal(self, key: str, opened: Input) -> AbstractContextManager[None]:
        """For the passes of a step that starts from the state `key`."""
        if not self._enabled and key not in self._shared:
            return nullcontext()
        digest = partial(digest_of_tasks, opened.sources)
        return Journal(self._passes / key, self.meter, digest, key in self._shared).active()

    def forget_passes(self, keys: Collection[str]) -> None:
        for key in set(keys).difference(self._shared):
            shutil.rmtree(self._passes / key, ignore_errors=True)

    def keep_only(self, keys: Collection[str]) -> None:
        """It deletes only files with names of ours, as a link could have put another folder in this one's place."""
        for path in self._passes.glob("[0-9a-f]" * 32):
            shutil.rmtree(path, ignore_errors=True)
        for path in self._folder.iterdir():
            if _FILE.fullmatch(path.name) and (path.stem not in keys or not self._enabled):
                path.unlink()
        used = {name for path in self._folder.glob("*.arrays") for name in path.read_text("latin-1").split()}
        for path in self._arrays.iterdir():
            if NAME.fullmatch(path.name.removesuffix(".partial")) and path.name not in used:
                path.unlink()
