"""Regrouping rows out of core. Each task sorts its own rows by bucket, and each bucket is collected from them all."""

import numpy as np

from .storage import Parts


def by_bucket(buckets: np.ndarray, n_buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts rows by bucket, keeping ties in place, and each bucket's offset in that order."""
    order = np.argsort(buckets.astype(np.min_scalar_type(n_buckets), copy=False), kind="stable")  # a radix sort
    return order, np.r_[0, np.cumsum(np.bincount(buckets, minlength=n_buckets))]


def deal(buckets: np.ndarray, n_buckets: int, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return one task's rows in the form that `collect` reads: the buckets' offsets, then the sorted arrays."""
    order, offsets = by_bucket(buckets, n_buckets)
    return offsets, *(array.take(order, axis=0) for array in arrays)


def collect(dealt: Parts, bucket: int) -> list[np.ndarray]:
    """Return the arrays of one bucket, with the rows in the order of the tasks that dealt them."""
    runs = []
    for offsets, *arrays in dealt:
        rows = slice(offsets[bucket], offsets[bucket + 1])
        runs.append([array[rows].copy() if dealt.folder else array[rows] for array in arrays])  # frees the mapping
    return [np.concatenate(pieces) for pieces in zip(*runs, strict=True)]
