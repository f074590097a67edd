"""Fit the weights of scdimred/clustering/likeness.py to the labelled sets of a folder.

python benchmarks/fit_likeness.py FOLDER [--cache FILE]
"""

import argparse
import logging
import pickle
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from labelled_sets import LabelledSet, labelled_sets, run_defaults
from scipy.special import expit

from scdimred.adapter.records.clusters import normalized_expression
from scdimred.adapter.records.graph import embedding_behind, graph_of
from scdimred.clustering.auto import Pieces
from scdimred.clustering.likeness import WEIGHTS

SEEDS = range(3)
VARIANT_WEIGHT = 0.06  # of each variant, beside 1 for the whole set
VARIANT_CELLS = 100, 4000
RIDGE, NEWTON_STEPS = 1e-3, 20


def variants(adata: AnnData, labels: pd.Series) -> Iterator[AnnData]:
    """The set as other experiments might have given it: shallow, as a panel, and with fewer and closer types."""
    rng, adata = np.random.default_rng(0), adata[labels.index]
    some = adata[rng.permutation(adata.n_obs)[: VARIANT_CELLS[1]]]
    shallow = sp.csr_matrix(some.X, copy=True)
    kept = min(0.3, 3000 / np.median(np.ravel(shallow.sum(axis=1))))
    shallow.data = rng.binomial(shallow.data.astype(int), kept).astype(np.float32)
    shallow.eliminate_zeros()
    yield AnnData(shallow, some.obs.copy())

    counts = sp.csr_matrix(some.X, dtype=float)
    burstiness = np.ravel(counts.power(2).sum(axis=0)) / np.ravel(counts.sum(axis=0)).clip(1)
    yield some[:, rng.choice(np.argsort(-burstiness)[:1000], 200, replace=False)].copy()

    embedded = run_defaults(adata.copy(), 0, until="pca")
    centers = pd.DataFrame(embedded.obsm["X_pca"], embedded.obs_names).groupby(labels).mean()
    shares = labels.value_counts(normalize=True)[centers.index]
    for n_types in (2, 4):
        distances = np.square(centers - centers.loc[rng.choice(centers.index, p=shares / shares.sum())]).sum(axis=1)
        yield adata[labels.isin(distances.nsmallest(n_types).index).to_numpy()].copy()
    half = rng.choice(centers.index, max(len(centers) // 2, 2), replace=False, p=shares**0.5 / (shares**0.5).sum())
    yield adata[labels.isin(half).to_numpy()].copy()


def pairs_of_pieces(adata: AnnData, labels: pd.Series, seed: int, weight: float) -> pd.DataFrame:
    """For each pair its features, and as the target the cosine between the two pieces' counts of each label."""
    run_defaults(adata, seed, until="neighbors")
    graph, embedding = graph_of(adata).connectivities, np.asarray(embedding_behind(adata))
    pieces = Pieces.of(graph, embedding, normalized_expression(adata)[0], 2, seed)
    counts = pd.crosstab(pieces.labels, labels.reindex(adata.obs_names).to_numpy())
    counts = counts.reindex(pieces.joinable, fill_value=0).to_numpy()
    units, sizes = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1), counts.sum(axis=1)
    tables = pieces.features("markers") | pieces.features("embedding")
    tables |= {"same": (units @ units.T).clip(0, 1), "weight": np.sqrt(np.outer(sizes, sizes))}
    pairs = pd.DataFrame({name: table[np.triu_indices(len(sizes), 1)] for name, table in tables.items()})
    return pairs.assign(weight=weight * pairs["weight"] / pairs["weight"].sum())


def training_pairs(sets: list[LabelledSet], cache: Path | None = None) -> pd.DataFrame:
    if cache and cache.exists():
        return pickle.loads(cache.read_bytes())
    found, n_sets = [], Counter(each.study for each in sets)
    for each in sets:
        (adata, labels), weight = each.read(), n_sets[each.study] ** -0.5
        own = [pairs_of_pieces(adata.copy(), labels, seed, weight / len(SEEDS)) for seed in SEEDS]
        large = (variant for variant in variants(adata, labels) if variant.n_obs >= VARIANT_CELLS[0])
        own += [pairs_of_pieces(variant, labels, 0, weight * VARIANT_WEIGHT) for variant in large]
        found.append(pd.concat(own).assign(study=each.study))
    pairs = pd.concat(found, ignore_index=True)
    if cache:
        cache.write_bytes(pickle.dumps(pairs))
    return pairs


def fit(pairs: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Ridge logistic regression by Newton's method. Libraries take only targets of 0 and 1."""
    same, weights, fitted = pairs["same"].to_numpy(), (pairs["weight"] / pairs["weight"].sum()).to_numpy(), {}
    for rule, names in WEIGHTS.items():
        x, values = pairs.assign(intercept=1.0)[list(names)].to_numpy(), np.zeros(len(names))
        ridge = np.diag([RIDGE * (name != "intercept") for name in names])
        for _ in range(NEWTON_STEPS):
            chance = expit(x @ values)
            curvature = (x.T * weights * chance * (1 - chance)) @ x + ridge
            values += np.linalg.solve(curvature, x.T @ (weights * (same - chance)) - ridge @ values)
        fitted[rule] = dict(zip(names, values.round(2).tolist(), strict=True))
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, help="keep the training pairs here; delete it when the steps change")
    arguments = parser.parse_args()
    if not (sets := labelled_sets(arguments.folder)):
        parser.error(f"no index.json lists a set under {arguments.folder}")
    logging.disable(logging.WARNING)
    print("WEIGHTS =", fit(training_pairs(sets, arguments.cache)))


if __name__ == "__main__":
    main()
