"""The one resolver of gene names: by symbol or by id, with or without the id's version."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from ..engine.progress import log
from ..errors import InputError, counted, suggest
from ..io.combine.gene_alignment import ENSEMBL, ID_COLUMNS, SYMBOL_COLUMNS, without_version

BLANK = ("nan", "NA", "None")  # how tools write a name that is missing


def _text(column: pd.Series) -> pd.Index:
    """Return a column of names as text, with "" for those that are missing."""
    names = pd.Index(column.astype(object).where(column.notna(), "").astype(str), dtype=object)
    return names.where(~(names.isin(BLANK) & names.duplicated(keep=False)), "")  # flies have one gene named nan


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


def with_symbols(table: pd.DataFrame, var: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Add the genes' symbols to a table, unless the genes are already named by them.

    The symbols of the column "gene", or of the index if no `columns` are given, are called "symbol". Those of any other
    column are called like "spare_symbol".
    """
    symbols = gene_symbols(var)
    if (symbols == var.index).all():
        return table
    return add_symbols(table, dict(zip(var.index, symbols, strict=True)), columns)


def add_symbols(table: pd.DataFrame, symbol_of: Mapping[str, str], columns: Sequence[str]) -> pd.DataFrame:
    """Return a table with the columns that `with_symbols` describes, in place of any that it has."""
    added = {column: "symbol" if column == "gene" else f"{column}_symbol" for column in columns}
    table = table.drop(columns=list(added.values()), errors="ignore")
    if not columns:
        table.insert(0, "symbol", table.index.map(symbol_of).to_numpy(object))
    for column, name in added.items():
        shown = table[column].astype(object).map(symbol_of).fillna("")
        table.insert(table.columns.get_loc(column) + 1, name, shown)
    return table


def naming_columns(var: pd.DataFrame) -> list[str]:
    """Return the columns of `var` that hold symbols or ids."""
    return [name for name in var.columns if str(name).lower() in SYMBOL_COLUMNS + ID_COLUMNS]


def gene_aliases(var: pd.DataFrame) -> list[pd.Index]:
    """Return every list of names that the genes go by: the index, the symbols and ids, and the names shown."""
    return [var.index.astype(str), *(_text(var[name]) for name in naming_columns(var)), gene_symbols(var)]


def _listed(names: Iterable[str]) -> pd.Index:
    return pd.Index([names] if isinstance(names, str) else list(map(str, names)), dtype=object)


def _matches(var: pd.DataFrame, wanted: pd.Index) -> list[list[int]]:
    """Return the genes that go by each name. The index wins over a column, and an exact id over another version."""
    aliases = gene_aliases(var)
    found = _matches_in(aliases, wanted)
    if missing := [at for at, name in enumerate(wanted) if not found[at] and name.startswith("ENS")]:
        others = _matches_in(map(without_version, aliases), without_version(wanted[missing]))
        for at, genes in zip(missing, others, strict=True):
            found[at] = genes
    return found


def _matches_in(aliases: Iterable[pd.Index], wanted: pd.Index) -> list[list[int]]:
    found: dict[str, list[int]] = {"": []}
    for alias in aliases:
        positions = np.flatnonzero(alias.isin(wanted) & ~alias.isin(found))
        for name, position in zip(alias[positions].tolist(), positions.tolist(), strict=True):
            found.setdefault(name, []).append(position)
    return [found.get(name, []) for name in wanted]


