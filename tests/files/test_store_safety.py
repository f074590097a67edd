"""Outputs are whole or absent, inputs are never touched, and damage is named."""

import os
import shutil
import signal
import subprocess
import sys
import time

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from support import counts, dense

import scdimred as sd
from scdimred.io.verification import verify
from scdimred.io.write import atomic, zarr_sink

# One interpreter forks a conversion for each line that it is sent: a limit on the size of files, and an output.
CONVERTER = """
import os, resource, sys
import scdimred as sd
from scdimred.io.write import zarr_sink

zarr_sink.CHUNK_BYTES, sd.settings.workers = 1024, 1
sd.convert(sys.argv[1], sys.argv[2])
for line in sys.stdin:
    limit, path = line.rstrip().split(" ", 1)
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
        try:
            sd.convert(sys.argv[1], path, overwrite=True)
        except sd.InputError as error:
            os._exit(3 if "could not be written" in str(error) else 4)
        os._exit(0)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    print("ended", flush=True)
    sys.stdin.readline()  # until then, its process id stays taken
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def example(factor=1):
    obs = pd.DataFrame({"type": pd.Categorical(["a", "b", "c"] * 100), "depth": np.arange(300.0)})
    adata = ad.AnnData(sp.csr_matrix(factor * counts()), obs=obs.set_axis(obs.index.astype(str)), uns={"k": 3})
    adata.layers["dense"], adata.obsm["X_pca"] = counts() + 1, counts()[:, -5:]
    return adata


def content(adata):
    arrays = adata.X, adata.layers["dense"], adata.obsm["X_pca"]
    return [dense(each).tobytes() for each in arrays], adata.obs.to_csv(), adata.var.to_csv(), adata.uns["k"]


def files_in(path):
    return {each: each.read_bytes() for each in [path, *path.rglob("*")] if each.is_file()}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", 4096)
    sd.write(example(), tmp_path / "s.zarr")
    return tmp_path / "s.zarr"


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    """`convert(path, limit, kill_after)` gives the exit status of a conversion in another process."""
    folder = tmp_path_factory.mktemp("converter")
    example(2).write_h5ad(source := folder / "in.h5ad")
    before, command = source.read_bytes(), [sys.executable, "-W", "ignore", "-c", CONVERTER, source, folder / "a.zarr"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def convert(path, limit=2**40, kill_after=None):
            print(limit, path, file=server.stdin, flush=True)
            child, started = int(server.stdout.readline()), time.monotonic()
            if kill_after is not None:
                time.sleep(kill_after)
                os.kill(child, signal.SIGKILL)
            server.stdout.readline()
            convert.seconds = time.monotonic() - started
            print(file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield convert
    assert source.read_bytes() == before


def test_a_kill_leaves_the_old_output_or_the_new(tmp_path, converter):
    rng, old, new, killed = np.random.default_rng(0), content(example()), content(example(2)), 0
    assert converter(tmp_path / "fresh.zarr") == 0
    span = converter.seconds
    while killed < 20:
        path = tmp_path / ("a.zarr", "a.zarr", "a.h5ad", "fresh.zarr")[killed % 4]
        if path.name == "fresh.zarr":
            shutil.rmtree(path, ignore_errors=True)
        else:
            sd.write(example(), path, overwrite=True)
        status = converter(path, kill_after=rng.random() * span)
        killed, span = killed + (status == -signal.SIGKILL), span * (1.1 if status else 0.7)
        if path.exists() or path.name != "fresh.zarr":
            assert content(sd.read(path)) in ((old, new) if status else (new,))
    for name in (names := ["a.h5ad", "a.zarr", "fresh.zarr"]):
        assert converter(tmp_path / name) == 0
    assert sorted(each.name for each in tmp_path.iterdir()) == names


@pytest.mark.parametrize("name", ["a.zarr", "a.h5ad"])
@pytest.mark.parametrize("limit", [0, 100, 3000, 7000, 9000])
def test_a_full_disk_leaves_the_old_output(tmp_path, converter, name, limit):
    sd.write(example(), tmp_path / name)
    before = files_in(tmp_path)
    assert converter(tmp_path / name, limit * (1 if name == "a.zarr" else 50)) == 3
    assert files_in(tmp_path) == before


def test_random_damage_is_named_and_never_misread(store):
    rng, files = np.random.default_rng(0), files_in(store)
    truth, paths = content(example()), sorted(files)
    for trial in range(100):
        path = paths[rng.integers(len(paths))]
        altered, at = bytearray(files[path]), int(rng.integers(len(files[path])))
        altered[at] ^= 1 << int(rng.integers(8))
        path.write_bytes([altered, files[path][:at], bytes(len(altered)), b""][trial % 4])
        if trial % 4 == 3:
            path.unlink()
        try:
            assert content(sd.read(store)) == truth
        except sd.InputError as error:
            assert path.name == "zarr.json" or str(path.relative_to(store)) in str(error)
            with pytest.raises(sd.InputError, match=str(path.relative_to(store))):
                verify(store)
        path.write_bytes(files[path])
    assert "intact" in str(verify(store))


def test_verify_lists_every_damaged_file(store):
    (store / "obs/depth/c/0").unlink()
    shutil.copy(store / "X/data/c/0", store / "X/data/c/1")
    with pytest.raises(sd.InputError, match=r"(?s)X/data/c/1 .* another shard.*obs/depth/c/0 is missing"):
        verify(store)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
@pytest.mark.parametrize("number", [0, 1])
def test_a_lost_chunk_of_another_writer_is_refused(tmp_path, version, part, number):
    root = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=version)
    adata = ad.AnnData(sp.csr_matrix(counts()))
    for key in ("obs", "var"):
        ad.io.write_elem(root, key, pd.DataFrame(index=getattr(adata, key).index.astype(object)))
    x = root.create_group("X", attributes={"encoding-type": "csr_matrix", "shape": adata.shape})
    for name, step in (("data", 9000), ("indices", 9000), ("indptr", 100)):
        x.create_array(name, data=getattr(adata.X, name), chunks=(step,))
    assert "without error" in str(verify(path))
    (path / (key := f"X/{part}/{'c/' * (version == 3)}{number}")).unlink()
    for use in (lambda: sd.read(path).X.compute(), lambda: verify(path)):
        with pytest.raises(sd.InputError, match=f"{key} is missing"):
            use()


def test_a_store_replaced_after_opening_is_an_error(store):
    adata = sd.read(store)
    sd.write(example(2), store, overwrite=True)
    for array in (adata.X, adata.layers["dense"]):
        with pytest.raises(sd.InputError, match="changed or removed after it was opened"):
            array.compute()


def test_an_input_is_never_written(store, tmp_path):
    (tmp_path / "link.zarr").symlink_to(store)
    (tmp_path / "folder").symlink_to(tmp_path)
    adata, before = sd.read(store), files_in(store)
    for path in (store, tmp_path / "link.zarr", store / "X" / "a.zarr", tmp_path / "folder" / "s.zarr", tmp_path):
        for each in (adata, ad.AnnData(adata.X)):
            with pytest.raises(sd.InputError, match="would change the input"):
                sd.write(each, path, overwrite=True)
        with pytest.raises(sd.InputError, match="would change the input"):
            sd.convert(tmp_path / "link.zarr", path, overwrite=True)
    assert files_in(store) == before


def test_only_our_own_output_is_replaced_and_only_on_request(store, tmp_path):
    with pytest.raises(sd.InputError, match="overwrite=True"):
        sd.write(example(2), store)
    (store / "notes.txt").write_text("mine")
    zarr.create_group(tmp_path / "theirs.zarr")
    (tmp_path / "folder.h5ad" / "inner").mkdir(parents=True)
    (tmp_path / "thesis").write_text("mine")
    before = files_in(tmp_path)
    for name in ("s.zarr", "theirs.zarr", "folder.h5ad", "thesis"):
        with pytest.raises(sd.InputError, match="never replaced"):
            sd.write(example(2), tmp_path / name, overwrite=True)
    assert files_in(tmp_path) == before


def test_two_runs_do_not_mix(tmp_path):
    with atomic.atomic_output(tmp_path / "a.zarr") as work:
        work.write_text("first")
        with pytest.raises(sd.InputError, match="Another run"):
            sd.write(example(), tmp_path / "a.zarr")
    assert files_in(tmp_path) == {tmp_path / "a.zarr": b"first"}


def test_without_an_atomic_swap_the_old_output_comes_back(store, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
    sd.write(example(2), store, overwrite=True)
    (work := store.with_name(".s.zarr.partial-12345678")).mkdir()
    store.rename(work / "old")  # as a kill between the two renames leaves it
    with pytest.raises(sd.InputError, match="overwrite=True"):
        sd.write(example(), store)
    assert content(sd.read(store)) == content(example(2))
