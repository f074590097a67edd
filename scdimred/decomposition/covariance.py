"""The exact solver: eigenvectors of the covariance matrix."""

import numpy as np
import scipy.linalg

from ..stats.gram import Scatter
from .components import Components, fix_signs


def covariance_components(state: Scatter, n_comps: int, zero_center: bool) -> Components:
    spread = state.scatter / (state.n - 1)
    if not zero_center:
        spread += np.outer(state.mean, state.mean * (state.n / (state.n - 1)))
    diagonal, size = np.maximum(spread.diagonal(), 0), len(spread)
    eigenvalues, axes = scipy.linalg.eigh(
        spread.T, subset_by_index=(size - n_comps, size - 1), overwrite_a=True, check_finite=False
    )
    center = state.mean if zero_center else np.zeros(size)
    return Components(center, fix_signs(axes[:, ::-1]), eigenvalues[::-1], state.mean, diagonal, state.n)
