"""A fixed order in which to merge partial results, which gives the same bits at any worker count."""

import threading
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

Partial = TypeVar("Partial")
Node = tuple[int, int]  # its level above the leaves, and its index within that level


class MergeTree(Generic[Partial]):
    """Merges partial results along a fixed binary tree, in whatever order they arrive and from any thread."""

    def __init__(self, n_leaves: int, merge: Callable[[Partial, Partial], Partial]) -> None:
        self.n_leaves, self.merge = n_leaves, merge
        self.waiting: dict[Node, Partial] = {}  # finished nodes whose siblings are not
        self.lock = threading.Lock()

    def add(self, index: int, partial: Partial, level: int = 0) -> None:
        """Add the node that covers leaves `index << level` up to `(index + 1) << level`."""
        while 1 << level < self.n_leaves:
            if (index ^ 1) << level < self.n_leaves:
                with self.lock:
                    if (level, index ^ 1) not in self.waiting:
                        self.waiting[level, index] = partial
                        return
                    sibling = self.waiting.pop((level, index ^ 1))
                partial = self.merge(sibling, partial) if index & 1 else self.merge(partial, sibling)
            level, index = level + 1, index >> 1
        self.waiting[level, index] = partial

    def leaves(self, node: Node) -> range:
        level, index = node
        return range(index << level, min((index + 1) << level, self.n_leaves))

    def missing(self) -> list[int]:
        """Return the leaves that have not been added, or restored from a checkpoint."""
        done = {leaf for node in list(self.waiting) for leaf in self.leaves(node)}
        return [leaf for leaf in range(self.n_leaves) if leaf not in done]

    def leaves_under(self, nodes: Collection[Node]) -> set[int]:
        """Return the leaves of nodes from a checkpoint. Raises ValueError unless they could all wait at once."""
        leaves, height = list[int](), (self.n_leaves - 1).bit_length()
        for level, index in nodes:
            if not (0 <= level <= height and 0 <= index << level < self.n_leaves):
                raise ValueError(f"The tree has no node {level, index}.")
            if level < height and ((level, index ^ 1) in nodes or (index ^ 1) << level >= self.n_leaves):
                raise ValueError(f"The node {level, index} waits for nothing.")
            leaves += self.leaves((level, index))
        if len(set(leaves)) < len(leaves):
            raise ValueError("The nodes overlap.")
        return set(leaves)

    def root(self) -> Partial:
        (root,) = self.waiting.values()
        return root
