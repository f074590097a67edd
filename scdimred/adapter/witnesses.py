"""Finding a few recorded cells or genes again, after an AnnData may have been sliced, reordered or renamed."""

from typing import TypedDict

import numpy as np
import pandas as pd

from .lazy.names import names_on_disk, source_rows


class Witnesses(TypedDict):
    """Some cells or genes, recorded by name and by position, and the length that their axis had."""

    names: list[int | str]
    positions: list[int]
    length: int


def cell_ids(obs: pd.DataFrame) -> pd.Index:
    """Return identifiers of the cells that need no reading: their names, or else their rows in the input."""
    return pd.Index(source_rows(obs), copy=False) if names_on_disk(obs) else obs.index


def witnesses(ids: pd.Index, positions: np.ndarray) -> Witnesses:
    """Record the names and positions of these entries of `ids`, as JSON, for `find_witnesses`."""
    names = [name if isinstance(name, int) else str(name) for name in ids[positions].tolist()]
    return {"names": names, "positions": positions.tolist(), "length": len(ids)}


def find_witnesses(ids: pd.Index, record: Witnesses) -> np.ndarray:
    """Return the position in `ids` of each recorded entry, or −1 if it is gone or its name is not unique."""
    names, positions = pd.Index(record["names"]), np.array(record["positions"], int)
    same_length = len(ids) == record["length"]
    if same_length and (ids[positions].astype(str) == names.astype(str)).all():
        return positions
    if same_length and isinstance(ids, pd.RangeIndex):  # written and read again, which numbers the rows anew
        return positions
    if (ids.dtype.kind == "i") == (names.dtype.kind == "i"):
        present = np.flatnonzero(ids.isin(names))  # unlike get_indexer, this builds no hash table of all the cells
        present = present[~ids[present].duplicated(keep=False)]
        if len(present):
            return np.append(present, -1)[ids[present].get_indexer(names)]
    return positions if same_length else np.full(len(names), -1)
