"""Detecting and retiring results whose clustering or embedding has changed.

Our results store a sample of the labels that they were computed from, so a change is noticed whoever made it. An
outdated result moves to `uns["outdated"]`, where it is kept but cannot be mistaken for a current one.
"""

import json
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...stats.moments import Groups
from ..witnesses import cell_ids, find_witnesses, witnesses
from .declaration import Key, entries_in

MADE_FROM, OUTDATED = "made_from", "outdated"
N_CELLS = 1024
OWN_NAMES = Key("obs", "cluster_name")  # retired with its clustering; a key that the user chose is an annotation
LEAK_RECORD = "select_features"  # never retired: later scores must know that labels chose these genes


def _labels(adata: AnnData, column: str) -> tuple[np.ndarray, list[str], list[int]]:
    """Return each cell's code, and the name and size of each group."""
    labels = pd.Categorical(adata.obs[column])
    sizes = Groups(labels.codes, len(labels.categories)).sizes()
    return labels.codes, list(map(str, labels.categories)), sizes.tolist()


def record_subject(adata: AnnData, subject: Key, made: Collection[Key]) -> None:
    """Record, in each `uns` entry among `made`, the subject that it describes and the other entries made with it."""
    record: dict[str, Any] = {"subject": subject[:2], "beside": [key[:2] for key in made if key.part != "uns"]}
    if subject.part == "obs" and subject.name in adata.obs:
        codes, names, sizes = _labels(adata, subject.name)
        rows = np.unique(np.linspace(0, adata.n_obs - 1, min(N_CELLS, adata.n_obs)).astype(int))
        record |= {"cells": witnesses(cell_ids(adata.obs), rows), "codes": codes[rows].tolist()}
        record |= {"names": names, "sizes": sizes}
    for key in made:
        if key.part == "uns":
            adata.uns[key.name] = {**adata.uns[key.name], MADE_FROM: json.dumps(record)}


def _subject_record(record: Any) -> dict[str, Any]:
    """Return what a result describes. For results of scanpy or the first release, infer it from their fields."""
    if not isinstance(record, Mapping):
        return {}
    if isinstance(record.get(MADE_FROM), str):
        return json.loads(record[MADE_FROM])
    params = record["params"] if isinstance(record.get("params"), Mapping) else {}
    if "adjusted_basis" in params:
        return {"subject": ("obsm", params.get("basis")), "beside": [("obsm", params["adjusted_basis"])]}
    for column in (params.get("groupby"), record.get("groupby"), record.get("groups"), record.get("labels")):
        column = column[0] if isinstance(column, list | np.ndarray) and len(column) == 1 else column
        if isinstance(column, str):
            return {"subject": ("obs", column), "beside": []}
    return {}


def _names_fit(record: Mapping[str, Any], names: list[str]) -> bool:
    """Whether markers with no record of their labels still match the groups, as far as the group names show."""
    tested = getattr(getattr(record.get("names"), "dtype", None), "names", None) or ()
    groups = {*tested, *record.get("skipped", ()), str(record.get("params", {}).get("reference"))} - {"rest", "None"}
    if groups.isdisjoint(names):
        return True
    were_all = len(groups) > 2 and groups == set(map(str, range(len(groups))))
    return not (were_all and all(map(str.isdecimal, names)) and groups != set(names))


def _then_and_now(
    adata: AnnData, recorded: Mapping[str, Any], codes: np.ndarray, names: list[str]
) -> set[tuple[str | None, str | None]]:
    """Return the recorded and the present label of each recorded cell that is still there."""
    rows = find_witnesses(cell_ids(adata.obs), recorded["cells"])
    old_names, new_names = [*recorded["names"], None], [*names, None]  # the code of a missing label is −1
    pairs = zip(np.array(recorded["codes"])[rows >= 0], codes[rows[rows >= 0]], strict=True)
    return {(old_names[old], new_names[new]) for old, new in pairs}


