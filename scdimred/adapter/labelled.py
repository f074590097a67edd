"""The labelled cells of an AnnData, with their donors."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from ..engine.progress import log
from ..errors import InputError, counted
from ..matrix.matrix import Matrix
from ..metrics.labels import IgnoreLabels, encode_labels
from ..selection.splits import Cells, Labels, Splitting
from ..stats.moments import Groups
from .annotations import column_of

Column: TypeAlias = str | Labels  # the name of a column of obs, or a value for each cell

DONOR_COLUMNS = {
    stem + ending
    for stem in ("donor", "patient", "individual", "subject", "participant", "sample")
    for ending in ("", "_id", "id")
}


@dataclass(frozen=True)
class Labelled:
    """The cells of an AnnData that have a label."""

    cells: Cells
    mask: np.ndarray  # of the AnnData's cells
    donor_names: pd.Index | None
    record: dict[str, Any]  # for uns: which labels these are

    @property
    def labels(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.cells.classes.codes, self.cells.names)

    @property
    def donors(self) -> pd.Categorical | None:
        donors = self.cells.donors
        return None if donors is None else pd.Categorical.from_codes(donors.codes, self.donor_names)

    def per_cell(self, cv: Splitting) -> Splitting:
        """Return `cv`, cut to the labelled cells if it gives a fold for each cell of the AnnData."""
        return np.asarray(cv)[self.mask] if getattr(cv, "shape", None) == self.mask.shape else cv


def _encoded(adata: AnnData, given: Column, ignore_labels: IgnoreLabels, role: str) -> tuple[np.ndarray, pd.Index]:
    column = column_of(adata.obs, given) if isinstance(given, str) else given
    index = column.index if isinstance(column, pd.Series) else pd.RangeIndex(0)
    if not isinstance(index, pd.RangeIndex) and len(index) == adata.n_obs and not index.equals(adata.obs.index):
        raise InputError(f"The index of {role}= is not the cells' names in order. Put it in obs, and name the column.")
    codes, names = encode_labels(column, ignore_labels, role)
    if len(codes) != adata.n_obs:
        raise InputError(f"{role}= has {counted(len(codes), 'value')} for {adata.n_obs} cells. Give one for each cell.")
    return codes, names


def _used(codes: np.ndarray, names: pd.Index) -> tuple[Groups, pd.Index]:
    used = Groups(codes, len(names)).sizes() > 0
    return Groups((used.cumsum() - 1).astype(codes.dtype)[codes], int(used.sum())), names[used]


def donors_of(
    adata: AnnData, groups: Column | bool | None, rows: np.ndarray | slice = slice(None)
) -> tuple[Groups, pd.Index] | tuple[None, None]:
    """Return the donors of these cells and their names, unless `groups` is None or False."""
    if groups is None or groups is False:
        return None, None
    codes, names = _encoded(adata, groups, None, "groups")
    if missing := int((codes[rows] < 0).sum()):
        raise InputError(
            f"groups= is missing for {counted(missing, 'cell')}. Give every cell a donor, or drop those without."
        )
    return _used(codes[rows], names)


def labelled(
    adata: AnnData, matrix: Matrix, labels: Column, groups: Column | bool | None, ignore_labels: IgnoreLabels
) -> Labelled:
    """Return the labelled cells of the matrix. `groups` gives their donors, unless it is None or False."""
    name = labels if isinstance(labels, str) else str(getattr(labels, "name", None) or "")
    described = f"obs[{name!r}]" if name else "labels="
    codes, names = _encoded(adata, labels, ignore_labels, "labels")
    mask = codes >= 0
    classes, names = _used(codes[mask], names)
    n = len(classes.codes)
    if classes.count < 2:
        raise InputError(
            f"{described} has {counted(classes.count, 'class', 'classes')} among these cells, and two are needed."
        )
    if classes.count > n / 2 and (n > 20 or classes.count == n):
        raise InputError(
            f"{described} has {classes.count} different values in {n} cells, so it holds measurements or names, not "
            "classes. Choose a column of labels, or bin it with pandas.cut."
        )
    if n < adata.n_obs:
        log.info(f"Left out {adata.n_obs - n:,} of {adata.n_obs:,} cells, whose label is missing or ignored.")
    donors, donor_names = donors_of(adata, groups, mask)
    by_appearance = np.argsort(pd.unique(classes.codes)).astype(np.int32)  # so that renaming classes changes nothing
    record: dict[str, Any] = {"labels": name, "classes": np.array([str(each) for each in names], object)}
    record |= {"labels_digest": sha256(by_appearance[classes.codes]).hexdigest()}
    record |= {"n_cells": n, "n_left_out": adata.n_obs - n}
    return Labelled(Cells(matrix.take(mask), classes, names, donors), mask, donor_names, record)


def donor_column(adata: AnnData, labels: str, mask: np.ndarray, classes: np.ndarray) -> str | None:
    """Return a column with a name like "donor" in whose groups the `classes` of the masked cells are constant."""
    for name in (name for name in adata.obs.columns if str(name).lower().replace(".", "_") in DONOR_COLUMNS):
        donors = pd.Categorical(adata.obs[name])
        codes, label_of = donors.codes[mask], np.zeros(len(donors.categories) + 1, np.int32)
        label_of[codes] = classes
        repeats = len(pd.unique(codes)) < len(codes)
        if name != labels and repeats and (label_of[codes] == classes).all():
            return name
    return None


def refuse_split_donors(adata: AnnData, found: Labelled, groups: Column | bool | None) -> None:
    if groups is None and (name := donor_column(adata, found.record["labels"], found.mask, found.cells.classes.codes)):
        raise InputError(
            f"The labels are constant within each group of obs[{name!r}], so a classifier could score well by "
            f"recognising the donor alone. Pass groups={name!r} (in a config, donor: {name}) to hold out whole donors, "
            "or groups=False if its groups are not donors."
        )
