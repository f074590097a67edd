"""The fixed order of merging that gives the same bits at any worker count."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Partial = TypeVar("Partial")


class MergeTree(Generic[Partial]):
    """Merges partials along a fixed binary tree, in whatever order they arrive and from any thread."""

    def __init__(self, n_leaves: int, merge: Callable[[Partial, Partial], Partial]) -> None:
        self.n_leaves, self._merge = n_leaves, merge
        self.waiting: dict[tuple[int, int], Partial] = {}
        self._lock = threading.Lock()

    def add(self, index: int, partial: Partial, level: int = 0) -> None:
        """Add the node that covers leaves `index << level` up to `(index + 1) << level`."""
        while 1 << level < self.n_leaves:
            if (index ^ 1) << level < self.n_leaves:
                with self._lock:
                    if (level, index ^ 1) not in self.waiting:
                        self.waiting[level, index] = partial
                        return
                    sibling = self.waiting.pop((level, index ^ 1))
                partial = self._merge(sibling, partial) if index & 1 else self._merge(partial, sibling)
            level, index = level + 1, index >> 1
        self.waiting[level, index] = partial

    def root(self) -> Partial:
        (root,) = self.waiting.values()
        return root
