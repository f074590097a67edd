"""One-pass validation of a graph from elsewhere, before kernels index into it."""

from typing import NamedTuple

import numpy as np

from ..engine.jit import kernel
from ..engine.threads import spans, thread_map
from ..partitions.adjacency import Adjacency, Partition

TASK_ROWS = 2**15
INFINITY_BITS, SIGN_BIT = 0x7F800000, 0x80000000


class Edges(NamedTuple):
    in_range: bool
    finite: bool = False  # and not negative
    positive: bool = False
    symmetric: bool = False


def survey_edges(graph: Adjacency) -> Edges:
    """Check the indices, weights and symmetry of a graph."""
    found = [each for part in graph.map(_survey_partition) for each in part]
    farthest, least, most, balances = zip(*found, strict=True)
    in_range = max(farthest) < graph.n_nodes
    return Edges(in_range, max(most) < INFINITY_BITS, min(least) > 0, sum(balances) % 2**64 == 0)


def _survey_partition(part: Partition) -> list[tuple[int, ...]]:
    (indptr, indices, data), first, n_rows = part.edges, part.nodes.start, part.nodes.stop - part.nodes.start
    rises = len(indptr) == n_rows + 1 and indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    if not (rises and indptr[-1] <= len(indices) == len(data)):
        return [(2**63, 0, 0, 0)]
    arrays = indptr, indices, data.view(np.uint32)
    return thread_map(lambda rows: _survey(*arrays, first, rows.start, rows.stop), spans(max(n_rows, 1), TASK_ROWS))


@kernel
def _survey(
    indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray, offset: int, first: int, last: int
) -> tuple[int, ...]:
    """Return the largest index, the extreme weights as bits, and a checksum in which an edge cancels its reverse."""
    farthest, least, most, balance = np.uint64(0), np.uint32(SIGN_BIT), np.uint32(0), np.uint64(0)
    for row in range(first, min(last, len(indptr) - 1)):
        node = np.uint64(offset + row)
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            other, weight = np.uint64(indices[edge]), np.uint32(0) if bits[edge] == SIGN_BIT else bits[edge]
            farthest, least, most = max(farthest, other), min(least, weight), max(most, weight)
            pair = (min(node, other) << np.uint64(32) | max(node, other)) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (pair ^ pair >> np.uint64(29) | np.uint64(1)) * np.uint64(weight)
            balance += (mixed if node < other else np.uint64(0)) - (mixed if other < node else np.uint64(0))
    return farthest, least, most, balance  # type: ignore[return-value]
