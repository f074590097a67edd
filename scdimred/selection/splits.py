"""Labelled cells, and the ways of dividing them into folds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from ..errors import InputError
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..metrics.labels import encode_labels
from ..stats.bands import gene_bands
from ..stats.grouped import cross_table, grouped_moments
from ..stats.moments import Groups, Moments

Labels: TypeAlias = np.ndarray | pd.Series | pd.Categorical
Splitting = Any  # a number of folds, "loo", a scikit-learn splitter, its splits, or each cell's fold

FOLD_BYTES, SCORING_BYTES = 72, 100  # for each class and gene, with the temporaries
MOST_SINGLE_FOLDS = 2000  # for leave-one-out where each cell needs a fit of its own


class TooFewError(InputError):
    """The error for rows that are too few to be divided into the folds that were asked for."""


def coded(values: Labels, n_rows: int, role: str) -> tuple[Groups, pd.Index]:
    """Return each row's group and the groups' names. `role` names the argument in errors."""
    codes, names = encode_labels(values, None, role)
    if len(codes) != n_rows or (codes < 0).any():
        raise InputError(f"{role}= must have a value for each of the {n_rows} cells. Leave out those that have none.")
    return Groups(codes, len(names)), names


@dataclass(frozen=True, eq=False)
class Cells:
    """A matrix with the class of each row, and optionally its donor. In a subset, a class may have no row."""

    matrix: Matrix
    classes: Groups
    names: pd.Index
    donors: Groups | None = None

    @classmethod
    def of(cls, matrix: Matrix, labels: Labels, groups: Labels | None = None) -> Self:
        """Return the cells for a class and a donor for each row of the matrix."""
        classes, names = coded(labels, matrix.shape[0], "labels")
        if np.count_nonzero(classes.sizes()) < 2:
            raise InputError("labels= has only one class among these cells, and two are needed.")
        return cls(matrix, classes, names, None if groups is None else coded(groups, matrix.shape[0], "groups")[0])

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def take(self, rows: np.ndarray) -> Self:
        donors = self.donors and Groups(self.donors.codes[rows], self.donors.count)
        classes = Groups(self.classes.codes[rows], self.classes.count)
        return replace(self, matrix=self.matrix.take(rows), classes=classes, donors=donors)

    def of_genes(self, genes: np.ndarray | slice) -> Self:
        return replace(self, matrix=self.matrix.take(genes=genes))

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.classes.sizes()

    def for_moments(self, folds: Groups, n_genes: int) -> Self:
        """Return the cells in tasks that suit the moments of so many genes. Any subset then gets the same bits."""
        return replace(self, matrix=with_long_tasks(self.matrix, 16 * folds.count * self.classes.count * n_genes))

    def moments_by_band(self, folds: Groups) -> Iterator[tuple[slice, Moments]]:
        """Yield the `moments` of as many genes at a time as can be scored within the budget, in a pass each."""
        n_genes = self.matrix.shape[1]
        cells = self.for_moments(folds, n_genes)
        for band in gene_bands(np.full(n_genes, self.classes.count * (FOLD_BYTES * folds.count + SCORING_BYTES))):
            yield band, cells.of_genes(band).moments(folds)

    def moments(self, folds: Groups) -> Moments:
        """Return the moments of each fold, class and gene, in one pass."""
        groups, shape = group_pairs(folds, self.classes), (folds.count, self.classes.count, -1)
        found = grouped_moments(self.for_moments(folds, self.matrix.shape[1]).matrix, groups)
        return Moments(found.n.reshape(shape), found.mean.reshape(shape), found.scatter.reshape(shape))


@dataclass(frozen=True)
class Folds(Groups):
    """Each cell's fold. `single` means leave-one-out, and then `codes` puts all cells in one fold."""

    single: bool = False

    @classmethod
    def whole(cls, n: int, single: bool = False) -> Self:
        return cls(np.zeros(n, np.int8), 1, single)

    def expanded(self, purpose: str) -> "Folds":
        """Return these folds, with leave-one-out spelled out as one fold for each cell."""
        if not self.single:
            return self
        if (n := len(self.codes)) > MOST_SINGLE_FOLDS:
            raise InputError(
                f"cv='loo' would repeat {purpose} for each of {n:,} cells, and the limit is {MOST_SINGLE_FOLDS:,}. "
                "Use a number of folds, such as cv=5."
            )
        return Folds(np.arange(n), n)


def group_pairs(outer: Groups, inner: Groups) -> Groups:
    """Return a group for every pair of an outer and an inner group, even an empty one. `inner` runs fastest."""
    count = outer.count * inner.count
    codes = outer.codes.astype(np.promote_types(np.min_scalar_type(-count - 1), inner.codes.dtype))
    return Groups(codes * inner.count + inner.codes, count)


def require_trainable(sizes: np.ndarray) -> None:
    """Refuse a split unless two classes have training cells. `sizes` counts those of each class."""
    if (sizes > 0).sum() < 2:
        raise TooFewError(
            "A split leaves only one class to learn from. At least two classes need two or more cells or samples each "
            "(two or more donors, with groups=)."
        )


