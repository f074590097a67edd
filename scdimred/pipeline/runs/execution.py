"""Takes one config through its steps, from the latest checkpoint that is good for it."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ...adapter.steps.declaration import Key, entries_in
from ...adapter.steps.outdating import OUTDATED, OWN_NAMES, retire_outdated
from ...engine.progress import progress_log
from ...errors import InputError
from ...files.reading import read_counts
from ..config.model import Config
from ..config.requirements import check_input
from ..config.steps import Step, declared
from ..resume.fingerprints import stamp_of
from ..resume.snapshots import Snapshots
from ..resume.state import Input, State
from .output_folder import RunFolder
from .run_record import measured, noting, plain, seed_of

TOLD_SECONDS = 1.0  # a quicker step passes in silence
MANY_CELLS = 500_000
UNDER_WAY = "under way"


def open_input(config: Config) -> State:
    record: dict[str, Any] = {"name": "read"}
    with noting(notices := list[str]()), measured(record):
        adata = read_counts(config.input, **config.reading)
    adata.uns.pop("filters", None)  # those of an earlier run
    if OWN_NAMES.name in (config.labels, config.batch, config.donor):
        adata.uns.pop(OWN_NAMES.name, None)  # they are this run's annotations, which new clusters must not outdate
    return State(adata, adata.shape, [record | {"n_cells": adata.n_obs, "n_genes": adata.n_vars}], notices)


def take_step(step: Step, state: State) -> None:
    """Run it on `state`, and record it there."""
    adata, record = state.adata, dict[str, Any](name=step.name)
    with noting(state.notices), measured(record), _blaming(step):
        arguments = step.arguments_for(adata)
        returned = None if arguments is None else step.call(adata, arguments)
    if arguments is None:
        state.records.append(record | {"skipped": True})
        return
    record |= {"arguments": plain(arguments), "n_cells": adata.n_obs, "n_genes": adata.n_vars}
    _record_results(step.name, arguments, state)
    if returned is not None and returned is not adata:
        record["returned"] = _free_name(step.name, state)
        state.returned[record["returned"]] = returned
    state.records.append(record | seed_of(step.name, arguments))
    if record["seconds"] >= TOLD_SECONDS:
        progress_log.info(f"{step.name}: {record['seconds']:.1f} s")


@contextmanager
def _blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{step.name}: {error}") from error


def _free_name(stem: str, state: State) -> str:
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if name not in state.returned)


def _record_results(name: str, arguments: dict[str, Any], state: State) -> None:
    """Note what a step has made, and set aside what earlier steps said of the clusters that it has changed."""
    adata, declaration = state.adata, declared(name)
    made = entries_in(adata, declaration.made(arguments))
    state.made += [f"{key.part}/{key.name}" for key in made]
    if declaration.drops_cells:
        retire_outdated(adata)
    outdated = adata.uns.get(OUTDATED, {}).keys() - adata.uns.keys()
    columns = [key for key in made if key.part == "obs" and declaration.clusters]
    clusters = [key for key in columns if adata.obs[key.name].dtype == "category"]  # a tree's leaves are numbers
    changed = {*clusters, *(Key("obs", key) for key in outdated & state.clusterings.keys())}
    current = set(adata.obs) - outdated
    state.clusterings = {key: number for key, number in state.clusterings.items() if key in current}
    state.clusterings |= {key.name: len(state.records) for key in clusters}
    for earlier in state.records:
        saved_as = earlier.get("returned", OUTDATED)
        if OUTDATED not in saved_as and changed & set(declared(earlier["name"]).needed(earlier["arguments"])):
            earlier["returned"] = _free_name(f"{earlier['name']}_{OUTDATED}", state)
            state.returned[earlier["returned"]] = state.returned.pop(saved_as)


class Executor:
    """Runs configs one after another in one output folder. Those with the same input open it once."""

    def __init__(self, folder: RunFolder, snapshots: Snapshots) -> None:
        self._folder, self._snapshots = folder, snapshots
        self._input, self._opened = "", Input()
        self._n_cells = 0
        self._written = folder.recall_mapping("written")  # by path: its fingerprint or UNDER_WAY, and its stamp

    def first_unwritten(self, config: Config, keys: list[str]) -> int:
        """The number of the first `write` step whose file is not as it left it, or else of steps."""
        for number, step in enumerate(config.steps):
            if step.name == "write":
                path = step.arguments["path"]
                if self._written.get(str(path)) != [keys[number + 1], stamp_of(path)]:
                    return number
        return len(config.steps)

    def execute(self, config: Config, keys: list[str]) -> State:
        """`keys` are the fingerprints of the input, and after each step."""
        saved, state = self._start(config, keys)
        since = time.monotonic()
        for number, step in list(enumerate(config.steps))[saved:]:
            if step.name == "write":
                self._write(step, state, keys[number + 1], config.overwrite)
            else:
                with self._snapshots.journal(keys[number], self._opened):
                    take_step(step, state)
            self._collect()
            unsaved, last = time.monotonic() - since, number + 1 == len(config.steps)
            if self._snapshots.offer(keys[number + 1], state, self._opened, unsaved, last):
                self._snapshots.forget_passes(keys[saved : number + 1])
                saved, since = number + 1, time.monotonic()
        return state

    def _start(self, config: Config, keys: list[str]) -> tuple[int, State]:
        """How many steps are done, and the state after them."""
        usable = [done for done in range(self.first_unwritten(config, keys), 0, -1) if self._snapshots.has(keys[done])]
        fresh = self._open(config, keys[0]) if self._input != keys[0] else None
        for done in usable:
            fresh = None  # so that two states never share the memory
            self._collect()
            if state := self._snapshots.load(keys[done], self._opened):
                state.records = [each | {"from_checkpoint": True} for each in state.records]
                if not self._snapshots.is_shared(keys[done]):
                    progress_log.info(f"Resuming from the checkpoint after {config.steps[done - 1].name}.")
                return done, state
        return 0, fresh or self._open(config, keys[0])

    def _open(self, config: Config, key: str) -> State:
        self._input, self._opened = "", Input()
        self._collect()
        state = open_input(config)
        self._n_cells = state.adata.n_obs
        check_input(config, state.adata)
        self._input, self._opened = key, Input.of(state.adata)
        return state

    def _collect(self) -> None:
        """An AnnData refers to itself, so one that was dropped keeps its memory until the collector comes."""
        if self._n_cells >= MANY_CELLS:
            gc.collect()

    def _noted(self, path: Path) -> list[Any]:
        return noted if isinstance(noted := self._written.get(str(path)), list) else []

    def _is_own(self, path: Path) -> bool:
        """Whether it is just as a `write` step of this folder's runs left it."""
        return self._noted(path)[1:] == [stamp_of(path)]

    def check_writes(self, config: Config) -> None:
        for step in config.steps:
            if step.name != "write" or step.arguments.get("overwrite", config.overwrite):
                continue
            path = step.arguments["path"]
            if (path.is_file() or any(path.glob("*"))) and not (self._is_own(path) or UNDER_WAY in self._noted(path)):
                raise InputError(f"write: {path} exists already. Choose another path, or replace it with --overwrite.")

    def _write(self, step: Step, state: State, key: str, overwrite: bool) -> None:
        """A run replaces what it wrote itself, and only that."""
        path = step.arguments["path"]
        if UNDER_WAY in self._noted(path) and path.exists() and not (overwrite or self._is_own(path)):
            # A run was stopped while writing. This may be its file, or one that the user has put there since.
            names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
            path.rename(aside := next(each for each in names if not each.exists()))
            progress_log.warning(f"A run was stopped while it wrote {path}. What was there is kept as {aside.name}.")
        if (own := self._is_own(path)) or not path.exists():
            self._folder.remember("written", self._written | {str(path): [UNDER_WAY, stamp_of(path)]})
        try:
            take_step(Step("write", {"overwrite": own or overwrite} | step.arguments), state)
            self._written[str(path)] = [key, stamp_of(path)]
        finally:
            if self._is_own(path) or not path.exists():  # written, or left as it was
                self._folder.remember("written", self._written)
