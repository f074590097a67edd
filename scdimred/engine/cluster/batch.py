"""Job scripts for Slurm, PBS, SGE and LSF. dask-jobqueue knows their directives; we add the checks and the quoting."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from ...errors import InputError, import_extra

SYSTEMS = ("slurm", "pbs", "sge", "lsf")
HEADROOM = 1.1  # memory requested, over the budget: a batch system kills at its limit

_DIRECTIVES = {  # besides dask-jobqueue's: the same shell and environment everywhere, and logs in the working folder
    "slurm": ["--open-mode=append"],
    "pbs": ["-S /bin/bash", "-V", "-j oe"],
    "sge": ["-S /bin/bash", "-V"],
    "lsf": ["-o lsf-%J.out"],
}


def parse_duration(text: object, what: str) -> int:
    """Seconds from "12:00:00", "2-00:00:00", "90m" or "12h". Batch systems disagree on what "12:00" or 720 means."""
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

    def _job(self, name: str = "scdimred", cores: int = 1, memory: int = 2**30, extra: Sequence[str] = ()) -> Any:
        jobqueue = import_extra(f"dask_jobqueue.{self.system}", "cluster")
        hours, minutes = divmod(self.minutes, 60)
        options: dict[str, Any] = {"account" if self.system in ("slurm", "pbs") else "project": self.account}
        if self.system == "slurm":
            options |= {"job_cpu": cores, "job_mem": f"{ceil(memory / 2**20)}M"}
        return getattr(jobqueue, f"{self.system.upper()}Job")(
            "",
            name=name,
            job_name=name,
            cores=cores,
            processes=1,
            memory=memory,
            queue=self.queue,
            walltime=f"{hours:02}:{minutes:02}" + ("" if self.system == "lsf" else ":00"),
            job_extra_directives=[*_DIRECTIVES[self.system], *extra, *self.directives],
            **options,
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
        """A job that runs `first`, the setup lines, and then `body`, in the present working folder."""
        header = self._job(name, cores, ceil(HEADROOM * budget), directives).job_header
        lines = ["#!/bin/bash", header, "", first, "set -e", f"cd {quoted(Path.cwd())}", *self.setup, "set +e", body]
        return "\n".join(lines) + "\n"

    def submit(self, script: str, logs: Path) -> str:
        """Returns the job's id. It is sent from the folder `logs`, which so needs no naming in a directive."""
        job = self._job()
        if not shutil.which(job.submit_command):
            raise InputError(f"{job.submit_command} was not found. Run this on a node of a {self.system} cluster.")
        sent = subprocess.run([job.submit_command], input=script, cwd=logs, capture_output=True, text=True)
        if sent.returncode or not (found := re.search(job.job_id_regexp, sent.stdout)):
            raise InputError(
                f"{job.submit_command} refused the job: {sent.stderr.strip() or sent.stdout.strip()}\n"
                "Check queue, account, walltime, memory and directives under compute."
            )
        return found["job_id"]


def quoted(*words: object) -> str:
    """Words of a shell command. A line break would start a new directive for those systems that read past the top."""
    if broken := [str(word) for word in words if "\n" in str(word) or "\r" in str(word)]:
        raise InputError(f"{broken[0]!r} holds a line break, which a job script cannot carry. Remove it.")
    return shlex.join(map(str, words))
