"""Putting the clusters of a subset back into the AnnData that it was taken from."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..errors import InputError, counted
from .annotations import column_of
from .lazy.names import cell_names, names_on_disk


def _rows_in(whole: AnnData, part: AnnData) -> np.ndarray:
    """Return the row in `whole` of each cell of `part`."""
    if not whole.obs_names.is_unique or not part.obs_names.is_unique:
        raise InputError("Several cells have the same name. Call obs_names_make_unique() before taking the subset.")
    is_mixed = names_on_disk(part.obs) and not names_on_disk(whole.obs)
    rows = whole.obs_names.get_indexer(part.obs_names.astype(str) if is_mixed else part.obs_names)
    if len(missing := np.flatnonzero(rows < 0)):
        raise InputError(
            f"The whole lacks {counted(len(missing), 'cell')} of the subset, such as "
            f"{cell_names(part, missing[:1])[0]!r}. Pass the whole first, and then the subset, with the names that its "
            "cells had there."
        )
    return rows


def merge_subclusters(
    whole: AnnData,
    part: AnnData,
    key: str = "leiden",
    *,
    into: str = "leiden",
    key_added: str | None = None,
    prefix: bool = True,
) -> None:
    """Put the clusters of a subset into the AnnData that it was taken from. The other cells keep their labels.

    Cells are matched by name, so the subset may have been filtered, reordered, or saved and read again.

    Parameters
    ----------
    whole
        The AnnData that gets the new column.
    part
        The subset. A cell with a missing label there keeps its old one.
    key
        The column of `part.obs` that holds the subclusters.
    into
        The column of `whole.obs` that they divide.
    key_added
        The new column of `whole.obs`. By default `into` with "_R" added, as for `tl.leiden(restrict_to=...)`.
    prefix
        Whether the labels name the groups that were divided, as in scanpy: "0-1,2" is part 2 of groups 0 and 1.
        Without it they stay as they are, which suits names of cell types.

    Examples
    --------
    >>> sd.merge_subclusters(result, t_cells, "leiden")
    >>> sd.save(result)
    """
    old = pd.Categorical(column_of(whole.obs, into)).rename_categories(str)
    new = pd.Categorical(column_of(part.obs, key)).remove_unused_categories().rename_categories(str)
    rows, new = _rows_in(whole, part)[new.codes >= 0], new[new.codes >= 0]
    divided = np.unique(old.codes[rows][old.codes[rows] >= 0])
    labels = new.categories
    if prefix and len(divided):
        labels = "-".join(old.categories[divided]) + "," + labels
    kept = old.codes.copy()
    kept[rows] = -1
    others = old.categories[np.unique(kept[kept >= 0])]
    if len(shared := labels.intersection(others)) and (prefix or shared.str.isdecimal().all()):
        raise InputError(
            f"Other cells of obs[{into!r}] are called {shared[0]!r} already, and would be mixed with that subcluster. "
            "Rename the subclusters" + "." * prefix + ", or leave prefix=True." * (not prefix)
        )
    place = divided.min(initial=len(old.categories))
    names = pd.Index([*old.categories[:place], *labels, *old.categories[place:]], dtype=object).unique()
    codes = old.set_categories(names).codes.copy()
    codes[rows] = names.get_indexer(labels)[new.codes]
    whole.obs[key_added or f"{into}_R"] = pd.Categorical.from_codes(codes, names).remove_unused_categories()
