"""Predicting the cells of each fold from a model that was fitted on the other folds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.special import softmax

from ...engine import budget
from ...engine.jit import kernel
from ...engine.scratch import ScratchArray, allocate
from ...engine.threads import spans, thread_map
from ...errors import InputError
from ...matrix.long_tasks import with_long_tasks
from ...matrix.matrix import Matrix
from ...matrix.scan import load_dense, scan
from ...matrix.source import PARTITION_ROWS
from ...stats.gram import Scatter, scatter_bytes
from ...stats.grouped import cross_table
from ...stats.grouped_gram import scatters
from ...stats.moments import Groups, Moments
from ...stats.pooling import pick, pooled, pooled_without
from ..splits import Cells, Folds
from .models import Classifier, Linear, Model, class_names, fitted, left_out_distances

MOST_GENES_FOR_COVARIANCE = 3000
SUMS_BYTES = 2**28  # past this, folds are summed one at a time
CACHE_BYTES = 2**29

GenesByFold = Mapping[int, np.ndarray]
Fits = dict[int, list[tuple[np.ndarray, Linear]]]  # for each fold, the genes and model of each panel


@dataclass(frozen=True)
class Predictions:
    classes: np.ndarray | ScratchArray  # cells × panels
    probabilities: np.ndarray | ScratchArray | None = None  # cells × classes, of the first panel

    def confusions(self, cells: Cells, folds: Groups, panel: int = 0) -> np.ndarray:
        """Return the counts of cells by fold, true class and predicted class."""
        count = cells.classes.count
        counts = np.zeros((folds.count * count, count), np.int64)
        for rows in spans(len(cells), 2**20):
            predicted = self.classes[rows][:, panel]
            true = folds.codes[rows].astype(np.int64) * count + cells.classes.codes[rows]
            counts += cross_table(Groups(true, len(counts)), Groups(predicted, count))
        return counts.reshape(folds.count, count, count)


def needs_diagonal(cells: Cells, folds: Folds, n_genes: int, model: Model) -> bool:
    """Return whether a full covariance of so many genes costs too much, or needs more training cells."""
    supported = len(cells) - (1 if folds.single else folds.sizes().max()) - cells.classes.count
    return model.estimator is None and n_genes > np.clip(supported, 1, MOST_GENES_FOR_COVARIANCE)


def _outputs(cells: Cells, n_panels: int, probabilities: bool) -> list[Any]:
    classes = allocate((len(cells), n_panels), np.min_scalar_type(-cells.classes.count))
    return [classes, allocate((len(cells), cells.classes.count), np.float32)] if probabilities else [classes]


def _prepared(cells: Cells, genes: np.ndarray, n_folds: int) -> Cells:
    """Return these genes in float64, which a small ridge needs, and cached between passes where memory allows."""
    matrix = with_long_tasks(cells.matrix.take(genes=genes).astype(np.float64), n_folds * scatter_bytes(len(genes)))
    return replace(cells, matrix=matrix.cached(min(CACHE_BYTES, budget.free() / 4)))


def _within(classes: Moments, sums: Sequence[Scatter], genes: np.ndarray) -> np.ndarray:
    """Return the within-class scatter of the cells in `sums`, whose moments by class are `classes`."""
    center, pairs = classes.n[:, 0] @ classes.mean / classes.n.sum(), np.ix_(genes, genes)
    gaps = np.sqrt([[each.n] for each in sums]) * ([each.mean[genes] for each in sums] - center)
    means = np.sqrt(classes.n) * (classes.mean - center)
    return sum(each.scatter[pairs] for each in sums) + gaps.T @ gaps - means.T @ means


def _fits(cells: Cells, folds: Groups, wanted: Mapping[int, list[np.ndarray]], model: Model, diagonal: bool) -> Fits:
    by_fold, sums = cells.moments(folds), {} if diagonal else scatters(cells.matrix, folds)[0]
    added = model.added_variance(pooled(pooled(by_fold)))

    def fit(fold: int) -> list[tuple[np.ndarray, Linear]]:
        training, fits = pooled_without(by_fold, fold), []
        for genes in wanted[fold]:
            classes = pick(training, genes=genes)
            if diagonal:
                covariance = classes.scatter.sum(axis=0) / classes.n.sum() + added[genes]
            else:
                covariance = _within(classes, [sums[other] for other in sums if other != fold], genes) / classes.n.sum()
                covariance[np.diag_indices(len(genes))] += added[genes]
            fits.append((genes, model.fit(classes, covariance)))
        return fits

    size = 0 if diagonal else 4 * scatter_bytes(max(len(genes) for each in wanted.values() for genes in each))
    return dict(zip(wanted, thread_map(fit, wanted, task_bytes=size), strict=True))


def _fits_in_turn(
    cells: Cells, folds: Folds, wanted: Mapping[int, list[np.ndarray]], model: Model, diagonal: bool
) -> Iterator[tuple[int, list[tuple[np.ndarray, Linear]]]]:
    """Fit one fold at a time, in two passes each, for when the sums of all folds do not fit in memory together."""
    for fold, panels in wanted.items():
        genes = np.unique(np.concatenate(panels))
        own = cells if len(genes) == cells.matrix.shape[1] else cells.of_genes(genes)
        halves = Groups((folds.codes != fold).astype(np.int8), 2)
        fits = _fits(own, halves, {0: [np.searchsorted(genes, each) for each in panels]}, model, diagonal)[0]
        yield fold, [(genes[columns], linear) for columns, linear in fits]


class _Stacked(NamedTuple):
    """One panel's models for all the folds, as the kernel takes them."""

    slots: np.ndarray  # folds × genes: the gene's row of `weights`, or −1 if it is not in the fold's panel
    weights: np.ndarray  # rows × classes
    intercepts: np.ndarray  # folds × classes


