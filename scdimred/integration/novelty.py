"""Detecting new cells of a type that the reference lacks.

Distance in the reference's PCs says little: those axes were not fitted to such cells, so they land among others. Their
genes do show it. Single cells are too noisy for that, so groups of similar cells are compared.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..clustering.kmeans import fit_kmeans
from ..decomposition.krylov import krylov_components
from ..decomposition.projection import Projection
from ..engine import budget
from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..graph.placement import TASK_ROWS
from ..graph.points import Points
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import RowArray
from ..matrix.scan import load_sparse
from ..matrix.source import csr_source
from ..stats.grouped import grouped_moments
from ..stats.matmul import project
from ..stats.moments import Groups, moments

SAMPLE_CELLS, OWN_GENES, OWN_COMPONENTS = 2**13, 2000, 20
CELLS_PER_GROUP, MOST_GROUPS = 20, 200
MISFIT_LIMIT = 0.3  # without any batch effect
BATCH_ALLOWANCE = 3  # times the lower quartile of a batch's misfits
LEAST_STRUCTURE = 0.2  # of the reference's variance


class Misfit(NamedTuple):
    """Per cell, its group's squared distance from its neighbours' profile, relative to the reference's variance."""

    values: np.ndarray
    foreign: np.ndarray  # whether that is more than noise and a batch effect explain


def _group_similar_cells(matrix: Matrix, seed: int) -> Groups:
    """Group similar cells by k-means on their own PCs, fitted to the most variable genes of a sample."""
    n = matrix.shape[0]
    count = int(np.clip(n // CELLS_PER_GROUP, 1, MOST_GROUPS))
    sample = matrix.pilot(SAMPLE_CELLS // 16, 16)
    scatter = moments(sample).scatter
    genes = np.sort(np.argsort(-scatter, kind="stable")[: min(OWN_GENES, np.count_nonzero(scatter))])
    if count == 1 or not len(genes):
        return Groups(np.zeros(n, np.int32), 1)
    sample = Matrix.of(csr_source("the sample", load_sparse(sample.take(genes=genes))))
    found = krylov_components(sample, min(OWN_COMPONENTS, len(genes)), True, 0.1, seed)
    own = Points(project(matrix.take(genes=genes), found.center, found.axes), "cosine")
    return Groups(fit_kmeans(own, count, n_init=1, max_iter=20, seed=seed).labels, count)


def _neighbor_means(reference: np.ndarray, neighbors: RowArray, groups: Groups) -> np.ndarray:
    sums, k = np.zeros((groups.count, reference.shape[1])), neighbors.shape[1]
    for rows in spans(len(groups.codes), TASK_ROWS):
        pairs = np.repeat(groups.codes[rows], k), read_rows(neighbors, rows, np.int32).ravel()
        sums += sp.coo_array((np.ones(len(pairs[0]), np.float32), pairs), (groups.count, len(reference))) @ reference
    return sums / (k * np.maximum(groups.sizes(), 1))[:, None]


def misfit(
    matrix: Matrix,
    genes: np.ndarray,
    model: Projection,
    reference: np.ndarray,
    neighbors: RowArray,
    batches: Groups,
    seed: int,
) -> Misfit:
    """Measure how poorly the reference explains the new cells in `matrix`.

    `genes` are the positions in `matrix` of the model's genes. `neighbors` lists rows of `reference`, its PCs.
    """
    budget.give_back(collect=False)
    groups, axes = _group_similar_cells(matrix, seed), model.axes * model.units[:, None]
    found = grouped_moments(model.scaled(matrix.take(genes=genes)), groups)
    observed = np.nan_to_num(found.mean - model.center) * model.units
    expected = _neighbor_means(reference, neighbors, groups) @ axes.T
    squares = np.einsum("ij,ij->j", reference, reference, dtype=np.float64) / len(reference)  # var would copy it
    spread = (squares - reference.mean(axis=0, dtype=np.float64) ** 2) @ (axes**2).sum(axis=0)
    noise = found.variance() @ model.units**2 / np.maximum(found.n[:, 0], 1)
    by_group = np.fmax(((observed - expected) ** 2).sum(axis=1) - noise, 0) / spread  # a group of one cell scores 0

    table = np.zeros((batches.count, groups.count))
    for rows in spans(len(groups.codes), TASK_ROWS):
        np.add.at(table, (batches.codes[rows], groups.codes[rows]), 1)
    limits = np.full(table.shape, MISFIT_LIMIT)
    reach = np.maximum((expected**2).sum(axis=1) / spread, 1)  # batch effects grow with distance from the centre
    for batch, shares in enumerate(table / table.sum(axis=1, keepdims=True)):
        # All groups fit poorly both for another technology and for a sample of one unknown type. Only in the first
        # case do the groups differ from each other as they do in the reference.
        structure = shares @ ((observed - shares @ observed) * (expected - shares @ expected)).sum(axis=1) / spread
        if structure > LEAST_STRUCTURE:
            usual = np.quantile(by_group / reach, 0.25, weights=shares, method="inverted_cdf")
            limits[batch] = np.maximum(BATCH_ALLOWANCE * usual * reach, MISFIT_LIMIT)
    return Misfit(by_group.astype(np.float32)[groups.codes], (by_group > limits)[batches.codes, groups.codes])
