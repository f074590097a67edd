"""A fitted PCA that projects new cells onto its axes."""

from dataclasses import dataclass, replace

import numpy as np

from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding
from ..matrix.transforms import Scale
from ..stats.matmul import project

LEAST_SEEN = 0.25  # an axis whose genes are mostly missing is stretched by no more than the inverse of this


@dataclass(frozen=True)
class Scaling:
    center: np.ndarray
    std: np.ndarray
    low: float
    high: float


@dataclass(frozen=True)
class Projection:
    """The scalings, centre and axes of a PCA, to apply to normalised and logged values of its genes."""

    scalings: list[Scaling]
    center: np.ndarray
    axes: np.ndarray

    @property
    def units(self) -> np.ndarray:
        """The size of one unit of each scaled gene, before scaling."""
        return np.prod([np.ones(len(self.center)), *(each.std for each in self.scalings)], axis=0)

    def of_genes(self, shared: np.ndarray) -> "Projection":
        scalings = [replace(each, center=each.center[shared], std=each.std[shared]) for each in self.scalings]
        return Projection(scalings, self.center[shared], self.axes[shared])

    def scaled(self, matrix: Matrix) -> Matrix:
        for each in self.scalings:
            center = each.center - (0 if matrix.offset is None else matrix.offset)
            matrix = matrix.then(Scale.of(center, each.std, each.low, each.high))
        return matrix

    def scores(self, matrix: Matrix) -> Embedding:
        """Project by least squares, which compensates for missing genes. With all genes it is the plain projection."""
        seen, turn = np.linalg.eigh(self.axes.T @ self.axes)
        return project(self.scaled(matrix), self.center, self.axes @ (turn / np.maximum(seen, LEAST_SEEN)) @ turn.T)
