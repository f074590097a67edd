"""The held-out score of a panel's first genes, beside that of as many plain markers."""

import numpy as np
import pandas as pd

from ...metrics.classification import ClassCounts, Scoring
from ...stats.moments import Moments
from ...stats.pooling import pooled, pooled_without
from ..classifiers.prediction import needs_diagonal, predict_folds
from ..options import SelectionOptions
from ..searches.screening import BestByClass
from ..splits import Cells, Folds

N_SIZES = 10
MOST_FOLDS = 30  # each ranks all genes again


def _t_statistics(classes: Moments) -> np.ndarray:
    """Return Welch's t of each class against all other cells, as classes × genes."""
    whole, n = pooled(classes), classes.n.clip(1)
    n_rest, gap = (whole.n - classes.n).clip(1), classes.mean - whole.mean
    scatter_rest = (whole.scatter - classes.scatter - n * whole.n / n_rest * gap**2).clip(0)
    variance = classes.scatter / (n * (n - 1).clip(1)) + scatter_rest / (n_rest * (n_rest - 1).clip(1))
    return np.where(classes.n > 0, gap * whole.n / n_rest / np.sqrt(variance + 1e-12), -np.inf)


def plain_markers(cells: Cells, folds: Folds, allowed: np.ndarray, size: int) -> list[np.ndarray]:
    """Return, without each fold, the best marker of each class by a t-test, then the second best, and so on."""
    best = [BestByClass(cells.classes.count, size) for _ in range(folds.count)]
    for band, by_fold in cells.of_genes(allowed).moments_by_band(folds):
        for fold, own in enumerate(best):
            own.add(allowed[band], _t_statistics(pooled_without(by_fold, fold)))
    return [pd.unique(own.genes.T[np.isfinite(own.scores.T)])[:size] for own in best]


def held_out_curve(
    cells: Cells, folds: Folds, options: SelectionOptions, fold_genes: list[np.ndarray], size: int
) -> pd.DataFrame | None:
    """Score the first genes of each fold's panel, and of its plain markers. None if there are too many folds."""
    if (len(cells) if folds.single else folds.count) > MOST_FOLDS:
        return None
    folds, longest = folds.expanded("the curve"), max(map(len, fold_genes))
    sizes = np.unique(np.linspace(0, size, N_SIZES + 1).round().astype(int).clip(1))
    markers = plain_markers(cells, folds, options.allowed_genes(cells.matrix.shape[1]), size)
    lengths = [*sizes[:-1], None]  # a search that stops by itself gives each fold a panel of its own size
    panels = [dict(enumerate(genes[:n] for genes in each)) for each in (fold_genes, markers) for n in lengths]
    model, scoring = options.model(cells.names), options.scorer(cells.names)
    scoring = Scoring() if scoring.needs_probabilities else scoring
    diagonal = needs_diagonal(cells, folds, longest, model)
    found = predict_folds(cells, folds, panels, model, diagonal=diagonal, seed=options.random_state)
    scores = [float(scoring(ClassCounts.of(found.confusions(cells, folds, n).sum(axis=0)))) for n in range(len(panels))]
    table = pd.DataFrame({"genes": sizes, "panel": scores[: len(sizes)], "markers": scores[len(sizes) :]})
    return table.assign(scoring=scoring.name).astype({"scoring": object})