def _stacked(fits: Fits, panel: int, n_folds: int, matrix: Matrix) -> _Stacked:
    offset = np.zeros(matrix.shape[1]) if matrix.offset is None else matrix.offset
    weights = np.vstack([own[panel][1].weights for own in fits.values()])
    slots, intercepts = np.full((n_folds, matrix.shape[1]), -1, np.int32), np.zeros((n_folds, weights.shape[1]))
    done = 0
    for fold, own in fits.items():
        genes, linear = own[panel]
        slots[fold, genes], intercepts[fold] = (
            done + np.arange(len(genes)),
            linear.intercept + offset[genes] @ linear.weights,
        )
        done += len(genes)
    return _Stacked(slots, np.ascontiguousarray(weights), intercepts)


@kernel(fast=True)
def _class_scores(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    folds: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
    intercepts: np.ndarray,
) -> np.ndarray:
    """Return each row's score for each class, by the model of its fold."""
    scores = np.zeros((len(folds), weights.shape[1]))
    for row in np.argsort(folds):  # fold by fold, so that its weights stay in the cache
        line, own, intercept = scores[row], slots[folds[row]], intercepts[folds[row]]
        for entry in range(indptr[row], indptr[row + 1]):
            slot = own[indices[entry]]
            if slot >= 0:
                value, factors = np.float64(data[entry]), weights[slot]
                for label in range(len(line)):
                    line[label] += value * factors[label]
        for label in range(len(line)):
            line[label] += intercept[label]
    return scores


def _predict(panels: list[_Stacked], probabilities: bool, part: Matrix, codes: np.ndarray) -> tuple[Any, ...]:
    predicted = np.empty((len(codes), len(panels)), np.int32)
    chances = np.empty((len(codes) * probabilities, panels[0].weights.shape[1]), np.float32)
    for rows, block in part.blocks():
        for number, panel in enumerate(panels):
            scores = _class_scores(*block, codes[rows].astype(np.int64), *panel)
            predicted[rows, number] = scores.argmax(axis=1)
            if probabilities and not number:
                chances[rows] = softmax(scores, axis=1)
    return (None, predicted, chances) if probabilities else (None, predicted)


def predict_folds(
    cells: Cells,
    folds: Folds,
    panels: Sequence[GenesByFold],
    model: Model,
    *,
    diagonal: bool = False,
    probabilities: bool = False,
    seed: int = 0,
) -> Predictions:
    """Predict the held-out cells with each panel, in shared passes. A `diagonal` model ignores covariances."""
    genes = np.unique(np.concatenate([each for panel in panels for each in panel.values()]))
    wanted = {fold: [np.searchsorted(genes, np.sort(panel[fold])) for panel in panels] for fold in panels[0]}
    outputs = _outputs(cells, len(panels), probabilities)
    if model.estimator is not None:
        return _by_estimator(cells.of_genes(genes), folds, wanted, model.estimator, seed, outputs)
    cells = cells.of_genes(genes) if diagonal else _prepared(cells, genes, folds.count)
    fold_bytes = 16 * cells.classes.count * len(genes) + (0 if diagonal else scatter_bytes(len(genes)))
    if folds.count <= 10 or folds.count * fold_bytes <= SUMS_BYTES:
        fits = _fits(cells, folds, wanted, model, diagonal)
    else:
        weights = sum(len(each) for panels in wanted.values() for each in panels) * cells.classes.count
        budget.require(16 * weights + 4 * fold_bytes, f"A model for each of {folds.count} folds")
        fits = dict(_fits_in_turn(cells, folds, wanted, model, diagonal))
    function = partial(
        _predict, [_stacked(fits, n, folds.count, cells.matrix) for n in range(len(panels))], probabilities
    )
    scan(cells.matrix, function, per_cell=[folds.codes], into=outputs, label="Predicting")
    return Predictions(*outputs)


