"""Pickles the objects that all tasks of a pass share once, and each task with only references to them."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle


class BoundToProcess(Exception):
    """A task holds an object that sets `bound_to_process`, such as a matrix in memory, so it cannot be sent."""


class _RecordingPickler(cloudpickle.Pickler):
    """Pickles a value to `file`, and records each object that it meets in `found`, by id."""

    def __init__(self, value: object, **options: Any) -> None:
        self.file = io.BytesIO()
        self.found: dict[int, object] = {}
        super().__init__(self.file, protocol=5, **options)
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if getattr(obj, "bound_to_process", False) is True:
            raise BoundToProcess
        self.found[id(obj)] = obj
        return obj.reduce_for_worker() if _is_worker_cache(obj) else super().reducer_override(obj)


class _ReferringPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, positions: dict[int, int]) -> None:
        super().__init__(file, protocol=5)
        self._positions = positions

    def persistent_id(self, obj: object) -> int | None:
        return self._positions.get(id(obj))


class TaskUnpickler(pickle.Unpickler):
    """Undoes `Broadcast.dumps`. `shared` is the result of unpickling `Broadcast.pickled`."""

    def __init__(self, pickled: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]


def _is_worker_cache(obj: object) -> bool:
    return hasattr(type(obj), "reduce_for_worker")


class Broadcast:
    """The objects that two tasks both refer to, such as the source, the function and per-gene parameters."""

    def __init__(self, one: object, another: object) -> None:
        first, second = (_RecordingPickler(task, buffer_callback=lambda _: None).found for task in (one, another))
        self._objects = [obj for key, obj in first.items() if key in second]
        self._positions = {id(obj): position for position, obj in enumerate(self._objects)}
        self.pickled = _RecordingPickler(self._objects).file.getvalue()
        self.cache = next(filter(_is_worker_cache, self._objects), None)

    def paths(self) -> list[Path]:
        """Return one path from each folder that the tasks read."""
        by_folder = {obj.parent: obj for obj in self._objects if isinstance(obj, Path) and obj.is_absolute()}
        return [path for path in by_folder.values() if path.exists()]

    def dumps(self, value: object) -> bytes:
        """Pickle `value`, with references in place of the shared objects."""
        file = io.BytesIO()
        _ReferringPickler(file, self._positions).dump(value)
        return file.getvalue()
