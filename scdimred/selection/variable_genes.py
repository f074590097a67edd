"""Highly variable genes, in the flavours of Seurat, Cell Ranger and Pearson residuals, with scanpy's columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..engine.progress import log
from ..engine.threads import spans
from ..errors import InputError, counted, out_of
from ..matrix.matrix import Matrix
from ..preprocessing.fitted import Fitted, check_genes
from ..preprocessing.pearson import PearsonModel
from ..stats.grouped import grouped_moments
from ..stats.moments import Groups, Moments, clipped_sums, moments

NORMAL_MAD = 0.6744897501960817
OF_COUNTS = ("seurat_v3", "seurat_v3_paper", "pearson_residuals")
WAVE_VALUES = 2**22  # batches × genes


class Cutoffs(NamedTuple):
    min_mean: float
    max_mean: float
    min_disp: float
    max_disp: float

    def passed(self, means: np.ndarray, scores: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(scores)
        return (self.min_mean < means) & (means < self.max_mean) & (self.min_disp < scores) & (scores < self.max_disp)


USUAL_CUTOFFS = Cutoffs(0.0125, 3, 0.5, np.inf)


def _best(count: int, varies: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """A mask of the first `count` genes that vary, by rising keys, NaN last."""
    chosen = np.zeros(len(varies), bool)
    chosen[np.lexsort((*keys[::-1], ~varies))[:count]] = True
    return chosen & varies


def _mean_and_std_of_bin(mean: np.ndarray, dispersion: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """In bins of equal width. A gene that is alone in one gets the score 1, as in Seurat."""
    bins, known = np.searchsorted(np.linspace(mean.min(), mean.max(), n_bins + 1)[1:-1], mean), ~np.isnan(dispersion)
    own, values = bins[known], dispersion[known]
    sizes = np.bincount(own, minlength=n_bins)
    with np.errstate(divide="ignore", invalid="ignore"):
        center = np.bincount(own, values, n_bins) / sizes
        spread = np.sqrt(np.bincount(own, (values - center[own]) ** 2, n_bins) / (sizes - 1))
    return np.where(sizes > 1, center, 0)[bins], np.where(sizes > 1, spread, center)[bins]


def binned_dispersions(mean: np.ndarray, variance: np.ndarray, flavor: str, n_bins: int) -> tuple[np.ndarray, ...]:
    """Means, dispersions, and dispersions standardised among genes of like mean."""
    mean = np.where(mean == 0, 1e-12, mean)
    dispersion = variance / mean
    if flavor == "seurat":
        mean, dispersion = np.log1p(mean), np.log(np.where(dispersion == 0, np.nan, dispersion))
        center, spread = _mean_and_std_of_bin(mean, dispersion, n_bins)
    else:
        bins = np.searchsorted(np.percentile(mean, np.arange(10, 105, 5)), mean)
        center = pd.Series(dispersion).groupby(bins).transform("median").to_numpy()
        spread = pd.Series(np.abs(dispersion - center)).groupby(bins).transform("median").to_numpy() / NORMAL_MAD
    with np.errstate(divide="ignore", invalid="ignore"):
        return mean, dispersion, (dispersion - center) / spread


def _waves(matrix: Matrix, batches: Groups) -> Iterator[tuple[Matrix, Groups]]:
    """The cells of some batches at a time, so that no table grows with the number of batches."""
    for some in spans(batches.count, max(WAVE_VALUES // matrix.shape[1], 1)):
        inside = (batches.codes >= some.start) & (batches.codes < some.stop)
        yield matrix.take(inside), Groups(batches.codes[inside] - some.start, some.stop - some.start)


def dispersions_by_batch(
    waves: Iterable[Moments], n_genes: int, flavor: str, n_top: int | None, cutoffs: Cutoffs, n_bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the batches' average of `binned_dispersions`, how many batches choose each gene, and which genes vary."""
    sums, silent = np.zeros((2, 3, n_genes))  # NaN has no say; a gene that a batch lacks counts as 0
    votes, varies, n_batches = np.zeros(n_genes, np.int64), np.zeros(n_genes, bool), 0
    for found in waves:
        varies, n_batches = varies | (found.scatter > 0).any(axis=0), n_batches + len(found.n)
        for mean, scatter, n in zip(found.mean, found.scatter, found.n, strict=True):
            if len(expressed := np.flatnonzero(mean > 0)):
                own = binned_dispersions(mean[expressed], scatter[expressed] / (n - 1), flavor, n_bins)
                for total, missing, values in zip(sums, silent, own, strict=True):
                    total[expressed] += np.where(unknown := np.isnan(values), 0, values)
                    missing[expressed[unknown]] += 1
                least = np.sort(own[2][~np.isnan(own[2])])[::-1][:n_top].min(initial=np.inf)
                votes[expressed] += own[2] >= least if n_top else cutoffs.passed(own[0], own[2])
    return sums / np.where(silent < n_batches, n_batches - silent, np.nan), votes, varies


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
    matrix, n_genes = matrix.unlogged(log_base) if flavor == "seurat" else matrix, matrix.shape[1]
    if batches is None:
        found = moments(matrix)
        means, dispersions, scores = binned_dispersions(found.mean, found.variance(), flavor, n_bins)
        varies, keys, extra = found.scatter > 0, [-scores], {}
    else:
        waves = starmap(grouped_moments, _waves(matrix, batches))
        (means, dispersions, scores), votes, varies = dispersions_by_batch(
            waves, n_genes, flavor, n_top, cutoffs, n_bins
        )
        keys = [-votes, -scores]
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
            f"The trend of variance on mean cannot be fitted to {counted(varies.sum(), 'varying gene')} ({error}). "
            "Drop rare genes with pp.filter_genes, or use flavor='seurat'. pp.highly_variable_genes also takes a "
            "larger span or min_batch_size."
        ) from error
    fitted[varies] = model.outputs.fitted_values
    return np.sqrt(10**fitted)


