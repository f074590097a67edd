"""The part of a fitted PCA that puts cells on its axes. A result stores it, for mapping new cells."""

from dataclasses import dataclass

import numpy as np

from ..engine.scratch import ScratchArray
from ..matrix.matrix import Matrix
from ..preprocessing.scaling import Scaler
from ..stats.matmul import project

LEAST_SEEN = 0.25  # an axis whose genes are mostly missing is stretched by no more than the inverse of this


@dataclass(frozen=True)
class Projection:
    """The scalings, centre and axes of a PCA. It takes that PCA's genes, normalised and logged."""

    scalers: list[Scaler]
    center: np.ndarray
    axes: np.ndarray

    @property
    def units(self) -> np.ndarray:
        """What one unit of each scaled gene was before scaling."""
        return np.prod([np.ones(len(self.center)), *(each.std_ for each in self.scalers)], axis=0)

    def of_genes(self, shared: np.ndarray) -> "Projection":
        return Projection([each.of_genes(shared) for each in self.scalers], self.center[shared], self.axes[shared])

    def scaled(self, matrix: Matrix) -> Matrix:
        for scaler in self.scalers:
            matrix = scaler.transform(matrix)
        return matrix

    def transform(self, matrix: Matrix) -> np.ndarray | ScratchArray:
        """Return the least-squares scores. They make up for missing genes, and with all genes are the usual ones."""
        seen, turn = np.linalg.eigh(self.axes.T @ self.axes)
        return project(self.scaled(matrix), self.center, self.axes @ (turn / np.maximum(seen, LEAST_SEEN)) @ turn.T)
