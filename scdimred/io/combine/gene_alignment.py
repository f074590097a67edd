"""Aligns the genes of several samples: by id if all have real ids, and otherwise by symbol."""

import re
from collections import deque
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from ...engine.progress import log
from ...errors import InputError, option

SYMBOL_COLUMNS = (
    *("gene_symbols", "gene_symbol", "feature_name", "gene_name", "gene_names", "symbol"),
    *("feature_symbol", "hgnc_symbol", "mgi_symbol", "external_gene_name", "gene_short_name", "gene"),
)
ID_COLUMNS = ("gene_ids", "gene_id", "feature_id", "ensembl_id", "ensembl_gene_id", "ensembl", "accession")
LEAST_SHARED = 0.02  # of the shorter of two lists of genes; species share a few symbols by chance
ENSEMBL = r"ENS[A-Z]*\d{6,}"


def without_version(names: pd.Index) -> pd.Index:
    """Cut the version off Ensembl ids. Other names keep their dots, since AC004556.1 and AC004556.3 are two genes."""
    return names.str.replace(rf"^({ENSEMBL})\.\d+", r"\1", regex=True)


def _column(var: pd.DataFrame, names: Sequence[str]) -> pd.Index | None:
    key = next((key for name in names for key in var if str(key).lower() == name), None)
    return None if key is None or var[key].isna().any() else pd.Index(var[key].astype(str), dtype=object)