def _leaders(scores: np.ndarray, varies: np.ndarray, n_top: int) -> pd.Series:
    """Return the ranks of one batch's best genes, indexed by their positions."""
    best = np.argsort(-scores, kind="stable")[:n_top]
    return pd.Series(np.arange(len(best), dtype=np.float32), best)[varies[best]]


def _votes_and_ranks(leaders: list[pd.Series], n_genes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return in how many batches each gene leads, and its median rank in those."""
    ranks = pd.concat(leaders)
    median = ranks.groupby(level=0).median().reindex(range(n_genes)).to_numpy(np.float32)
    return np.bincount(ranks.index, minlength=n_genes), median


def by_standardized_variance(
    matrix: Matrix, batches: Groups | None, n_top: int, span: float, votes_first: bool
) -> pd.DataFrame:
    """The flavour seurat_v3, or with `votes_first` seurat_v3_paper, of counts."""
    overall = moments(matrix)
    waves = [(matrix, None)] if batches is None else _waves(matrix, batches)
    score_sums, leaders = np.zeros(matrix.shape[1]), list[pd.Series]()
    for cells, groups in waves:
        found = overall if groups is None else grouped_moments(cells, groups)
        n, mean, variance = (np.atleast_2d(each) for each in (found.n, found.mean, found.variance()))
        std = np.array([_expected_std(*each, span) for each in zip(mean, variance, strict=True)])
        total, squares = clipped_sums(cells, groups, mean + std * np.sqrt(n))
        by_batch = (n * mean**2 + squares - 2 * total * mean) / ((n - 1) * std**2)
        for scores, varies in zip(by_batch, variance > 0, strict=True):
            score_sums += scores
            leaders.append(_leaders(scores, varies, n_top))
    votes, rank = _votes_and_ranks(leaders, matrix.shape[1])
    columns = {
        "highly_variable": _best(n_top, overall.scatter > 0, *((-votes, rank) if votes_first else (rank, -votes))),
        "highly_variable_rank": rank,
        "means": overall.mean,
        "variances": overall.variance(),
        "variances_norm": score_sums / len(leaders),
    }
    return pd.DataFrame(columns if batches is None else columns | {"highly_variable_nbatches": votes})


def by_residual_variance(
    matrix: Matrix, batches: Groups | None, n_top: int, theta: float, clip: float | None
) -> pd.DataFrame:
    """The flavour pearson_residuals, of counts. As in scanpy, the first batch sets the default `clip` of all."""
    n_cells, n_genes = matrix.shape
    groups = batches or Groups(np.zeros(n_cells, np.int8), 1)
    model = PearsonModel(theta, np.sqrt(groups.sizes()[0]) if clip is None else clip)
    score_sums, leaders = np.zeros(n_genes), list[pd.Series]()
    for cells, wave in _waves(matrix, groups):
        for scores in model.variances(cells, wave):
            score_sums += scores
            leaders.append(_leaders(scores, scores > 0, n_top))
    votes, rank = _votes_and_ranks(leaders, n_genes)
    overall = moments(matrix)
    columns = {
        "highly_variable": _best(n_top, overall.scatter > 0, -votes, rank),
        "highly_variable_rank": rank,
        "means": overall.mean,
        "variances": overall.variance(),
        "residual_variances": score_sums / groups.count,
    }
    if batches is not None:
        columns |= {"highly_variable_nbatches": votes, "highly_variable_intersection": votes == batches.count}
    return pd.DataFrame(columns)


@dataclass(eq=False)
class VariableGenes(Fitted):
    """Keeps the highly variable genes, with the parameters of `pp.highly_variable_genes`.

    The flavours in `OF_COUNTS` take counts, and the others values logged to `log_base`. A fit sets `table_`, with
    scanpy's columns, and the mask `chosen_`.
    """

    flavor: str = "seurat"
    n_top: int | None = None
    cutoffs: Cutoffs = USUAL_CUTOFFS
    n_bins: int = 20
    span: float = 0.3
    log_base: float | None = None
    theta: float = 100
    clip: float | None = None

    def fit(self, matrix: Matrix, batches: Groups | None = None) -> Self:
        if self.n_top is not None and (self.n_top < 1 or self.n_top % 1):
            raise InputError(f"n_top_genes={self.n_top!r} must be a whole number, 1 or more.")
        if matrix.shape[0] < 2:
            raise InputError(f"Variable genes need at least 2 cells, and got {matrix.shape[0]}.")
        n_top = None if self.n_top is None else int(self.n_top)
        if self.flavor == "pearson_residuals":
            n_top = n_top or 2000
            self.table_ = by_residual_variance(matrix, batches, n_top, self.theta, self.clip)
        elif self.flavor.startswith("seurat_v3"):
            n_top = n_top or 2000
            self.table_ = by_standardized_variance(matrix, batches, n_top, self.span, self.flavor.endswith("paper"))
        else:
            self.table_ = by_dispersion(matrix, self.flavor, batches, n_top, self.cutoffs, self.n_bins, self.log_base)
        self.chosen_ = self.table_["highly_variable"].to_numpy()
        if n_top and not self.chosen_.any():
            where = "" if batches is None else " within each batch"
            raise InputError(f"No gene varies: the {matrix.shape[0]:,} cells are identical{where}. Check the input.")
        if n_top and (found := self.chosen_.sum()) < n_top:
            chosen = f"Chose {out_of(found, matrix.shape[1], 'genes')} as variable"
            if found == matrix.shape[1]:
                log.info(f"{chosen}, since the data has fewer than the {n_top:,} asked for.")
            else:
                log.warning(f"{chosen}, not the {n_top:,} asked for, since no other gene varies.")
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        check_genes(matrix, len(self.chosen_))
        return matrix.take(genes=self.chosen_)
