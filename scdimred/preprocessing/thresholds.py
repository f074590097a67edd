"""Comparing each value with a number, so that the values that pass can be counted in a scan."""

import operator
from dataclasses import dataclass

from ..matrix.block import Block
from ..matrix.transforms import Transform


@dataclass(frozen=True, eq=False)
class Threshold(Transform):
    """Gives 1 where a value passes a `comparison` with `limit`, such as "__gt__", and otherwise 0."""

    yields = "continuous"

    comparison: str
    limit: float

    @property
    def dense(self) -> bool:  # type: ignore[override]
        return bool(getattr(operator, self.comparison)(0, self.limit))

    def apply(self, block: Block, rows: slice) -> None:
        block.data[:] = getattr(operator, self.comparison)(block.data, self.limit)
