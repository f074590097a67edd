"""The cores and memory that this process has really been given."""

import os
from collections.abc import Iterator
from pathlib import Path


def core_limit() -> int:
    """Return the number of cores that CPU affinity, the cgroup quota and the Slurm allocation all allow."""
    from dask.system import cpu_count

    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(cpu_count(), int(allocated)) if allocated else cpu_count()


def memory_limit() -> int:
    """Return the bytes that physical memory, every enclosing cgroup and the Slurm allocation all allow."""
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_memory_limits(), *_slurm_memory_limits()])


def cgroup_memory_limits(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors. Slurm sets a job's limit on an ancestor."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, filename = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        group = Path(name.lstrip("/"))
        for file in (root / folder / filename for folder in (group, *group.parents)):
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def _slurm_memory_limits() -> Iterator[int]:
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    for variable, factor in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", cores)):
        if mebibytes := int(os.environ.get(variable, 0)):  # 0 means the whole node
            yield mebibytes * factor * 2**20
