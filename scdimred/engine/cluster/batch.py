"""Job scripts for Slurm, PBS, SGE and LSF. dask-jobqueue knows their directives; we add the checks and the quoting."""

import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from ...errors import InputError, import_extra
from ..progress import log

SYSTEMS = ("slurm", "pbs", "sge", "lsf")
HEADROOM = 1.1  # memory requested, over the budget: a batch system kills at its limit

_DIRECTIVES = {  # added to dask-jobqueue's, for the same shell, environment and place of logs on every system
    "slurm": ["--open-mode=append"],
    "pbs": ["-S /bin/bash", "-V", "-j oe"],
    "sge": ["-S /bin/bash", "-V", "-notify"],  # without -notify, SGE kills a job with no warning
    "lsf": ["-o lsf-%J.out"],
}
# Requests that a job may make only once. A user's directive that matches one takes the place of ours that does.
_SINGLE_REQUESTS = {
    "slurm": [r"--mem(-per-\w+)?[= ]", r"--cpus-per-(task|gpu)"],
    "pbs": [r"\b(select|nodes)="],
    "sge": [],
    "lsf": [r"(^| )-M", r"(^| )-n ", r"\bspan\[", r"\brusage\[[^]]*\bmem="],
}
# For each system, the options that make it print a new job's id plainly, and the pattern of that line.
_JOB_IDS = {
    "slurm": (["--parsable"], r"(\d+)(?:;(\S+))?"),  # and the cluster, if the job went to another
    "pbs": ([], r"(\d+(?:\.[A-Za-z0-9][\w.-]*)?)"),
    "sge": (["-terse"], r"(\d+)"),
    "lsf": ([], r"Job <(\d+)> is submitted.*"),
}


