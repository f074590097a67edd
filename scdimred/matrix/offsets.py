"""Which offsets of a chain of transforms can stay apart from the sparse blocks, and which must be added to them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .block import Block
from .transforms import LowRank, Transform

Operation = Callable[[Block, slice], None]


class Chain(NamedTuple):
    """The work that gives a Matrix's values: `sparse` operations, then `dense` ones, then two deferred terms."""

    sparse: list[Operation]
    dense: list[Operation]  # these need blocks that store every gene
    offset: np.ndarray | None
    low_rank: LowRank | None


def add_low_rank(term: LowRank, block: Block, rows: slice) -> None:
    """Add the term to a dense block."""
    values = block.data.reshape(block.n_rows, len(term.genes))
    values += term.cells[rows] @ term.genes.T


def _add_offset(offset: np.ndarray, block: Block, rows: slice) -> None:
    values = block.data.reshape(block.n_rows, len(offset))
    values += offset


def chain_of(transforms: Sequence[Transform]) -> Chain:
    """Defer each offset until a transform that is not linear needs the full values."""
    sparse, dense = list[Operation](), list[Operation]()
    offset: np.ndarray | None = None
    term: LowRank | None = None
    for transform in transforms:
        if transform.absorbs_offset:
            offset = None
        if (slope := transform.slope()) is None:
            if offset is not None:
                dense.append(partial(_add_offset, offset))
            if term is not None:
                dense.append(partial(add_low_rank, term))
            offset, term = None, None
        else:
            offset = None if offset is None else offset * slope
            term = None if term is None else LowRank(term.cells, term.genes * np.reshape(slope, (-1, 1)))
        (dense if dense or transform.dense else sparse).append(transform.apply)
        if (own := transform.gene_offset()) is not None:
            offset = own if offset is None else offset + own
        if (new := transform.low_rank()) is not None:
            term = new if term is None else LowRank(*map(np.hstack, zip(term, new, strict=True)))
    return Chain(sparse, dense, offset, term)
