"""The same results from any thread and after a fork, and no trace left in the process."""

import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import anndata as ad
import matplotlib as mpl
import numpy as np
import pytest
from support import shared
from support.runs import PREPROCESSING, metrics_in, typed_cells, write_cells
from threadpoolctl import threadpool_info, threadpool_limits

import scdimred as sd
from scdimred.engine import blas
from scdimred.engine.blas import one_blas_thread
from scdimred.engine.cluster.client import active_client
from scdimred.engine.progress import log
from scdimred.engine.threads import thread_map
from scdimred.io.storage.locations import UrlLocation
from scdimred.pipeline.config.compute import Compute
from scdimred.pipeline.runs import execution

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
inherited = {}


def blas_threads(_=None):
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def in_a_fork(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(timeout=120)


@pytest.fixture
def two_blas_threads():
    """Set by the main thread, which threadpoolctl 3.8 then takes for the only one that may."""
    with one_blas_thread():
        pass
    with threadpool_limits(2, "blas"):
        yield


def _components():
    adata = inherited["adata"].copy()
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    sd.pp.pca(adata, n_comps=5)
    return adata.obsm["X_pca"]


@pytest.mark.parametrize("form", ["memory", "cells.h5ad", "cells.zarr", "plain.zarr"])
def test_passes_run_after_a_fork(tmp_path, monkeypatch, form):
    adata = typed_cells(10_000, 20)
    if form != "memory":
        (ad.AnnData.write_zarr if form == "plain.zarr" else sd.write)(adata, tmp_path / form)
        adata = sd.read(tmp_path / form)
    monkeypatch.setitem(inherited, "adata", adata)
    with sd.settings.override(workers=2):
        expected = _components()
        np.testing.assert_array_equal(in_a_fork(_components), expected)


def _read_the_url():
    return sd.read(inherited["url"]).n_obs


def test_a_fork_refuses_a_url_that_it_would_wait_for_for_ever(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    sd.write(typed_cells(), tmp_path / "cells.zarr")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(inherited, "url", f"http://127.0.0.1:{server.server_port}/cells.zarr")
        try:
            assert UrlLocation(inherited["url"]).read("zarr.json") is not None
            with pytest.raises(sd.InputError, match="spawn"):
                in_a_fork(_read_the_url)
        finally:
            server.shutdown()


def test_a_fork_is_free_of_the_blas_limit_of_other_threads(two_blas_threads):
    with ThreadPoolExecutor(1) as other:
        other.submit((holding := one_blas_thread()).__enter__).result()
        assert in_a_fork(blas_threads) == {2}
        other.submit(holding.__exit__, None, None, None).result()


def test_the_cluster_of_a_run_is_not_used_by_a_fork_or_another_thread(tmp_path):
    with Compute(cluster="local", workers=1).apply(tmp_path):
        assert active_client() is not None
        assert on_another_thread(active_client) is None
        assert in_a_fork(active_client) is None


@pytest.mark.parametrize("read", [sd.read, ad.read_h5ad])
def test_the_same_bits_on_any_thread(two_blas_threads, read):
    def clustered(adata):
        sd.pp.normalize_total(adata, target_sum=1e4)
        sd.pp.log1p(adata)
        sd.pp.highly_variable_genes(adata, n_top_genes=1000)
        sd.pp.pca(adata)
        sd.pp.neighbors(adata)
        sd.tl.leiden(adata)
        return adata

    path = shared("labelled/pbmc3k.h5ad")
    here, there = clustered(read(path)), on_another_thread(clustered, read(path))
    np.testing.assert_array_equal(here.obsm["X_pca"], there.obsm["X_pca"])
    assert here.obs["leiden"].equals(there.obs["leiden"]) and blas_threads() == {2}


def test_the_blas_limit_holds_on_every_thread_until_the_last_has_left(two_blas_threads):
    with sd.settings.override(workers=2):
        assert on_another_thread(thread_map, blas_threads, range(2)) == [{1}, {1}]
    with ThreadPoolExecutor(1) as other:
        with one_blas_thread():
            other.submit((holding := one_blas_thread()).__enter__).result()
        assert other.submit(blas_threads).result() == {1}
        other.submit(holding.__exit__, None, None, None).result()
    assert blas_threads() == {2}


def test_the_blas_limit_and_the_settings_are_restored_after_ctrl_c_at_any_moment(two_blas_threads):
    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:  # where Python looks for signals
            raise KeyboardInterrupt

    before = repr(sd.settings)
    for moment in count():
        events = count()
        try:
            sys.setprofile(interrupt)
            with one_blas_thread(), sd.settings.override(workers=77):
                pass
            sys.setprofile(None)
        except KeyboardInterrupt:
            pass
        assert blas_threads() == {2} and repr(sd.settings) == before
        if next(events) <= moment:
            break
    assert moment > 20


def test_an_override_on_the_main_thread_covers_others_and_one_elsewhere_does_not():
    def workers(_=None):
        return sd.settings.workers

    def overridden():
        with sd.settings.override(workers=3):
            return thread_map(workers, range(3)), on_another_thread(workers)

    before = workers()
    with sd.settings.override(workers=5):
        assert on_another_thread(overridden) == ([3, 3, 3], 5)
        sd.settings.workers = 6
        assert on_another_thread(workers) == 6
    assert workers() == before


def test_runs_on_three_threads_do_not_see_each_other(tmp_path, monkeypatch):
    cells, together, seen = write_cells(tmp_path / "cells.h5ad"), threading.Barrier(3, timeout=120), {}
    take_step = execution.take_step

    def in_step_with_the_others(step, state):
        with execution.noting(state.notices):
            together.wait()
            thread_map(lambda _: log.info(f"On {sd.settings.workers} workers"), range(2))
            seen[sd.settings.workers] = sd.settings.memory, sd.settings.scratch.parent
            together.wait()
        take_step(step, state)

    def run(n):
        compute = {"workers": n, "memory": f"{n + 2}GB", "scratch": tmp_path / f"scratch {n}"}
        return sd.run({"input": cells, "output": tmp_path / str(n), "compute": compute, "steps": PREPROCESSING})

    monkeypatch.setattr(execution, "take_step", in_step_with_the_others)
    before, style = repr(sd.settings), mpl.rcParams["font.size"]
    with ThreadPoolExecutor(2) as pool:
        others = pool.map(run, (2, 3))
        results = [run(1), *others]
    assert repr(sd.settings) == before and mpl.rcParams["font.size"] == style
    assert seen == {n: ((n + 2) * 10**9, tmp_path / f"scratch {n}") for n in (1, 2, 3)}
    for n, result in enumerate(results, 1):
        assert [each for each in metrics_in(tmp_path / str(n))["notices"] if "workers" in each] == [f"On {n} workers"]
        np.testing.assert_array_equal(result.obsm["X_pca"], results[0].obsm["X_pca"])


_IMPORTING = """
import copy, gc, importlib, logging, os, pkgutil, signal, sys, threading, warnings
import dask, distributed, numba, numpy, scipy.linalg, scipy.sparse, threadpoolctl

def state():
    loggers = [logging.root, *map(logging.getLogger, ("dask", "distributed", "numba"))]
    return (
        [(each.level, each.handlers[:], each.filters[:]) for each in loggers], copy.deepcopy(dask.config.config),
        dict(os.environ), gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), warnings.filters[:],
        {name: repr(value) for name, value in vars(numba.config).items() if name.isupper()}, numpy.geterr(),
        threadpoolctl.threadpool_info(), signal.getsignal(signal.SIGINT), threading.active_count(),
    )

logging.getLogger("scdimred").setLevel(int(sys.argv[1]))
before = state()
import scdimred.engine
for module in pkgutil.walk_packages(scdimred.engine.__path__, "scdimred.engine."):
    importlib.import_module(module.name)
assert state() == before
scdimred.engine.progress.log.info("a notice")
scdimred.engine.progress.log.warning("a warning")
"""


@pytest.mark.parametrize(
    ("level", "told"), [(logging.NOTSET, "a notice\na warning\n"), (logging.WARNING, "a warning\n")]
)
def test_importing_the_engine_changes_nothing_of_others(level, told):
    done = subprocess.run([sys.executable, "-c", _IMPORTING, str(level)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, told)


def test_no_task_searches_the_libraries_while_another_may_import(monkeypatch):
    def task(number):
        monkeypatch.setitem(sys.modules, f"just_imported_{number}", sys)
        with blas.one_blas_thread():
            return blas._loaded_libraries.cache_info().misses

    with sd.settings.override(workers=2), blas.one_blas_thread():
        searches = blas._loaded_libraries.cache_info().misses
        assert set(thread_map(task, range(8))) == {searches}