def is_rule(cv: Splitting) -> bool:
    """Return whether `cv` says how to split any cells, and does not list the folds of particular ones."""
    return isinstance(cv, str | Integral) or hasattr(cv, "get_n_splits")


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"random_state={seed!r} must be a whole number, 0 or more.")


def split(cells: Cells, cv: Splitting, seed: int) -> Folds:
    """Return the folds for `cv`: a number, "loo", a scikit-learn splitter, its splits, or each cell's fold."""
    check_seed(seed)
    if isinstance(cv, str) and cv == "loo":
        folds = Folds.whole(len(cells), single=True) if cells.donors is None else _numbered(cells.donors.codes)
    elif isinstance(cv, Integral) and int(cv) >= 2:
        folds = (
            _by_cell(cells, int(cv), seed) if cells.donors is None else _by_donor(cells, cells.donors, int(cv), seed)
        )
    elif hasattr(cv, "get_n_splits") or pd.api.types.is_list_like(cv):
        folds = _given(cells, cv)
    else:
        raise InputError(f"cv={cv!r} must be a number of folds (2 or more), 'loo', a splitter, or each cell's fold.")
    if folds.single:
        require_trainable(cells.sizes - (cells.sizes == 1) * ((cells.sizes > 0).sum() < 3))
    else:
        for held_out in cross_table(folds, cells.classes):
            require_trainable(cells.sizes - held_out)
    return folds


def _numbered(labels: np.ndarray) -> Folds:
    distinct = np.sort(pd.unique(labels))
    return Folds(np.searchsorted(distinct, labels).astype(np.min_scalar_type(-len(distinct))), len(distinct))


def _by_cell(cells: Cells, count: int, seed: int) -> Folds:
    """Return the folds of scikit-learn's StratifiedKFold(count, shuffle=True, random_state=seed)."""
    if cells.sizes.max() < count:
        return Folds.whole(len(cells), single=True)
    codes, rng, dealt = np.empty(len(cells), np.min_scalar_type(-count)), np.random.RandomState(seed), 0
    for label in pd.unique(cells.classes.codes):
        own = np.sort(((dealt + np.arange(cells.sizes[label])) % count).astype(codes.dtype), kind="stable")
        rng.shuffle(own)
        codes[cells.classes.codes == label], dealt = own, dealt + len(own)
    return Folds(codes, count)


def _by_donor(cells: Cells, donors: Groups, count: int, seed: int) -> Folds:
    """Return folds of whole donors. Each donor, largest first, joins the fold that has least of its classes."""
    shares = cross_table(donors, cells.classes) / np.maximum(cells.sizes, 1)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(shares.any(axis=1)))
    held, fold_of = np.zeros((min(count, len(order)), shares.shape[1])), np.zeros(donors.count, np.int32)
    for donor in order[np.argsort(-shares[order].max(axis=1), kind="stable")]:
        fold_of[donor] = np.lexsort((held.sum(axis=1), held @ shares[donor]))[0]
        held[fold_of[donor]] += shares[donor]
    return Folds(fold_of.astype(np.min_scalar_type(-count))[donors.codes], len(held))


def _given(cells: Cells, cv: Splitting) -> Folds:
    if hasattr(cv, "get_n_splits"):
        cv = cv.split(np.empty((len(cells), 0)), cells.classes.codes, cells.donors and cells.donors.codes)
    cv = cv if hasattr(cv, "dtype") else list(cv)
    if len(cv) and pd.api.types.is_list_like(next(iter(cv))):
        codes = np.full(len(cells), -1)
        for number, (train, test) in enumerate(cv):
            fits = len(train) + len(test) == len(cells) > np.max(test, initial=0)
            if not fits or (codes[test] >= 0).any():
                codes[:] = -1
                break
            codes[test] = number
    else:
        codes = pd.Categorical(cv).codes
    if len(codes) != len(cells) or (codes < 0).any():
        raise InputError(
            f"cv= must test each of the {len(cells)} labelled cells exactly once, and train on all the others. "
            "Use a splitter such as StratifiedKFold, or give each cell's fold."
        )
    folds = _numbered(codes)
    if cells.donors is not None and ((cross_table(cells.donors, folds) > 0).sum(axis=1) > 1).any():
        raise InputError("cv= puts cells of one donor in different folds. Give a number of folds, or split by donor.")
    return Folds.whole(len(cells), single=True) if folds.count == len(cells) else folds


def stratified_sample(cells: Cells, folds: Folds, size: int, seed: int) -> np.ndarray:
    """Return about `size` rows, shared equally among the folds and classes as far as their cells allow."""
    if len(cells) <= size:
        return np.arange(len(cells))
    chosen = []
    for fold in range(folds.count):
        rng, rows = np.random.default_rng([seed, fold]), np.flatnonzero(folds.codes == fold)
        labels = cells.classes.codes[rows]
        sizes = np.bincount(labels)
        room, left = size / folds.count, np.count_nonzero(sizes)
        smallest_first = np.argsort(sizes, kind="stable")[len(sizes) - left :]  # larger classes fill what these cannot
        for label in smallest_first:
            quota = min(sizes[label], max(int(room / left), 1))
            chosen.append(rng.choice(rows[labels == label], quota, replace=False))
            room, left = room - quota, left - 1
    return np.sort(np.concatenate(chosen))
