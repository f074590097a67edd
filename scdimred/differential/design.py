"""Which samples a comparison of two conditions uses, and its design matrices."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError

MIN_DONORS = 2  # in each condition
NEGLIGIBLE = 1e-8  # of the length of a column of the design


class Untestable(InputError):
    """A comparison that the data cannot support. The message is the reason, as a clause."""


@dataclass(frozen=True)
class Study:
    """The samples of a study. A sample is all cells of one donor in one condition."""

    donors: np.ndarray
    conditions: np.ndarray  # positions in `condition_names`
    condition_names: list[str]
    covariates: dict[str, np.ndarray]  # samples × columns: one for a number, and one for each value of a category

    def take(self, rows: np.ndarray) -> "Study":
        covariates = {name: columns[rows] for name, columns in self.covariates.items()}
        return replace(self, donors=self.donors[rows], conditions=self.conditions[rows], covariates=covariates)


class Stratum(NamedTuple):
    """Donors that are fitted together: those with both conditions, or those with one."""

    samples: np.ndarray  # 1 × donors, or 2 × donors with the reference condition first
    design: np.ndarray  # donors × coefficients, the condition last; for pairs, of the difference between the two


class Comparison(NamedTuple):
    """One condition against the reference. The strata share no donor, so their estimates are independent."""

    rows: np.ndarray  # the samples of the study that are used
    treated: np.ndarray  # for each of those, whether it is not of the reference condition
    strata: list[Stratum]  # whose samples are positions in `rows`

    @property
    def n_pairs(self) -> int:
        return sum(each.samples.shape[1] for each in self.strata if len(each.samples) == 2)


def _extended(basis: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, with whatever directions `columns` add to it."""
    vectors, lengths, _ = np.linalg.svd(columns - basis @ (basis.T @ columns), full_matrices=False)
    return np.hstack([basis, vectors[:, lengths > NEGLIGIBLE * max(np.linalg.norm(columns), 1)]])


def _stratum(study: Study, samples: np.ndarray, treated: np.ndarray) -> Stratum:
    """Build the design. Covariates that add nothing are dropped, such as a donor's sex among pairs."""
    paired, n_donors = len(samples) == 2, samples.shape[1]

    def by_donor(columns: np.ndarray) -> np.ndarray:
        return columns[samples[1]] - columns[samples[0]] if paired else columns[samples[0]]

    def unexplained(basis: np.ndarray) -> np.ndarray:
        return condition - basis @ (basis.T @ condition)

    condition = by_donor(treated[:, None].astype(float))
    basis = intercept = np.empty((n_donors, 0)) if paired else np.full((n_donors, 1), n_donors**-0.5)
    for number, (name, columns) in enumerate(study.covariates.items()):
        basis = _extended(basis, by_donor(columns))
        if np.linalg.norm(unexplained(basis)) < NEGLIGIBLE * n_donors:
            alone = np.linalg.norm(unexplained(_extended(intercept, by_donor(columns)))) < NEGLIGIBLE * n_donors
            culprits = [name] if alone else list(study.covariates)[: number + 1]
            raise Untestable(f"the condition is confounded with the covariate {' and '.join(map(repr, culprits))}")
    if basis.shape[1] + 1 >= n_donors:
        raise Untestable(f"{n_donors} donors are too few for the covariates {', '.join(map(repr, study.covariates))}")
    return Stratum(samples, np.hstack([basis * n_donors**0.5, unexplained(basis)]))


def _require_donors(study: Study, rows: np.ndarray, conditions: tuple[int, int]) -> None:
    for condition in conditions:
        if (count := int((study.conditions[rows] == condition).sum())) < MIN_DONORS:
            name = study.condition_names[condition]
            raise Untestable(f"{name!r} has {count} donor{'s' * (count != 1)} to compare, and {MIN_DONORS} are needed")


def comparison_of(study: Study, condition: int, reference: int) -> Comparison:
    """Plan the test of one condition against the reference, or raise `Untestable`."""
    sides = reference, condition
    _require_donors(study, np.arange(len(study.donors)), sides)
    before, after = (np.flatnonzero(study.conditions == side) for side in sides)
    _, first, second = np.intersect1d(study.donors[before], study.donors[after], return_indices=True)
    pairs = np.array([before[first], after[second]])
    singles = [np.delete(before, first).tolist(), np.delete(after, second).tolist()]
    treated, strata, reasons = study.conditions == condition, [], []
    if pairs.shape[1] >= MIN_DONORS:
        try:
            strata.append(_stratum(study, pairs, treated))
        except Untestable as reason:
            reasons.append(str(reason))
    if not strata:  # each donor with both conditions then gives one sample, to the side that has fewer
        for pair in pairs.T:
            side = int(len(singles[1]) < len(singles[0]))
            singles[side].append(pair[side])
    try:
        unpaired = np.array([singles[0] + singles[1]], int)
        _require_donors(study, unpaired, sides)
        strata.append(_stratum(study, unpaired, treated))
    except Untestable as reason:
        reasons.append(str(reason))
    if not strata:
        raise Untestable(reasons[0])
    rows = np.unique(np.concatenate([each.samples.ravel() for each in strata]))
    return Comparison(rows, treated[rows], [Stratum(rows.searchsorted(each.samples), each.design) for each in strata])
