"""Finding the genes that are correlated with a better one, and can be dropped."""

import numpy as np

from ..matrix.matrix import Matrix
from ..stats.correlated_pairs import correlated_pairs
from ..stats.moments import moments
from ..stats.pooling import pick


def stand_ins(matrix: Matrix, threshold: float, merit: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each gene, the kept gene that replaces it (−1 if it is kept itself) and their correlation.

    Genes are taken by falling `merit`, by default the variance. One is kept unless it correlates with a gene that is
    already kept, so a dropped gene is always near its stand-in, never at the far end of a chain.
    """
    found = moments(matrix)
    order = np.argsort(-(found.scatter if merit is None else merit), kind="stable")
    order = order[found.scatter[order] > 0]
    stand_in, correlation = np.full(matrix.shape[1], -1), np.full(matrix.shape[1], np.nan)
    if len(order) < 2:
        return stand_in, correlation
    pairs = correlated_pairs(matrix.take(genes=order), pick(found, genes=order), threshold)
    starts = np.searchsorted(pairs.first, np.arange(len(order) + 1))
    for place in np.flatnonzero(np.diff(starts)):
        if stand_in[order[place]] < 0:
            own = slice(starts[place], starts[place + 1])
            partners = order[pairs.second[own]]
            free = stand_in[partners] < 0
            stand_in[partners[free]], correlation[partners[free]] = order[place], pairs.correlation[own][free]
    return stand_in, np.clip(correlation, -1, 1)