def match_genes(var: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return the position in `var` of the first gene that has each name, or −1."""
    return np.array([genes[0] if genes else -1 for genes in _matches(var, _listed(names))], np.int64)


def _absence(var: pd.DataFrame, absent: pd.Index) -> InputError:
    known = (each for alias in gene_aliases(var) for each in alias if each)
    also = f" (nor {len(absent) - 1} more of those named)" if len(absent) > 1 else ""
    return InputError(f"There is no gene {absent[0]!r}{also}. {suggest(absent[0], known)}")


def _ambiguity(var: pd.DataFrame, name: str, genes: list[int]) -> str:
    names = var.index[genes]
    if not names.is_unique:
        return f"{len(genes)} genes are named {name!r}. To tell them apart, call adata.var_names_make_unique()."
    listed = ", ".join(map(repr, names[:5])) + ", …" * (len(genes) > 5)
    return f"{name!r} is ambiguous, as it stands for {len(genes)} genes. To choose one, use its own name: {listed}."


def find_genes(var: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return the position in `var` of one gene for each name. A missing gene or an ambiguous symbol is an error."""
    found = _matches(var, wanted := _listed(names))
    if not all(found):
        raise _absence(var, wanted[[not genes for genes in found]])
    for name, genes in zip(wanted, found, strict=True):
        if len(genes) > 1 and var.index[genes].is_unique:
            raise InputError(_ambiguity(var, name, genes))
        if len(genes) > 1:  # there is no other name to ask for, and markers and plots must still work
            log.warning(f"{_ambiguity(var, name, genes)} The first is used.")
    return np.array([genes[0] for genes in found], np.int64)


def find_gene_set(var: pd.DataFrame, names: Iterable[str], optional: str | None = None) -> np.ndarray:
    """Return the positions in `var` of all genes that have one of the names, each once.

    A missing gene is an error. If `optional` gives the name of the list, it is a warning, unless all are missing.
    """
    found = _matches(var, wanted := _listed(names).unique())
    if optional and wanted.empty:
        raise InputError(f"{optional} is empty. Name at least one gene.")
    if len(absent := wanted[np.array([not genes for genes in found], bool)]):
        if not optional or not any(found):
            raise _absence(var, absent)
        log.warning(
            f"{optional}: left out {counted(len(absent), 'gene')} that the data does not have: "
            f"{', '.join(absent[:20])}{', …' * (len(absent) > 20)}."
        )
    if shared := [(name, genes) for name, genes in zip(wanted, found, strict=True) if len(genes) > 1]:
        also = f" The same holds for {len(shared) - 1} more of the names." if len(shared) > 1 else ""
        log.warning(f"{_ambiguity(var, *shared[0])} All of them are used.{also}")
    return pd.unique(np.array([gene for genes in found for gene in genes], np.int64))


def numbered(names: pd.Index) -> pd.Index:
    """Make repeated names unique by numbering them, so that the second of a name matches the second."""
    if names.is_unique:
        return names
    repeats = names.to_series().groupby(names, sort=False).cumcount()
    return pd.Index([f"{name}\n{number}" if number else name for name, number in zip(names, repeats, strict=True)])


def aligned_genes(var: pd.DataFrame, wanted: pd.DataFrame) -> np.ndarray:
    """Return the position in `var` of each gene of another file's `wanted`, or −1. No gene is used twice.

    Ensembl ids are tried first, since two files may give one symbol to different genes.
    """
    aliases, found = gene_aliases(wanted), np.full(len(wanted), -1)

    def accept(matches: np.ndarray) -> None:
        matches = np.where(found < 0, matches, -1)
        fresh = (matches >= 0) & ~np.isin(matches, found) & ~pd.Index(matches).duplicated()
        found[fresh] = matches[fresh]

    for alias in aliases:
        if (is_id := alias.str.match(ENSEMBL)).any():
            accept(match_genes(var, alias.where(is_id, "")))
    if _has_symbols_for_numbers(var) and _has_symbols_for_numbers(wanted):
        aliases = aliases[1:]  # each file may only be numbering its own rows
    else:
        accept(numbered(var.index).get_indexer(numbered(wanted.index)))
    for alias in aliases:
        if (found < 0).any():
            accept(match_genes(var, alias))
    return found


def _has_symbols_for_numbers(var: pd.DataFrame) -> bool:
    return bool(var.index.str.isdigit().all() and (gene_symbols(var) != var.index).any())
