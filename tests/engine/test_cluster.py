"""Reductions on dask.distributed, with real worker processes on loopback."""

import os
import pickle
import signal
import socket
import ssl
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Security
from distributed.comm import get_address_host_port
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_form, counts
from support.batch_systems import wait_until, write_counts

import scdimred as sd
from scdimred.adapter.lazy.array import matrix_in
from scdimred.adapter.values.matrices import matrix_of
from scdimred.engine.cluster.broadcast import Broadcast, TaskUnpickler
from scdimred.engine.cluster.client import active_client
from scdimred.engine.cluster.subtrees import (
    LARGE_PARTIAL,
    MOST_LARGE_RESULTS,
    MOST_LEAVES,
    TASKS_AHEAD,
    cut_into_subtrees,
)
from scdimred.engine.merge_tree import MergeTree
from scdimred.engine.reduce import tree_reduce
from scdimred.engine.saving.checkpoints import Journal
from scdimred.engine.saving.save_meter import Meter
from scdimred.engine.scratch import ScratchArray
from scdimred.matrix.scan import load_dense, scan
from scdimred.pipeline.config.compute import Compute

N_CELLS = 20_000  # five partitions


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_counts(tmp_path_factory.mktemp("data") / "counts.h5ad", N_CELLS)


def pcs(adata, **options):
    sd.pp.filter_cells(adata, min_genes=75)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=100)
    sd.pp.scale(adata, max_value=10)
    sd.pp.pca(adata, n_comps=10, **options)
    return np.asarray(adata.obsm["X_pca"])


@pytest.fixture(scope="module")
def threaded(data):
    assert active_client() is None
    return {solver: pcs(sd.read(data), svd_solver=solver) for solver in ("covariance_eigh", "randomized")}


def bracketed(n_tasks, leaf=str, **options):
    """A reduction whose result spells out the order of its merges."""
    return tree_reduce(
        n_tasks,
        lambda number: lambda: (leaf(number), ()),
        lambda left, right: f"({left} {right})",
        lambda number, rows: None,
        label="",
        task_bytes=0,
        **options,
    )


def expected_brackets(first, stop):
    if stop - first == 1:
        return str(first)
    middle = first + (1 << (stop - first - 1).bit_length() - 1)
    return f"({expected_brackets(first, middle)} {expected_brackets(middle, stop)})"


class TestLocalCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def client(threaded, tmp_path_factory):
        with Compute(cluster="local", workers=2, memory="2GB").apply(tmp_path_factory.mktemp("run")):
            active_client().wait_for_workers(2, timeout=120)
            yield active_client()

    @pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
    def test_same_bits_as_threads(self, client, data, threaded, solver):
        assert np.array_equal(pcs(sd.read(data), svd_solver=solver), threaded[solver])

    @pytest.mark.parametrize("partial_bytes", [0, LARGE_PARTIAL])
    @pytest.mark.parametrize("n_tasks", [2, 7, 64, 301])
    def test_merges_follow_the_fixed_tree(self, client, n_tasks, partial_bytes):
        assert bracketed(n_tasks, partial_bytes=partial_bytes) == expected_brackets(0, n_tasks)

    def test_files_are_read_by_the_workers(self, client, data):
        readers = scan(matrix_in(sd.read(data).X), lambda part: [os.getpid()], label="")
        assert set(readers) == set(client.run(os.getpid).values())

    @pytest.mark.parametrize("form", ["csr", "dense", "dask"])
    def test_a_matrix_in_memory_stays_here(self, client, form, tmp_path):
        readers = scan(matrix_of(as_form(counts(9000), form, tmp_path)), lambda part: [os.getpid()], label="")
        assert len(readers) > 1 and set(readers) == {os.getpid()}

    def test_workers_write_scratch_rows_themselves(self, client, data):
        class Unwritable(ScratchArray):
            def __setitem__(self, rows, values, driver=os.getpid()):  # noqa: B008
                assert os.getpid() != driver
                ScratchArray.__setitem__(self, rows, values)

        out, column = Unwritable((N_CELLS, 200), "f4"), np.zeros(N_CELLS)
        scan(
            matrix_in(sd.read(data).X),
            lambda part: (None, load_dense(part), part.row_numbers()),
            into=[out, column],
            label="",
        )
        assert np.array_equal(out[:], counts(N_CELLS)) and np.array_equal(column, np.arange(N_CELLS))

    def test_a_store_written_on_a_cluster_is_whole(self, client, data, tmp_path):
        sd.write(sd.read(data), tmp_path / "copy.zarr")
        assert np.array_equal(load_dense(matrix_in(sd.read(tmp_path / "copy.zarr").X)), counts(N_CELLS))

    def test_a_file_that_workers_cannot_see_is_named(self, client):
        only_here = Path(f"/proc/self/task/{os.getpid()}")
        with pytest.raises(sd.InputError, match=f"cannot see {only_here}.*every node"):
            bracketed(4, lambda number: only_here.name)

    def test_workers_keep_a_cache_between_passes(self, client, tmp_path):
        matrix = matrix_in(as_form(counts(9000), "csr file", tmp_path).X)
        cached = matrix.cached(0)
        for _ in range(3):  # then each worker holds nearly every partition that it can be dealt
            load_dense(cached)
        held = scan(cached, lambda part: [len(part.cache._partitions)], label="")
        assert min(held) >= 1 and not cached.cache._partitions
        assert np.array_equal(load_dense(cached), counts(9000))

    def test_a_bad_value_is_named_as_on_threads(self, client, tmp_path):
        values = counts(9000)
        values[8999, 7] = np.nan
        with pytest.raises(sd.InputError, match=r"NaN at .*8999"):
            sd.pp.filter_cells(as_form(values, "csr file", tmp_path), min_genes=1)

    def test_a_cached_partition_goes_to_the_worker_that_had_it(self, client, data):
        def reader(part):
            time.sleep(0.2 * (part.rows[0] == slow_row))  # left to itself, dask would now place the rest otherwise
            return [os.getpid()]

        cached, readers = matrix_in(sd.read(data).X).cached(0), []
        stealing = client.cluster.scheduler.extensions["stealing"]  # dask may move a task from a busy worker
        client.sync(stealing.stop)
        try:
            for slow_row in (0, 8192, 0, 8192):  # noqa: B007
                readers.append(scan(cached, reader, label=""))
        finally:
            client.sync(stealing.start)
        assert len(set(readers[0])) == 2 and readers == [readers[0]] * 4

    @pytest.mark.parametrize("partial_bytes", [0, LARGE_PARTIAL])
    def test_a_long_pass_holds_little_at_a_time_and_nothing_afterwards(self, client, partial_bytes):
        made, delivered, ahead, driver, merges_here = set(), [], [], os.getpid(), []

        def task(number):
            made.add(number)
            return partial(tuple, (1, number))

        def merge(left, right):
            if os.getpid() == driver:
                merges_here.append(1)
            return left + right

        def deliver(number, rows):
            delivered.append(rows)
            ahead.append(len(made) - len(delivered))

        assert tree_reduce(2000, task, merge, deliver, label="", task_bytes=0, partial_bytes=partial_bytes) == 2000
        assert sorted(delivered) == list(range(2000))
        assert max(ahead) <= (2 * 64 if partial_bytes else 2 * TASKS_AHEAD * MOST_LEAVES)
        assert len(merges_here) < MOST_LARGE_RESULTS or not partial_bytes
        wait_until(lambda: not client.cluster.scheduler.tasks, 30)

    @pytest.mark.parametrize("partial_bytes", [0, LARGE_PARTIAL])
    def test_a_broken_pass_resumes_from_its_checkpoint(self, client, tmp_path, partial_bytes):
        def leaf(number):
            if number == 40 and not (tmp_path / "mended").exists():
                time.sleep(1)
                raise ArithmeticError
            (tmp_path / f"ran {number}").touch()
            return str(number)

        with Journal(tmp_path / "journal", Meter(), lambda tasks: "the same").active():
            with pytest.raises(ArithmeticError):
                bracketed(64, leaf, partial_bytes=partial_bytes)
            (tmp_path / "mended").touch()
            for path in tmp_path.glob("ran *"):
                path.unlink()
            assert bracketed(64, leaf, partial_bytes=partial_bytes) == expected_brackets(0, 64)
        assert (tmp_path / "ran 40").exists() and len(list(tmp_path.glob("ran *"))) <= 32

    def test_only_tls_on_loopback_listens(self, client):
        for pid in (os.getpid(), *client.run(os.getpid).values()):
            listening = [each.laddr for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
            assert [address.ip for address in listening] == ["127.0.0.1"]
        assert all(each.startswith("tls://") for each in (client.scheduler.address, *client.nthreads()))

    @pytest.mark.parametrize("keys", ["none", "another run's"])
    def test_a_client_without_the_keys_cannot_connect(self, client, keys):
        address = client.scheduler.address
        address, security = (address.replace("tls", "tcp"), None) if keys == "none" else (address, Security.temporary())
        with pytest.raises(OSError):
            Client(address, security=security, timeout=1, set_as_default=False)
        with Client(client.scheduler.address, security=client.security, set_as_default=False) as with_keys:
            assert len(with_keys.nthreads()) == 2

    def test_the_scheduler_demands_a_certificate(self, client):
        context = ssl.create_default_context(cadata=client.security.tls_ca_file)  # trusts it, but has no key
        with (
            socket.create_connection(get_address_host_port(client.scheduler.address), 30) as plain,
            context.wrap_socket(plain, server_hostname="dask-internal") as secured,
        ):
            try:
                greeting = secured.recv(1)
            except (ssl.SSLError, ConnectionResetError):
                greeting = b""
        assert greeting == b""

    def test_a_running_scheduler_is_used_and_left_running(self, client, tmp_path):
        keys = {"ca-file": client.security.tls_ca_file}
        keys["client"] = {"cert": client.security.tls_client_cert, "key": client.security.tls_client_key}
        running = Compute(cluster="running", address=client.scheduler.address)
        with (
            dask.config.set({f"distributed.comm.tls.{key}": each for key, each in keys.items()}),
            running.apply(tmp_path),
        ):
            assert active_client() is not client and sd.settings.scratch == tmp_path / "scratch"
            assert bracketed(9) == expected_brackets(0, 9)
        assert active_client() is client and len(client.nthreads()) == 2

    def test_killed_workers_are_replaced_and_their_work_redone(self, client, tmp_path):
        before = set(client.run(os.getpid).values())

        def leaf(number):
            if number >= 100 and os.getpid() in before:
                os.kill(os.getpid(), signal.SIGKILL)
            return str(number)

        assert bracketed(301, leaf, partial_bytes=LARGE_PARTIAL) == expected_brackets(0, 301)
        assert before.isdisjoint(client.run(os.getpid).values())


def test_workers_end_with_a_driver_that_is_killed(tmp_path):
    script = """if True:
        import os, pathlib, signal, sys, time
        from scdimred.engine.cluster.client import active_client
        from scdimred.pipeline.config.compute import Compute
        with Compute(cluster="local", workers=1).apply(pathlib.Path(sys.argv[1])):
            print(active_client().submit(os.getpid).result(), flush=True)
            busy = active_client().submit(time.sleep, 600)
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    pid = int(subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True).stdout)
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 30)


def test_a_worker_runs_only_as_many_tasks_as_fit_its_memory(tmp_path):
    def leaf(number):
        (tmp_path / f"running {number}").touch()
        time.sleep(0.2)
        running = len(list(tmp_path.glob("running *")))
        time.sleep(0.05)
        (tmp_path / f"running {number}").unlink()
        return running, ()

    def most_at_once(task_bytes):
        return tree_reduce(3, lambda n: partial(leaf, n), max, lambda *_: None, label="", task_bytes=task_bytes)

    with Compute(cluster="local", workers=1, threads=3, memory="2GB").apply(tmp_path):
        assert most_at_once(10**9) == 1 < most_at_once(10**6)


def test_a_task_carries_only_what_is_its_own(data):
    adata = sd.read(data)
    sd.pp.scale(adata)
    matrix, loadings = matrix_in(adata.X), np.ones((200, 500))
    function = partial(np.dot, loadings)
    tasks = [partial(function, matrix.partition(rows)) for rows in matrix.partitions()]
    broadcast = Broadcast(tasks[0], tasks[-1])
    assert len(broadcast.dumps(tasks[2])) < 1000 < loadings.nbytes < len(broadcast.pickled)
    assert broadcast.paths() == [data]
    arrived = TaskUnpickler(broadcast.dumps(tasks[2]), pickle.loads(broadcast.pickled)).load()
    assert np.array_equal(load_dense(arrived.args[-1]), load_dense(tasks[2].args[-1]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 4000), st.integers(1, 256), st.sampled_from([0, 0.1]), st.integers(0, 9))
def test_every_missing_task_is_in_one_whole_subtree(n_tasks, n_threads, share_done, seed):
    tree, done = (
        MergeTree(n_tasks, lambda left, right: f"({left} {right})"),
        np.random.default_rng(seed).random(n_tasks),
    )
    for leaf in np.flatnonzero(done < share_done).tolist():
        tree.add(leaf, str(leaf))
    subtrees = list(cut_into_subtrees(tree, lambda: n_threads))
    assert [leaf for node in subtrees for leaf in tree.leaves(node)] == [*np.flatnonzero(done >= share_done)]
    for level, index in subtrees:
        leaves = tree.leaves((level, index))
        assert len(leaves) <= MOST_LEAVES
        tree.add(index, expected_brackets(leaves.start, leaves.stop), level)
    assert tree.root() == expected_brackets(0, n_tasks)
