"""Access to the files of a zarr store in a folder, in a zip archive or at a URL."""

import os
import re
import struct
import time
import zipfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from ...engine.progress import log
from ...engine.read_meter import note_read
from ...errors import InputError, import_extra
from ...matrix.block import Buffers
from .input_file import InputFile, start_fetching

WHOLE = slice(0, None)
ROOT_FILES = ("zarr.json", ".zgroup")
REQUESTS_IN_FLIGHT = 8  # for each reader of a URL


class FileReader(NamedTuple):
    """One thread's access to the files. Both take a key and a slice of bytes, which may start from the end."""

    # Returns None for a missing file, and fewer bytes for a short one. The result is valid until the next call.
    read: Callable[[str, slice], np.ndarray | None]
    # Starts to fetch what will be read soon.
    prefetch: Callable[[str, slice], None] = lambda key, part: None


class Location(ABC):
    """The place where a store's files are. It holds no open file, so it can be sent to a cluster's workers."""

    name: str
    _opened_at: float = float("inf")  # in nanoseconds; a file that is newer is refused

    def refuse_later_changes(self) -> None:
        """From now on, refuse to read a file that is newer than this moment."""
        # A file server's clock may be ahead of ours. The root's metadata, which is written last, shows how far.
        self._opened_at = max(time.time_ns(), *map(self._change_time, ROOT_FILES))

    def _change_time(self, key: str) -> float:
        """Return when a file last changed, in nanoseconds by its server's clock, or 0 if that is unknown."""
        return 0

    def changed(self, key: str) -> InputError:
        return InputError(f"{self.name}: {key} was changed or removed after it was opened. Read it again.")

    @abstractmethod
    def reader(self) -> AbstractContextManager[FileReader]: ...

    @abstractmethod
    def children(self, folder: str) -> list[str]: ...

    @abstractmethod
    def stamp(self, key: str) -> object:
        """Return a value that changes when the file does. For a key that ends in a slash, when its listing does."""

    def read(self, key: str) -> bytes | None:
        with self.reader() as reader:
            found = reader.read(key, WHOLE)
            return None if found is None else found.tobytes()


class FolderLocation(Location):
    """A store in a folder."""

    def __init__(self, path: Path) -> None:
        self.name = str(path.absolute())

    def _change_time(self, key: str) -> float:
        return path.stat().st_ctime_ns if (path := Path(self.name, key)).exists() else 0

    def _check_not_newer(self, key: str, status: os.stat_result) -> None:
        """Refuse a file that changed after the store was opened.

        The ctime decides, since a copy can keep an old mtime. `chmod -R` is let through: it renews the ctime of the
        store's own folder too, and no mtime.
        """
        if status.st_ctime_ns > self._opened_at and (
            status.st_mtime_ns > self._opened_at or self._change_time("") <= self._opened_at
        ):
            raise self.changed(key)

    def _check_folder(self, folder: str) -> None:
        """Refuse if the nearest existing folder has changed. A removed chunk would otherwise read as zeros."""
        while folder:
            try:
                return self._check_not_newer(folder, os.stat(f"{self.name}/{folder}"))  # noqa: PTH116
            except (FileNotFoundError, NotADirectoryError):
                folder = folder.rpartition("/")[0]

    @contextmanager
    def reader(self) -> Iterator[FileReader]:
        buffers = Buffers()
        held: dict[str, tuple[int, int]] = {}  # the descriptor and size of the file that was last read
        check_folder = lru_cache(1)(self._check_folder)

        def release() -> None:
            if held:
                os.close(held.popitem()[1][0])

        def read(key: str, part: slice) -> np.ndarray | None:
            try:
                if key not in held:
                    release()
                    check_folder(key.rpartition("/")[0])
                    descriptor = os.open(f"{self.name}/{key}", os.O_RDONLY)
                    held[key] = descriptor, (status := os.fstat(descriptor)).st_size
                    self._check_not_newer(key, status)
                descriptor, size = held[key]
                start, stop, _ = part.indices(size)
                out, filled = buffers.get("bytes", max(stop - start, 0), np.uint8), 0
                while filled < len(out) and (count := os.preadv(descriptor, [out[filled:].data], start + filled)):
                    filled += count
                note_read(n_bytes=filled)
                return out[:filled]
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._check_folder(key.rpartition("/")[0])
                return None
            except OSError as error:
                raise InputError(f"{self.name}: {key} cannot be read: {error.strerror}.") from error

        def prefetch(key: str, part: slice) -> None:
            with suppress(OSError), open(f"{self.name}/{key}", "rb", 0) as file:  # noqa: PTH123
                start_fetching(file, part.start, part.stop - part.start if part.stop else 0)

        try:
            yield FileReader(read, prefetch)
        finally:
            release()

    def children(self, folder: str) -> list[str]:
        path = Path(self.name, folder)
        return sorted(each.name for each in path.iterdir()) if path.is_dir() else []

    def stamp(self, key: str) -> object:
        return InputFile(Path(self.name, key)).stamp


