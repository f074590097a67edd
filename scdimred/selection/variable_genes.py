"""Highly variable genes, in the flavours of Seurat and Cell Ranger. Each returns scanpy's columns."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.transforms import Expm1, Log1p
from ..stats.moments import Groups, clipped_sums, moments

NORMAL_MAD = 0.6744897501960817


class Cutoffs(NamedTuple):
    min_mean: float
    max_mean: float
    min_disp: float
    max_disp: float

    def passed(self, means: np.ndarray, scores: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(scores)
        return (self.min_mean < means) & (means < self.max_mean) & (self.min_disp < scores) & (scores < self.max_disp)


def _best(count: int, varies: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """A mask of the first `count` genes that vary, by rising keys, NaN last."""
    chosen = np.zeros(len(varies), bool)
    chosen[np.lexsort((*keys[::-1], ~varies))[:count]] = True
    return chosen & varies


def binned_dispersions(mean: np.ndarray, variance: np.ndarray, flavor: str, n_bins: int) -> tuple[np.ndarray, ...]:
    """Means, dispersions, and dispersions standardised among genes of like mean."""
    mean = np.where(mean == 0, 1e-12, mean)
    dispersion = variance / mean
    if flavor == "seurat":
        mean, dispersion = np.log1p(mean), np.log(np.where(dispersion == 0, np.nan, dispersion))
        in_bin = pd.Series(dispersion).groupby(pd.cut(mean, n_bins, labels=False))
        center, spread = in_bin.transform("mean").to_numpy(), in_bin.transform("std").to_numpy()
        center, spread = np.where(np.isnan(spread), 0, center), np.where(np.isnan(spread), center, spread)
    else:
        bins = np.searchsorted(np.percentile(mean, np.arange(10, 105, 5)), mean)
        center = pd.Series(dispersion).groupby(bins).transform("median").to_numpy()
        spread = pd.Series(np.abs(dispersion - center)).groupby(bins).transform("median").to_numpy() / NORMAL_MAD
    with np.errstate(divide="ignore", invalid="ignore"):
        return mean, dispersion, (dispersion - center) / spread


def _unlogged(matrix: Matrix, base: float | None) -> Matrix:
    logged_here = matrix.transforms and isinstance(matrix.transforms[-1], Log1p)
    return matrix.before(Log1p) if logged_here else matrix.then(Expm1(base))


def by_dispersion(
    matrix: Matrix,
    flavor: str,
    batches: Groups | None,
    n_top: int | None,
    cutoffs: Cutoffs,
    n_bins: int,
    log_base: float | None,
) -> pd.DataFrame:
    """The flavours seurat and cell_ranger, of logged values."""
    found = moments(_unlogged(matrix, log_base) if flavor == "seurat" else matrix, batches)
    variance = found.variance()
    if batches is None:
        means, dispersions, scores = binned_dispersions(found.mean, variance, flavor, n_bins)
        varies, keys, extra = variance > 0, [-scores], {}
    else:
        table, votes = np.zeros((3, *variance.shape)), np.zeros(matrix.shape[1], np.int64)
        for batch, expressed in enumerate(found.mean > 0):
            if expressed.any():
                own = binned_dispersions(found.mean[batch, expressed], variance[batch, expressed], flavor, n_bins)
                table[:, batch, expressed] = own
                ranked = np.sort(own[2][~np.isnan(own[2])])[::-1][:n_top]
                votes[expressed] += own[2] >= ranked.min(initial=np.inf) if n_top else cutoffs.passed(own[0], own[2])
        means, dispersions, scores = (pd.DataFrame(each).mean().to_numpy() for each in table)  # NaN has no say
        varies, keys = (variance > 0).any(axis=0), [-votes, -scores]
        extra = {"highly_variable_nbatches": votes, "highly_variable_intersection": votes == batches.count}
    chosen = _best(n_top, varies, *keys) if n_top else cutoffs.passed(means, scores) & varies
    columns = {"means": means, "dispersions": dispersions, "dispersions_norm": scores.astype(np.float32)}
    return pd.DataFrame({"highly_variable": chosen, **columns, **extra})


def _expected_std(mean: np.ndarray, variance: np.ndarray, span: float) -> np.ndarray:
    from skmisc.loess import loess

    varies, fitted = variance > 0, np.zeros(len(mean))
    try:
        if span * len(np.unique(mean[varies])) < 1 or span * varies.sum() < 4:
            raise ValueError("too few distinct means")
        model = loess(np.log10(mean[varies]), np.log10(variance[varies]), span=span, degree=2, trace_hat="approximate")
        model.fit()
    except ValueError as error:
        raise InputError(
            f"The trend of variance on mean cannot be fitted to these {varies.sum()} varying genes ({error}). "
            "Drop rare genes with pp.filter_genes, raise span or min_batch_size, or use flavor='seurat'."
        ) from error
    fitted[varies] = model.outputs.fitted_values
    return np.sqrt(10**fitted)


def by_standardized_variance(
    matrix: Matrix, batches: Groups | None, n_top: int, span: float, votes_first: bool
) -> pd.DataFrame:
    """The flavour seurat_v3, or with `votes_first` seurat_v3_paper, of counts."""
    overall = moments(matrix)
    found = overall if batches is None else moments(matrix, batches)
    n, mean, variance = (np.atleast_2d(each) for each in (found.n, found.mean, found.variance()))
    std = np.array([_expected_std(*each, span) for each in zip(mean, variance, strict=True)])
    total, squares = clipped_sums(matrix, batches, mean + std * np.sqrt(n))
    scores = (n * mean**2 + squares - 2 * total * mean) / ((n - 1) * std**2)
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    ranks = np.where((ranks < n_top) & (variance > 0), ranks, np.nan)
    votes, rank = (~np.isnan(ranks)).sum(axis=0), pd.DataFrame(ranks).median().to_numpy(np.float32)
    columns = {
        "highly_variable": _best(n_top, overall.scatter > 0, *((-votes, rank) if votes_first else (rank, -votes))),
        "highly_variable_rank": rank,
        "means": overall.mean,
        "variances": overall.variance(),
        "variances_norm": scores.mean(axis=0),
    }
    return pd.DataFrame(columns if batches is None else columns | {"highly_variable_nbatches": votes})
