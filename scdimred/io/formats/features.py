"""Chooses features by type and genome, and builds their `var`."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ...engine.progress import log
from ...errors import InputError, check_choice, option
from ...matrix.matrix import Matrix
from ...matrix.source import Source
from ..combine.gene_alignment import unique_names
from ..dataset import FormatOptions

GENE_EXPRESSION = "Gene Expression"
FEATURE_TYPES = (GENE_EXPRESSION, "Peaks", "Antibody Capture", "CRISPR Guide Capture", "Multiplexing Capture", "Custom")
# How BD, NanoString, Vizgen and 10x name features other than genes, in files that give no feature types.
_TYPES_BY_NAME = {
    "Antibody Capture": re.compile(r"\|pAbO$", re.MULTILINE),
    "Negative Control": re.compile(
        r"^(?:(?i:blank)[-_. ]?\d+$|(?:NegPrb|Negative|SystemControl|FalseCode)[-_. ]?\d+$|NegControl(?:Probe|Codeword)"
        r"|(?:Unassigned|Deprecated)Codeword|Intergenic_Region_)",
        re.MULTILINE,
    ),
}


class NoGenesError(InputError):
    """A file of other features than genes. The second argument lists their types."""

    def __str__(self) -> str:
        return self.args[0]


def types_by_name(names: Sequence[str] | np.ndarray) -> dict[str, np.ndarray]:
    """Return the column `feature_types` if some names are those of control probes, blanks or antibodies."""
    types, joined = np.full(len(names), GENE_EXPRESSION, object), "\n".join(names)
    for kind, pattern in _TYPES_BY_NAME.items():
        if pattern.search(joined):
            types[[pattern.search(name) is not None for name in names]] = kind
    return {} if (types == GENE_EXPRESSION).all() else {"feature_types": types}


def chosen_features(
    name: str, columns: Mapping[str, np.ndarray], n_features: int, options: FormatOptions
) -> np.ndarray:
    """Return a mask of the features of the types and genome asked for."""
    kept, wanted = np.ones(n_features, bool), options.feature_types or GENE_EXPRESSION
    if wanted != "all":
        types = pd.Series(columns.get("feature_types", np.full(n_features, GENE_EXPRESSION)))
        present = types.unique().tolist()
        if options.feature_types is None and GENE_EXPRESSION not in present:
            raise NoGenesError(
                f"{name} has no gene expression: its features are {' and '.join(present)}. To read them all the same, "
                f"use {option('feature_types', present[0])}.",
                present,
            )
        for each in (wanted := [wanted] if isinstance(wanted, str) else list(wanted)):
            check_choice("feature_types", each, present)
        kept = types.isin(wanted).to_numpy()
        if options.feature_types is None and not kept.all():
            others = ", ".join(f"{count:,} {kind}" for kind, count in types[~kept].value_counts().items())
            log.info(f"{name}: left out {others} features. To keep them, use {option('feature_types', 'all')}.")
    if options.genome is not None:
        check_choice("genome", options.genome, pd.unique(genomes := columns.get("genome", np.empty(0))).tolist())
        kept = kept & (genomes == options.genome)
    return kept


def with_features(
    source: Source, symbols: np.ndarray, columns: Mapping[str, np.ndarray], kept: np.ndarray
) -> tuple[Matrix, pd.DataFrame]:
    """Return the matrix and `var` of the chosen features, indexed by symbol."""
    if len(symbols) != source.shape[1]:
        raise InputError(f"{source.name} has {source.shape[1]} features, but names for {len(symbols)}. Copy it again.")
    var = pd.DataFrame({key: values[kept] for key, values in columns.items()}, index=unique_names(symbols[kept]))
    var = var.astype({key: "category" for key in ("feature_types", "genome") if key in var})
    return Matrix.of(source).take(genes=kept), var
