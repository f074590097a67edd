"""Getting back the values of a matrix that was scaled in memory."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from ..engine.threads import spans, thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import load_dense

BAND_VALUES = 2**21


def _restore(matrix: Matrix, center: np.ndarray, std: np.ndarray, limit: float, rows: slice) -> sp.csr_matrix | None:
    scaled = load_dense(matrix.take(rows))
    if np.abs(scaled).max(initial=0) >= matrix.dtype.type(limit):
        return None
    values = scaled * std + center
    rounding = 4 * np.finfo(matrix.dtype).eps * (np.abs(center) + np.abs(values))
    nearest = np.rint(values)  # zeros, and any other whole numbers, come back exactly
    return sp.csr_matrix(np.where(np.abs(values - nearest) <= rounding, nearest, values).astype(matrix.dtype))


def unscaled_values(matrix: Matrix, center: np.ndarray, std: np.ndarray, limit: float) -> sp.csr_matrix | None:
    """`matrix` · std + center, or None if any value was clipped to `limit`."""
    bands = spans(matrix.shape[0], max(BAND_VALUES // matrix.shape[1], 1))
    pieces = thread_map(partial(_restore, matrix, center, std, limit), bands, task_bytes=48 * BAND_VALUES)
    return None if any(piece is None for piece in pieces) else sp.vstack(pieces, format="csr")
