"""Designing a panel from all the cells, and again without each fold, in two passes that they all share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...engine import budget
from ...engine.threads import thread_map
from ...errors import InputError
from ...matrix.long_tasks import with_long_tasks
from ...stats.grouped import grouped_sums
from ...stats.moments import Groups
from ..options import NO_GENES, SelectionOptions, require_eligible
from ..result import PanelNotes, Selection
from ..splits import Cells, Folds, group_pairs
from .class_model import ClassProfiles, class_profiles
from .sample import TILE_ROWS, CellSample, balanced_rows, load_rows, sample_size
from .separation import PanelPath, choose_genes
from .shortlist import PanelShortlist, shortlist, table_bytes
from .spares_and_pairs import find_spares, unseparated_pairs
from .thinning import holds_counts, thinned

DEFAULT_CAPTURE = 1 / 3
MOST_AVERAGED = 200_000  # cells in the second pass


def design_panels(
    cells: Cells, folds: Folds, options: SelectionOptions, left_out: Sequence[int | None]
) -> list[Selection]:
    """Return the panel without each fold of `left_out`. None stands for the one from all the cells, which has notes.

    The first pass loads a sample with equal numbers from each class, which gives the candidates and their covariance.
    Unless the sample is all the cells, the second gives the candidates' means in each class from many more cells.
    """
    n_classes, n_genes = cells.classes.count, cells.matrix.shape[1]
    tables, allowed = table_bytes(n_classes, n_genes), options.allowed_genes(n_genes)
    order = np.random.default_rng(options.random_state).permutation(len(cells))
    samples = _samples(cells, folds, left_out, order, tables)
    held = samples[0].values.data.nbytes + samples[0].values.indices.nbytes
    shortlists = thread_map(lambda sample: shortlist(sample, options, allowed), samples, task_bytes=tables)
    genes = np.unique(np.concatenate([each.genes for each in shortlists]))
    width = max(len(each.genes) for each in shortlists)
    own_values = 1.5 * held * np.isin(samples[0].values.indices[:: 2**8], genes).mean()  # with the thinned copy
    work = width * (8 * width + 12 * TILE_ROWS + 80 * n_classes + 8 * options.size) + 40 * n_classes**2 + own_values
    budget.require(held + 8 * folds.count * n_classes * len(genes) + work, f"A panel from {width:,} candidates")

    candidates, exact, amounts = cells.of_genes(genes), None, None
    n_training = [len(cells) - np.count_nonzero(folds.codes == fold) for fold in left_out]
    if any(len(sample.rows) < n for sample, n in zip(samples, n_training, strict=True)):
        size = MOST_AVERAGED if options.max_expression is None else len(cells)  # a limit must hold exactly
        exact = _ClassMeans(candidates, folds, balanced_rows(cells.classes, order, size))
    if options.max_total_expression is not None:
        matrix = candidates.matrix.unlogged(options.log_base) if options.log_base else candidates.matrix
        amounts = _ClassMeans(replace(candidates, matrix=matrix), folds, np.arange(len(cells)))

    def design(number: int) -> Selection:
        sample, short, fold = samples[number], shortlists[number], left_out[number]

        def means_of(found: _ClassMeans) -> np.ndarray:
            return found.without(fold, sample.classes, np.searchsorted(genes, short.genes))

        averaged = exact if len(sample.rows) < n_training[number] else None
        if averaged is not None and options.max_expression is not None:  # the sample's means only came close
            within_limit = means_of(averaged).max(axis=0) <= options.max_expression
            short = short._replace(genes=short.genes[within_limit | np.isin(short.genes, options.keep)])
            require_eligible(len(short.genes))
        profiles = _profiles(sample, short.genes, options, None if averaged is None else means_of(averaged))
        totals = None if amounts is None else means_of(amounts)
        return _design(sample, short, options, profiles, totals, with_notes=fold is None)

    budget.give_back(collect=False)
    return thread_map(design, range(len(samples)), label="Choosing genes", task_bytes=work)


class _ClassMeans:
    """The sums of each gene over some rows, by fold and class, from one pass."""

    def __init__(self, cells: Cells, folds: Folds, rows: np.ndarray) -> None:
        groups = group_pairs(
            Groups(folds.codes[rows], folds.count), Groups(cells.classes.codes[rows], cells.classes.count)
        )
        matrix = with_long_tasks(cells.matrix.take(rows), 8 * groups.count * cells.matrix.shape[1])
        self._sums = grouped_sums(matrix, groups).reshape(folds.count, cells.classes.count, -1)
        self._sizes = groups.sizes().reshape(folds.count, -1)

    def without(self, left_out: int | None, classes: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return the means of these classes and genes over the other folds. A class without rows there has NaN."""
        folds = [fold for fold in range(len(self._sums)) if fold != left_out]
        sums, sizes = (
            self._sums[np.ix_(folds, classes, genes)].sum(axis=0),
            self._sizes[np.ix_(folds, classes)].sum(axis=0),
        )
        return sums / np.where(sizes > 0, sizes, np.nan)[:, None]


