"""The one resolver of gene names: by symbol or by id, with or without the id's version."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..errors import InputError, suggest
from ..io.combine.gene_alignment import ENSEMBL, ID_COLUMNS, SYMBOL_COLUMNS, without_version

BLANK = ("", "nan", "NA", "None")  # how tools write a name that is missing


def _text(column: pd.Series) -> pd.Index:
    """Return a column of names as text, with "" for those that are missing."""
    names = pd.Index(column.astype(object).where(column.notna(), "").astype(str), dtype=object)
    return names.where(~names.isin(BLANK), "")


def gene_symbols(var: pd.DataFrame) -> pd.Index:
    """Return the name to show for each gene: its symbol where the file has one, and otherwise its name.

    Genes that share a symbol are told apart by their names, as in `TBCE_ENSG00000284770`.
    """
    names = pd.Index(var.index.astype(str), dtype=object)
    for key in (key for name in SYMBOL_COLUMNS for key in var if str(key).lower() == name):
        symbols = _text(var[key])
        known = (symbols != "") & ~symbols.str.match(ENSEMBL)
        if pd.api.types.is_numeric_dtype(var[key]) or not known.any():
            continue
        shown = symbols.where(known, names)
        shared = shown.duplicated(keep=False)
        # A name such as TBCE-1 is already the symbol, made unique.
        pairs = zip(shown[shared], names[shared], strict=True)
        distinct = shown.to_numpy(copy=True)
        distinct[shared] = [name if name.startswith(symbol) else f"{symbol}_{name}" for symbol, name in pairs]
        return pd.Index(distinct, dtype=object, name=var.index.name)
    return names


def gene_aliases(var: pd.DataFrame) -> list[pd.Index]:
    """Return every list of names that the genes go by: the index, the symbols and ids, and the names shown."""
    columns = [name for name in var.columns if str(name).lower() in SYMBOL_COLUMNS + ID_COLUMNS]
    return [var.index.astype(str), *(pd.Index(var[name].astype(str)) for name in columns), gene_symbols(var)]


def match_genes(var: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return each gene's position in `var`, or −1. An exact name wins over one that differs in its version.

    Of several genes with one name, the first is taken.
    """
    wanted = pd.Index([names] if isinstance(names, str) else list(names)).astype(str)
    aliases = gene_aliases(var)
    found = _first_matches(aliases, wanted)
    if (missing := (found < 0) & wanted.str.startswith("ENS")).any():
        found[missing] = _first_matches(map(without_version, aliases), without_version(wanted[missing]))
    return found


def _first_matches(aliases: Iterable[pd.Index], wanted: pd.Index) -> np.ndarray:
    found = np.full(len(wanted), -1)
    for alias in aliases:
        firsts = np.flatnonzero(~alias.duplicated())
        found = np.where(found < 0, np.append(firsts, -1)[alias[firsts].get_indexer(wanted)], found)
    return found


def find_genes(var: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return each gene's position in `var`. A gene that is not there is an error."""
    names = [names] if isinstance(names, str) else list(names)
    found = match_genes(var, names)
    if (found < 0).any():
        name, others = names[int(found.argmin())], int((found < 0).sum()) - 1
        known = (each for alias in gene_aliases(var) for each in alias)
        also = f" (nor {others} more of those named)" if others else ""
        raise InputError(f"There is no gene {name!r}{also}. {suggest(name, known)}")
    return found
