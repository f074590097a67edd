"""Tasks as bytes. What the tasks of a fold have in common reaches each worker once; a job carries only the rest."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle


class BoundToProcess(Exception):
    """A task holds something that sets `bound_to_process`, such as a matrix in memory, and so must run here."""


class _CommonPickler(cloudpickle.Pickler):
    """Notes the objects that it has `found`. One with a `reduce_for_worker` travels as that says."""

    def __init__(self, value: Any, **options: Any) -> None:
        self.file = io.BytesIO()
        self.found: dict[int, Any] = {}
        super().__init__(self.file, protocol=5, **options)
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if getattr(obj, "bound_to_process", False) is True:
            raise BoundToProcess
        self.found[id(obj)] = obj
        return obj.reduce_for_worker() if hasattr(type(obj), "reduce_for_worker") else super().reducer_override(obj)


class _JobPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, places: dict[int, int]) -> None:
        super().__init__(file, protocol=5)
        self._places = places

    def persistent_id(self, obj: Any) -> int | None:
        return self._places.get(id(obj))


class _JobUnpickler(pickle.Unpickler):
    def __init__(self, job: bytes, common: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(job))
        self._common = common

    def persistent_load(self, place: int) -> Any:
        return self._common[place]


class Parcel:
    """The objects that two tasks of a fold both refer to: the source, the function, per-gene parameters."""

    def __init__(self, one: Any, another: Any) -> None:
        first, second = (_CommonPickler(task, buffer_callback=lambda uncopied: None).found for task in (one, another))
        self._common = [obj for key, obj in first.items() if key in second]
        self._places = {id(obj): place for place, obj in enumerate(self._common)}
        self.contents = _CommonPickler(self._common).file.getvalue()

    def paths(self) -> list[Path]:
        """A path from each folder that the tasks read."""
        named = {obj.parent: obj for obj in self._common if isinstance(obj, Path) and obj.is_absolute()}
        return [path for path in named.values() if path.exists()]

    def pack(self, job: Any) -> bytes:
        _JobPickler(file := io.BytesIO(), self._places).dump(job)
        return file.getvalue()


def unpack(job: bytes, common: Sequence[Any]) -> Any:
    """The inverse of `Parcel.pack`, given the parcel's unpickled `contents`."""
    return _JobUnpickler(job, common).load()
