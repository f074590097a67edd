"""The cluster that a run starts for itself: a scheduler in this process, and workers that hold the run's key."""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import dask
from distributed import Client, SpecCluster, Status
from tornado.ioloop import PeriodicCallback

from ...errors import InputError
from ..progress import progress_log
from ..settings import settings
from .batch import Batch
from .client import RUN_CLIENT
from .launchers import BatchWorker, LocalWorker, batch_workers
from .network import address_for_other_nodes, new_security
from .servers import DASK_CONFIG, ClosedScheduler

MOST_FAILED_STARTS = 3  # in a row, for each worker asked for
CHECK_EVERY = 250  # milliseconds


class RunCluster(SpecCluster):
    """A cluster that replaces its lost workers while there are tasks, and fails the tasks if no worker will come.

    dask's `adapt` does neither: it counts a job that has died, or has never joined, as a worker.
    """

    def __init__(self, logs: Path, patience: int, **place: str) -> None:
        security = new_security()
        options = {"protocol": "tls", "port": 0, "security": security, "dashboard": False, **place}
        try:
            super().__init__(
                scheduler={"cls": ClosedScheduler, "options": options}, security=security, silence_logs=logging.CRITICAL
            )
        except RuntimeError as error:
            raise InputError(f"The scheduler cannot listen: {error.__cause__}. Check compute.interface.") from error
        self._logs, self._patience, self._waiting_since = logs, patience, time.monotonic()
        self._names = (f"worker-{number}" for number in count(1))
        self._joined: set[str] = set()
        self._failed_starts = 0

    async def keep_workers(self, n_workers: int, n_threads: int, spec: dict[str, object], client: Client) -> None:
        """Start workers of this `spec`, and keep up their number from now on."""
        self._n_workers, self.planned_threads = n_workers, n_workers * n_threads
        self.new_spec, self._client = spec, client
        await self._start_missing_workers()
        self.periodic_callbacks["workers"] = PeriodicCallback(self._check_workers, CHECK_EVERY)
        self.periodic_callbacks["workers"].start()

    async def _start_missing_workers(self) -> None:
        """Start them one by one, so that the first refusal by a batch system is also the last."""
        while (
            self.status == Status.running
            and len(self.worker_spec) < self._n_workers
            and self._failed_starts < MOST_FAILED_STARTS * self._n_workers
        ):
            self.worker_spec[next(self._names)] = self.new_spec
            await self

    async def _check_workers(self) -> None:
        present = {worker.name for worker in self.scheduler.workers.values()}
        self._joined |= present
        if present or not self.scheduler.tasks:
            self._waiting_since = time.monotonic()
        if not self.scheduler.tasks:
            return
        try:
            await self._remove_lost_workers(self.worker_spec.keys() - present)
            await self._start_missing_workers()
            if not self.worker_spec:
                raise self._no_workers(f"The last {self._failed_starts} workers ended without joining the run")
            if time.monotonic() - self._waiting_since > self._patience:
                raise self._no_workers(
                    f"No worker joined within {self._patience} s. If their jobs were still queued, raise "
                    "compute.start_timeout or ask for less"
                )
        except Exception as error:  # the driver is waiting for a future, so that is where it must be raised
            for future in list(self._client.futures.values()):
                future.set_error(error, None)

    async def _remove_lost_workers(self, absent: set[str]) -> None:
        starting = {name for name, worker in self.workers.items() if not worker.has_ended()} - self._joined
        lost = sorted(absent - starting)
        for name in lost:
            progress_log.info(f"{name} {'has gone' if name in self._joined else 'ended without joining'}")
            self._failed_starts = 0 if name in self._joined else self._failed_starts + 1
        if lost:
            await self.scale_down(lost)

    def _no_workers(self, what: str) -> ChildProcessError:
        tail = _end_of_newest_log(self._logs)
        return ChildProcessError(
            f"{what}. Workers must be able to run this Python (see compute.setup), and to reach "
            f"{self.scheduler_address} (see compute.interface). Their logs are in {self._logs}"
            + (f", and the newest ends:\n{tail}" if tail else ".")
        )


def _end_of_newest_log(logs: Path) -> str:
    written = [path for path in logs.glob("*") if path.suffix != ".json" and path.stat().st_size]
    newest = max(written, key=lambda path: path.stat().st_mtime, default=None)
    return "\n".join(newest.read_text(errors="replace").splitlines()[-5:]) if newest else ""


@contextmanager
def private_cluster(
    folder: Path,
    batch: Batch | None,
    *,
    workers: int,
    threads: int,
    memory: int,
    interface: str | None,
    patience: int,
    preload: Sequence[str],
) -> Iterator[Client]:
    """Yield the client of a new cluster of batch jobs, or without `batch` of processes on loopback.

    The workers start in the background, import the modules `preload`, and log to a new folder in `folder`.
    A pass waits `patience` seconds for a first worker.
    """
    folder.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="workers-", dir=folder)).absolute()
    place = {"interface": interface} if interface else {"host": address_for_other_nodes() if batch else "127.0.0.1"}
    with dask.config.set(DASK_CONFIG), ExitStack() as after_workers, RunCluster(logs, patience, **place) as cluster:
        ticket = json.dumps(
            {
                "scheduler": cluster.scheduler_address,
                "certificate": cluster.security.tls_ca_file,
                "key": cluster.security.tls_worker_key,
                "interface": interface,
                "threads": threads,
                "memory": memory,
                "scratch": str(settings.scratch),
                "preload": preload,
            }
        ).encode()
        options: dict[str, object] = {"logs": logs, "ticket": ticket}
        if batch:
            batch.job_class()  # dask-jobqueue cannot be imported on the cluster's thread, as it sets a signal handler
            batch.warn_of_missing_cores(threads)
            watchdog = after_workers.enter_context(batch_workers(logs, ticket))
            options |= {"batch": batch, "cores": threads, "memory": memory, "watchdog": watchdog}
        else:
            after_workers.callback(lambda: _end_of_newest_log(logs) or shutil.rmtree(logs, ignore_errors=True))
        with Client(cluster, name=RUN_CLIENT, direct_to_workers=True) as client:
            spec = {"cls": BatchWorker if batch else LocalWorker, "options": options}
            cluster.sync(cluster.keep_workers, workers, threads, spec, client)
            yield client
