"""Panels for cells without labels. Small clusters of neighbouring cells take the place of classes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ...clustering.kmeans import fit_kmeans
from ...decomposition.pca import PCA
from ...errors import InputError
from ...graph.knn import nearest_neighbors
from ...matrix.matrix import Matrix
from ...matrix.scan import load_dense
from ...matrix.source import array_source
from ...stats.moments import Groups, moments
from ..options import SelectionOptions
from ..ranking import most_variable
from ..result import Selection
from ..splits import Cells, Folds
from .panel_design import design_panels
from .sample import load_rows, sample_size

N_GENES, N_COMPONENTS = 2000, 30
MOST_CLUSTERS, CELLS_A_CLUSTER = 40, 25
FEWEST_CELLS = 10
N_NEIGHBORS, JUDGED_CELLS = 15, 3000


def design_without_labels(matrix: Matrix, donors: Groups | None, options: SelectionOptions) -> Selection:
    """Return the panel that best separates k-means clusters in the principal components of a sample of the cells."""
    if matrix.shape[0] < FEWEST_CELLS:
        raise InputError(
            f"A panel without labels needs {FEWEST_CELLS} cells or more. Give each cell's class with labels=."
        )
    rng, seed = np.random.default_rng(options.random_state), options.random_state
    rows = np.sort(rng.choice(matrix.shape[0], min(sample_size(matrix), matrix.shape[0]), replace=False))
    values, places = load_rows(matrix, rows, 0, "A panel without labels")
    sample = Matrix.of(array_source("the sample", values)).take(places)
    embedding = _embedding(sample, options.log_base, seed)
    del values, sample  # the design loads a sample of its own

    count = int(np.clip(len(rows) // CELLS_A_CLUSTER, 2, MOST_CLUSTERS))
    clusters = Groups(fit_kmeans(embedding, count, n_init=3, seed=seed).labels, count)
    cells = Cells(
        matrix.take(rows), clusters, pd.RangeIndex(count), donors and Groups(donors.codes[rows], donors.count)
    )
    (selection,) = design_panels(cells, Folds.whole(len(cells)), options, [None])
    judged = np.sort(rng.permutation(len(rows))[:JUDGED_CELLS])
    panel = load_dense(cells.matrix.take(judged, selection.genes))
    return replace(selection, neighbors_kept=_shared_neighbors(embedding[judged], panel, seed))


def _embedding(sample: Matrix, log_base: float | None, seed: int) -> np.ndarray:
    genes = most_variable(sample, moments(sample).scatter, log_base)[:N_GENES]
    if not len(genes):
        raise InputError("No gene varies among these cells, so no panel can tell them apart.")
    pca = PCA(min(N_COMPONENTS, len(genes), sample.shape[0] - 1), scale=True, max_value=10, seed=seed)
    return pca.fit_transform(sample.take(genes=np.sort(genes)))[:]


def _shared_neighbors(first: np.ndarray, second: np.ndarray, seed: int) -> float:
    """Return the share of each row's nearest neighbours that are the same in both sets of points."""
    count = min(N_NEIGHBORS, len(first) // 2)
    one, other = (nearest_neighbors(points, count, seed=seed).indices for points in (first, second))
    return float((one[:, :, None] == other[:, None]).sum() / one.size)
