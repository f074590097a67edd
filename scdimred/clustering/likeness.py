"""The probability that two pieces of a graph are the same cell type, by logistic regression on a few features.

`benchmarks/fit_likeness.py` fits the weights.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import expit

from ..engine.scratch import allocate
from ..engine.threads import spans, thread_map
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
TILE_VALUES = 2**18  # pieces × genes that are compared at once, whatever the budget

Features = dict[str, np.ndarray]  # each pieces × pieces


def chance_of_one_type(features: Features, weights: dict[str, float]) -> np.ndarray:
    return expit(weights["intercept"] + sum(weights[name] * values for name, values in features.items()))


def marker_features(genes: GeneProfiles) -> Features:
    """Compare pieces by the genes that are on or off. Donors, depth and protocols mostly shift genes that stay on."""
    n_pieces, sizes = len(genes.sizes), genes.sizes

    def top_markers(piece: int) -> np.ndarray:
        means, variances, _ = genes.table[piece]
        errors = STANDARD_ERRORS * np.sqrt(variances / sizes[piece]) / (1 + means)
        return (np.log1p(means) - genes.median_logs - errors).clip(0) ** 3

    def rate_excess(piece: int) -> np.ndarray:
        rates, variances = _rates(genes, piece)
        return (rates - usual_rates - STANDARD_ERRORS * np.sqrt(variances)).clip(0)

    usual_rates = sum(size * _rates(genes, piece)[0] for piece, size in enumerate(sizes)) / sizes.sum()
    on_off, doubt = _differences(genes)
    return {
        "on_off": on_off - sizes @ on_off @ sizes / max(sizes.sum() ** 2 - sizes @ sizes, 1),
        "top_markers": _cosines(map(top_markers, range(n_pieces)), genes.shape),
        "detection": _cosines(map(rate_excess, range(n_pieces)), genes.shape),
        "doubt": doubt,
        "cells": np.full_like(doubt, np.log(np.clip(sizes.sum(), *FITTED_CELLS) / USUAL_CELLS)),
    }


def _differences(genes: GeneProfiles) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pair of pieces, how strongly genes are switched between them, and the doubt that they differ."""
    (n_pieces, n_genes), test = genes.shape, GeneTest(genes)
    table, n_top = allocate((n_pieces, 4, n_genes), np.float32), max(round(np.sqrt(n_genes) / 2), 1)
    for piece in range(n_pieces):
        tested = test.prepared(Profiles(genes.sizes[piece], *genes.table[piece][:2]))
        table[piece : piece + 1] = np.stack([tested.means, tested.spreads, *_rates(genes, piece)])
    on_off, doubt = np.zeros((2, n_pieces, n_pieces))

    def read(pieces: slice) -> tuple[Profiles, np.ndarray, np.ndarray]:
        means, variances, rates, rate_variances = table[pieces].swapaxes(0, 1)
        return Profiles(genes.sizes[pieces], means, variances), rates, rate_variances

    def compare(piece: int) -> None:
        own, own_rates, own_variances = read(slice(piece, piece + 1))
        for others in _tiles(piece, n_genes):
            profiles, rates, variances = read(others)
            step, error = own_rates - rates, STANDARD_ERRORS * np.sqrt(own_variances + variances)
            switched = np.copysign((step**2 / (np.maximum(own_rates, rates) + 1e-6) - error).clip(0), step)
            switched.sort(axis=1)
            ours, theirs = switched[:, -n_top:].clip(0).mean(axis=1), (-switched[:, :n_top]).clip(0).mean(axis=1)
            on_off[piece, others] = np.sqrt(ours * theirs)  # needs markers on both sides; depth gives only one
            doubt[piece, others] = np.exp(-(test.evidence(own, profiles) ** 2) / 2)

    thread_map(compare, range(1, n_pieces), task_bytes=tile_bytes(n_genes))
    return on_off + on_off.T, doubt + doubt.T


def _rates(genes: GeneProfiles, piece: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of a piece's cells that have each gene, and its sampling variance."""
    rates, size = genes.table[piece][2].astype(np.float32), genes.sizes[piece]
    return rates, ((rates * (1 - rates) + 1 / size) / size).astype(np.float32)


def embedding_features(places: Profiles, weights_between: np.ndarray, strengths: np.ndarray) -> Features:
    """Compare pieces by position and shared edges, for data without zeros. `strengths` are their total weights."""
    borders = weights_between.sum(axis=1) + LEAST_BORDER * strengths
    centered = places.means - np.average(places.means, axis=0, weights=places.sizes)
    return {
        "direction": _cosines(centered, centered.shape),
        "border": np.sqrt(weights_between / np.sqrt(np.outer(borders, borders))),
    }


def tile_bytes(n_genes: int) -> int:
    """Return the memory that comparing one piece with a tile of others takes."""
    return 80 * max(TILE_VALUES, n_genes)


def _tiles(n_rows: int, width: int) -> list[slice]:
    return spans(n_rows, max(TILE_VALUES // width, 1))


def _cosines(rows: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    units, cosines, tiles = allocate(shape, np.float64), np.empty((shape[0], shape[0])), _tiles(*shape)
    for number, row in enumerate(rows):
        units[number : number + 1] = row / max(np.sqrt(np.square(row).sum()), np.finfo(float).tiny)
    for number, ours in enumerate(tiles):
        own = units[ours]
        for theirs in tiles[: number + 1]:
            cosines[ours, theirs] = own @ (own if theirs is ours else units[theirs]).T
            cosines[theirs, ours] = cosines[ours, theirs].T
    return cosines