def _samples(
    cells: Cells, folds: Folds, left_out: Sequence[int | None], order: np.ndarray, tables: int
) -> list[CellSample]:
    """Return a sample for each selection, none with a cell of the fold that it leaves out."""
    purpose = f"A panel for {cells.classes.count:,} classes from {cells.matrix.shape[1]:,} genes"
    size = sample_size(cells.matrix)
    chosen = [balanced_rows(cells.classes, order[folds.codes[order] != fold], size) for fold in left_out]
    loaded = np.unique(np.concatenate(chosen))
    values, places = load_rows(cells.matrix, loaded, tables, purpose)
    return [
        CellSample(
            values,
            places[np.searchsorted(loaded, rows)],
            cells.classes.codes[rows],
            None if cells.donors is None else cells.donors.codes[rows],
        )
        for rows in chosen
    ]


def _design(
    sample: CellSample,
    short: PanelShortlist,
    options: SelectionOptions,
    profiles: ClassProfiles,
    amounts: np.ndarray | None,
    with_notes: bool,
) -> Selection:
    limit = options.max_total_expression
    shares = None if amounts is None or limit is None else np.maximum(amounts, 0) / limit
    path = _within_limit(profiles, options, shares)
    notes = None
    if with_notes:
        spares, correlations = find_spares(profiles, path.genes, shares)
        notes = PanelNotes(
            [sample.classes[lines].tolist() for lines in path.high_in],
            [sample.classes[lines].tolist() for lines in path.low_in],
            np.where(spares < 0, -1, short.genes[spares]),
            correlations,
            unseparated_pairs(sample, short.eligible, path.closest_pairs, options.random_state),
            None if amounts is None else amounts[:, path.genes].sum(axis=1),
        )
    sizes, counts = np.arange(1, len(path.genes) + 1), (int(short.eligible.sum()), len(short.genes), len(sample.rows))
    return Selection(short.genes[path.genes], np.array(path.scores), sizes, NO_GENES, *counts, notes=notes)


def _profiles(
    sample: CellSample, genes: np.ndarray, options: SelectionOptions, exact: np.ndarray | None
) -> ClassProfiles:
    copies = [sample.of_genes(genes)]
    capture = DEFAULT_CAPTURE if options.capture is None else options.capture
    if capture < 1 and holds_counts(sample, options.log_base):
        copies.append(thinned(copies[0], sample, capture, options.log_base, options.random_state))
    elif capture < 1 and options.capture is not None:
        raise InputError("capture= needs counts, which may be normalised and logged, and these are not. Leave it out.")
    return class_profiles(copies, exact)


def _within_limit(profiles: ClassProfiles, options: SelectionOptions, shares: np.ndarray | None) -> PanelPath:
    """Return the best panel, or if that passes `max_total_expression`, one that weighs gains against expression."""
    path = choose_genes(profiles, options)
    if shares is None or (limit := options.max_total_expression) is None:
        return path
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
