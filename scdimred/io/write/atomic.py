"""Writes outputs that appear whole or not at all, and never replace an input or somebody else's folder."""

import ctypes
import errno
import fcntl
import glob
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from ...engine.budget import format_size
from ...errors import InputError, option
from ..storage.locations import is_url

PathLike = str | os.PathLike[str]

SYNCS_IN_FLIGHT = 16
ABANDONED_AFTER = 24 * 3600  # seconds without a write, after which another machine's temporary folder is removed


def _within(inner: Path, outer: Path) -> bool:
    """Return whether `inner` is `outer` or lies in it, seeing through links, bind mounts and letter case."""
    return outer.exists() and any(each.exists() and each.samefile(outer) for each in (inner, *inner.parents))


def _links_in(store: Path) -> list[Path]:
    """Return the symbolic links through which a store may hold its matrices."""
    return [each for part in ("", "layers", "raw", "obsm") for each in (store / part).glob("*") if each.is_symlink()]


def check_not_input(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Refuse an output that is one of the inputs, lies inside one or contains one."""
    target = Path(path).expanduser().resolve()
    for each in inputs:
        given = Path(each).expanduser().absolute()
        places = [place.resolve() for place in (given, *(_links_in(given) if target.exists() else ()))]
        if _within(given.parent, target) or any(_within(target, place) or _within(place, target) for place in places):
            raise InputError(f"Writing {path} would change the input {each}. Choose an output elsewhere.")


def check_output(
    path: PathLike,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    is_ours: Callable[[Path], bool] = Path.is_file,
) -> Path:
    """Return the resolved `path`, or refuse to write there. `is_ours` says whether what is there may be replaced."""
    if is_url(path):
        raise InputError(f"{path} is a URL, and outputs go to a file system. Write to a folder, then copy it there.")
    check_not_input(path, inputs)
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not is_ours(target):
            raise InputError(
                f"{path} exists and holds something that scdimred did not write, so it is never replaced. "
                "Choose another name, or remove it yourself."
            )
        if not overwrite:
            raise InputError(f"{path} exists. Choose another name, or replace it with {option('overwrite', True)}.")
    return target


def require_room(folder: Path, n_bytes: float, purpose: str, remedy: str = "") -> None:
    if (free := shutil.disk_usage(folder).free) < n_bytes:
        raise InputError(
            f"{purpose} needs about {format_size(n_bytes)} of disk, and {format_size(free)} is free there. "
            f"Make room, or write elsewhere. {remedy}".strip()
        ) from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether an error, or one that caused it, says that a disk or a quota is full."""
    if error is None:
        return False
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or is_disk_full(error.__cause__)


@contextmanager
def locked(target: Path, wait: bool = False) -> Iterator[bool]:
    """Lock an output against other writers, or `wait` for them. Yields False where the file system has no locks.

    filelock would leave its lock file beside every output, and fails where flock gives ENOLCK, as on some NFS mounts.
    """
    lock = target.with_name(f".{target.name}.lock")
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
            except BlockingIOError:
                raise InputError(f"Another run is writing {target}. Wait for it, or choose another output.") from None
            except OSError:
                held = False
            if not os.fstat(file.fileno()).st_nlink or not lock.exists():  # its last holder removed it meanwhile
                continue
            try:
                yield held
            finally:
                lock.unlink(missing_ok=True)
            return


def _sync_one(path: Path) -> None:
    if path.is_file() and path.stat().st_nlink > 1:  # shared with the old output, so a crash is no new risk to it
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with ThreadPoolExecutor(SYNCS_IN_FLIGHT) as pool:  # each mostly waits for the disk
        list(pool.map(_sync_one, [*(path.rglob("*") if path.is_dir() else ()), path]))


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False where the system or the file system cannot."""
    at_cwd, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0


def _swap(new: Path, target: Path) -> Path:
    """Put `new` in the place of `target`, and return where that is now, if it is a folder."""
    if _exchange(new, target):
        return new
    aside = new.with_name("old" if new.name == "new" else "new")
    if target.is_dir():
        target.rename(aside)
    new.rename(target)
    return aside


def link_or_copy(source: PathLike, target: PathLike) -> None:
    """Make `target` a hard link, or where that cannot be done, a copy with the same date."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def node_suffix() -> str:
    """Return the ending of the names of the temporary folders that this machine makes."""
    return f"@{sha256(socket.gethostname().encode()).hexdigest()[:8]}"


def may_be_in_use(folder: Path) -> bool:
    """Return whether a temporary folder is another machine's, and was written to lately.

    Holding a lock shows only that no writer on this machine is alive: on some file systems each has its own locks.
    """
    if not re.search(r"@[0-9a-f]{8}$", folder.name) or folder.name.endswith(node_suffix()):
        return False
    try:
        return any(time.time() - each.lstat().st_mtime < ABANDONED_AFTER for each in (folder, *folder.rglob("*")))
    except FileNotFoundError:  # its writer has just removed something
        return folder.exists()


def _clear(work: Path, target: Path) -> None:
    """Put back an old output that had only been moved aside, and remove a work folder that nobody uses."""
    if (work / "old").exists() and not target.exists():
        (work / "old").rename(target)
    if not may_be_in_use(work):
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def work_folder(target: Path, wait: bool = False) -> Iterator[Path]:
    """Lock `target`, remove what killed writers have left beside it, and yield a temporary folder there."""
    prefix = f".{target.name}.partial-"
    with locked(target, wait) as held:
        for left_behind in target.parent.iterdir() if held else ():
            if re.fullmatch(rf"{re.escape(prefix)}\w{{8}}(@\w{{8}})?", left_behind.name):
                with suppress(OSError):
                    _clear(left_behind, target)
        work = Path(tempfile.mkdtemp(node_suffix(), prefix, target.parent))
        try:
            yield work
        finally:
            _clear(work, target)


def recover(target: Path) -> None:
    """Put back a folder whose writer was killed between the two renames of a swap, if that is why it is missing."""
    moved_aside = () if os.path.lexists(target) else target.parent.glob(f".{glob.escape(target.name)}.partial-*/old")
    if any(old.with_name("new").exists() for old in moved_aside):
        with suppress(OSError), work_folder(target, wait=True):
            pass  # entering it does the work


@contextmanager
def _explaining_failure(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} could not be written, and what was there is untouched: {error}. Check the room and the "
            "permissions on that disk, or write elsewhere."
        ) from error


