"""Conditions on a column of annotations. They are data, never code."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, check_choice, suggest
from ..stats.moments import Groups

RULES = {
    "min": "at least {}",
    "max": "at most {}",
    "mads": "within {} MADs of the median",
    "min_mads": "at most {} MADs below the median",
    "max_mads": "at most {} MADs above the median",
    "in": "only {}",
    "not": "all but {}",
}
MOST_NAMED = 20  # of the values of one rule, when it is put in words


def _rules(condition: Any) -> dict[str, Any]:
    return dict(condition) if isinstance(condition, Mapping) else {"in": condition}


def _listed(values: Any) -> list[Any]:
    return list(values) if pd.api.types.is_list_like(values) else [values]


def in_words(condition: Any) -> str:
    """Return what a valid condition keeps, such as "at least 200; all but B, NK"."""

    def named(values: list[Any]) -> str:
        more = f" and {len(values) - MOST_NAMED:,} more" if len(values) > MOST_NAMED else ""
        return ", ".join(map(str, values[:MOST_NAMED])) + more

    return "; ".join(RULES[rule].format(named(_listed(each))) for rule, each in _rules(condition).items())


def _among(column: pd.Series, values: Any) -> np.ndarray:
    """Values are compared as text too, so that a config's 3 finds cluster "3". One that no row has is a slip."""
    wanted = _listed(values)
    codes, present = pd.factorize(column)
    if column.dtype.kind == "b":
        return column.isin(wanted).to_numpy(bool)
    known = set(present) | set(present.astype(str))
    for value in wanted:
        if value not in known and str(value) not in known:
            raise InputError(f"No row has {column.name} = {value!r}. {suggest(value, present)}")
    return np.append(present.isin(wanted) | present.astype(str).isin(list(map(str, wanted))), False)[codes]


def _outlier_limits(values: np.ndarray, below: float, above: float, samples: Groups | None) -> np.ndarray:
    """Lower and upper limit for each sample. Where most values are equal, the MAD is 0 and says nothing."""
    parts = [values]
    if samples is not None:
        parts = np.split(values[np.argsort(samples.codes, kind="stable")], samples.sizes().cumsum()[:-1])
    limits = np.tile([-np.inf, np.inf], (len(parts), 1))
    for limit, part in zip(limits, parts, strict=True):
        if len(part := part[np.isfinite(part)]) and (mad := np.median(np.abs(part - (median := np.median(part))))):
            limit[:] = median - below * mad, median + above * mad
    return limits


def meets(column: pd.Series, condition: Any, samples: Groups | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Which rows meet it, and its numeric limits: one (low, high) for all, or one for each sample."""
    rules = _rules(condition)
    mask, limits = np.ones(len(column), bool), np.array([[-np.inf, np.inf]])
    for rule in rules:
        check_choice(f"A rule for {column.name}: rule", rule, RULES)
    if "in" in rules:
        mask &= _among(column, rules.pop("in"))
    if "not" in rules:
        mask &= ~_among(column, rules.pop("not"))
    if not rules:
        return mask, limits
    if column.dtype.kind not in "iuf" or not all(isinstance(each, Real) for each in rules.values()):
        raise InputError(f"The limits {rules} on {column.name} need numbers, both in the limits and in the column.")
    values = column.to_numpy(np.float64, na_value=np.nan)
    below, above = (rules.get(rule, rules.get("mads", np.inf)) for rule in ("min_mads", "max_mads"))
    if min(below, above) < np.inf:
        limits = _outlier_limits(values, below, above, samples)
    limits = np.c_[np.maximum(limits[:, 0], rules.get("min", -np.inf)), limits[:, 1].clip(max=rules.get("max", np.inf))]
    rows = samples.codes if samples is not None and len(limits) > 1 else 0
    return mask & (values >= limits[rows, 0]) & (values <= limits[rows, 1]), limits
