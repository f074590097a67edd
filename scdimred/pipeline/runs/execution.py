"""Running the steps of a config, from the latest checkpoint that is valid for it."""

import gc
import time
from functools import partial
from itertools import count
from typing import Any

from anndata import AnnData

from ...adapter.lazy.provenance import fingerprint_while_reading
from ...adapter.sample_columns import finer_key
from ...adapter.steps.declaration import Key, entries_in
from ...adapter.steps.outdating import OUTDATED, OWN_NAMES, retire_outdated
from ...engine import budget
from ...engine.progress import progress_log
from ...errors import InputError
from ...files.reading import read_counts
from ...files.writing import check_writable
from ...matrix.riders import Lookahead
from ..config.model import Config
from ..config.requirements import check_budget, check_input
from ..config.steps import IN_PLACE, SEEDS, Step, declared
from ..resume.snapshots import Snapshots
from ..resume.state import OpenInput, State
from .output_folder import RunFolder
from .reading_ahead import reading_ahead
from .run_record import json_safe, measured, noting
from .write_steps import WrittenFiles

LOGGED_SECONDS = 1.0  # quicker steps are not logged
MANY_CELLS = 500_000


def open_input(config: Config) -> State:
    record: dict[str, Any] = {"name": "read"}
    with noting(notices := list[str](), warnings := list[str]()), measured(record):
        adata = read_counts(config.input, **config.reading)
    for name in ("filters", "dropped_cells"):  # those of an earlier run
        adata.uns.pop(name, None)
    if key := finer_key(adata, config.batch if config.batch in adata.obs else None):
        record |= {"sample_key": key, "samples": json_safe(adata.obs[key].value_counts(sort=False).to_dict())}
    if OWN_NAMES.name in (config.labels, config.batch, config.donor):
        adata.uns.pop(OWN_NAMES.name, None)  # the config uses that column, so new clusters must not outdate it
    return State(adata, [record | {"n_cells": adata.n_obs, "n_genes": adata.n_vars}], notices, warnings)


def take_step(step: Step, state: State) -> None:
    """Run one step on `state`, and add the step's record to it."""
    adata, record = state.adata, dict[str, Any](name=step.name)
    try:
        with noting(state.notices, state.warnings), measured(record):
            arguments = step.arguments_for(adata)
            returned = None if arguments is None else step.call(adata, arguments)
    except InputError as error:
        raise InputError(f"{step.name}: {error}") from error
    if arguments is None:
        state.records.append(record | {"skipped": True})
        return
    record |= {"arguments": json_safe(arguments), "n_cells": adata.n_obs, "n_genes": adata.n_vars}
    _record_results(step.name, arguments, state)
    if returned is not None and returned is not adata:
        record["returned"] = _free_name(step.name, state)
        state.returned[record["returned"]] = returned
    resolved = declared(step.name).with_defaults(arguments)
    record["parameters"] = json_safe(_parameters_used(step, arguments, adata))
    if seeds := [resolved[name] for name in SEEDS if name in resolved]:
        record["seed"] = seeds[0]
    state.records.append(record)
    if record["seconds"] >= LOGGED_SECONDS:
        progress_log.info(f"{step.name}: {record['seconds']:.1f} s")


def _parameters_used(step: Step, arguments: dict[str, Any], adata: AnnData) -> dict[str, Any]:
    """Return every parameter of a step that has just run. One left at None gets the value that the step recorded."""
    declaration = declared(step.name)
    records = [adata.uns[key.name] for key in entries_in(adata, declaration.made(arguments)) if key.part == "uns"]
    stored = (each["params"] for each in records if isinstance(each, dict) and "params" in each)
    chosen: dict[str, Any] = next(stored, {})
    given = list(declaration.with_defaults(arguments).items())[1:]  # the first is the data
    return {name: chosen.get(name) if value is None else value for name, value in given if name not in IN_PLACE}


def _free_name(stem: str, state: State) -> str:
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if name not in state.returned)