def _by_estimator(
    cells: Cells,
    folds: Folds,
    wanted: Mapping[int, list[np.ndarray]],
    estimator: Classifier,
    seed: int,
    outputs: list[Any],
) -> Predictions:
    size = cells.matrix.dtype.itemsize * len(cells) * cells.matrix.shape[1]
    budget.require(4 * size, f"estimator= on {cells.matrix.shape[1]:,} genes")
    if len(outputs) > 1 and not hasattr(estimator, "predict_proba"):
        raise InputError(f"Probabilities and roc_auc need an estimator with predict_proba, and {estimator!r} has none.")
    values, names = load_dense(cells.matrix), class_names(cells.names)
    results = [np.zeros(output.shape, output.dtype) for output in outputs]

    def predict(fold: int) -> None:
        test = folds.codes == fold
        for panel, genes in enumerate(wanted[fold]):
            model = fitted(estimator, values[np.ix_(~test, genes)], cells.classes.codes[~test], names, seed)
            tested = values[np.ix_(test, genes)]
            results[0][test, panel] = pd.Index(names).get_indexer(model.predict(tested))
            if len(results) > 1 and not panel:
                results[1][np.ix_(test, pd.Index(names).get_indexer(model.classes_))] = model.predict_proba(tested)

    thread_map(predict, wanted, label="Fitting", task_bytes=3 * size)
    return Predictions(*results)


def _predict_left_out(
    model: Model, classes: Moments, inverse_root: np.ndarray, probabilities: bool, part: Matrix, labels: np.ndarray
) -> tuple[Any, ...]:
    center = classes.n[:, 0] @ classes.mean / classes.n.sum()
    means = (classes.mean - center) @ inverse_root
    apart = np.array([((means - mean) ** 2).sum(axis=1) for mean in means])
    base = ((0 if part.offset is None else part.offset) - center) @ inverse_root
    scores = np.empty((len(labels), len(means)))
    for rows, block in part.blocks():
        values, own = block.to_csr(part.shape[1]), labels[rows]
        is_dense = values.nnz * 16 > np.prod(values.shape)  # where BLAS wins
        offsets = (values.toarray() if is_dense else values) @ inverse_root + base - means[own]
        pulls = offsets @ means.T
        gaps = 2 * (pulls[np.arange(len(own)), own, None] - pulls) + apart[own]
        squares = (offsets**2).sum(axis=1)[:, None, None]
        distances = left_out_distances(model, classes.n[:, 0], own, squares, gaps[..., None], apart[own, :, None])
        scores[rows] = -distances[..., 0] / 2
    predicted = scores.argmax(axis=1)[:, None]
    return (None, predicted, softmax(scores, axis=1)) if probabilities else (None, predicted)


def predict_left_out(cells: Cells, genes: np.ndarray, model: Model, *, probabilities: bool = False) -> Predictions:
    """Predict each cell from all the others with the default model, in closed form."""
    cells, whole = _prepared(cells, np.sort(genes), 1), Folds.whole(len(cells))
    classes = pooled(cells.moments(whole))
    covariance = _within(classes, [scatters(cells.matrix, whole)[0][0]], np.arange(len(genes))) / (len(cells) - 1)
    covariance[np.diag_indices(len(genes))] += model.added_variance(pooled(classes))
    inverse_root = scipy.linalg.solve_triangular(scipy.linalg.cholesky(covariance), np.eye(len(genes)))
    function = partial(_predict_left_out, model, classes, np.ascontiguousarray(inverse_root), probabilities)
    outputs = _outputs(cells, 1, probabilities)
    work = 8 * PARTITION_ROWS * (len(genes) + 4 * cells.classes.count)
    scan(cells.matrix, function, per_cell=[cells.classes.codes], into=outputs, label="Predicting", work_bytes=work)
    return Predictions(*outputs)