class ZipLocation(Location):
    """A store in a zip file, at its top or in a folder.

    Members are read by offset. zipfile would parse the whole directory again for every reader.
    """

    def __init__(self, path: Path) -> None:
        self.name, self._file = str(path.absolute()), InputFile(path)
        try:
            with zipfile.ZipFile(path) as archive:
                members = [each for each in archive.infolist() if not each.is_dir()]
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise InputError(f"{path} is neither a folder nor a whole zip file ({error}). Copy it again.") from error
        roots = [each.filename.rpartition("/") for each in members]
        root = min((top + slash for top, slash, name in roots if name in ROOT_FILES), key=len, default="")
        self._members = {
            each.filename.removeprefix(root): (each.header_offset, each.compress_size, each.compress_type, each.CRC)
            for each in members
            if each.filename.startswith(root)
        }
        if any(method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for _, _, method, _ in self._members.values()):
            raise InputError(f"{path} uses a compression method other than deflate. Unpack it first.")

    @contextmanager
    def reader(self) -> Iterator[FileReader]:
        buffers = Buffers()
        inflated: dict[str, np.ndarray] = {}

        def read(key: str, part: slice) -> np.ndarray | None:
            if key not in self._members:
                return None
            if key in inflated:
                return inflated[key][part]
            offset, size, method, checksum = self._members[key]
            read_into(offset + 26, lengths := np.empty(4, np.uint8))  # of the name and extras before the content
            start, stop, _ = (WHOLE if method else part).indices(size)
            out = buffers.get("bytes", max(stop - start, 0), np.uint8)
            read_into(offset + 30 + sum(struct.unpack("<HH", lengths.data)) + start, out)
            if not method and len(out) < size:
                return out
            with suppress(isal_zlib.error):  # type: ignore[arg-type]
                whole = np.frombuffer(isal_zlib.decompress(out.data, wbits=-15), np.uint8) if method else out
                if isal_zlib.crc32(whole.data) == checksum:
                    if method:
                        for old in list(inflated)[:-1]:  # keep two, as prefetching reads the next shard
                            del inflated[old]
                        inflated[key] = whole
                    return whole[part]
            raise InputError(f"{self.name} is damaged: {key} fails the archive's checksum. Copy it again.")

        with self._file.open() as read_into:
            yield FileReader(read)

    def children(self, folder: str) -> list[str]:
        prefix = folder and f"{folder}/"
        return sorted({key[len(prefix) :].partition("/")[0] for key in self._members if key.startswith(prefix)})

    def stamp(self, key: str) -> object:
        return InputFile(self._file.path).stamp


@lru_cache(16)
def _connect(url: str, settings: tuple[tuple[str, str], ...], retry: bool) -> Any:
    """Return an obstore client. It reads the environment itself; `settings` makes a change there miss the cache."""
    stores = import_extra("obstore.store", "cloud")
    addresses = [url, *(value for name, value in settings if "ENDPOINT" in name)]
    plain = any(each.startswith("http://") for each in addresses)  # allow HTTP only if the user asked for it
    return stores.from_url(
        url, client_options={"allow_http": plain}, retry_config=None if retry else {"max_retries": 0}
    )


def _part_of_stream(pieces: Iterable[Any], part: slice) -> bytearray:
    """Return a range of bytes from a download of the whole file, holding no more of it than that range."""
    found, at = bytearray(), 0
    for piece in pieces:
        found += memoryview(piece)[max(part.start - at, 0) : part.stop - at]
        if (at := at + len(piece)) >= part.stop:
            break
    return found


def _errors() -> ModuleType:
    return import_extra("obstore.exceptions", "cloud")


@cache
def _warn_of_no_ranges(url: str) -> None:
    log.warning(f"{url} is on a server that ignores ranges of bytes. A local copy would be read much faster.")


_forked_after_connecting = False


def _note_fork() -> None:
    """Note a fork after a connection. The child lacks obstore's threads, so a request there would hang."""
    global _forked_after_connecting
    _forked_after_connecting = _connect.cache_info().currsize > 0


os.register_at_fork(after_in_child=_note_fork)