@contextmanager
def atomic_output(
    path: PathLike,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    is_ours: Callable[[Path], bool] = Path.is_file,
) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which becomes `path` if the block ends without an error."""
    inputs = list(inputs)
    target = check_output(path, overwrite=overwrite, inputs=inputs, is_ours=is_ours)
    with _explaining_failure(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with work_folder(target) as work:
            yield (new := work / "new")
            check_output(target, overwrite=overwrite, inputs=inputs, is_ours=is_ours)  # much time may have passed
            if target.exists():
                _sync(new)  # or a power cut could take both the old and the new
                _swap(new, target)
            else:
                new.rename(target)


@contextmanager
def replacement(path: Path, version_of: Callable[[Path], object]) -> Iterator[Path]:
    """Wait for other writers of a folder, then yield a temporary path that takes its place when the block ends.

    If its version has changed by then, since some writer's lock did not hold, that writer's folder stays.
    """
    target = path.resolve()
    with _explaining_failure(path), work_folder(target, wait=True) as work:
        version = version_of(target)
        yield (new := work / "new")
        _sync(new)
        if version_of(target) == version:
            if version_of(old := _swap(new, target)) == version:
                return
            _swap(old, target)
        raise InputError(f"Another machine changed {path} during this save, so nothing was saved. Save again.")
