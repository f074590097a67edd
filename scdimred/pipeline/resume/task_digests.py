"""A digest of the tasks of a pass, to file its checkpoint under. They are pickled only into the hash."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...matrix.transforms import Transform


def _outside(*reference: Any) -> None:
    """Stands in the hashed bytes for an object that `reference` identifies."""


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
        except (pickle.PicklingError, AttributeError, RecursionError, ValueError) as error:
            raise TypeError(f"its tasks cannot be told from others: {error}") from error
        pickler.first = False
    return hashed.hexdigest()[:32]
