"""The `compute:` section of a config: where a run's tasks go, and what they may use."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any, Literal

from ...engine.cluster.batch import SYSTEMS, Batch, parse_duration
from ...engine.cluster.client import RUN_CLIENT, using
from ...engine.settings import parse_memory, settings
from ...errors import InputError, check_choice, import_extra

PRELOAD = ("scdimred.io.storage.hdf5", "scdimred.stats.gram", "scdimred.stats.moments")  # what the first passes import


@dataclass(frozen=True)
class Compute:
    """Where a run computes. None of it changes a result.

    Parameters
    ----------
    workers
        Threads, or the worker processes or jobs of a cluster. Default: the cores that this process was given.
    memory
        The memory budget of each process, such as "16GB". Default: 80% of what this process was given.
    scratch
        A folder for results that don't fit the budget. Every worker must see it.
    cluster
        "threads", "local" for worker processes, "running" for a scheduler at `address`, or a batch system.
    threads
        Threads in each worker of a cluster.
    driver_threads
        Threads of a cluster's driver, which writes the results. A submitted one has `threads` by default.
    address
        The address of a running scheduler, such as "tls://host:8786", or the full path of its scheduler file.
    interface
        The network interface of the scheduler and workers, such as "ib0". Default: that of the host's name, or of
        its default route if the name is on loopback.
    queue, account, walltime
        For every job. Write `walltime` as 12:00:00, 2-00:00:00, 90m or 12h.
    directives
        More options for every job, such as "--qos=long".
    setup
        Shell lines that every job runs first, such as "module load python".
    start_timeout
        How long a pass waits with no worker at all.
    submit_to
        The batch system of `scdimred submit`. Default: `cluster` if that is one, otherwise "slurm".
    restarts
        How often a submitted run may go back to the queue at its wall time.
    """

    workers: int | None = None
    memory: str | int | None = None
    scratch: Path | None = None
    cluster: Literal["threads", "local", "running", "slurm", "pbs", "sge", "lsf"] = "threads"
    threads: int = 1
    driver_threads: int | None = None
    address: str | None = None
    interface: str | None = None
    queue: str | None = None
    account: str | None = None
    walltime: str = "04:00:00"
    directives: Sequence[str] = ()
    setup: Sequence[str] = ()
    start_timeout: str = "2h"
    submit_to: Literal["slurm", "pbs", "sge", "lsf"] | None = None
    restarts: int = 10

    def __post_init__(self) -> None:
        with settings.on_this_thread(workers=self.workers, memory=self.memory):
            pass
        check_choice("compute.cluster", self.cluster, ("threads", "local", "running", *SYSTEMS))
        check_choice("compute.submit_to", self.submit_to, (None, *SYSTEMS))
        for name, least in (("threads", 1), ("driver_threads", 1), ("restarts", 0)):
            if (count := getattr(self, name)) is not None and count < least:
                raise InputError(f"compute.{name}={count} must be {least} or more.")
        if self.cluster == "threads" and (self.threads > 1 or self.driver_threads):
            raise InputError("Without a cluster, compute.workers is the number of threads. Set that, or a cluster.")
        if (self.cluster == "running") != (self.address is not None):
            raise InputError("To use a running scheduler, give both `cluster: running` and `address:` under compute.")
        if self.address is not None and not re.fullmatch(r"(tcp|tls)://\S+:\d+|/.+", self.address):
            raise InputError(f"compute.address={self.address!r} must be like tls://host:8786, or a file's full path.")
        if self.cluster in SYSTEMS and (self.workers is None or self.memory is None):
            raise InputError(f"cluster: {self.cluster} needs compute.workers, and compute.memory for each of them.")
        parse_duration(self.start_timeout, "compute.start_timeout")
        self.batch(self.submit_to)

    def batch(self, system: str | None = None) -> Batch:
        system = system or (self.cluster if self.cluster in SYSTEMS else "slurm")
        minutes = ceil(parse_duration(self.walltime, "compute.walltime") / 60)
        return Batch(system, minutes, self.queue, self.account, self.directives, self.setup)

    @contextmanager
    def apply(self, folder: Path) -> Iterator[None]:
        """Compute this way inside a `with` block. `folder` is the run's own, for the keys and logs of a cluster."""
        given: dict[str, Any] = {"workers": self.workers, "memory": self.memory, "scratch": self.scratch}
        memory = parse_memory(self.memory or settings.memory)
        workers = self.workers or max(settings.workers // self.threads, 1)
        if self.cluster == "local":
            given["workers"] = self.driver_threads or workers * self.threads
            if self.memory is None:  # half for the driver, and half for the workers
                given["memory"], memory = memory // 2, memory // (2 * workers)
        elif self.cluster != "threads":  # other nodes cannot see this one's temporary folder
            given |= {"workers": self.driver_threads, "scratch": self.scratch or folder / "scratch"}
        with (
            settings.on_this_thread(**{name: value for name, value in given.items() if value is not None}),
            self._client(folder, workers, memory) as client,
            using(client),
        ):
            yield

    def _client(self, folder: Path, workers: int, memory: int) -> AbstractContextManager[Any]:
        if self.cluster == "threads":
            return nullcontext()
        distributed = import_extra("distributed", "cluster")
        if self.address is not None:
            if self.address[0] == "/" and not Path(self.address).is_file():
                raise InputError(f"The scheduler file {self.address} does not exist. Start its scheduler first.")
            try:
                place = {"scheduler_file" if self.address[0] == "/" else "address": self.address}
                return distributed.Client(name=RUN_CLIENT, **place)
            except (OSError, TypeError) as error:  # TypeError: tls:// without keys
                raise InputError(
                    f"Cannot connect to the scheduler at {self.address}: {error}. Check that it runs, and that its "
                    "keys are in dask's config under distributed.comm.tls."
                ) from error
        from ...engine.cluster.run_cluster import private_cluster

        local = self.cluster == "local"
        return private_cluster(
            folder,
            None if local else self.batch(),
            workers=workers,
            threads=self.threads,
            memory=memory,
            interface=None if local else self.interface,
            patience=parse_duration(self.start_timeout, "compute.start_timeout"),
            preload=PRELOAD,
        )
