"""Numbering clusters from the largest."""

import numpy as np

from ..engine.threads import spans

CHUNK_CELLS = 2**22  # numpy widens labels to int64 to count them or to index by them


def renumber_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber clusters in place, from 0 for the largest. Return the old label of each new one."""
    chunks, n_labels = spans(len(labels), CHUNK_CELLS), int(labels.max()) + 1
    sizes = np.sum([np.bincount(labels[chunk], minlength=n_labels) for chunk in chunks], axis=0)
    old_labels = np.argsort(-sizes, kind="stable")
    new_labels = np.argsort(old_labels).astype(labels.dtype)
    for chunk in chunks:
        labels[chunk] = new_labels[labels[chunk]]
    return old_labels[: np.count_nonzero(sizes)]
