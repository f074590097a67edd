"""Simulated droplets and dying cells, for the tests of quality control."""

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

N_GENES, N_MITOCHONDRIAL = 600, 5
GENES = [f"MT-{number}" if number < N_MITOCHONDRIAL else f"g{number}" for number in range(N_GENES)]


def _type_profiles():
    """Three types, each with 3% of mitochondrial counts and 30 markers."""
    rates = np.tile(np.random.default_rng(0).lognormal(0, 1, N_GENES), (3, 1))
    for number in range(3):
        rates[number, 100 + 30 * number : 130 + 30 * number] *= 12
    rates[:, :N_MITOCHONDRIAL] = 0.03 / N_MITOCHONDRIAL * rates.sum(axis=1, keepdims=True)
    return rates / rates.sum(axis=1, keepdims=True)


TYPES = _type_profiles()
AMBIENT = TYPES.mean(axis=0)


def barcodes(kind, profiles, totals, seed=0):
    """Multinomial draws with these totals, from one profile or from several in turn. `obs["kind"]` names them."""
    profiles, totals = np.atleast_2d(profiles), np.asarray(totals).astype(int)
    counts = np.random.default_rng(seed).multinomial(totals, profiles[np.arange(len(totals)) % len(profiles)])
    obs = pd.DataFrame({"kind": kind}, [f"{kind}{seed}-{number}" for number in range(len(totals))])
    return ad.AnnData(sp.csr_matrix(counts, dtype="f4"), obs=obs, var=pd.DataFrame(index=GENES))


def sizes(n, median, spread=0.3, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(median), spread, n)


def cells(n=300, median=3000, kind="cell", profiles=TYPES, seed=0):
    return barcodes(kind, profiles, sizes(n, median, seed=seed), seed)


def empties(n=3000, median=120, profile=AMBIENT, near_empty=4000):
    totals = np.r_[sizes(n, median), np.random.default_rng(0).geometric(0.4, near_empty) - 1]
    return barcodes("empty", profile, totals)


def with_share(share, profiles=TYPES):
    """The same profiles with this share of mitochondrial counts."""
    mitochondrial = np.arange(N_GENES) < N_MITOCHONDRIAL
    others = profiles * ~mitochondrial
    return (1 - share) * others / others.sum(axis=-1, keepdims=True) + share * mitochondrial / N_MITOCHONDRIAL


def dying(n=30):
    """Cells with a quarter of their other counts, and 55% mitochondrial."""
    return cells(n, 3000 / 4 / 0.45, "dying", with_share(0.55))


def kept(adata):
    return adata.obs["kind"].astype(str).value_counts().to_dict()
