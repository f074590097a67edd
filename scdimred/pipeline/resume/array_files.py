"""Large arrays of snapshots, each in a file that is named by its hash, so that snapshots share what is unchanged."""

import re
import sys
from hashlib import file_digest, sha256
from math import prod
from pathlib import Path

import numpy as np

from ...engine.saving.archive import Kind, bytes_of, expect, instance_of, replacing
from ...engine.scratch import ScratchArray
from ...engine.shelves import is_shelved, pieces_of, release_shelves, shelved
from ...io.write.atomic import link_or_copy
from ...partitions.storage import Parts

LARGE = 2**20  # bytes, from which an array gets a file
NAME = re.compile(r"[0-9a-f]{16}-\d+")  # the start of the hash, and the size in bytes


def _name_of(content: np.ndarray | Path) -> str:
    if isinstance(content, np.ndarray):
        return f"{sha256(bytes_of(content)).hexdigest()[:16]}-{content.nbytes}"
    with content.open("rb") as file:
        return f"{file_digest(file, 'sha256').hexdigest()[:16]}-{content.stat().st_size}"


def _is_large(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes >= LARGE and value.flags["C"]


def _is_shelved_rows(value: object) -> bool:
    return type(value) is np.ndarray and value.ndim > 0 and is_shelved(value)


class ArrayFiles:
    """Saves and loads the large arrays of one snapshot. `used` collects the names of the files that it refers to."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.used = folder, set[str]()

    def kinds(self) -> tuple[Kind, ...]:
        return (
            Kind("shelved", _is_shelved_rows, lambda a: (self._save_pieces(a), a.shape, a.dtype), self._shelved),
            Kind("array file", _is_large, lambda a: (self._save(a), a.shape, a.dtype), self._array),
            Kind("scratch", instance_of(ScratchArray), lambda a: (self._save(a.path), a.shape, a.dtype), self._scratch),
            Kind("parts", instance_of(Parts), lambda parts: [list(map(self._save, parts.files()))], self._parts),
        )

    def _save(self, content: np.ndarray | Path) -> str:
        self.used.add(name := _name_of(content))
        if not (self._folder / name).exists():
            with replacing(self._folder / name) as partial:
                if isinstance(content, Path):
                    link_or_copy(content, partial)
                else:
                    partial.write_bytes(content.data)
        return name

    def _save_pieces(self, array: np.ndarray) -> list[str]:
        names = []
        for rows in pieces_of(array.shape, array.dtype):
            names.append(self._save(np.ascontiguousarray(array[rows])))
            release_shelves()
        return names

    def _path(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Path:
        expect(isinstance(dtype, np.dtype) and min(shape) >= 0, "an array has no type or shape")
        expect(NAME.fullmatch(name) and name.endswith(f"-{prod(shape) * dtype.itemsize}"), f"{name} is not its array")
        return self._folder / name

    def _check(self, path: Path, content: np.ndarray | Path) -> None:
        if _name_of(content) != path.name:
            path.unlink()
            raise OSError(f"{path} fails its checksum")

    def _array(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        path = self._path(name, shape, dtype)
        self._check(path, content := np.fromfile(path, np.uint8))
        return content.view(dtype).reshape(shape)

    def _shelved(self, names: list[str], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        by_start = {rows.start: name for rows, name in zip(pieces_of(shape, dtype), names, strict=True)}

        def piece(rows: slice) -> np.ndarray:
            return self._array(by_start[rows.start], (rows.stop - rows.start, *shape[1:]), dtype)

        return shelved(shape, dtype, piece)

    def _scratch(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> ScratchArray:
        path, array = self._path(name, shape, dtype), ScratchArray(shape, dtype)
        link_or_copy(path, array.path)
        self._check(path, array.path)
        return array

    def _parts(self, names: list[str]) -> Parts:
        expect(all(map(NAME.fullmatch, names)), "a partition is not a file of arrays")
        parts = Parts(len(names), n_bytes=0, n_rows=sys.maxsize)  # only large graphs are saved in this form
        parts.spill()
        for name, file in zip(names, parts.files(), strict=True):
            link_or_copy(self._folder / name, file)
            self._check(self._folder / name, file)
        return parts
