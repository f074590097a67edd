"""A run's state as a file, and the tasks of a pass as a digest."""

import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from isal import isal_zlib

from ..engine.checkpoints import replacing
from ..engine.scratch import ScratchArray
from ..engine.settings import settings
from ..matrix.facts import Facts
from ..matrix.transforms import Transform

LARGE = 2**20  # bytes, from which an array gets a file of its own, shared by the snapshots that hold it


def _outside(*reference: Any) -> Any:
    """Stands in a pickle for what is kept outside it. `StateUnpickler` supplies the real thing."""
    raise pickle.UnpicklingError("A snapshot can only be read by StateUnpickler.")


def _content_name(pieces: Iterable[Any]) -> str:
    crc, adler, length = 0, 1, 0
    for piece in pieces:
        crc, adler, length = isal_zlib.crc32(piece, crc), isal_zlib.adler32(piece, adler), length + len(piece)
    return f"{crc:08x}{adler:08x}-{length}"


def _pieces(content: np.ndarray | Path) -> Iterable[Any]:
    if isinstance(content, np.ndarray):
        flat = content.reshape(-1).view(np.uint8).data
        yield from (flat[start : start + LARGE] for start in range(0, len(flat), LARGE))
    else:
        with content.open("rb") as file:
            yield from iter(lambda: file.read(LARGE), b"")


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    with suppress(OSError):
        return os.link(source, target)
    shutil.copyfile(source, target)


def _is_large(value: Any) -> bool:
    plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return plain and value.nbytes >= LARGE and value.flags.c_contiguous


class StatePickler(pickle.Pickler):
    """Adds the names of the files in `arrays` that it relies on to `used`."""

    def __init__(self, handles: Sequence[Any], arrays: Path, used: set[str], file: IO[bytes], protocol: int) -> None:
        super().__init__(file, protocol)
        self._handles = {id(handle): number for number, handle in enumerate(handles)}
        self._arrays, self._used = arrays, used

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._handles:
            return _outside, ("input", self._handles[id(value)])
        if isinstance(value, Facts):  # kept, so that a resumed run makes the same passes as an unbroken one
            return Facts, (), vars(value)
        if isinstance(value, ScratchArray):
            return _outside, ("scratch", self._keep(value.path), value.shape, value.dtype)
        if _is_large(value):
            return _outside, ("array", self._keep(value), value.shape, value.dtype)
        if isinstance(value, Path) and value.is_relative_to(settings.scratch):
            raise pickle.PicklingError(f"{value} will not outlast this run")
        return NotImplemented

    def _keep(self, content: np.ndarray | Path) -> str:
        self._used.add(name := _content_name(_pieces(content)))
        if not (self._arrays / name).exists():
            with replacing(self._arrays / name) as partial:
                if isinstance(content, Path):
                    _link_or_copy(content, partial)
                else:
                    partial.write_bytes(content.data)
        return name


class StateUnpickler(pickle.Unpickler):
    def __init__(self, handles: Sequence[Any], arrays: Path, file: IO[bytes]) -> None:
        super().__init__(file)
        self._handles, self._arrays = handles, arrays

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if (module, name) != (__name__, _outside.__name__):
            return super().find_class(module, name)
        handles, arrays = self._handles, self._arrays  # not `self`, whose memo would then keep the state alive
        return lambda kind, name, *layout: handles[name] if kind == "input" else _fetch(kind, arrays / name, *layout)


def _fetch(kind: str, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | ScratchArray:
    array = ScratchArray(shape, dtype) if kind == "scratch" else np.fromfile(path, np.uint8)
    if isinstance(array, ScratchArray):
        _link_or_copy(path, array.path)
    if _content_name(_pieces(array.path if isinstance(array, ScratchArray) else array)) != path.name:
        path.unlink()
        raise OSError(f"{path} is damaged")
    return array if isinstance(array, ScratchArray) else array.view(dtype).reshape(shape)


class _TaskPickler(pickle.Pickler):
    """Writes the same bytes for tasks that do the same, in whichever process they were made."""

    def __init__(self, handles: Sequence[Any], write: Callable[[Any], None]) -> None:
        super().__init__(SimpleNamespace(write=write), 4)
        self.fast = True  # the memo would tell equal objects from identical ones
        self.in_every_task: dict[int, tuple[np.ndarray, str]] = {}
        self.first = True
        self._handles = {id(handle): number for number, handle in enumerate(handles)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._handles:
            return _outside, (self._handles[id(value)],)
        if isinstance(value, Transform):
            return _outside, (type(value), vars(value) | {"token": None})
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            known = self.in_every_task.get(id(value)) or (value, sha256(np.ascontiguousarray(value).data).hexdigest())
            if self.first:
                self.in_every_task[id(value)] = known
            return _outside, (known[1], value.shape, value.dtype.str)
        return NotImplemented


def digest_of_tasks(handles: Sequence[Any], tasks: Iterable[Any]) -> str:
    pickler = _TaskPickler(handles, (hashed := sha256()).update)
    for task in tasks:
        try:
            pickler.dump(task)
        except (RecursionError, ValueError) as error:
            raise pickle.PicklingError("A task refers to itself.") from error
        pickler.first = False
    return hashed.hexdigest()[:32]
