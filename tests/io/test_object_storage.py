"""Stores by URL, from a real S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from support import counts, dense, logged

import scdimred as sd
from scdimred.files.results import write_result
from scdimred.io.storage import zarr_chunks
from scdimred.io.verification import verify
from scdimred.io.write import zarr_sink

KEYS = {"accessKey": "dummy", "secretKey": "secret"}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def client(endpoint):
    from obstore.store import S3Store

    options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return S3Store("bucket", endpoint=endpoint, access_key_id="dummy", secret_access_key="secret", **options)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    pytest.importorskip("obstore")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS as the S3 server: see .ci/install-s3")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    options = dict(zip(names, free_ports(len(names)), strict=True))
    options |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0, "master.telemetry": "false"}
    options |= {"dir": folder, "s3.config": folder / "s3.json", "master.peers": "none", "master.volumeSizeLimitMB": 16}
    options |= {"volume.max": 32, "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    url, log = f"http://127.0.0.1:{options['s3.port']}", folder / "log"
    with (
        pytest.MonkeyPatch.context() as patch,
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env={"PATH": os.environ["PATH"]}, stdout=output, stderr=output) as server,
    ):
        try:
            for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
                patch.delenv(name)
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                with suppress(Exception):  # until it is up; the first object makes the bucket
                    client(url).put("ready", b"yes")
                    break
                time.sleep(0.2)
            assert client(url).get("ready").bytes() == b"yes"
            yield url
        finally:
            server.kill()
            for part in ("s3", "master", "volume", "filer"):
                Path(f"/tmp/seaweedfs-{part}-grpc-{options[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(zarr_chunks, "MOST_CHUNKS_AHEAD", 5)  # so that batches straddle shards
    return client(endpoint)


def upload(bucket, store):
    for path in store.rglob("*"):
        if path.is_file():
            bucket.put(str(path.relative_to(store.parent)), path.read_bytes())


def example():
    return ad.AnnData(sp.csr_matrix(counts()), layers={"dense": counts()}, obs={"depth": np.arange(300)})


@pytest.mark.parametrize("name", ["ours.zarr", "anndata.zarr"])
def test_a_store_opens_by_url(bucket, name, tmp_path):
    (sd.write if name == "ours.zarr" else ad.AnnData.write_zarr)(example(), tmp_path / name)
    upload(bucket, tmp_path / name)
    adata = sd.read(f"s3://bucket/{name}")
    np.testing.assert_array_equal(dense(adata.layers["dense"]), counts())
    assert adata.obs["depth"].tolist() == list(range(300))
    assert verify(f"s3://bucket/{name}").n_arrays >= 7
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    write_result(adata, tmp_path / "result.zarr")
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for copy in (None, tmp_path / name)[: 1 + (name == "ours.zarr")]:
        np.testing.assert_allclose(dense(sd.read(tmp_path / "result.zarr", input=copy).X), logged(counts()), rtol=1e-5)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1000)], ids=["lost", "cut"])
def test_damage_is_named(bucket, damage, tmp_path):
    sd.write(example(), store := tmp_path / f"{tmp_path.name}.zarr")
    damage(store / "X/data/c/1")
    upload(bucket, store)
    with pytest.raises(sd.InputError, match="X/data/c/1 is"):
        sd.read(f"s3://bucket/{store.name}").X.compute()


def test_wrong_addresses_and_credentials_are_explained(bucket, monkeypatch):
    with pytest.raises(sd.InputError, match="not a whole zarr store"):
        sd.read("s3://bucket/absent.zarr")
    with pytest.raises(sd.InputError, match="outputs go to a file system"):
        sd.write(example(), "s3://bucket/out.zarr")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(sd.InputError, match="credentials"):
        sd.read("s3://bucket/ours.zarr")


def test_the_missing_extra_is_named(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(sd.InputError, match=r"\[cloud\]"):
        sd.read("s3://bucket/other.zarr")


def test_a_chunk_replaced_after_opening_is_refused(bucket, tmp_path):
    example().write_zarr(store := tmp_path / "edited.zarr")
    upload(bucket, store)
    adata = sd.read("s3://bucket/edited.zarr")
    time.sleep(1.1)  # S3 gives dates in whole seconds
    chunk = next(path for path in (store / "X/data").rglob("0") if path.is_file())
    bucket.put(str(chunk.relative_to(tmp_path)), chunk.read_bytes())
    with pytest.raises(sd.InputError, match="changed or removed after it was opened"):
        dense(adata.X)
