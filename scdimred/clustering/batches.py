"""What the tree of clusters must allow for after batch correction, which moves the embedding but not the genes."""

import numpy as np

from ..stats.grouped import cross_table
from ..stats.moments import Groups

MOSTLY = 0.75  # of a side's cells in one batch; correction draws a few of the others into its own type
FEWEST_CELLS = 10  # of a cluster in a batch, to count as present there
MIXED_GAP = 0.25  # by which that batch's share is smaller on the other side of a split
LEAST_QUOTA = 0.5  # of the cells that a batch would have in a piece if all batches were mixed
LEAST_SHARE_KEPT, FEWEST_KEPT = 0.25, 100  # of a piece's cells


def balanced_sample(pieces: Groups, batches: Groups, seed: int) -> Groups:
    """Leave out cells of each piece's over-represented batches, so that all pieces have about the same mixture.

    Otherwise two pieces of one type with different mixtures differ in every gene that the batch changes.
    """
    counts, shares = cross_table(pieces, batches), batches.sizes() / len(batches.codes)
    sizes = counts.sum(axis=1)
    supported = np.quantile(counts / shares, 0.25, axis=1, weights=shares, method="inverted_cdf")
    quotas = np.minimum(counts, np.outer(np.maximum(supported, LEAST_QUOTA * sizes), shares))
    kept = quotas.sum(axis=1)
    lacking = np.maximum(LEAST_SHARE_KEPT * sizes, FEWEST_KEPT) - kept
    quotas += (counts - quotas) * np.clip(lacking / np.maximum(sizes - kept, 1e-9), 0, 1)[:, None]
    chances = (quotas / np.maximum(counts, 1)).astype(np.float32)[pieces.codes, batches.codes]
    drawn = np.random.default_rng(seed).random(len(chances), np.float32) < chances
    return Groups(np.where(drawn, pieces.codes, -1), pieces.count)


def parts_own_type(counts: np.ndarray, children: np.ndarray) -> np.ndarray:
    """Mark the splits that part cells of one batch from a group in which that batch mixes with others.

    A batch effect would have moved both sides, so these cells are a type that the other batches lack.
    `counts` is leaves × batches.
    """
    nodes, overall = list(counts), counts.sum(axis=0) / counts.sum()
    found = np.zeros(len(children), bool)
    for split, (left, right) in enumerate(children):
        nodes.append(nodes[left] + nodes[right])
        for side, other in ((nodes[left], nodes[right]), (nodes[right], nodes[left])):
            batch = side.argmax()
            own, shared = side[batch] / side.sum(), other[batch] / other.sum()
            mixes = overall[batch] / 2 <= shared <= own - MIXED_GAP
            found[split] |= own >= MOSTLY and mixes and min(side[batch], other[batch]) >= FEWEST_CELLS
    return found