def _often_match(names: pd.Index, pattern: str) -> bool:
    """Return whether over 30% of the names match, judging by a hundred of them."""
    return bool(names[:: len(names) // 100 + 1].str.match(pattern).mean() > 0.3)


def _are_row_numbers(names: pd.Index) -> bool:
    """Return whether the names only number the rows, as unknown_0, unknown_1, … do."""
    if not len(names) or _often_match(names, ENSEMBL) or not (last := re.fullmatch(r"(.*?)(\d+)", names[-1])):
        return False
    if (first := int(last[2]) - len(names) + 1) not in (0, 1):
        return False
    prefix = re.escape(last[1])
    return all(re.fullmatch(rf"{prefix}0*{number}", name) for number, name in enumerate(names[:200], first))


def _ids(var: pd.DataFrame) -> pd.Index | None:
    """Return the gene ids, if there are real ones, without the versions that change between Ensembl releases."""
    ids = _column(var, ID_COLUMNS)
    if ids is None or 2 * ids.nunique() <= len(ids) or _are_row_numbers(ids):  # absent, or placeholders
        ids = var.index if _often_match(var.index, ENSEMBL) else None
    if ids is None or not _often_match(ids, rf"{ENSEMBL}\.\d"):
        return ids
    return without_version(ids)


def _symbols(var: pd.DataFrame) -> pd.Index:
    symbols = _column(var, SYMBOL_COLUMNS)
    unnamed = symbols is not None and (_often_match(var.index, ENSEMBL) or _are_row_numbers(var.index))
    return symbols if unnamed else var.index


def _ids_agree(ids: Sequence[pd.Index], symbols: Sequence[pd.Index]) -> bool:
    """Return whether two samples use the same ids. Genes may be renamed, but few take another gene's symbol."""
    by_id, by_symbol = ids[1].get_indexer(ids[0]), symbols[1].get_indexer(symbols[0])
    ours, theirs = symbols[0][by_id >= 0], symbols[1][by_id[by_id >= 0]]
    renamed = ours != theirs
    n_crossed = (ours[renamed].isin(symbols[1]) | theirs[renamed].isin(symbols[0])).sum()
    tolerated = 0.2 if all(_often_match(each, ENSEMBL) for each in ids) else 0.01
    return bool(n_crossed <= tolerated * len(ours) and 2 * len(ours) >= (by_symbol >= 0).sum())


def _species(ids: pd.Index | None) -> set[str]:
    """Return the prefixes of the Ensembl gene ids, such as ENSG and ENSMUSG."""
    return set() if ids is None else set(re.findall(r"ENS[A-Z]*G(?=\d{6})", " ".join(ids[:: len(ids) // 100 + 1])))


def _check_comparable(
    samples: Sequence[str], keys: Sequence[pd.Index], ids: Sequence[pd.Index | None], by: str
) -> None:
    """Refuse samples of different species, or whose genes are named in different ways."""
    remedy = "Check that they are of one species and named alike; between species, rename genes to their orthologues."
    known = [(sample, found) for sample, each in zip(samples, ids, strict=True) if (found := _species(each))]
    for sample, species in known[1:]:
        if species.isdisjoint(known[0][1]):
            raise InputError(
                f"{known[0][0]} has {min(known[0][1])} genes, and {sample} has {min(species)} genes. {remedy}"
            )
    for sample, names in zip(samples[1:], keys[1:], strict=True):
        n_shared, n_fewest = int(names.isin(keys[0]).sum()), min(len(names), len(keys[0]))
        # Human and mouse symbols differ in letter case alone, but for a few such as C3 and F8.
        other_case = 2 * n_shared < n_fewest and names.str.upper().isin(keys[0].str.upper()).sum() > 2 * n_shared
        if n_shared and (other_case or n_shared < LEAST_SHARED * n_fewest):
            raise InputError(
                f"{samples[0]} and {sample} share only {n_shared:,} of {n_fewest:,} genes (matching by {by}): one has "
                f"{keys[0].difference(names, sort=False)[0]!r}, and the other "
                f"{names.difference(keys[0], sort=False)[0]!r}. {remedy}"
            )


def _keys(frames: Sequence[pd.DataFrame], samples: Sequence[str]) -> tuple[list[pd.Index], str]:
    """Return the names by which each sample's genes are matched, and a description of them for messages."""
    ids, symbols = list(map(_ids, frames)), [unique_names(_symbols(frame)) for frame in frames]
    keys, by = [unique_names(each) for each in ids if each is not None], "id"
    if len(keys) < len(frames):
        keys, by = symbols, "symbol, as not all have ids"
    elif not all(_ids_agree([keys[0], keys[at]], [symbols[0], symbols[at]]) for at in range(1, len(frames))):
        keys, by = symbols, "symbol, as their ids disagree"
    for sample, names in zip(samples, keys, strict=True):
        if len(names) and names[0].isdigit() and _are_row_numbers(names) and len(set(map(len, keys))) > 1:
            raise InputError(f"The genes of {sample} are only numbered, so they cannot be matched. Give them names.")
    _check_comparable(samples, keys, ids, by)
    return keys, by


def unique_names(names: Sequence[str] | np.ndarray | pd.Index) -> pd.Index:
    """Make names unique by adding -1, -2, … to repeats, as anndata does."""
    return make_index_unique(pd.Index(names, dtype=object))


class GenePool:
    """Shares equal `var` frames, or at least their strings, among samples. A thousand copies would take gigabytes."""

    def __init__(self) -> None:
        self._recent: deque[pd.DataFrame] = deque(maxlen=4)
        self._strings: dict[object, object] = {}

    def shared(self, var: pd.DataFrame) -> pd.DataFrame:
        for earlier in list(self._recent):
            if earlier.shape == var.shape and earlier.equals(var):
                return earlier
        var = var.set_axis(pd.Index(self._pooled(var.index), dtype=object, name=var.index.name))
        for key in var.select_dtypes(["object", "string"]):
            var[key] = pd.Series(self._pooled(var[key]), var.index, var[key].dtype)
        self._recent.append(var)
        return var

    def _pooled(self, values: pd.Index | pd.Series) -> list[object]:
        items = values.tolist()
        return list(map(self._strings.setdefault, items, items))


def _same_genes(left: pd.DataFrame, right: pd.DataFrame) -> bool:
    keys = (key for key in {*left, *right} if str(key).lower() in ID_COLUMNS)
    return left is right or (
        left.index.equals(right.index)
        and (not _are_row_numbers(left.index) or _symbols(left).equals(_symbols(right)))
        and all(key in left and key in right and left[key].equals(right[key]) for key in keys)
    )


def align_genes(
    frames: Sequence[pd.DataFrame], samples: Sequence[str], how: str
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Return the joint `var`, and for each sample the new position of each gene, or −1 if it is dropped."""
    firsts: list[int] = []  # the first sample with each distinct list of genes; most samples share one
    kinds = []
    for number, frame in enumerate(frames):
        kind = next((at for at, first in enumerate(firsts) if _same_genes(frames[first], frame)), len(firsts))
        kinds.append(kind)
        firsts += [number] * (kind == len(firsts))
    if len(firsts) == 1:
        unmoved = [np.arange(len(frames[0]))] * len(frames)
        return _consistent_columns(frames[0], frames, unmoved), unmoved
    keys, by = _keys([frames[first] for first in firsts], [samples[first] for first in firsts])
    union = keys[0].append(keys[1:]).unique()
    places = [union.get_indexer(each) for each in keys]
    n_samples = np.bincount(np.concatenate(places), np.repeat(np.bincount(kinds), list(map(len, keys)))).astype(int)
    shared = n_samples == len(frames)
    if not shared.any():
        other = int(np.argmin([len(keys[0].intersection(each)) for each in keys]))
        raise InputError(
            f"No gene is in every sample (matching by {by}): {samples[0]} has {keys[0][0]!r}, and "
            f"{samples[firsts[other]]} has {keys[other][0]!r}. Check that they are of one species and named alike."
        )
    kept = shared if how == "inner" else np.ones(len(union), bool)
    new_place = np.where(kept, np.cumsum(kept) - 1, -1)
    places = [new_place[each] for each in places]
    stacked = pd.concat([frames[first] for first in firsts], join="inner" if how == "outer" else "outer")
    seen, rows = np.unique(np.concatenate(places), return_index=True)
    var = stacked.iloc[rows[seen >= 0]]
    var = _consistent_columns(var, frames, [places[kind] for kind in kinds])
    if how == "outer":  # each sample may name its genes its own way
        var = var.set_axis(unique_names(pd.Index(np.concatenate([_symbols(frames[first]) for first in firsts]))[rows]))
        var["n_samples_measured"] = n_samples
    if not shared.all():
        smallest = firsts[int(np.argmin(list(map(len, keys))))]
        fate = (
            f"They were left out. To keep them, as zeros where they were not measured, use {option('join', 'outer')}"
            if how == "inner"
            else "They count as zeros where they were not measured; see var['n_samples_measured']"
        )
        log.warning(
            f"Genes were matched by {by}. Genes that are not in every sample: {(~shared).sum():,} of {len(union):,} "
            f"({samples[smallest]} has the fewest, {len(frames[smallest]):,}). {fate}."
        )
    return var, [places[kind] for kind in kinds]


def _consistent_columns(
    var: pd.DataFrame, frames: Sequence[pd.DataFrame], places: Sequence[np.ndarray]
) -> pd.DataFrame:
    """Keep the columns that name the genes, and those that all samples have and agree on."""

    def agrees(key: str) -> bool:
        joint = var[key].to_numpy(object)
        for frame, place in zip(frames, places, strict=True):
            if key not in frame:
                return False
            if frame is frames[0]:
                continue
            kept = place >= 0
            if not pd.Index(frame[key].to_numpy(object)[kept]).equals(pd.Index(joint[place[kept]])):
                return False
        return True

    naming = [key for key in var if str(key).lower() in ID_COLUMNS + SYMBOL_COLUMNS and var[key].notna().all()]
    return var[[key for key in var if key in naming or agrees(key)]].copy()