class UrlLocation(Location):
    """A store in object storage or on a web server. It holds no credentials, so they are never sent or saved."""

    def __init__(self, url: str) -> None:
        self.name = url.rstrip("/")
        self._serves_ranges = True  # until a request shows otherwise

    def _client(self, retry: bool = True) -> Any:
        if _forked_after_connecting:
            raise InputError(
                f"{self.name} cannot be fetched in a process that was forked after its parent had read a URL. "
                "Start the processes with multiprocessing.get_context('spawn'), or use threads."
            )
        settings = tuple(each for each in os.environ.items() if each[0].startswith(("AWS_", "AZURE_", "GOOGLE_")))
        return _connect(self.name, settings, retry)

    def _denies_absent_files(self) -> bool:
        """Return whether the server answers 403 for an absent file, as S3 does for those who may not list a bucket.

        A store has one of the two root files. So the server does if it serves one and denies the other.
        """
        denied = 0
        for key in ROOT_FILES:
            try:
                self._client().head(key)
            except _errors().PermissionDeniedError:
                denied += 1
            except Exception:
                return False
        return denied == 1

    def _request(self, key: str, request: Callable[[Any], Any]) -> Any:
        """Return `request(client)`, or None if the file does not exist."""
        try:
            return request(self._client())
        except FileNotFoundError:
            return None
        except InputError:
            raise
        except Exception as error:  # obstore has many kinds
            if isinstance(error, _errors().PermissionDeniedError) and self._denies_absent_files():
                return None
            raise InputError(
                f"{self.name}/{key} cannot be fetched: {str(error).partition(chr(10))[0]}. Check the address, the "
                "endpoint and the credentials; for a public bucket, set AWS_SKIP_SIGNATURE=true."
            ) from error

    def _change_time(self, key: str) -> float:
        details = self._request(key, lambda store: store.head(key))
        return details["last_modified"].timestamp() * 1e9 if details else 0

    def _get_range(self, store: Any, key: str, part: slice) -> Any:
        """Request a range of bytes. Return None if the server ignores ranges, as Python's http.server does."""
        try:
            return store.get(key, options={"range": (part.start, part.stop)})
        except _errors().NotSupportedError:
            self._serves_ranges = False
            _warn_of_no_ranges(self.name)
            return None

    def _fetch(self, key: str, part: slice) -> np.ndarray | None:
        if part.start < 0:  # not every service takes a range from the end
            if (details := self._request(key, lambda store: store.head(key))) is None:
                return None
            part = slice(max(details["size"] + part.start, 0), details["size"])

        def get(store: Any) -> Any:
            answer = self._get_range(store, key, part) if part.stop and self._serves_ranges else None
            to_cut = part.stop and answer is None
            answer = store.get(key) if answer is None else answer
            if answer.meta["last_modified"].timestamp() * 1e9 > self._opened_at:
                raise self.changed(key)
            content = _part_of_stream(answer.stream(2**20), part) if to_cut else answer.bytes()
            note_read(n_bytes=len(content))
            return content

        found = self._request(key, get)
        return None if found is None else np.frombuffer(found, np.uint8)

    @contextmanager
    def reader(self) -> Iterator[FileReader]:
        prefetched: deque[tuple[str, slice, Future[np.ndarray | None]]] = deque(maxlen=8 * REQUESTS_IN_FLIGHT)
        pool = ThreadPoolExecutor(REQUESTS_IN_FLIGHT)

        def read(key: str, part: slice) -> np.ndarray | None:
            for position, (fetched_key, span, future) in enumerate(prefetched):
                inside = part.stop and span.stop and span.start <= part.start and part.stop <= span.stop
                if fetched_key == key and (inside or span == part):
                    for _ in range(position):
                        prefetched.popleft()
                    found = future.result()
                    if found is None or span == part:
                        return found
                    return found[part.start - span.start : part.stop - span.start]
            return self._fetch(key, part)

        try:
            yield FileReader(
                read,
                lambda key, part: prefetched.append(
                    (key, part, pool.submit(copy_context().run, self._fetch, key, part))
                ),
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _listing(self, request: Callable[[Any], Any]) -> Any:
        """Return the answer to a request for a listing, or None if the server gives none."""
        client = self._client(retry=not self.name.startswith("http"))  # a static server's 501 is not worth retries
        with suppress(Exception):  # servers refuse with 403, 404, 405, 501 or a web page
            return request(client)
        return None

    def children(self, folder: str) -> list[str]:
        found = self._listing(lambda store: store.list_with_delimiter(folder or None))
        paths = found and [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        if not paths:  # even an empty group has its metadata file
            raise InputError(
                f"{self.name} cannot be listed, and has no consolidated metadata to name its elements. Run "
                "zarr.consolidate_metadata on the store, or download it."
            )
        return sorted(each.rpartition("/")[2] for each in paths)

    def stamp(self, key: str) -> tuple[Any, ...] | None:
        if key.endswith("/"):  # object storage has no folders
            return None
        details = self._request(key, lambda store: store.head(key))
        return details and (details["size"], details["e_tag"], details["last_modified"])

    def inventory(self) -> dict[str, tuple[Any, ...]]:
        """Return the size and ETag of every file, or nothing if the server does not list files."""
        listed = self._listing(lambda store: store.list().collect()) or ()
        return {each["path"]: (each["size"], each["e_tag"]) for each in listed}


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source))


def store_location(source: str | os.PathLike[str]) -> Location:
    """Return the Location of the store at a path or URL."""
    if is_url(source):
        return UrlLocation(str(source))
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no store at {path}. Check the path.")
    return FolderLocation(path) if path.is_dir() else ZipLocation(path)
