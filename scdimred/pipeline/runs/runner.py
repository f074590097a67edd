"""A whole run or sweep, from its config to the files in its output folder."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anndata import AnnData

from ...engine.progress import progress_log
from ...errors import InputError
from ...files.reading import read
from ..config.model import Config
from ..config.requirements import check_order
from ..resume.fingerprints import Stamps, chain, digest, files_read_by, input_stamps, paths_in
from ..resume.snapshots import Snapshots
from .execution import Executor
from .output_files import write_products
from .output_folder import RESULT, RunFolder, check_folder, read_metrics
from .run_record import provenance
from .scores import metrics_of
from .write_paths import check_write_paths


@dataclass(frozen=True)
class Run:
    """A config that has passed every check that needs no data, with the fingerprints of its work."""

    config: Config
    folder: Path
    inputs: Stamps
    keys: list[str]  # of the input, and after each step
    with_result: bool

    @property
    def fingerprint(self) -> str:
        config = self.config
        scoring = config.labels, config.batch, config.ignore_labels
        return digest(self.keys[-1], scoring, config.compute.memory, self.with_result)


@dataclass(frozen=True)
class Finished:
    folder: Path
    metrics: dict[str, Any]
    adata: AnnData | None  # None where the result was there already

    def result(self) -> AnnData:
        return read(self.folder / RESULT) if self.adata is None else self.adata


def prepare(config: Config, folder: Path, with_result: bool, inputs: Stamps | None = None) -> Run:
    check_order(config)
    inputs = input_stamps(config) if inputs is None else inputs
    check_folder(config.output, [*inputs, *paths_in(config.input)])
    for step in config.steps:
        for path in files_read_by(step):
            if not path.exists():
                raise InputError(f"The step {step.name} reads {path}, which does not exist.")
            check_folder(config.output, [path])
    check_write_paths(config, inputs)
    return Run(config, folder, inputs, chain(config, inputs), with_result)


class Workplace:
    """An output folder that is locked, with its compute resources and checkpoints. Made by `workplace`."""

    def __init__(self, folder: RunFolder, snapshots: Snapshots) -> None:
        self.folder, self._snapshots, self._executor = folder, snapshots, Executor(folder, snapshots)

    def finish(self, run: Run) -> Finished:
        if metrics := self._up_to_date(run):
            progress_log.info(f"{run.folder} is up to date.")
            return Finished(run.folder, metrics, None)
        self.folder.refuse_other_data(run.folder, run.inputs)
        self._executor.check_writes(run.config)
        state = self._executor.execute(run.config, run.keys)
        metrics = metrics_of(run.config, state)
        metrics["provenance"] = provenance(run.config, state, run.inputs, run.fingerprint)
        metrics["provenance"]["checkpoint_seconds"] = round(self._snapshots.meter.spent, 4)
        with self.folder.publishing(run.folder) as staging:
            metrics = write_products(state, metrics, staging, run.with_result)
        return Finished(run.folder, metrics, state.adata)

    def _up_to_date(self, run: Run) -> dict[str, Any] | None:
        metrics = read_metrics(run.folder) if run.config.checkpoints else None
        if metrics and metrics["provenance"]["fingerprint"] == run.fingerprint:
            written = self._executor.first_unwritten(run.config, run.keys) == len(run.config.steps)
            return metrics if written and self.folder.is_intact(run.folder) else None
        return None


@contextmanager
def workplace(config: Config, runs: Iterable[Run], shared: Iterable[str] = ()) -> Iterator[Workplace]:
    with RunFolder.opened(config.output, config.overwrite) as folder:
        # The budget can force another route. An unfinished run keeps its work under any; a finished one starts anew.
        budget, checkpoints = [str(config.compute.memory)], folder.control / "checkpoints"
        if not config.checkpoints or folder.recall("budget") not in (None, budget):
            shutil.rmtree(checkpoints, ignore_errors=True)
            folder.remember("budget", None)
        snapshots = Snapshots(checkpoints, config.checkpoints, set(shared))
        with config.compute.apply(folder.control), folder.own_scratch():
            yield Workplace(folder, snapshots)
        snapshots.keep_only({key for run in runs for key in run.keys})
        folder.remember("budget", budget)


def run_single(config: Config) -> Finished:
    run = prepare(config, config.output, with_result=True)
    with workplace(config, [run]) as place:
        return place.finish(run)
