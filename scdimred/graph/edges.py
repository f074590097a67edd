"""One-pass validation of a graph from elsewhere, before kernels index into it."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.threads import spans, thread_map

TASK_ROWS = 2**15
INFINITY_BITS, SIGN_BIT = 0x7F800000, 0x80000000


class Edges(NamedTuple):
    in_range: bool
    finite: bool = False  # and not negative
    positive: bool = False
    symmetric: bool = False


def survey_edges(graph: sp.csr_matrix) -> Edges:
    """Check the indices, weights and symmetry of a square float32 CSR matrix."""
    if (np.diff(graph.indptr) < 0).any():
        return Edges(in_range=False)
    arrays, n_nodes = (graph.indptr, graph.indices, graph.data.view(np.uint32)), graph.shape[0]
    found = thread_map(lambda rows: _survey(*arrays, rows.start, rows.stop), spans(max(n_nodes, 1), TASK_ROWS))
    farthest, least, most, balances = zip(*found, strict=True)
    return Edges(max(farthest) < n_nodes, max(most) < INFINITY_BITS, min(least) > 0, sum(balances) % 2**64 == 0)


@kernel
def _survey(indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray, first: int, last: int) -> tuple[int, ...]:
    """Return the largest index, the extreme weights as bits, and a checksum in which an edge cancels its reverse."""
    farthest, least, most, balance = np.uint64(0), np.uint32(SIGN_BIT), np.uint32(0), np.uint64(0)
    for row in range(first, min(last, len(indptr) - 1)):
        node = np.uint64(row)
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            other, weight = np.uint64(indices[edge]), np.uint32(0) if bits[edge] == SIGN_BIT else bits[edge]
            farthest, least, most = max(farthest, other), min(least, weight), max(most, weight)
            pair = (min(node, other) << np.uint64(32) | max(node, other)) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (pair ^ pair >> np.uint64(29) | np.uint64(1)) * np.uint64(weight)
            balance += (mixed if node < other else np.uint64(0)) - (mixed if other < node else np.uint64(0))
    return farthest, least, most, balance  # type: ignore[return-value]