def parse_duration(text: object, what: str) -> int:
    """Return the seconds in "12:00:00", "2-00:00:00", "90m" or "12h". "12:00" and 720 are ambiguous, so refused."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", str(text)):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif amount := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d)", str(text)):
        seconds = ceil(float(amount[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[amount[2][0]])
    else:
        seconds = 0
    if not seconds:
        raise InputError(f"{what}={text!r} is not a length of time. Write it as 12:00:00, 2-00:00:00, 90m or 12h.")
    return seconds


@dataclass(frozen=True)
class Batch:
    """A batch system, and what every job of a run asks of it."""

    system: str
    minutes: int
    queue: str | None = None
    account: str | None = None
    directives: Sequence[str] = ()
    setup: Sequence[str] = ()

    def __post_init__(self) -> None:
        # Each system has its own rules for quotes in a directive, so names that would need any are refused.
        for what, name in (("queue", self.queue), ("account", self.account)):
            if name is not None and not (isinstance(name, str) and re.fullmatch(r"\w[\w.,:@/+=-]*", name)):
                raise InputError(f"{what}={name!r} must be text made of letters, digits and _ . , : @ / + = -")
        for directive in self.directives:
            if not directive.isprintable() or not directive.startswith("-"):
                raise InputError(f"The directive {directive!r} must be one line that starts with an option: '--qos=x'.")

    def job_class(self) -> type:
        """Return dask-jobqueue's class for this system. Importing it makes Ctrl-C exit as a success, so undo that."""
        handler = signal.getsignal(signal.SIGINT)
        module = import_extra(f"dask_jobqueue.{self.system}", "cluster")
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)
        return getattr(module, f"{self.system.upper()}Job")

    def _job(self, name: str = "scdimred", cores: int = 1, memory: int = 2**30, extra: Sequence[str] = ()) -> Any:
        hours, minutes = divmod(self.minutes, 60)
        options: dict[str, Any] = {"account" if self.system in ("slurm", "pbs") else "project": self.account}
        mebibytes = ceil(memory / 2**20)
        # dask-jobqueue would take whichever of these is not given from the site's jobqueue.yaml.
        if self.system == "slurm":
            options |= {"job_cpu": cores, "job_mem": f"{mebibytes}M"}
        elif self.system == "pbs":
            options |= {"resource_spec": f"select=1:ncpus={cores}:mem={mebibytes}MB"}
        elif self.system == "lsf":
            options |= {"ncpus": cores, "mem": memory}
            extra = [*extra, f'-R "rusage[mem={mebibytes}MB]"']  # -M is only a limit, and reserves nothing
        return self.job_class()(
            "",
            name=name,
            job_name=name,
            cores=cores,
            processes=1,
            memory=memory,
            queue=self.queue,
            walltime=f"{hours:02}:{minutes:02}" + ("" if self.system == "lsf" else ":00"),
            job_extra_directives=[*_DIRECTIVES[self.system], *extra],
            **options,
        )

    def _header(self, name: str, cores: int, memory: int, extra: Sequence[str]) -> list[str]:
        job = self._job(name, cores, memory, extra)
        lines = job.job_header.splitlines()
        prefix = lines[0].split()[0]
        if job.log_directory:  # a site's setting, but we read the logs where the job was submitted
            lines = [line for line in lines if f" {job.log_directory}/" not in line]
        for request in _SINGLE_REQUESTS[self.system]:
            if any(re.search(request, directive) for directive in self.directives):
                lines = [line for line in lines if not re.search(request, line)]
        return [*lines, *(f"{prefix} {directive}" for directive in self.directives)]

    def warn_of_missing_cores(self, cores: int) -> None:
        """Warn if a job would get one core for several threads. SGE has no common way to ask for more."""
        if self.system == "sge" and cores > 1 and not any("-pe" in each.split() for each in self.directives):
            log.warning(
                f"SGE will give one slot to a job of {cores} threads. Add '-pe NAME {cores}' to compute.directives, "
                "with a name from `qconf -spl`."
            )

    @property
    def submit_command(self) -> str:
        return self._job().submit_command

    @property
    def cancel_command(self) -> str:
        return self._job().cancel_command

    def script(
        self, name: str, cores: int, budget: int, body: str, *, first: str = "", directives: Sequence[str] = ()
    ) -> str:
        """Return a job script that runs `first`, the setup lines, and `body`, in the present working folder."""
        lines = ["#!/bin/bash", *self._header(name, cores, ceil(HEADROOM * budget), directives), "", first]
        if self.system == "sge":  # it starts a login shell, which resets the PATH that -V has passed
            lines.append("export PATH=${SGE_O_PATH:-$PATH}")
        lines += ["set -e", f"cd {quoted(Path.cwd())}", *self.setup, "set +e", body]
        return "\n".join(lines) + "\n"

    def submit(self, script: str, logs: Path) -> str:
        """Submit a script, and return the job's id. Submitting from the folder `logs` puts the job's log there."""
        command, (options, pattern) = self.submit_command, _JOB_IDS[self.system]
        if not (program := shutil.which(command)):
            raise InputError(f"{command} was not found. Run this on a node of a {self.system} cluster.")
        words = [str(Path(program).absolute()), *options]
        sent = subprocess.run(words, input=script, cwd=logs, capture_output=True, text=True, errors="replace")
        if sent.returncode:
            raise InputError(
                f"{command} refused the job: {sent.stderr.strip() or sent.stdout.strip()}\n"
                "Check queue, account, walltime, memory and directives under compute."
            )
        # A site may print a banner too. A wrong id would later cancel another job, so there is no guessing.
        ids = {found.groups() for line in sent.stdout.splitlines() if (found := re.fullmatch(pattern, line.strip()))}
        if len(ids) != 1:
            raise InputError(
                f"The job's id cannot be told from what {command} printed: {sent.stdout.strip()}\n"
                "The job may be in the queue: look there, and cancel it if it is not wanted."
            )
        return ";".join(filter(None, ids.pop()))

    def cancellation(self, job: str) -> list[str]:
        """Return the command that cancels a job, given the id that `submit` returned."""
        number, _, cluster = job.partition(";")
        return [self.cancel_command, *([f"--clusters={cluster}"] if cluster else []), number]


def quoted(*words: object) -> str:
    """Quote and join words for a shell. Line breaks are refused: some systems could find a directive after one."""
    if broken := [str(word) for word in words if "\n" in str(word) or "\r" in str(word)]:
        raise InputError(f"{broken[0]!r} holds a line break, which a job script cannot carry. Remove it.")
    return shlex.join(map(str, words))
