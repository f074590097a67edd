"""The hash of the tasks of a pass, which names its checkpoint. Tasks are pickled into the hash, and never loaded."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...engine.saving.archive import bytes_of
from ...engine.threads import thread_map
from ...matrix.gene_copy import GeneCopy
from ...matrix.source import Source
from ...matrix.transforms import Transform
from ...partitions.storage import Parts


def _placeholder(*reference: Any) -> None:
    """Take the place, in the hashed bytes, of the object that `reference` identifies."""


def _digest_of_part(parts: Parts, number: int) -> str:
    return "".join(sha256(bytes_of(array)).hexdigest() for array in parts[number])


class _TaskPickler(pickle.Pickler):
    """A pickler that writes the same bytes for equal tasks, in whichever process they were made."""

    def __init__(self, sources: Sequence[Source], write: Callable[[Any], None]) -> None:
        super().__init__(SimpleNamespace(write=write), 4)
        self.fast = True  # the memo would tell equal objects from identical ones
        self.hashed_arrays: dict[int, tuple[np.ndarray, str]] = {}  # of the first task, as later ones share many
        self.first = True
        self._hashed_parts: dict[int, list[str]] = {}
        self._sources = {id(source): number for number, source in enumerate(sources)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._sources:
            return _placeholder, (self._sources[id(value)],)
        if isinstance(value, GeneCopy):  # it changes no result, and a resumed run has another
            return _placeholder, ()
        if isinstance(value, Transform):
            return _placeholder, (type(value), vars(value) | {"token": None})
        if isinstance(value, Parts):  # its folder has another name in each process
            if id(value) not in self._hashed_parts:
                self._hashed_parts[id(value)] = thread_map(partial(_digest_of_part, value), range(len(value)))
            return _placeholder, (self._hashed_parts[id(value)],)
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            known = self.hashed_arrays.get(id(value)) or (value, sha256(np.ascontiguousarray(value).data).hexdigest())
            if self.first:
                self.hashed_arrays[id(value)] = known
            return _placeholder, (known[1], value.shape, value.dtype.str)
        return NotImplemented


def digest_of_tasks(sources: Sequence[Source], tasks: Iterable[object]) -> str:
    pickler = _TaskPickler(sources, (hashed := sha256()).update)
    for task in tasks:
        try:
            pickler.dump(task)
        except (pickle.PicklingError, AttributeError, RecursionError, ValueError) as error:
            raise TypeError(f"its tasks cannot be told from others: {error}") from error
        pickler.first = False
    return hashed.hexdigest()[:32]
