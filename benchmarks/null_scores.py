"""How honest the held-out score of a panel is in small studies: null_scores.py [TRIALS]

Prints the mean score, how often its interval covers the true score, and how often the permutation test rejects at 0.05.
The true score is that of the chosen genes and their classifier on many new samples.
"""

import sys

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score

import scdimred as sd

GENES, SHIFTED, SIZE = 500, 10, 10
STUDIES = {  # donors, cells of each, the shift in standard deviations, and permutations
    "noise, 6 + 6 samples": (12, 1, 0, 19),
    "noise, 6 + 6 donors of 20 cells": (12, 20, 0, 19),
    "noise, 20 + 20 samples": (40, 1, 0, 0),
    "shift of 0.7, 20 + 20 samples": (40, 1, 0.7, 0),
    "shift of 1.5, 20 + 20 samples": (40, 1, 1.5, 19),
    "shift of 0.4, 200 + 200 samples": (400, 1, 0.4, 0),
}


def draw(rng: np.random.Generator, n_donors: int, n_cells: int, shift: float) -> tuple[np.ndarray, ...]:
    donors = np.arange(n_donors).repeat(n_cells)
    values = rng.standard_normal((n_donors, GENES), np.float32)[donors]
    if n_cells > 1:
        values += rng.standard_normal(values.shape, np.float32)
    values[:, :SHIFTED] += shift * (donors % 2)[:, None]
    return values, donors % 2, donors


def trial(seed: int, n_donors: int, n_cells: int, shift: float, n_permutations: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    values, labels, donors = draw(rng, n_donors, n_cells, shift)
    adata, groups = ad.AnnData(values), donors if n_cells > 1 else None
    sd.tl.select_features(adata, labels, n_features=SIZE, groups=groups, n_permutations=n_permutations)
    result, genes, true = adata.uns["select_features"], adata.var["selected"].to_numpy(), 0.5
    if shift:
        new_values, new_labels, _ = draw(rng, 2000, n_cells, shift)
        model = LinearDiscriminantAnalysis().fit(values[:, genes], labels)
        true = balanced_accuracy_score(new_labels, model.predict(new_values[:, genes]))
    low, high = result["held_out_interval"]
    rejected = result["held_out_pvalue"] <= 0.05 if n_permutations else np.nan
    return {"score": result["held_out_score"], "true": true, "covered": low <= true <= high, "rejected": rejected}


if __name__ == "__main__":
    n_trials = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for name, study in STUDIES.items():
        means = pd.DataFrame([trial(seed, *study) for seed in range(n_trials)]).mean()
        print(f"{name:34}", *(f"{key} {value:.3f}" for key, value in means.items()), sep="  ", flush=True)
