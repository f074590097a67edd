"""Numbering clusters from the largest."""

import numpy as np

from ..engine.threads import spans
from ..stats.moments import Groups

CHUNK_CELLS = 2**22  # numpy widens labels to int64 to index by them


def label_sizes(labels: np.ndarray) -> np.ndarray:
    """Return the number of cells with each label."""
    return Groups(labels, int(labels.max()) + 1).sizes()


def renumber_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber clusters in place, from 0 for the largest. Return the old label of each new one."""
    sizes = label_sizes(labels)
    old_labels = np.argsort(-sizes, kind="stable")
    new_labels = np.argsort(old_labels).astype(labels.dtype)
    for chunk in spans(len(labels), CHUNK_CELLS):
        labels[chunk] = new_labels[labels[chunk]]
    return old_labels[: np.count_nonzero(sizes)]
