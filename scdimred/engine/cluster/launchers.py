"""Workers that dask's `SpecCluster` starts and stops: processes on this machine, or batch jobs.

Each gets a ticket, which `servers.py` describes, and writes its log to the folder `logs`.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

from distributed.deploy import ProcessInterface

from .batch import Batch, quoted

# Waits for its input to close, which happens however the driver ends. Then it removes the ticket, and runs the
# commands that it was sent.
_WATCHDOG = 'trap "" HUP INT TERM; commands=$(cat); rm -f -- "$1"; eval "$commands"'


def _command(ticket_file: Path, ticket: bytes, name: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.servers", str(ticket_file), sha256(ticket).hexdigest(), name]


class LocalWorker(ProcessInterface):
    """A worker process, which gets its ticket through a pipe. Unlike dask's Nanny, it does not import `__main__`."""

    def __init__(self, scheduler: str, name: str, logs: Path, ticket: bytes) -> None:
        super().__init__()
        with (logs / f"{name}.log").open("wb") as log:
            self._process = subprocess.Popen(
                _command(Path("/dev/stdin"), ticket, name),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the driver
            )
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(ticket)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def close(self) -> None:
        self._process.kill()
        self._process.wait()
        await super().close()


class BatchWorker(ProcessInterface):
    """A batch job that runs a worker. `watchdog` comes from `batch_workers`, which also writes the ticket's file."""

    def __init__(
        self,
        scheduler: str,
        name: str,
        logs: Path,
        ticket: bytes,
        batch: Batch,
        cores: int,
        memory: int,
        watchdog: IO[str],
    ) -> None:
        super().__init__()
        self._batch, self._logs, self._watchdog, self._end_marker = batch, logs, watchdog, logs / f"{name}.ended"
        command = quoted(*_command(logs / "ticket.json", ticket, name))
        mark_the_end = quoted("trap", quoted("touch", self._end_marker), "EXIT")
        self._script = batch.script("scdimred-worker", cores, memory, command, first=mark_the_end)
        self._cancel_command: list[str] = []

    async def start(self) -> None:
        job = await asyncio.to_thread(self._batch.submit, self._script, self._logs)
        self._cancel_command = self._batch.cancellation(job)
        print(quoted(*self._cancel_command), file=self._watchdog, flush=True)
        await super().start()

    def has_ended(self) -> bool:
        return not self._cancel_command or self._end_marker.exists()

    async def close(self) -> None:
        if self._cancel_command:
            await asyncio.to_thread(subprocess.run, self._cancel_command, capture_output=True)
        await super().close()


@contextmanager
def batch_workers(logs: Path, ticket: bytes) -> Iterator[IO[str]]:
    """Write the ticket to a private file, and yield a pipe to a watchdog that cleans up even after `kill -9`."""
    file = logs / "ticket.json"
    with subprocess.Popen(
        ["sh", "-c", _WATCHDOG, "sh", file],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as watchdog:
        file.touch(0o600)
        file.write_bytes(ticket)
        assert watchdog.stdin
        yield watchdog.stdin
