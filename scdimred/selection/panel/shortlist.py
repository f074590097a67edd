"""Narrowing all the genes to the candidates that a panel is chosen from."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..options import SelectionOptions, require_eligible
from ..ranking import top_columns
from .sample import CellSample

CANDIDATES_A_CLASS, FEWEST_CANDIDATES, MOST_CANDIDATES = 20, 500, 2000
CANDIDATES_A_STEP = 3
RIVALS = 2  # the nearest classes, against each of which a class has candidates of its own


class PanelShortlist(NamedTuple):
    genes: np.ndarray  # those of `keep`, and then the others from the most promising to the least
    eligible: np.ndarray  # a mask of all the genes that the options allow and that vary


def candidates_at(options: SelectionOptions, n_classes: int, size: int) -> int:
    """Return from how many of the shortlist's genes the gene that brings the panel to `size` is chosen.

    This does not depend on the final size, so the first genes of a panel are the smaller panel.
    """
    usual = int(np.clip(CANDIDATES_A_CLASS * n_classes, FEWEST_CANDIDATES, MOST_CANDIDATES))
    return max(options.max_candidates or max(usual, CANDIDATES_A_STEP * size), size, len(options.keep))


def table_bytes(n_classes: int, n_genes: int) -> int:
    return 8 * n_classes * n_genes + 150 * n_genes + 16 * n_classes**2


def shortlist(sample: CellSample, options: SelectionOptions, allowed: np.ndarray) -> PanelShortlist:
    """Return each class's best genes in turn: against the average class, and against the classes nearest to it."""
    from scipy.spatial.distance import cdist  # slow to import, and most runs do not need it

    n_classes, n_genes = len(sample.classes), sample.values.shape[1]
    means, variances = np.empty((2, n_classes, n_genes), np.float32)
    highest, detection, origin = np.full(n_genes, -np.inf), np.zeros(n_genes), None
    for line, found in enumerate(sample.each_class()):
        origin = found.mean if origin is None else origin  # float32 would lose small differences of large means
        means[line], variances[line] = found.mean - origin, found.scatter / found.n
        highest, detection = np.maximum(highest, found.mean), np.maximum(detection, found.detected / found.n)
    within, average = variances.mean(axis=0), means.mean(axis=0)
    between = sum((mean - average) ** 2 for mean in means) / n_classes
    eligible = np.isin(np.arange(n_genes), allowed) & (within + between > (1e-12 * highest) ** 2)
    if options.max_expression is not None:
        eligible &= highest <= options.max_expression
    if options.min_detection is not None:
        eligible &= detection >= options.min_detection
    eligible[options.keep] = False
    require_eligible(int(eligible.sum()) + len(options.keep))
    genes, count = np.flatnonzero(eligible), candidates_at(options, n_classes, options.size) - len(options.keep)
    eligible[options.keep] = True
    if not (len(genes) and count):
        return PanelShortlist(options.keep, eligible)

    noise = within + between / len(sample.rows) + np.finfo(np.float32).tiny

    def best(line: int, other_mean: np.ndarray) -> np.ndarray:
        scores = (means[line] - other_mean) / np.sqrt(variances[line] + noise)
        return genes[top_columns(scores[None, genes], count)[0]].astype(np.int32)

    lists = [best(line, average) for line in range(n_classes)]
    markers = _in_turns(lists)[: max(candidates_at(options, n_classes, 1) - len(options.keep), 1)]
    profiles = means[:, markers] / np.sqrt(noise + between)[markers]
    nearest = np.argsort(cdist(profiles, profiles, "sqeuclidean"), kind="stable")[:, 1 : 1 + RIVALS]
    lists += [best(line, means[rival]) for rivals in nearest.T for line, rival in enumerate(rivals)]
    return PanelShortlist(np.concatenate([options.keep, _in_turns(lists)[:count]]), eligible)


def _in_turns(lists: list[np.ndarray]) -> np.ndarray:
    return pd.unique(np.column_stack(lists).ravel())
