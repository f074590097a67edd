"""Multinomial logistic regression on all genes, by L-BFGS with one pass over the data per step."""

from functools import partial

import numpy as np

from ..engine import budget
from ..engine.progress import log
from ..matrix.matrix import Matrix
from ..stats.matmul import gram_product
from ..stats.moments import Groups, moments

TOLERANCE = 1e-5  # of the gradient of the mean loss; at 1e-4, the order of the best genes has not settled
MOST_PASSES = 300
BYTES_PER_WEIGHT = 400  # mostly the optimiser's ten earlier steps


def _errors(intercepts: np.ndarray, logits: np.ndarray, codes: np.ndarray) -> float:
    """Overwrite the logits with the loss's gradient (probability less the one-hot label), and return the loss."""
    own, used = (np.arange(len(codes)), codes), logits[:, : len(intercepts)] + intercepts
    used -= used.max(axis=1, keepdims=True)
    totals = (odds := np.exp(used)).sum(axis=1, keepdims=True)
    logits[:, : len(intercepts)] = odds / totals
    logits[own] -= 1
    return float(np.log(totals).sum() - used[own].sum())


def logistic_weights(matrix: Matrix, groups: Groups) -> np.ndarray:
    """Fit genes × groups weights that minimise the cross-entropy plus ½‖W‖². Intercepts are not penalised."""
    from scipy.optimize import minimize

    (n, n_genes), center = matrix.shape, moments(matrix).mean  # centring moves only the intercepts, and saves steps
    work_bytes = BYTES_PER_WEIGHT * n_genes * groups.count
    budget.require(work_bytes, f"Logistic regression on {n_genes} genes and {groups.count} groups")
    matrix = matrix.cached(0.5 * (budget.free() - work_bytes))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(n_genes + 1, groups.count)
        weights, errors = table[:-1], partial(_errors, table[-1].copy())
        slopes, totals, loss = gram_product(matrix, center, weights, matrix.dtype, errors, [groups.codes])
        return (loss + np.square(weights).sum() / 2) / n, np.append(slopes + weights, totals) / n

    options = {"maxfun": MOST_PASSES, "gtol": TOLERANCE, "ftol": 0}
    found = minimize(objective, np.zeros((n_genes + 1) * groups.count), jac=True, method="L-BFGS-B", options=options)
    if (left := np.abs(found.jac).max()) > TOLERANCE:
        log.warning(
            f"Logistic regression did not converge, so its scores are approximate. It stopped after {found.nfev} "
            f"passes at a gradient of {left:.1g}, not {TOLERANCE}."
        )
    return found.x.reshape(n_genes + 1, groups.count)[:-1]
