"""One run from start to end: the checks before it, its steps, and the files in its output folder."""

import shutil
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from anndata import AnnData

from ...engine.progress import progress_log
from ...errors import InputError
from ...report.run_metrics import Metrics, StepRecord
from ..config.model import Config
from ..config.requirements import check_order
from ..resume.fingerprints import Stamps, digest, files_read_by, input_stamps, paths_in, step_fingerprints
from ..resume.snapshots import Snapshots
from ..resume.state import State
from .execution import Executor
from .output_files import write_outputs
from .output_folder import RunFolder, check_folder, read_metrics
from .run_record import measured, provenance
from .scores import metrics_of
from .write_steps import check_write_paths

UNFINISHED = "unfinished"  # the folder for the result of a run that failed at a later step


@dataclass(frozen=True)
class Run:
    """A config that has passed the checks that need no data, with the folder for its results."""

    config: Config
    folder: Path
    inputs: Stamps
    keys: list[str]  # the fingerprint of the input, then that of the state after each step
    with_result: bool  # False to save only the metrics and what steps return

    @property
    def fingerprint(self) -> str:
        scoring = self.config.labels, self.config.batch, self.config.ignore_labels
        return digest(self.keys[-1], scoring, self.config.compute.memory, self.with_result)


def prepare(config: Config, folder: Path, with_result: bool, inputs: Stamps | None = None) -> Run:
    """Check the order of the steps and every path, without opening the data or creating anything."""
    check_order(config)
    inputs = input_stamps(config) if inputs is None else inputs
    check_folder(config.output, [*inputs, *paths_in(config.input)])
    for step in config.steps:
        for path in files_read_by(step):
            if not path.exists():
                raise InputError(f"The step {step.name} reads {path}, which does not exist.")
            check_folder(config.output, [path])
    check_write_paths(config, inputs)
    return Run(config, folder, inputs, step_fingerprints(config, inputs), with_result)


@contextmanager
def executing(config: Config, runs: Collection[Run], branch_points: Collection[str] = ()) -> Iterator[Executor]:
    """Lock the output folder and start the workers. On success, delete the checkpoints that `runs` do not use."""
    with RunFolder.opened(config.output, config.overwrite) as folder:
        # Another budget can change a step's method, so a finished run starts again. An unfinished one keeps its work.
        budget, checkpoints = [str(config.compute.memory)], folder.control / "checkpoints"
        if not config.checkpoints or folder.read_record("budget", budget) != budget:
            shutil.rmtree(checkpoints, ignore_errors=True)
            folder.write_record("budget", None)
        snapshots = Snapshots(checkpoints, config.checkpoints, branch_points)
        with config.compute.apply(folder.control), folder.own_scratch():
            yield Executor(folder, snapshots, saves_results=any(run.with_result for run in runs))
        snapshots.keep_only({key for run in runs for key in run.keys})
        snapshots.giving_way(folder.path, lambda: folder.write_record("budget", budget))


def complete(run: Run, executor: Executor) -> tuple[Metrics, AnnData | None]:
    """Bring the run's folder up to date. Return its metrics, and its result unless that was there already."""
    config, folder = run.config, executor.folder
    if config.checkpoints and (metrics := read_metrics(run.folder)):
        is_same_run = metrics["provenance"]["fingerprint"] == run.fingerprint
        is_written = executor.writes.first_unwritten(config, run.keys) == len(config.steps)
        if is_same_run and is_written and folder.is_intact(run.folder):
            progress_log.info(f"{run.folder} is up to date.")
            return metrics, None
    folder.refuse_other_data(run.folder, run.inputs)
    executor.writes.refuse_existing(config)
    state = executor.execute(config, run.keys)
    return _publish(run, state, executor), state.adata


def _publish(run: Run, state: State, executor: Executor, with_report: bool = True) -> Metrics:
    """Score the state, and put its files in the run's folder."""
    config, folder, scoring = run.config, executor.folder, StepRecord()
    with measured(scoring):
        metrics = metrics_of(config, state)
    metrics["peak_memory"] = max(each["peak_memory"] for each in (*state.records, scoring))
    metrics["provenance"] = provenance(config, state, run.inputs, run.fingerprint, executor.snapshots.meter.spent)

    def publish() -> Metrics:
        with folder.publishing(run.folder) as staging, executor.ahead.offering():
            return write_outputs(state, metrics, staging, run.with_result, with_report)

    return executor.snapshots.giving_way(run.folder, publish)


def _leave_unfinished(run: Run, executor: Executor) -> None:
    """Save what the steps before a failed one made, apart from any finished result."""
    state, folder = executor.reached, run.folder / UNFINISHED
    if state is None or not state.made:
        return
    # Scoring and reporting take memory too, and after the last step they are what failed.
    attempts = [(run.config, True)] * (len(state.records) <= len(run.config.steps))
    for config, with_report in [*attempts, (replace(run.config, labels=None, batch=None), False)]:
        with suppress(Exception):  # the first error is the one to report
            _publish(replace(run, config=config, folder=folder), state, executor, with_report)
            progress_log.warning(f"The result of the steps up to {state.records[-1]['name']} is in {folder}.")
            return


def run_single(config: Config) -> tuple[Metrics, AnnData | None]:
    run = prepare(config, config.output, with_result=True)
    with executing(config, [run]) as executor:
        try:
            done = complete(run, executor)
        except Exception as error:
            if isinstance(error, InputError | MemoryError):  # its frames hold the failed step's arrays
                traceback.clear_frames((error.__cause__ or error).__traceback__)
            _leave_unfinished(run, executor)
            raise
        if read_metrics(unfinished := run.folder / UNFINISHED):
            with executor.folder.publishing(unfinished):  # sets its files aside, as those of any earlier run
                pass
            with suppress(OSError):
                unfinished.rmdir()
        return done
