"""Stores on servers that cannot list files: static web servers, and a bucket that answers 403 for absent keys."""

import os
import re
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import zarr
from support import dense
from support.runs import typed_cells

import scdimred as sd
from scdimred.cli import main
from scdimred.io.input_digests import stamp
from scdimred.io.storage.locations import UrlLocation

pytest.importorskip("obstore")
CELLS = typed_cells(60, 30)


class PythonServer(SimpleHTTPRequestHandler):
    """What `python -m http.server` runs. It ignores ranges, and answers PROPFIND with 501."""

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):  # the client hangs up once it has the bytes that it wants
            super().handle()


class WebServer(PythonServer):
    """A server with ranges, which answers PROPFIND with 404."""

    def do_PROPFIND(self):
        self.send_error(404)

    def do_GET(self):
        path, wanted = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if not wanted or not path.is_file():
            return super().do_GET()
        start, whole = int(wanted[1]), path.read_bytes()
        part = whole[start : int(wanted[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        self.wfile.write(part)


class Bucket(WebServer):
    """S3 for a user who may get objects but not list them: anything but an existing object is 403."""

    def send_head(self):
        return super().send_head() if Path(self.translate_path(self.path)).is_file() else self.send_error(403)

    def end_headers(self):
        path = Path(self.translate_path(self.path))
        self.send_header("ETag", f'"{path.stat().st_mtime if path.is_file() else 0}"')
        super().end_headers()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a server on loopback, and return the URL of `tmp_path / "bucket"`."""
    servers = []
    (tmp_path / "bucket").mkdir()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def start(handler):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)))
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")  # so that no credentials are sought
        return "s3://bucket" if handler is Bucket else f"{endpoint}/bucket"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def write_store(path, writer):
    if writer == "ours":
        return sd.write(CELLS, path)
    root = zarr.create_group(path, zarr_format=writer)
    ad.io.write_elem(root, "/", CELLS)
    zarr.consolidate_metadata(path)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("handler", "writer"), [(PythonServer, "ours"), (WebServer, 3), (Bucket, "ours"), (Bucket, 2)])
def test_a_run_on_a_server_that_lists_nothing(handler, writer, serve, tmp_path):
    write_store(store := tmp_path / "bucket/a.zarr", writer)
    url = f"{serve(handler)}/a.zarr"
    (config := tmp_path / "run.yaml").write_text(f"input: {url}\noutput: out\nsteps: [log1p]\n")
    assert main(["run", str(config)]) == 0
    result = sd.read(tmp_path / "out/result.zarr", input=store if handler is PythonServer else None)
    np.testing.assert_allclose(dense(result.X), np.log1p(dense(CELLS.X)), rtol=1e-6)
    assert list(result.obs["cell_type"]) == list(CELLS.obs["cell_type"])
    before = stamp(url)
    os.utime(next(path for path in (store / "X/data").rglob("0") if path.is_file()), (1e9, 1e9))
    assert stamp(url) != before


@pytest.mark.parametrize("handler", [PythonServer, WebServer])
def test_ranges_of_a_large_file(handler, serve, tmp_path):
    (tmp_path / "bucket/shard").write_bytes(content := np.random.default_rng(0).bytes(5_000_000))
    with UrlLocation(serve(handler)).reader() as reader:
        for part in (slice(0, 1), slice(1_500_000, 3_700_001), slice(-20, None), slice(4_999_990, 6_000_000)):
            assert reader.read("shard", part).tobytes() == content[part]


@pytest.mark.parametrize("handler", [WebServer, Bucket])
def test_a_store_that_nothing_lists_is_refused(handler, serve, tmp_path):
    ad.io.write_elem(zarr.create_group(tmp_path / "bucket/a.zarr", zarr_format=2), "/", CELLS)
    with pytest.raises(sd.InputError, match=r"cannot be listed.*consolidate_metadata"):
        sd.read(f"{serve(handler)}/a.zarr")


def test_access_that_ends_is_not_taken_for_an_absent_chunk(serve, tmp_path):
    write_store(store := tmp_path / "bucket/a.zarr", 2)
    location = UrlLocation(f"{serve(Bucket)}/a.zarr")
    assert location.read("X/data/99") is None
    store.rename(tmp_path / "elsewhere")  # every key now gets 403
    with pytest.raises(sd.InputError, match="credentials"):
        location.read("X/data/0")


@pytest.mark.parametrize("name", ["a.h5ad", "a.h5ad?download=1", "a.csv.gz", "12345"])
def test_only_zarr_is_read_from_a_url(name, serve, tmp_path, capsys):
    CELLS.write_h5ad(tmp_path / "bucket" / name.partition("?")[0])
    assert main(["run", f"{serve(WebServer)}/{name}", "--out", str(tmp_path / "out")]) == 2
    assert re.search("Only (a )?zarr (store )?can be read from a URL", capsys.readouterr().err)