def is_current(adata: AnnData, key: str) -> bool:
    """Whether the groups that `uns[key]` describes are unchanged. Renaming them does not count as a change."""
    recorded = _subject_record(adata.uns[key])
    part, column = recorded.get("subject", ("", ""))
    if part != "obs" or column not in adata.obs:
        return True
    if Key(part, column) == OWN_NAMES and key != column and column in adata.uns and not is_current(adata, column):
        return False
    codes, names, sizes = _labels(adata, column)
    if "cells" not in recorded:
        return _names_fit(adata.uns[key], names)
    same_sizes = sorted(filter(None, sizes)) == sorted(filter(None, recorded["sizes"]))
    if adata.n_obs >= recorded["cells"]["length"] and not same_sizes:
        return False
    pairs = _then_and_now(adata, recorded, codes, names)
    one_to_one = len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs})
    known = {*recorded["names"], None}
    reused = any(new in known and new != old for old, new in pairs)
    return bool(pairs) and one_to_one and not reused


def present_names(adata: AnnData, key: str) -> dict[str, str]:
    """Return what the groups of the current result `uns[key]` are now called, as far as its record shows."""
    recorded = _subject_record(adata.uns[key])
    if "cells" not in recorded or (column := recorded["subject"][1]) not in adata.obs:
        return {}
    codes, names, sizes = _labels(adata, column)
    by_place = dict(zip(recorded["names"], names, strict=True)) if sizes == recorded["sizes"] else {}  # for rare groups
    return by_place | {old: new for old, new in _then_and_now(adata, recorded, codes, names) if old and new}


def _differs(old: Any, new: Any) -> bool:
    if isinstance(old, pd.Series):
        return len(old) != len(new) or not pd.Categorical(old).equals(pd.Categorical(new))
    return not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and np.array_equal(old, new))


def _retire(adata: AnnData, key: str, spared: Collection[Key] = ()) -> None:
    """Move `uns[key]` to `uns["outdated"]`, and rename or drop the entries made with it, except the `spared`."""
    recorded = _subject_record(adata.uns[key])
    log.info(
        f"uns[{key!r}] was computed before {recorded['subject'][1]} changed, so it was moved to uns[{OUTDATED!r}]."
    )
    adata.uns[OUTDATED] = {**adata.uns.get(OUTDATED, {}), key: adata.uns.pop(key)}
    for entry in entries_in(adata, [each for part in recorded["beside"] if (each := Key(*part)) not in spared]):
        if entry == OWN_NAMES:
            names = (f"{entry.name}_{OUTDATED}" + f"_{number}" * (number > 1) for number in count(1))
            adata.obs[next(name for name in names if name not in adata.obs)] = adata.obs.pop(entry.name)
            for other in _results_about(adata, entry):
                _retire(adata, other)
        elif entry.part == "obsm":
            del adata.obsm[entry.name]


def _results_about(adata: AnnData, subject: Key) -> list[str]:
    """Return the keys of the results in `uns` that describe this entry."""
    keys = (key for key in adata.uns if key not in (OUTDATED, LEAK_RECORD))
    return [key for key in keys if tuple(_subject_record(adata.uns[key]).get("subject", ())) == subject[:2]]


def outdate(adata: AnnData, before: AnnData, made: Collection[Key]) -> None:
    """Retire the results that describe entries which a step has changed. `before` is the AnnData before the step."""
    for entry in (each for each in made if each.part in ("obs", "obsm")):
        old, new = (getattr(each, entry.part).get(entry.name) for each in (before, adata))
        described = [key for key in _results_about(adata, entry) if Key("uns", key) not in made]
        if described and _differs(old, new):
            for key in described:
                if key in adata.uns:
                    _retire(adata, key, made)


def retire_outdated(adata: AnnData) -> None:
    """Retire every result whose groups have changed, whoever changed them."""
    for key in list(adata.uns):
        if key in adata.uns and key not in (OUTDATED, LEAK_RECORD) and not is_current(adata, key):
            _retire(adata, key)
