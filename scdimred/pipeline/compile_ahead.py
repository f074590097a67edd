"""A second process for the first run after an install, which compiles the later steps' kernels while the run starts.

Compiling holds the GIL, so a thread would not help. The process runs those steps' algorithms on a few made-up cells,
and the run finds their kernels in the disk cache. It never sees the data, and the run compiles whatever it leaves.
"""

import gc
import os
import select
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_UN, lockf
from pathlib import Path
from tempfile import TemporaryFile

import llvmlite.binding
import numba
import numpy as np
import psutil

from .. import __version__
from ..engine.budget import RUNTIME
from ..engine.jit import KernelCache
from ..engine.settings import settings
from .stack import with_stack_room

BUDGET_SHARE = 0.5  # the second process ends once the two hold this much of the budget together
POLL_SECONDS = 0.02
EXIT_SECONDS = 2.0


@contextmanager
def compiling_ahead(workers: int | None, memory: int | str | None) -> Iterator[bool]:
    """Run the second process during a `with` block, and yield whether it started.

    It needs a spare core and room in the budget, and does not start once it has finished on this install.
    """
    with settings.on_this_thread(workers=workers, memory=memory):
        has_core, allowance = settings.workers > 1, int(BUDGET_SHARE * settings.memory)
    with ExitStack() as stack:
        # RuntimeError: no cache is writable. OSError: no file locks, or a limit on processes.
        with suppress(RuntimeError, OSError):
            if has_core and allowance >= 2 * RUNTIME and not _finished_mark().exists():
                stack.enter_context(_second_process(allowance))
        yield KernelCache.turns is not None


def _finished_mark() -> Path:
    """Return the file that the second process leaves when it finishes, named for the versions and the CPU."""
    parts = __version__, numba.__version__, sys.implementation.cache_tag, llvmlite.binding.get_host_cpu_name()
    return Path(KernelCache(compile_later_steps).cache_path, f"compiled-{'-'.join(map(str, parts))}")


@contextmanager
def _second_process(allowance: int) -> Iterator[None]:
    with TemporaryFile() as turns:
        lockf(turns, LOCK_UN)  # fails now, and not in a step, where the file system has no locks
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, (turns.fileno(), os.getpid(), allowance))],
            stdin=subprocess.PIPE,  # it closes when the run ends, even by SIGKILL, and that ends the process
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[turns.fileno()],
            process_group=0,  # or Ctrl-C could interrupt it as it saves
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        try:
            KernelCache.turns = turns
            yield
        finally:
            KernelCache.turns = None
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=EXIT_SECONDS)
            process.kill()
            process.wait()


def compile_later_steps() -> None:
    """Call the algorithms of the default steps after PCA, with the types that a run gives them.

    Leiden comes last: the run reaches UMAP, whose start needs most of its kernels, while this compiles the layout's.
    """
    from scipy.sparse import csr_matrix

    from ..clustering.leiden import leiden
    from ..graph.build import whole_graph
    from ..graph.layout import optimize_layout
    from ..matrix.matrix import Matrix
    from ..matrix.source import array_source
    from ..stats.moments import Groups
    from ..stats.ranks import exact_rank_sums

    points = np.random.default_rng(0).random((64, 2), np.float32)
    halves = Groups(np.arange(len(points), dtype=np.int32) % 2, 2)
    graph = whole_graph(points, 5, "euclidean", seed=0)[0].connectivities
    optimize_layout(graph, points.copy(), a=1.0, b=1.0, n_epochs=1)
    list(exact_rank_sums(Matrix.of(array_source("made-up cells", csr_matrix(points))), halves))
    leiden(graph)


def _exit_when_unwanted(run: int, allowance: int) -> None:
    """End this process when the run closes its pipe or needs the memory."""
    with suppress(psutil.Error):
        both = psutil.Process(), psutil.Process(run)
        while sum(each.memory_info().rss for each in both) < allowance:
            if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
                break
    with KernelCache.saving.lock:
        os._exit(0)


@with_stack_room
def _main(turns: int, run: int, allowance: int) -> None:
    threading.Thread(target=_exit_when_unwanted, args=(run, allowance), daemon=True).start()
    gc.disable()  # this process lives for seconds
    KernelCache.turns, settings.workers = os.fdopen(turns, "r+b"), 1
    compile_later_steps()
    _finished_mark().touch()
    os._exit(0)  # without freeing every object first


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
