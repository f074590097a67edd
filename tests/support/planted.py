"""Labelled matrices in which the right genes are known."""

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp


def annotated(values, labels, sparse=False, **obs):
    cells = pd.DataFrame({"label": labels, **obs}, index=[f"c{n}" for n in range(len(labels))])
    genes = pd.DataFrame(index=[f"g{n}" for n in range(values.shape[1])])
    return ad.AnnData(sp.csr_matrix(values) if sparse else values.copy(), obs=cells, var=genes)


def cell_types(n=300, n_genes=30, n_classes=4, seed=0):
    """Logged counts, and labels of unequal frequency that overlap."""
    rng = np.random.default_rng(seed)
    shares = np.geomspace(3, 1, n_classes)
    labels = rng.choice(n_classes, n, p=shares / shares.sum())
    rates = rng.lognormal(0, 0.5, (n_classes, n_genes)) * rng.lognormal(-0.3, 0.8, n_genes)
    values = np.log1p(rng.poisson(rates[labels]) * rng.lognormal(0, 0.3, (n, 1)))
    return values.astype("f4"), np.array([f"t{label}" for label in labels])


def noise(seed, n=200, n_genes=5000):
    rng = np.random.default_rng(seed)
    return annotated(rng.normal(size=(n, n_genes)).astype("f4"), rng.permutation(np.arange(n) % 2))


def four_samples():
    table = pd.DataFrame({"G1": [10] * 4, "G2": [2, 3, 4, 5], "G3": [6, 7, 8, 9], "G4": [8, 8, 6, 5]}, list("abcd"))
    return ad.AnnData(table.astype("f4"), obs=pd.DataFrame({"Cancer": ["Yes", "Yes", "No", "No"]}, table.index))


def redundancy():
    """g0 and g1 are near-copies of the best gene; g2 is weaker, but says something else."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    values = rng.normal(size=(2000, 100))
    values[:, 0] += 2 * labels
    values[:, 1] = values[:, 0] + rng.normal(0, 0.1, 2000)
    values[:, 2] += 1.5 * labels
    return annotated(values, labels)


def interaction():
    """g1 is a nuisance that g0 also carries: useless alone, it cleans g0. g2 is a weak marker."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    values = rng.normal(size=(2000, 100))
    values[:, 0] = 1.5 * labels + values[:, 1] + 0.3 * values[:, 0]
    values[:, 2] += 0.6 * labels
    return annotated(values, labels)
