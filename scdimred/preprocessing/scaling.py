"""Standardising genes without making the matrix dense, and undoing that."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse as sp

from ..engine.threads import spans, thread_map
from ..errors import InputError
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.scan import load_dense, scan
from ..matrix.transforms import Scale, Transform
from ..stats.moments import moments
from .fitted import Fitted, check_genes

BAND_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Unscale(Transform):
    """Gives x · std + center, but no less than `low`. Zeros and other whole numbers come back exactly."""

    yields = "continuous"
    per_gene = ("center", "std")
    dense = True

    center: np.ndarray
    std: np.ndarray
    low: float

    def apply(self, block: Block, rows: slice) -> None:
        values = block.data.reshape(block.n_rows, len(self.std)) * self.std + self.center
        rounding = 4 * np.finfo(block.data.dtype).eps * (np.abs(self.center) + np.abs(values))
        nearest = np.rint(values)
        np.maximum(np.where(np.abs(values - nearest) <= rounding, nearest, values).ravel(), self.low, out=block.data)


@dataclass(eq=False)
class Scaler(Fitted):
    """Gives each gene unit variance (ddof 1), and clips to `max_value`: on both sides if centring, otherwise above."""

    zero_center: bool = True
    max_value: float | None = None

    @classmethod
    def of(cls, mean: np.ndarray, std: np.ndarray, zero_center: bool, max_value: float | None = None) -> Self:
        """Return a fitted Scaler."""
        fitted = cls(zero_center, max_value)
        fitted.mean_, fitted.std_ = np.asarray(mean, np.float64), np.asarray(std, np.float64)
        return fitted

    @property
    def limit(self) -> float:
        return self.max_value or np.inf

    def of_genes(self, genes: np.ndarray) -> Self:
        return self.of(self.mean_[genes], self.std_[genes], self.zero_center, self.max_value)

    def fit(self, matrix: Matrix) -> Self:
        if matrix.shape[0] < 2:
            raise InputError(f"Scaling needs at least 2 cells, and got {matrix.shape[0]}.")
        if self.max_value is not None and not self.max_value > 0:
            raise InputError(f"max_value={self.max_value!r} must be above 0, or None for no clipping.")
        found = moments(matrix)
        self.mean_, self.std_ = found.mean, np.where(found.scatter > 0, np.sqrt(found.variance()), 1)
        self._scatter = found.scatter
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        return self._scaled(matrix, never_zero=False)

    def fit_transform(self, matrix: Matrix) -> Matrix:
        """As `transform`, but a gene without zeros gets no offset, which would round its values if it were large."""
        stored_mean = self.fit(matrix).mean_ - (0 if matrix.offset is None else matrix.offset)
        never_zero = stored_mean**2 > 1.01 * self._scatter  # a single zero would scatter more
        return self._scaled(matrix, never_zero & (matrix.low_rank is None))

    def _scaled(self, matrix: Matrix, never_zero: np.ndarray | bool) -> Matrix:
        check_genes(matrix, len(self.std_))
        center = np.where(self.zero_center, self.mean_, 0) - (0 if matrix.offset is None else matrix.offset)
        low = -self.limit if self.zero_center else -np.inf
        offset = np.where(never_zero, 0, np.clip(-center / self.std_, low, self.limit))
        return matrix.then(Scale(center, self.std_, offset, low, self.limit))

    def inverse_transform(self, matrix: Matrix, low: float = -np.inf) -> Matrix:
        """Return the values from before scaling, raised to at least `low`. Clipped values stay clipped."""
        check_genes(matrix, len(self.std_))
        return matrix.then(Unscale(self.mean_ * self.zero_center, self.std_, low))

    def restored(self, matrix: Matrix) -> sp.csr_matrix | None:
        """Load the exact values from before scaling, or return None if any was clipped."""
        if self.limit < np.inf and scan(matrix, partial(_count_clipped, self.limit), label="Checking for clipping"):
            return None
        values, bands = self.inverse_transform(matrix), spans(matrix.shape[0], max(BAND_VALUES // matrix.shape[1], 1))
        pieces = thread_map(
            lambda rows: sp.csr_matrix(load_dense(values.take(rows))), bands, task_bytes=48 * BAND_VALUES
        )
        return sp.vstack(pieces, format="csr")


def _count_clipped(limit: float, part: Matrix) -> int:
    return sum(int(np.count_nonzero(np.abs(block.data) >= part.dtype.type(limit))) for _, block in part.blocks())
