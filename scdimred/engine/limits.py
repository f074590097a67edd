"""The cores and memory that this process has really been given."""

import os
import re
import resource
import subprocess
from collections.abc import Iterator
from math import ceil
from pathlib import Path

# The cores of a job on Slurm (two), SGE, PBS Pro, Torque and LSF.
CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC")
# Address space that is reserved and mostly unused: the libraries, and each thread's stack, heap and BLAS buffer.
RESERVED, RESERVED_PER_CORE = 300 * 2**20, 128 * 2**20

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_limit() -> int:
    """Return the number of cores that CPU affinity, every enclosing cgroup and the batch job all allow."""
    from dask.system import cpu_count

    allocated = filter(None, map(_count_in, CORE_VARIABLES))
    return min([cpu_count(), *cgroup_core_limits(), *allocated])


def memory_limit() -> int:
    """Return the bytes that physical memory, every enclosing cgroup, `ulimit` and the Slurm job all allow."""
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_memory_limits(), *_ulimits(), *_slurm_memory_limits()])


def cgroup_core_limits(membership: Path = MEMBERSHIP, mount: Path = CGROUPS) -> Iterator[int]:
    """Yield the CPU quotas of this process's cgroup and its ancestors, in whole cores."""
    for group in _cgroups("cpu", membership, mount):
        words = _words_in(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # otherwise "max" or -1
            yield ceil(int(words[0]) / int(words[1]))


def cgroup_memory_limits(membership: Path = MEMBERSHIP, mount: Path = CGROUPS) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors."""
    for group in _cgroups("memory", membership, mount):
        yield from (int(word) for word in _words_in(group, "memory.max", "memory.limit_in_bytes") if word.isdigit())


def _cgroups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """Yield the folders of our cgroup and its ancestors, in version 1 and 2. Slurm sets its limits on an ancestor."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = mount / controller if controllers else mount, Path(name.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _words_in(folder: Path, *names: str) -> list[str]:
    return [word for name in names if os.access(folder / name, os.R_OK) for word in (folder / name).read_text().split()]


def _count_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _ulimits() -> Iterator[int]:
    """Yield the memory that `ulimit -d` and `ulimit -v` leave. SGE's h_data and h_vmem set these."""
    data, addresses = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    if data != resource.RLIM_INFINITY:
        yield data
    if addresses != resource.RLIM_INFINITY:
        yield max(addresses - RESERVED - RESERVED_PER_CORE * core_limit(), addresses // 2)


def _slurm_memory_limits() -> Iterator[int]:
    per_node, per_core = _slurm_size("SLURM_MEM_PER_NODE"), _slurm_size("SLURM_MEM_PER_CPU")
    if per_node and per_core:  # one is inherited from where the job was submitted, and only Slurm knows which
        job = subprocess.getoutput('scontrol show job "${SLURM_JOB_ID:?}"')
        per_node = 0 if "MinMemoryCPU=" in job else per_node
    if limit := per_node or per_core * max(_count_in("SLURM_CPUS_ON_NODE"), 1):  # 0 means the whole node
        yield limit


def _slurm_size(variable: str) -> int:
    """Return the bytes in a variable such as "4096" or "4G", or 0 if it holds no size."""
    size = re.fullmatch(r"(\d+)([KMGT]?)B?", os.environ.get(variable, "").upper())
    return int(size[1]) * 1024 ** (1 + "KMGT".index(size[2] or "M")) if size else 0
