"""Sends a run to a batch system, as a job that stops short of its wall time, goes back to the queue and resumes."""

import shutil
import sys
import tempfile
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from ..engine.cluster.batch import Batch, quoted
from ..engine.settings import parse_memory
from ..errors import InputError
from .config.compute import Compute
from .config.model import Config
from .runs.output_folder import claim
from .runs.runner import prepare
from .sweep import prepare_all

LONGEST_MARGIN = 180  # seconds before the wall time, for the run to save its work and stop

_KEEP_SCRIPT = 'scdimred_script=$(<"$0")'  # the batch system's own copy, which no other user can edit
_UNPACK = """\
private=$(mktemp -d) || exit 1
trap 'rm -rf "$private"' EXIT
base64 -d <<<{content} >"$private"/{name} || exit 1
"""

# `timeout` is exact and the same everywhere; a batch system's own warning may come a minute early, or not at all.
_BODY = """\
if ((SECONDS >= {limit})); then
    echo "scdimred: compute.setup took the whole wall time." >&2
    exit 1
fi
(
    trap '' USR1 USR2 # SGE sends these to every process of the job, and this script answers them
    exec timeout --foreground --preserve-status --kill-after={grace} $(({limit} - SECONDS)) {command}
) &
run=$! warned=0
# When the job is cancelled, let the run save its work and cancel its workers: Slurm kills it once this script ends.
trap 'kill $run; wait $run; exit 143' TERM INT USR2
# A warning that the job will be suspended, or has met a soft time limit.
trap 'warned=1; kill $run; wait $run' USR1
wait $run
status=$?
((status > 128 && (warned || SECONDS >= {limit}))) || exit $status

cd {folder} || exit 1
date >>restarts
if (($(wc -l <restarts) > {restarts})); then
    echo "scdimred: unfinished after {restarts} restarts. Submit it again, with a longer compute.walltime." >&2
    exit 1
fi
echo "scdimred: this job is about to be stopped, so the run goes back to the queue." >&2
{requeue}"""


def submit(config: Config, config_file: Path | None, arguments: Sequence[str]) -> tuple[str, Path]:
    """Queue `scdimred run` with this file and these further arguments. Returns the job's id, and its log's folder.

    The job's script holds a copy of the file, so editing it afterwards changes nothing that is queued.
    """
    if config.sweep:
        prepare_all(config)
    else:
        prepare(config, config.output, with_result=True)
    batch = config.compute.batch(config.compute.submit_to)
    folder = Path(tempfile.mkdtemp(prefix="job-", dir=claim(config.output)))
    try:
        if config_file:
            shutil.copyfile(config_file, folder / f"config{config_file.suffix}")
            arguments = [f"--paths-from={config_file.absolute().parent}", *arguments]
        script = job_script(config.compute, batch, arguments, folder, config_file)
        (folder / "job.sh").write_text(script)  # like the copy of the config, only for people to read
        return batch.submit(script, folder), folder
    except InputError:
        shutil.rmtree(folder)
        raise


def job_script(
    compute: Compute, batch: Batch, arguments: Sequence[str], folder: Path, config_file: Path | None = None
) -> str:
    """A script that carries its config, and submits its own text again. It runs nothing that it finds in `folder`."""
    if compute.memory is None or (compute.workers is None and compute.cluster in ("threads", "local")):
        raise InputError(
            "A job must say what it needs. Set compute.workers and compute.memory, or --workers and --memory."
        )
    cores, memory, workers = (
        compute.driver_threads or compute.threads,
        parse_memory(compute.memory),
        compute.workers or 1,
    )
    if compute.cluster == "threads":
        cores = workers
    elif compute.cluster == "local":
        cores, memory = max(cores, workers * compute.threads), (workers + 1) * memory
    batch.warn_of_missing_cores(cores)
    margin, is_slurm = min(LONGEST_MARGIN, 15 * batch.minutes), batch.system == "slurm"
    again = f'{batch.submit_command} <<<"$scdimred_script"'
    # Status 99 makes SGE queue the same job again. Unlike qsub, that works on every node, and keeps the job's id.
    requeue = {"slurm": f'scontrol requeue "$SLURM_JOB_ID" || {again}', "sge": "exit 99"}.get(batch.system, again)
    command, unpack = quoted(sys.executable, "-P", "-m", "scdimred", "run", *arguments), ""
    if config_file:
        name = quoted(f"config{config_file.suffix}")
        unpack = _UNPACK.format(content=b64encode(config_file.read_bytes()).decode(), name=name)
        command += f' "$private"/{name}'
    body = unpack + _BODY.format(
        limit=60 * batch.minutes - margin,
        grace=2 * margin // 3,
        command=command,
        folder=quoted(folder),
        restarts=compute.restarts,
        requeue=requeue,
    )
    return batch.script(
        "scdimred", cores, memory, body, first=_KEEP_SCRIPT, directives=["--requeue"] if is_slurm else []
    )
