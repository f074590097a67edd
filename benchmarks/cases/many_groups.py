"""Wilcoxon markers for 16 groups and for 500, of a matrix that is already normalised."""

from harness import contender


@contender("scdimred")
def ours(data, clock):
    import numpy as np
    import pandas as pd

    import scdimred as sd

    adata = sd.read(data)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    for n_groups in (16, 500):
        adata.obs["group"] = pd.Categorical(np.random.default_rng(0).integers(n_groups, size=adata.n_obs))
        with clock(f"{n_groups} groups"):
            sd.tl.rank_genes_groups(adata, "group", method="wilcoxon", exact=False)
        del adata.uns["rank_genes_groups"]
