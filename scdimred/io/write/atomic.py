"""Writes outputs that appear whole or not at all, and never replace an input or somebody else's folder."""

import ctypes
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...engine.budget import format_size
from ...errors import InputError
from ..storage.locations import is_url

PathLike = str | os.PathLike[str]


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
            raise InputError(f"{path} exists. Choose another name, or replace it with overwrite=True (--overwrite).")
    return target


def require_room(folder: Path, n_bytes: float, purpose: str, remedy: str = "") -> None:
    if (free := shutil.disk_usage(folder).free) < n_bytes:
        raise InputError(
            f"{purpose} needs about {format_size(n_bytes)} of disk, and {format_size(free)} is free there. "
            f"Make room, or write elsewhere. {remedy}".strip()
        )


@contextmanager
def locked(target: Path) -> Iterator[bool]:
    """Lock an output against other runs. Yields False, and goes on, where the file system has no locks.

    filelock would leave its lock file beside every output, and fails where flock gives ENOLCK, as on some NFS mounts.
    """
    lock = target.with_name(f".{target.name}.lock")
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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


def _sync(path: Path) -> None:
    for each in (*(path.rglob("*") if path.is_dir() else ()), path):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False where the system or the file system cannot."""
    at_cwd, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0


def _put_in_place(new: Path, target: Path) -> None:
    if target.exists():
        _sync(new)  # or a power cut could take both the old and the new
        if _exchange(new, target):
            return
        if target.is_dir():
            target.rename(new.with_name("old"))
    new.rename(target)


def _clear(work: Path, target: Path) -> None:
    """Remove a work folder, first putting back an old output that had only been moved aside."""
    if (work / "old").exists() and not target.exists():
        (work / "old").rename(target)
    shutil.rmtree(work, ignore_errors=True)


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
    prefix = f".{target.name}.partial-"
    try:
        with ExitStack() as stack:
            target.parent.mkdir(parents=True, exist_ok=True)
            if stack.enter_context(locked(target)):
                for left_behind in target.parent.glob(f"{glob.escape(prefix)}????????"):
                    with suppress(OSError):
                        _clear(left_behind, target)
            work = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
            stack.callback(_clear, work, target)
            yield (new := work / "new")
            check_output(target, overwrite=overwrite, inputs=inputs, is_ours=is_ours)  # much time may have passed
            _put_in_place(new, target)
    except OSError as error:
        raise InputError(
            f"{path} could not be written, and what was there is untouched: {error}. Check the room and the "
            "permissions on that disk, or write elsewhere."
        ) from error
