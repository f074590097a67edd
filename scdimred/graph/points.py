"""Reading the rows of an embedding as points whose Euclidean distances rank like those of the chosen metric."""

import numpy as np

from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..errors import InputError, check_choice
from ..matrix.row_arrays import Embedding, rows_at

METRICS = ("euclidean", "cosine")
READ_VALUES, READ_ROWS = 2**20, 2**15
LARGEST_VALUE = 1e15  # its square, summed over the dimensions, is still a float32


class Points:
    """A reader of an embedding's rows. It checks their values, and scales them to unit length for cosine."""

    def __init__(self, array: Embedding, metric: str) -> None:
        check_choice("metric", metric, METRICS)
        if len(array.shape) != 2 or not array.shape[1]:
            raise InputError(f"The embedding must have a row a cell and a column or more, not shape {array.shape}.")
        self.array, self.metric, self.shape = array, metric, array.shape
        self._block_rows = max(min(READ_VALUES // self.shape[1], READ_ROWS), 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        block = read_rows(self.array, rows)
        if not -LARGEST_VALUE < block.min(initial=0) <= block.max(initial=0) < LARGEST_VALUE:
            row = rows.start + np.argmin((np.abs(block) < LARGEST_VALUE).all(axis=1))
            raise InputError(
                f"Row {row} of the embedding holds NaN, infinity or a value past {LARGEST_VALUE:g}. "
                "Remove that cell, or compute the embedding again."
            )
        if self.metric == "euclidean":
            return block
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block))
        if not lengths.all():
            raise InputError(
                f"Row {rows.start + np.argmin(lengths)} of the embedding is all zeros, so it has no cosine distance. "
                "Remove that cell, or use metric='euclidean'."
            )
        return block / lengths[:, None]

    def distances(self, squares: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances between these points to the metric's distances."""
        return np.sqrt(squares) if self.metric == "euclidean" else squares / np.float32(2)

    def blocks(self) -> list[slice]:
        return spans(len(self), self._block_rows)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Read the points at these sorted `rows`, in one pass."""
        return rows_at(self, rows, self._block_rows)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted row numbers of a uniform sample, or all rows if there are at most `size`."""
        return np.sort(rng.choice(len(self), min(size, len(self)), replace=False))
