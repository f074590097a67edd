"""Telling genes, peaks and antibodies apart, by the feature types in `var` or else by their names."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..errors import InputError, check_choice, option
from ..io.formats.features import FEATURE_TYPES, GENE_EXPRESSION

PEAKS, ANTIBODIES = "Peaks", "Antibody Capture"
MODALITIES = (GENE_EXPRESSION, PEAKS, ANTIBODIES, "Multiplexing Capture")  # a run takes the first that is there
TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
_TYPE_NAMES = (
    {name.lower(): name for name in FEATURE_TYPES}
    | dict.fromkeys(("peak", "atac", "chromatin accessibility"), PEAKS)
    | dict.fromkeys(("adt", "antibody", "antibodies", "protein", "prot", "protein expression"), ANTIBODIES)
)
_ANTIBODY_NAME = re.compile(r"\|pAbO$|TotalSeq|^ADT[-_]|[-_]ADT$", re.MULTILINE)
_CHROMOSOME = r"(?:chr[\w.]+|\d{1,2}[LR]?|[IVXYZW]+|MT)"
_SURE_PEAK = re.compile(rf"{_CHROMOSOME}[-_.:]\d+[-_.:]\d+|\S+:\d+-\d+", re.IGNORECASE)
_POSSIBLE_PEAK = re.compile(r"\S+[-_.:]\d+[-_.:]\d{3,}")  # on a scaffold; but some transcripts are named like this too
FEWEST_PEAKS = 0.05  # of the features; a few that are named by their place are not an assay
SAMPLED_NAMES = 200


def _named_like_peaks(names: list[str]) -> np.ndarray:
    sample = names[:: len(names) // SAMPLED_NAMES + 1]
    if sum(map(bool, map(_SURE_PEAK.fullmatch, sample))) <= FEWEST_PEAKS * len(sample):
        return np.zeros(len(names), bool)
    return np.array([bool(_POSSIBLE_PEAK.fullmatch(name) or _SURE_PEAK.fullmatch(name)) for name in names])


def _stated_types(var: pd.DataFrame) -> pd.Series | None:
    return next((var[column] for column in TYPE_COLUMNS if column in var), None)


def feature_types(var: pd.DataFrame) -> np.ndarray:
    """Return each feature's type under its 10x name. Whatever nothing marks as another type is a gene."""
    types = np.full(len(var), GENE_EXPRESSION, object)
    if (stated := _stated_types(var)) is not None:
        codes, names = pd.factorize(stated, use_na_sentinel=False)
        types = np.array([_TYPE_NAMES.get(str(name).lower(), GENE_EXPRESSION) for name in names], object)[codes]
    unmarked = np.flatnonzero(types == GENE_EXPRESSION)
    names = list(map(str, var.index[unmarked].tolist()))
    types[unmarked[_named_like_peaks(names)]] = PEAKS
    if _ANTIBODY_NAME.search("\n".join(names)):
        types[unmarked[[bool(_ANTIBODY_NAME.search(name)) for name in names]]] = ANTIBODIES
    return types


def main_modality(types: Sequence[str] | np.ndarray) -> str:
    """Return the type to analyse: genes if there are any, else peaks, else antibodies."""
    present = set(types)
    return next((each for each in MODALITIES if each in present), GENE_EXPRESSION)


def feature_noun(var: pd.DataFrame) -> str:
    """Return what a reader calls the features."""
    return {PEAKS: "peaks", ANTIBODIES: "antibodies"}.get(main_modality(feature_types(var)), "genes")


def of_types(var: pd.DataFrame, wanted: str | Sequence[str]) -> np.ndarray:
    """Return a mask of the features of these types, named as in `var` or as 10x names them."""
    columns = [pd.Index(each) for each in (feature_types(var), _stated_types(var)) if each is not None]
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in wanted:
        check_choice("feature_types", name, dict.fromkeys(each for column in columns for each in column.unique()))
    return np.logical_or.reduce([column.isin(wanted) for column in columns])


def listed(types: np.ndarray) -> str:
    """Describe features by type, as in "17 Antibody Capture and 100 Peaks features"."""
    return " and ".join(f"{count:,} {name}" for name, count in pd.Series(types).value_counts().items()) + " features"


def require_one_modality(var: pd.DataFrame, step: str) -> None:
    """Refuse a matrix of several assays, whose counts have no common total."""
    types = feature_types(var)
    if len(set(types).intersection(MODALITIES)) > 1:
        raise InputError(
            f"{step} cannot normalise {listed(types)} together. Keep one type with "
            f"{option('feature_types', main_modality(types))}. To keep antibodies in obsm, run pp.clr before that."
        )
