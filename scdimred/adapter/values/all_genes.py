"""The counts and the logged values of all genes, including those that filters have dropped from an AnnData."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ...engine.progress import log
from ...matrix.matrix import Matrix
from ...matrix.stats_cache import StatsCache
from ...preprocessing.normalization import Logarithm, Normalizer
from ..genes import gene_aliases
from ..lazy.provenance import provenance_of
from ..modalities import feature_noun, feature_types
from .expression import counts_under, find_counts, find_expression
from .matrices import element_of
from .notes import Element

TARGET_SUM = 1e4


class AllGenes(NamedTuple):
    """A matrix that may have more genes than the AnnData that it came from."""

    matrix: Matrix
    var: pd.DataFrame
    kept: np.ndarray  # the positions of the AnnData's own genes


def _column_for_all(column: pd.Series, n_genes: int) -> pd.Series:
    """Extend a column that is indexed by position. The other genes get False, or a missing value."""
    return column.reindex(range(n_genes), fill_value=False if column.dtype == bool else None)


def _var_for_all(own: pd.DataFrame, everything: pd.DataFrame, kept: np.ndarray) -> pd.DataFrame:
    """Extend `own`, which describes the genes at `kept`, to the genes of `everything`."""
    # If the user has switched from ids to symbols, or back, the other genes follow.
    alias = max(gene_aliases(everything), key=lambda names: (names[kept] == own.index).sum())
    names = alias.to_numpy(object, copy=True)
    names[kept] = own.index
    columns = {}
    for name, column in own.set_axis(kept).items():
        unchanged = name in everything and pd.Index(everything[name].iloc[kept], object).equals(
            pd.Index(column, object)
        )
        columns[name] = (everything[name] if unchanged else _column_for_all(column, len(names))).array
    return pd.DataFrame(columns, pd.Index(names, name=own.index.name))


def _extended(narrow: AllGenes, wide: AllGenes) -> AllGenes:
    """Return `wide`, whose `kept` are the genes of `narrow`, with the annotations and feature types of `narrow`."""
    types = feature_types(wide.var)
    wanted = np.isin(types, list(set(types[wide.kept])))  # antibodies do not return among the genes
    if wanted.sum() == len(wide.kept):
        return narrow
    kept = (wanted.cumsum() - 1)[wide.kept]
    return AllGenes(wide.matrix.take(genes=wanted), _var_for_all(narrow.var, wide.var[wanted], kept), kept)


def _as_in_input(element: Element) -> AllGenes:
    """Give a lazy matrix back the genes of its input, unless a transform was fitted to the genes that it has."""
    matrix = element.matrix
    own, known = AllGenes(matrix, element.var, np.arange(len(element.var))), provenance_of(matrix)
    if known is None or matrix.genes is None or any(each.per_gene for each in matrix.transforms):
        return own
    wide = replace(matrix, genes=None, stats=StatsCache(), describe=None).take(genes=known.genes)
    return _extended(own, AllGenes(wide, known.var, pd.Index(known.genes).get_indexer(matrix.genes)))


def _positions(names: pd.Index, among: pd.Index) -> np.ndarray | None:
    """Return the position of each name, or None if any is absent or ambiguous."""
    if among.equals(names):
        return np.arange(len(names))
    found = among.get_indexer(names) if among.is_unique and names.is_unique else None
    return None if found is None or (found < 0).any() else found


def counts_of_all_genes(adata: AnnData) -> AllGenes | None:
    """Return the counts from wherever they cover the most genes: the input of a lazy matrix, a layer, or raw."""
    if (counts := find_counts(adata)) is None:
        return None
    found = _as_in_input(counts._replace(var=adata.var))
    if adata.raw is not None and adata.raw.X is not None and (raw := counts_under(element_of(adata, use_raw=True))):
        wide = _as_in_input(raw)
        if len(wide.var) > len(found.var) and (kept := _positions(found.var.index, wide.var.index)) is not None:
            extended = _extended(found, wide._replace(kept=kept))
            return found if extended is found else extended._replace(kept=extended.kept[found.kept])
    return found


def logged_of_all_genes(adata: AnnData, counts: AllGenes | None) -> tuple[AllGenes, float | None] | None:
    """Return logged values with the genes of `counts`, and their base, which is None for e.

    They are the AnnData's own where possible, and otherwise its counts, normalised and logged.
    """
    for use_raw in (False, None) if adata.X is not None else (None,):
        found = find_expression(adata, use_raw=use_raw)
        if found is None or found.held.kind not in ("log", "normalized"):
            continue
        own = _as_in_input(found.element)
        if found.held.kind == "normalized":
            own = own._replace(matrix=Logarithm().transform(own.matrix))
        genes = counts or (AllGenes(own.matrix, adata.var, np.arange(adata.n_vars)) if found.from_raw else own)
        if (positions := _positions(genes.var.index, own.var.index)) is not None:
            base = None if found.held.base == np.e else found.held.base
            return genes._replace(matrix=own.matrix.take(genes=positions)), base
    if counts is None:
        return None
    features = f"{len(counts.var):,} {feature_noun(counts.var)}"
    log.info(f"X is made from the counts of {features}, normalised to {TARGET_SUM:,.0f} and logged.")
    return counts._replace(matrix=Logarithm().transform(Normalizer.of(TARGET_SUM, None).transform(counts.matrix))), None