def _record_results(name: str, arguments: dict[str, Any], state: State) -> None:
    """Record the entries and clusterings that a step made, and mark what described the old clusters as outdated."""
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
    for earlier in state.records:  # a table that was made from the old clusters gets "outdated" in its file name
        is_current = "returned" in earlier and OUTDATED not in earlier["returned"]
        if is_current and changed & set(declared(earlier["name"]).needed(earlier["arguments"])):
            stem = _free_name(f"{earlier['name']}_{OUTDATED}", state)
            state.returned[stem] = state.returned.pop(earlier["returned"])
            earlier["returned"] = stem


class Executor:
    """Runs configs one after another in one output folder. Those with the same input open it once."""

    def __init__(self, folder: RunFolder, snapshots: Snapshots, saves_results: bool = True) -> None:
        self.folder, self.snapshots, self.writes = folder, snapshots, WrittenFiles(folder)
        self._input_key, self._opened = "", OpenInput()
        self._n_cells, self._saves_results = 0, saves_results
        self.reached: State | None = None  # after the last step that completed
        self.ahead = Lookahead()  # with the copies in scratch that the steps left

    def execute(self, config: Config, keys: list[str]) -> State:
        """Return the state after the last step. `keys` are the fingerprints of the input and after each step."""
        self.reached = None
        saved, state = self._resume(config, keys)
        self.reached = state
        since, self.ahead = time.monotonic(), Lookahead(for_report=self._saves_results)
        for number, step in list(enumerate(config.steps))[saved:]:
            later = check_budget(config.steps[number:], state.adata)
            if step.name == "write":
                write = partial(self._write, step, state, keys[number + 1], config.overwrite)
                self.snapshots.giving_way(step.arguments["path"], write)
            else:
                preparing = reading_ahead(self.ahead, state.adata, config.steps[number:], config.batch)
                with self.snapshots.journal(keys[number], self._opened), preparing, budget.foreseeing(later):
                    take_step(step, state)
            self._collect()
            unsaved, last = time.monotonic() - since, number + 1 == len(config.steps)
            if self.snapshots.save_if_worthwhile(keys[number + 1], state, self._opened, unsaved, last):
                self.snapshots.forget_passes(keys[saved : number + 1])
                saved, since = number + 1, time.monotonic()
        return state

    def _write(self, step: Step, state: State, key: str, overwrite: bool) -> None:
        with self.writes.writing(step.arguments["path"], key, overwrite) as may_replace:
            take_step(Step("write", {"overwrite": may_replace} | step.arguments), state)

    def _resume(self, config: Config, keys: list[str]) -> tuple[int, State]:
        """Return the number of steps that a checkpoint covers, which may be 0, and the state after them."""
        latest = self.writes.first_unwritten(config, keys)
        usable = [done for done in range(latest, 0, -1) if self.snapshots.has(keys[done])]
        fresh = self._open(config, keys[0]) if self._input_key != keys[0] else None
        for done in usable:
            fresh = None  # free it, so that two states are never in memory together
            self._collect()
            if state := self.snapshots.load(keys[done], self._opened):
                state.records = [each | {"from_checkpoint": True} for each in state.records]
                if keys[done] not in self.snapshots.branch_points:
                    progress_log.info(f"Resuming from the checkpoint after {config.steps[done - 1].name}.")
                return done, state
        return 0, fresh or self._open(config, keys[0])

    def _open(self, config: Config, key: str) -> State:
        self._input_key, self._opened = "", OpenInput()
        self._collect()
        state = open_input(config)
        fingerprint_while_reading(state.adata)
        self._n_cells = state.adata.n_obs
        check_input(config, state.adata)
        if self._saves_results:
            check_writable(state.adata)
        self._input_key, self._opened = key, OpenInput.of(state.adata)
        return state

    def _collect(self) -> None:
        """Free discarded AnnData objects now. Their reference cycles keep them until the garbage collector runs."""
        if self._n_cells >= MANY_CELLS and budget.is_filling():  # a collection takes 0.1 s or more
            gc.collect()
