"""Time each of sd.estimators beside its counterpart in scikit-learn, on the same sparse cells in memory."""

import argparse
import signal
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
from run import WORK, markdown, simulated
from sklearn import decomposition, feature_selection
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer

import scdimred as sd
from scdimred.estimators import PCA, LogNormalize, RankSelector, SequentialSelector, VarianceFilter

WARM_UP_CELLS, BATCHES = 2000, 10


def normalize_and_log(X, y):
    """The quickest way with scikit-learn: one copy, which is then logged in place."""
    logged = Normalizer("l1").fit_transform(X)
    logged.data *= 1e4
    np.log1p(logged.data, out=logged.data)


def sequential(X, y):
    """LDA takes no sparse X."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    options = {"n_features_to_select": 3, "scoring": "balanced_accuracy", "cv": folds, "n_jobs": sd.settings.workers}
    feature_selection.SequentialFeatureSelector(LinearDiscriminantAnalysis(), **options).fit_transform(X.toarray(), y)


def in_batches(model, X, prepare):
    for rows in np.array_split(np.arange(X.shape[0]), BATCHES):
        model.partial_fit(prepare(X[rows[0] : rows[-1] + 1]))


def calling(estimator):
    return lambda X, y: estimator.fit_transform(X, y)


# By name: the number of logged variable genes that it gets (None for the counts of all), ours, and the counterparts.
RACES = {
    "LogNormalize": (
        None,
        calling(LogNormalize(1e4)),
        {
            "Normalizer, log1p": calling(
                make_pipeline(Normalizer("l1"), FunctionTransformer(lambda X: np.log1p(1e4 * X)))
            ),
            "Normalizer, log1p in place": normalize_and_log,
        },
    ),
    "VarianceFilter": (
        None,
        calling(VarianceFilter()),
        {"VarianceThreshold": calling(feature_selection.VarianceThreshold())},
    ),
    "RankSelector": (
        None,
        calling(RankSelector(2000, method="f_test")),
        {"SelectKBest": calling(feature_selection.SelectKBest(k=2000))},
    ),
    "SequentialSelector": (30, calling(SequentialSelector(n_features=3)), {"SequentialFeatureSelector": sequential}),
    "PCA": (
        2000,
        calling(PCA(50)),
        {f"PCA, {name}": calling(decomposition.PCA(50, svd_solver=name)) for name in ("arpack", "covariance_eigh")},
    ),
    "PCA.partial_fit": (
        2000,
        lambda X, y: in_batches(PCA(50), X, lambda batch: batch),
        {"IncrementalPCA": lambda X, y: in_batches(decomposition.IncrementalPCA(50), X, lambda batch: batch.toarray())},
    ),
}


def stop(*_):
    raise TimeoutError


def timed(function, X, y, limit, clock):
    """The best of up to three runs, and whether a run was stopped at the limit."""
    times, began = [], clock()
    while len(times) < 3 and clock() - began < 5:
        start = clock()
        signal.alarm(limit)
        try:
            function(X, y)
        except TimeoutError:
            return clock() - start, True
        finally:
            signal.alarm(0)
        times.append(clock() - start)
    return min(times), False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an h5ad of counts with obs['cell_type'], in place of simulated ones")
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--limit", type=int, default=25, help="seconds after which a run is stopped")
    parser.add_argument("--cpu", action="store_true", help="compare CPU time on one thread, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    sd.settings.workers = 1 if options.cpu else None
    signal.signal(signal.SIGALRM, stop)
    warnings.simplefilter("ignore")  # SelectKBest names every constant gene

    path = options.data or simulated(WORK, "atlas", options.cells, 0, "h5ad")
    adata = sd.read(path)[: options.cells]
    y, rows = adata.obs["cell_type"].cat.codes.to_numpy(), []

    @cache
    def values(n_genes):
        if n_genes is None:
            return ad.read_h5ad(path, backed="r").X[: options.cells]
        logged = LogNormalize(1e4).fit_transform(adata.X)
        return VarianceFilter(n_features=n_genes, flavor="seurat").fit_transform(logged).compute()

    for name in options.only:
        n_genes, ours, counterparts = RACES[name]
        X = values(n_genes)
        ours(X[:WARM_UP_CELLS], y[:WARM_UP_CELLS])  # loads the kernels
        seconds, _ = timed(ours, X, y, 0, clock)
        for counterpart, theirs in counterparts.items():
            with suppress(ValueError):  # LDA fails on a gene that is constant in these few cells
                theirs(X[:WARM_UP_CELLS], y[:WARM_UP_CELLS])  # starts any workers
            other, stopped = timed(theirs, X, y, options.limit, clock)
            over = "over " * stopped
            cells = [f"{X.shape[1]:,}", f"{seconds:.2f}", counterpart, f"{over}{other:.2f}"]
            rows.append([name, *cells, f"{over}{other / seconds:.1f}×"])
    header = ["Estimator", "Genes", "Seconds", "scikit-learn", "Seconds", "Ratio"]
    print(f"{adata.n_obs:,} cells, {'CPU' if options.cpu else 'wall'} time\n\n{markdown(header, rows)}")


if __name__ == "__main__":
    main()
