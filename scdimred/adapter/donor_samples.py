"""The samples of a study of conditions, from the columns of `obs`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..differential.design import Comparison, Study, Untestable, comparison_of
from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, counted, suggest
from ..metrics.labels import encode_labels
from ..stats.grouped import cross_table, crossed
from ..stats.moments import Groups
from .annotations import column_of

BLANKS = ("", "na", "n/a", "nan")


class DonorSamples(NamedTuple):
    study: Study
    of_cells: Groups  # each cell's sample, or −1 if it lacks a value
    reference: int  # among the study's conditions

    @property
    def compared(self) -> list[int]:
        return [each for each in range(len(self.study.condition_names)) if each != self.reference]

    def comparison(self, condition: int, samples: np.ndarray, usable: np.ndarray) -> Comparison:
        """Plan a test on those of `samples` that are `usable`. Its rows are positions in `samples`."""
        planned = comparison_of(self.study.take(samples[usable]), condition, self.reference)
        return planned._replace(rows=np.flatnonzero(usable)[planned.rows])


def named_groups(adata: AnnData, key: str) -> tuple[Groups, list[str]]:
    """Return the groups that occur in a column of `obs`, and their names. A cell without a value has the code −1."""
    if not isinstance(key, str):
        raise InputError(f"{key!r} must be the name of one column of obs. To combine several, join them in a new one.")
    codes, names = encode_labels(column_of(adata.obs, key), ignore_labels=None)
    is_blank = np.array([str(name).strip().lower() in BLANKS for name in names] + [True])
    codes = np.where(is_blank[codes], -1, codes)
    groups, members = crossed([Groups(codes, len(names))])
    if not groups.count:
        raise InputError(f"No cell has a value in obs[{key!r}]. Choose another column.")
    return groups, list(map(str, names[members[:, 0]]))


def _distinct_groups(adata: AnnData, key: str) -> tuple[Groups, list[str]]:
    """As `named_groups`, but refuse two spellings of one name, which would be tested as two groups."""
    groups, names = named_groups(adata, key)
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.strip().casefold(), name)) != name:
            raise InputError(f"obs[{key!r}] has both {first!r} and {name!r}. Spell them alike, or rename one.")
    return groups, names


def _position(reference: object, names: list[str]) -> int | None:
    """Find a condition as the user typed it: in any letter case, and 0 for 0.0."""
    typed = str(reference).strip().casefold()
    return next((at for at, name in enumerate(names) if name.strip().casefold() in (typed, f"{typed}.0")), None)


def _lacks_value(adata: AnnData, key: str) -> np.ndarray:
    column = column_of(adata.obs, key)
    return column.isna().to_numpy() if pd.api.types.is_numeric_dtype(column) else named_groups(adata, key)[0].codes < 0


def _covariate(adata: AnnData, key: str, samples: Groups) -> np.ndarray:
    """Return samples × columns: the standardised mean of a number, or the share of cells with each category."""
    used = samples.codes >= 0
    codes, column = samples.codes[used], adata.obs[key]
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan)[used]
        if not np.isfinite(values).all():
            raise InputError(f"The covariate obs[{key!r}] holds infinite values. Correct them, or leave it out.")
        log.info(f"The covariate {key!r} is taken as a number. If its values are names, make it a categorical.")
        values -= values.mean()
        return (np.bincount(codes, values / (values.std() or 1)) / samples.sizes())[:, None]
    categories, names = _distinct_groups(adata, key)
    words = [
        name for name, number in zip(names, pd.to_numeric(names, errors="coerce"), strict=True) if np.isnan(number)
    ]
    if words and len(names) > samples.count / 3 and len(names) >= 4 * len(words) + 1:
        raise InputError(
            f"The covariate obs[{key!r}] holds numbers, but also {words[0]!r}. Make that a number, or leave it empty. "
            "If they are all names, put a letter before each."
        )
    budget.require(40 * samples.count * categories.count, f"The {categories.count} values of the covariate {key!r}")
    return cross_table(samples, categories) / samples.sizes()[:, None]


def donor_samples(
    adata: AnnData, condition: str, donor: str, covariates: Sequence[str], reference: str | int | None
) -> DonorSamples:
    """Find the samples. Refuse a study in which no condition can be compared with the reference."""
    if not isinstance(donor, str) or donor == condition:
        raise InputError(
            f"donor={donor!r} must name the column of obs that says which individual each cell is from. Donors are the "
            "replicates of this test, so each condition needs several."
        )
    (conditions, names), (donors, donor_names) = _distinct_groups(adata, condition), _distinct_groups(adata, donor)
    blanks = [(condition, conditions.codes < 0), (donor, donors.codes < 0)]
    complete = np.ones(adata.n_obs, bool)
    for key, missing in blanks + [(key, _lacks_value(adata, key)) for key in covariates]:
        if missing.any():
            whose = [donor_names[each] for each in np.unique(donors.codes[missing]) if each >= 0]
            listed = f" This affects {donor} {', '.join(whose[:10])}{', …' * (len(whose) > 10)}." if whose else ""
            log.warning(f"The test leaves out {counted(missing.sum(), 'cell')} with no value in obs[{key!r}].{listed}")
            complete &= ~missing
    samples, members = crossed([donors, conditions, Groups(complete.astype(np.int8) - 1, 1)])
    present, codes = np.unique(members[:, 1], return_inverse=True)
    names = [names[each] for each in present]
    if len(names) < 2:
        raise InputError(f"obs[{condition!r}] needs two or more conditions to compare, and these cells have {names}.")
    if (position := 0 if reference is None else _position(reference, names)) is None:
        raise InputError(f"There is no condition {reference!r} in obs[{condition!r}]. {suggest(reference, names)}")
    study = Study(members[:, 0], codes, names, {key: _covariate(adata, key, samples) for key in covariates})
    found = DonorSamples(study, samples, position)

    reasons = []
    for each in found.compared:
        try:
            comparison_of(study, each, found.reference)
            return found
        except Untestable as reason:
            reasons.append(str(reason))
    raise InputError(
        f"obs[{condition!r}] cannot be tested across obs[{donor!r}]: {'; '.join(list(dict.fromkeys(reasons))[:5])}. "
        "Each condition needs several donors, and the covariates must not give away the condition. Add donors, drop a "
        "covariate, or name other columns."
    )
