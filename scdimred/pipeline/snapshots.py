"""The state of a run after its steps, each under its fingerprint, saved when that is cheap beside the work done."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from anndata import AnnData
from dask.sizeof import sizeof

from ..adapter.lazy import from_element
from ..engine.checkpoints import UNPICKLABLE, Journal, Meter, load, save
from ..engine.progress import log
from ..engine.scratch import ScratchArray
from .pickling import StatePickler, StateUnpickler, digest_of_tasks
from .state import State

# The work since the last snapshot must be this many times the cost of the next. The early steps and the last are held
# to far more, to leave the allowance to the embeddings and graphs, from which a changed parameter usually starts.
PATIENCE, LONG_PATIENCE = 5.0, 50.0
LEAST_WORK = 0.25  # seconds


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

    def load(self, key: str, handles: Sequence[Any]) -> State | None:
        path = self._folder / f"{key}.state"
        try:
            return load(path, partial(StateUnpickler, handles, self._arrays))
        except OSError as error:
            log.info(f"A checkpoint cannot be used ({error}), so its work is done again.")
            path.unlink(missing_ok=True)
            return None

    def offer(self, key: str, state: State, handles: Sequence[Any], unsaved_seconds: float, last: bool) -> bool:
        """Save the state if that is worth it. A failure to save costs only time, so it stops nothing."""
        if key not in self._shared and (not self._enabled or unsaved_seconds < LEAST_WORK):
            return False
        n_bytes, patience = _size(state.adata), PATIENCE if state.adata.obsm and not last else LONG_PATIENCE
        new_bytes = max(n_bytes - self._last_bytes, 0)  # arrays that are there already are not written again
        cost = self._last_seconds + self.meter.cost(new_bytes)
        if key not in self._shared and not (unsaved_seconds >= patience * cost and self.meter.affords(cost)):
            return False
        spent = self.meter.spent
        path, used = self._folder / f"{key}.state", set[str]()
        try:
            with self.meter.saving(n_bytes):
                save(path, state, partial(StatePickler, handles, self._arrays, used))
                path.with_suffix(".arrays").write_text(" ".join(used))
        except (OSError, *UNPICKLABLE) as error:
            log.info(f"No checkpoint could be saved here: {error}")
            return False
        self._last_seconds, self._last_bytes = self.meter.spent - spent, n_bytes
        return True

    def journal(self, key: str, handles: Sequence[Any]) -> AbstractContextManager[None]:
        """For the passes of a step that starts from the state `key`."""
        if not self._enabled and key not in self._shared:
            return nullcontext()
        return Journal(self._passes / key, self.meter, partial(digest_of_tasks, handles), key in self._shared).active()

    def forget_passes(self, keys: Collection[str]) -> None:
        for key in set(keys).difference(self._shared):
            shutil.rmtree(self._passes / key, ignore_errors=True)

    def keep_only(self, keys: Collection[str]) -> None:
        shutil.rmtree(self._passes, ignore_errors=True)
        for path in self._folder.glob("*.*"):
            if path.stem not in keys or not self._enabled:
                path.unlink()
        used = {name for path in self._folder.glob("*.arrays") for name in path.read_text().split()}
        for path in self._arrays.iterdir():
            if path.name not in used:
                path.unlink()
