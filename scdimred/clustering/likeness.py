"""The probability that two pieces of a graph are the same cell type, by logistic regression on a few features.

`benchmarks/fit_likeness.py` fits the weights.
"""

import numpy as np
from scipy.special import expit

from ..engine.threads import thread_map
from .profiles import GeneProfiles, GeneTest, Profiles

WEIGHTS = {
    "markers": {
        "intercept": -3.0,
        "on_off": -3.96,
        "top_markers": 2.18,
        "detection": 1.45,
        "doubt": 2.64,
        "cells": -0.32,
    },
    "embedding": {"intercept": -1.83, "direction": 2.17, "border": 2.36},
}
STANDARD_ERRORS = 1.0  # subtracted from each difference, since the largest of many are overestimates
FITTED_CELLS, USUAL_CELLS = (100, 14_000), 2000  # larger studies annotate finer types, within the fitted range
LEAST_BORDER = 0.01  # of a piece's weight; keeps a few stray edges from counting as a border

Features = dict[str, np.ndarray]  # each pieces × pieces


def chance_of_one_type(features: Features, weights: dict[str, float]) -> np.ndarray:
    return expit(weights["intercept"] + sum(weights[name] * values for name, values in features.items()))


def marker_features(genes: GeneProfiles) -> Features:
    """Compare pieces by the genes that are on or off. Donors, depth and protocols mostly shift genes that stay on."""
    sizes, means = genes.groups.sizes, genes.groups.means
    (n_pieces, n_genes), rates = means.shape, genes.detected.astype(np.float32)
    rate_variances = ((rates * (1 - rates) + 1 / sizes[:, None]) / sizes[:, None]).astype(np.float32)
    test, n_top = GeneTest(genes.groups, genes.count_size, sizes.sum()), max(round(np.sqrt(n_genes) / 2), 1)
    on_off, doubt = np.zeros((2, n_pieces, n_pieces))

    def compare(piece: int) -> None:
        others = slice(piece)
        step = rates[piece] - rates[others]
        error = STANDARD_ERRORS * np.sqrt(rate_variances[piece] + rate_variances[others])
        switched = np.copysign((step**2 / (np.maximum(rates[piece], rates[others]) + 1e-6) - error).clip(0), step)
        switched.sort(axis=1)
        ours, theirs = switched[:, -n_top:].clip(0).mean(axis=1), (-switched[:, :n_top]).clip(0).mean(axis=1)
        on_off[piece, others] = np.sqrt(ours * theirs)  # needs markers on both sides; depth gives only one
        doubt[piece, others] = np.exp(-(test.evidence(piece, others) ** 2) / 2)

    thread_map(compare, range(1, n_pieces), task_bytes=32 * means.size)
    on_off += on_off.T
    typical = sizes @ on_off @ sizes / max(sizes.sum() ** 2 - sizes @ sizes, 1)

    logged = np.log1p(means)
    log_errors = STANDARD_ERRORS * np.sqrt(genes.groups.spreads / sizes[:, None]) / (1 + means)
    rate_excess = rates - np.average(rates, axis=0, weights=sizes) - STANDARD_ERRORS * np.sqrt(rate_variances)
    return {
        "on_off": on_off - typical,
        "top_markers": _cosines((logged - np.median(logged, axis=0) - log_errors).clip(0) ** 3),
        "detection": _cosines(rate_excess.clip(0)),
        "doubt": doubt + doubt.T,
        "cells": np.full_like(doubt, np.log(np.clip(sizes.sum(), *FITTED_CELLS) / USUAL_CELLS)),
    }


def embedding_features(places: Profiles, weights_between: np.ndarray, strengths: np.ndarray) -> Features:
    """Compare pieces by position and shared edges, for data without zeros. `strengths` are their total weights."""
    borders = weights_between.sum(axis=1) + LEAST_BORDER * strengths
    return {
        "direction": _cosines(places.means - np.average(places.means, axis=0, weights=places.sizes)),
        "border": np.sqrt(weights_between / np.sqrt(np.outer(borders, borders))),
    }


def _cosines(rows: np.ndarray) -> np.ndarray:
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(np.finfo(float).tiny)
    return units @ units.T
