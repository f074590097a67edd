"""Simulated studies with donors and conditions."""

import anndata as ad
import numpy as np
import pandas as pd

N_GENES, N_CHANGED = 600, 30
CHANGED = [f"gene{number}" for number in range(N_CHANGED)]


def study(controls=0, patients=0, pairs=0, *, log2fc=0.0, depths=(1, 1), types=("a",), cells=1, seed=0):
    """Counts in which patients have the genes CHANGED raised in the first type. Donors differ more than samples do."""
    rng = np.random.default_rng(seed)
    donors = np.r_[np.arange(pairs + controls), np.arange(pairs), pairs + controls + np.arange(patients)]
    treated = (np.arange(len(donors)) >= pairs + controls).astype(int)
    means = rng.lognormal(3.5, 1, N_GENES) * rng.lognormal(0, 0.3, (len(donors), N_GENES))[donors]
    means *= (
        rng.lognormal(0, 0.15, means.shape) * (np.array(depths)[treated] * rng.lognormal(0, 0.4, len(donors)))[:, None]
    )
    sample, kind = (each.ravel().repeat(cells) for each in np.indices((len(donors), len(types))))
    means = means[sample] / cells
    means[:, :N_CHANGED] *= 2 ** (log2fc * treated[sample] * (kind == 0))[:, None]
    obs = {
        "donor": pd.Categorical([f"d{donor}" for donor in donors[sample]]),
        "disease": pd.Categorical.from_codes(treated[sample], ["healthy", "flu"]),
        "cell_type": pd.Categorical.from_codes(kind, list(types)),
    }
    return ad.AnnData(
        rng.poisson(means).astype("f4"),
        obs=pd.DataFrame(obs, index=pd.Index([f"cell{number}" for number in range(len(sample))], object)),
        var=pd.DataFrame(index=pd.Index([f"gene{number}" for number in range(N_GENES)], object)),
    )
