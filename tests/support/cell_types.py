"""Counts of distinct cell types, for the tests of doublets, new samples and zooming in."""

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp


def typed_cells(n, seed=0, batch_effect=0.0):
    """Four types with 40 markers each, among 600 genes. `batch_effect` is the spread of a log factor on each gene."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    rates = np.tile(fixed.gamma(1, 0.4, 600), (4, 1))
    for number in range(4):
        rates[number, 40 * number : 40 * (number + 1)] += 2.5
    types = rng.integers(4, size=n)
    depths = rng.lognormal(0, 0.25, (n, 1)) * np.exp(batch_effect * rng.normal(size=600))
    obs = pd.DataFrame({"type": pd.Categorical.from_codes(types, list("abcd"))}, [f"{seed}-{i}" for i in range(n)])
    var = pd.DataFrame({"gene_ids": [f"ID{j}" for j in range(600)]}, [f"g{j}" for j in range(600)])
    return ad.AnnData(sp.csr_matrix(rng.poisson(rates[types] * depths).astype("f4")), obs=obs, var=var)
