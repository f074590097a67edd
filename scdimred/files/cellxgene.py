"""The layout that CELLxGENE Discover asks for, and what its schema would still need of an export."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..adapter.genes import gene_aliases, naming_columns
from ..io.combine.gene_alignment import ENSEMBL, without_version
from ..io.write.elements import Frame

SCHEMA = "7.1"
COLUMNS = {
    "assay_ontology_term_id": "an EFO term",
    "cell_type_ontology_term_id": "a Cell Ontology term, or unknown",
    "development_stage_ontology_term_id": "a term of the organism's stages, such as HsapDv, or unknown",
    "disease_ontology_term_id": "a MONDO term, or PATO:0000461 for normal",
    "donor_id": "text that names each individual",
    "is_primary_data": "True, unless these cells are in another data set there",
    "self_reported_ethnicity_ontology_term_id": "a HANCESTRO or AfPO term, unknown, or na for other species",
    "sex_ontology_term_id": "a PATO term, or unknown",
    "suspension_type": "cell, nucleus or na",
    "tissue_ontology_term_id": "an UBERON term",
    "tissue_type": "tissue, organoid, cell line or primary cell culture",
}
ENTRIES = {"organism_ontology_term_id": "an NCBITaxon term", "title": "a name for the data set"}
_LABELS = [name.removesuffix("_ontology_term_id") for name in COLUMNS if name.endswith("_ontology_term_id")]
_FORMER = ["organism", "organism_ontology_term_id", "ethnicity", "ethnicity_ontology_term_id"]
RESERVED = {  # names that the portal fills in itself, or no longer allows
    "obs": [*_LABELS, *_FORMER, "observation_joinid", "experimental_condition", "perturbation_types"],
    "var": ["feature_name", "feature_reference", "feature_biotype", "feature_length", "feature_type"],
    "uns": ["organism", "schema_version", "schema_reference", "citation", "is_pre_analysis", "X_normalization"],
}


def _n_ids(names: pd.Index) -> int:
    return int(names.str.fullmatch(ENSEMBL).sum())


def indexed_by_id(var: pd.DataFrame) -> pd.DataFrame:
    """Return `var` indexed by Ensembl ids without versions, if it has them. The old names stay in a column."""
    aliases = gene_aliases(var)
    ids = max((each for each in map(without_version, aliases) if each.is_unique), key=_n_ids, default=None)
    if ids is None or 2 * _n_ids(ids) <= len(ids) or ids.equals(aliases[0]):
        return var
    if not any(var[name].astype(str).tolist() == aliases[0].tolist() for name in naming_columns(var)):
        var = var.assign(**{"original_name" if _n_ids(without_version(aliases[0])) else "gene_symbols": var.index})
    return var.set_axis(ids.rename(None))


def _is_empty(value: object) -> bool:
    return value.size == 0 if isinstance(value, np.ndarray) else isinstance(value, Mapping | list | str) and not value


def _with_plain_types(table: pd.DataFrame) -> pd.DataFrame:
    """Make the schema's text columns categorical, and nullable columns floats, as its validator requires."""
    table = table.copy(deep=False)
    for name, column in table.items():
        if name in COLUMNS and name != "is_primary_data":
            table[name] = column.astype("category")
        elif column.dtype.kind in "biu" and column.hasnans:
            table[name] = column.to_numpy(float, na_value=np.nan)
    return table


def laid_out(elements: dict[str, Any], has_counts: bool) -> dict[str, Any]:
    """Return the annotations of an export as the schema wants them, with a raw that awaits the counts."""
    obs: Frame = elements["obs"]
    var = _with_plain_types(elements["var"].drop(columns="feature_is_filtered", errors="ignore"))
    varm = elements["varm"].items()
    changed = {
        "obs": replace(obs, columns=_with_plain_types(obs.columns)),
        "var": var.assign(feature_is_filtered=False),
        "varm": {name: each.set_axis(var.index) if isinstance(each, pd.DataFrame) else each for name, each in varm},
        "uns": {name: each for name, each in elements["uns"].items() if not _is_empty(each)},
    }
    return elements | changed | ({"raw": {"var": var, "varm": {}}} if has_counts else {})


def still_needed(elements: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each annotation that is missing or in the way. Ontology terms are not looked up."""
    obs, var = elements["obs"], elements["var"]
    present = {"obs": [*obs.columns.columns, *obs.streamed], "var": var.columns, "uns": elements["uns"]}
    for part, required in (("obs", COLUMNS), ("uns", ENTRIES)):
        yield from (f"Add {part}[{name!r}]: {what}." for name, what in required.items() if name not in present[part])
    for part, names in RESERVED.items():
        yield from (f"Rename {part}[{name!r}]: the name is reserved." for name in names if name in present[part])
    if others := len(var) - _n_ids(var.index.astype(str).unique()):
        yield f"Give Ensembl ids in var['gene_ids']: {others:,} of {len(var):,} genes have none of their own."
    if not obs.columns.index.is_unique:
        yield "Make the names of the cells unique, as obs_names_make_unique does."
    if not any(name.startswith("X_") for name in elements["obsm"]):
        yield "Add an embedding whose name starts with X_, as tl.umap does."
    if "raw" not in elements:
        yield "Add the counts, in layers['counts'] or raw."
