"""dask's scheduler and worker, made safe for a shared machine: TLS only, and no HTTP server, which TLS would not cover.

`python -m scdimred.engine.cluster.servers TICKET DIGEST NAME` runs one worker. The ticket is a private JSON file with
the scheduler's address, the run's key and the worker's resources. A worker runs whatever its scheduler sends, so it
refuses a ticket whose SHA-256 is not DIGEST.
"""

import asyncio
import json
import logging
import os
import sys
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

import dask
from distributed import Scheduler, Security, Worker
from distributed.comm import get_address_host
from distributed.utils import get_ip, get_ip_interface

from ..settings import settings

CONNECT_WITHIN = 30  # seconds
DASK_CONFIG = {
    "distributed.scheduler.allowed-failures": 5,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.worker-saturation": 1.0,  # tasks are long, so none should wait behind another
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.admin.large-graph-warning-threshold": "1GB",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.profile.enabled": False,
    # Spill by the size of the waiting results. The rest of a worker's memory is budgeted, and pausing would free none.
    "distributed.worker.memory.target": 0.25,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
}


class ClosedScheduler(Scheduler):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class ClosedWorker(Worker):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


async def _work(ticket: dict[str, Any], name: str) -> None:
    """Run a worker that listens on one address: that of the interface, or the one that reaches the scheduler."""
    certificate, interface = ticket["certificate"], ticket["interface"]
    security = Security(
        require_encryption=True, tls_ca_file=certificate, tls_worker_cert=certificate, tls_worker_key=ticket["key"]
    )
    worker = await ClosedWorker(
        ticket["scheduler"],
        name=name,
        security=security,
        host=get_ip_interface(interface) if interface else get_ip(get_address_host(ticket["scheduler"])),
        nthreads=ticket["threads"],
        memory_limit=ticket["memory"],
        death_timeout=CONNECT_WITHIN,
    )
    while worker.status.name not in ("closing", "closed", "failed"):
        await asyncio.sleep(0.2)
    os._exit(0)  # the scheduler has gone: waiting for a running task would outlive the run


def main(ticket_file: str, digest: str, name: str) -> None:
    logging.getLogger("distributed").setLevel(logging.WARNING)
    try:
        content = Path(ticket_file).read_bytes()
    except FileNotFoundError:
        sys.exit(f"Cannot read {ticket_file}: the run is over, or this node does not share that folder.")
    if sha256(content).hexdigest() != digest:
        sys.exit(f"{ticket_file} is not as the run wrote it, so this worker does not start.")
    ticket = json.loads(content)
    for module in ticket["preload"]:
        import_module(module)
    settings.workers, settings.memory, settings.scratch = ticket["threads"], ticket["memory"], ticket["scratch"]
    with dask.config.set(DASK_CONFIG):
        asyncio.run(_work(ticket, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
