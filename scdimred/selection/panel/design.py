"""Designing a panel from all the cells, and again without each fold, in two passes that they all share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...engine import budget
from ...engine.threads import thread_map
from ...errors import InputError
from ...stats.moments import Moments
from ...stats.pooling import pick, pooled_without
from ..options import NO_GENES, SelectionOptions, require_eligible
from ..result import PanelNotes, Selection
from ..splits import Cells, Folds
from .notes import find_spares, unseparated_pairs
from .profiles import ClassProfiles, class_profiles
from .sample import TILE_ROWS, Sample, balanced_rows, load_rows, sample_size
from .separation import PanelPath, choose_genes
from .shortlist import PanelShortlist, shortlist, table_bytes
from .thinning import holds_counts, with_thinned_copy

DEFAULT_CAPTURE = 1 / 3


def design_panels(
    cells: Cells, folds: Folds, options: SelectionOptions, left_out: Sequence[int | None]
) -> list[Selection]:
    """Return the panel without each fold of `left_out`. None stands for the one from all the cells, which has notes.

    The first pass loads a sample with equal numbers from each class, which gives the candidates and their covariance.
    Unless the sample is all the cells, the second gives the candidates' exact means in each class.
    """
    n_classes, n_genes = cells.classes.count, cells.matrix.shape[1]
    tables, allowed = table_bytes(n_classes, n_genes), options.allowed_genes(n_genes)
    samples = _samples(cells, folds, left_out, options.random_state, tables)
    held = samples[0].values.data.nbytes + samples[0].values.indices.nbytes
    shortlists = thread_map(lambda sample: shortlist(sample, options, allowed), samples, task_bytes=tables)
    genes = np.unique(np.concatenate([each.genes for each in shortlists]))
    width = max(len(each.genes) for each in shortlists)
    own_values = 4 * held * np.isin(samples[0].values.indices[:: 2**8], genes).mean()  # with the thinned copy
    work = width * (8 * width + 12 * TILE_ROWS + 80 * n_classes + 8 * options.size) + 40 * n_classes**2 + own_values
    budget.require(held + work, f"A panel from {width:,} candidates")

    candidates, exact, amounts = cells.of_genes(genes), None, None
    n_training = [len(cells) - np.count_nonzero(folds.codes == fold) for fold in left_out]
    if any(len(sample.rows) < n for sample, n in zip(samples, n_training, strict=True)):
        exact = candidates.moments(folds)
    if options.max_total_expression is not None:
        matrix = candidates.matrix.unlogged(options.log_base) if options.log_base else candidates.matrix
        amounts = replace(candidates, matrix=matrix).moments(folds)

    def design(number: int) -> Selection:
        sample, short, fold = samples[number], shortlists[number], left_out[number]

        is_sampled = len(sample.rows) < n_training[number]

        def own(by_fold: Moments | None) -> Moments | None:
            columns = np.searchsorted(genes, short.genes)
            return by_fold and pick(pooled_without(by_fold, fold), sample.classes, columns)

        if options.max_expression is not None and is_sampled and (means := own(exact)) is not None:
            within_limit = means.mean.max(axis=0) <= options.max_expression  # the sample's means only came close
            short = short._replace(genes=short.genes[within_limit | np.isin(short.genes, options.keep)])
            require_eligible(len(short.genes))
        return _design(sample, short, options, own(exact) if is_sampled else None, own(amounts), fold is None)

    budget.give_back(collect=False)
    return thread_map(design, range(len(samples)), label="Choosing genes", task_bytes=work)


def _samples(cells: Cells, folds: Folds, left_out: Sequence[int | None], seed: int, tables: int) -> list[Sample]:
    """Return a sample for each selection, none with a cell of the fold that it leaves out."""
    purpose = f"A panel for {cells.classes.count:,} classes from {cells.matrix.shape[1]:,} genes"
    order, size = np.random.default_rng(seed).permutation(len(cells)), sample_size(cells.matrix)
    chosen = [balanced_rows(cells.classes, order[folds.codes[order] != fold], size) for fold in left_out]
    loaded = np.unique(np.concatenate(chosen))
    values, places = load_rows(cells.matrix, loaded, tables, purpose)
    return [
        Sample(
            values,
            places[np.searchsorted(loaded, rows)],
            cells.classes.codes[rows],
            None if cells.donors is None else cells.donors.codes[rows],
        )
        for rows in chosen
    ]


def _design(
    sample: Sample,
    short: PanelShortlist,
    options: SelectionOptions,
    exact: Moments | None,
    amounts: Moments | None,
    with_notes: bool,
) -> Selection:
    profiles = _profiles(sample, short.genes, options, exact)
    path = _within_limit(profiles, options, amounts)
    notes = None
    if with_notes:
        spares, correlations = find_spares(profiles, path.genes)
        notes = PanelNotes(
            [sample.classes[lines].tolist() for lines in path.high_in],
            [sample.classes[lines].tolist() for lines in path.low_in],
            np.where(spares < 0, -1, short.genes[spares]),
            correlations,
            unseparated_pairs(sample, short.eligible, path.closest_pairs, options.random_state),
            None if amounts is None else amounts.mean[:, path.genes].sum(axis=1),
        )
    sizes, counts = np.arange(1, len(path.genes) + 1), (int(short.eligible.sum()), len(short.genes), len(sample.rows))
    return Selection(short.genes[path.genes], np.array(path.scores), sizes, NO_GENES, *counts, notes=notes)


def _profiles(sample: Sample, genes: np.ndarray, options: SelectionOptions, exact: Moments | None) -> ClassProfiles:
    candidates = with_copies = sample.of_genes(genes)
    capture = DEFAULT_CAPTURE if options.capture is None else options.capture
    if capture < 1 and holds_counts(sample, options.log_base):
        with_copies = with_thinned_copy(candidates, sample, capture, options.log_base, options.random_state)
    elif capture < 1 and options.capture is not None:
        raise InputError("capture= needs counts, which may be normalised and logged, and these are not. Leave it out.")
    return class_profiles(candidates, with_copies, None if exact is None else exact.mean)


def _within_limit(profiles: ClassProfiles, options: SelectionOptions, amounts: Moments | None) -> PanelPath:
    """Return the best panel, or if that passes `max_total_expression`, one that weighs gains against expression."""
    path = choose_genes(profiles, options)
    if amounts is None or (limit := options.max_total_expression) is None:
        return path
    shares = np.maximum(amounts.mean, 0) / limit
    if shares[:, path.genes].sum(axis=1).max() <= 1:
        return path
    if (kept := shares[:, : len(options.keep)].sum(axis=1).max()) > 1:
        raise InputError(
            f"The genes of keep= alone come to {kept * limit:.4g} in one class, which is over "
            f"max_total_expression={limit}. Raise it, or keep fewer."
        )
    path = choose_genes(profiles, options, shares)
    if not path.genes:
        raise InputError(f"Every candidate alone is over max_total_expression={limit} in some class. Raise it.")
    return path
