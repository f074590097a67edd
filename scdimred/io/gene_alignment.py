"""Lines up the genes of several samples: by id where all have ids, otherwise by symbol."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from ..engine.progress import log
from ..errors import InputError

SYMBOL_COLUMNS = ("gene_symbols", "gene_symbol", "feature_name", "gene_name", "gene_names", "symbol", "gene")
ID_COLUMNS = ("gene_ids", "gene_id", "feature_id", "ensembl_id", "ensembl", "accession")
ENSEMBL = r"ENS[A-Z]*\d{6,}"


def _column(var: pd.DataFrame, names: Sequence[str]) -> pd.Index | None:
    key = next((key for name in names for key in var if str(key).lower() == name), None)
    return None if key is None or var[key].isna().any() else pd.Index(var[key].astype(str), dtype=object)


def _mostly(names: pd.Index, pattern: str) -> bool:
    return bool(names[:: len(names) // 100 + 1].str.match(pattern).mean() > 0.3)


def _ids(var: pd.DataFrame) -> pd.Index | None:
    """Without the version, which changes between releases of one annotation."""
    ids = _column(var, ID_COLUMNS)
    if ids is None or 2 * ids.nunique() <= len(ids):  # absent, or placeholders
        ids = var.index if _mostly(var.index, ENSEMBL) else None
    if ids is None or not _mostly(ids, rf"{ENSEMBL}\.\d"):
        return ids
    return ids.str.replace(rf"^({ENSEMBL})\.\d+", r"\1", regex=True)


def _symbols(var: pd.DataFrame) -> pd.Index:
    symbols = _column(var, SYMBOL_COLUMNS)
    return var.index if symbols is None or not _mostly(var.index, ENSEMBL) else symbols


def distinct(names: Sequence[str] | np.ndarray | pd.Index) -> pd.Index:
    """Repeats get -1, -2, ..., as anndata gives them."""
    return make_index_unique(pd.Index(names, dtype=object))


class GenePool:
    """Lets samples share their `var`, or at least its strings: a thousand copies would take gigabytes."""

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
        and all(key in left and key in right and left[key].equals(right[key]) for key in keys)
    )


def align_genes(
    frames: Sequence[pd.DataFrame], samples: Sequence[str], how: str
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The joint `var`, and for each sample the new place of each gene, or −1."""
    firsts: list[int] = []  # a sample for each distinct list of genes; most share one
    kinds = []
    for number, frame in enumerate(frames):
        kind = next((at for at, first in enumerate(firsts) if _same_genes(frames[first], frame)), len(firsts))
        kinds.append(kind)
        firsts += [number] * (kind == len(firsts))
    if len(firsts) == 1:
        return _agreed(frames[0], frames, [np.arange(len(frames[0]))] * len(frames)), [np.arange(len(frames[0]))] * len(
            frames
        )
    ids = [_ids(frames[first]) for first in firsts]
    by_id = all(each is not None for each in ids)
    keys = [distinct(each if by_id else _symbols(frames[first])) for each, first in zip(ids, firsts, strict=True)]
    union = keys[0].append(keys[1:]).unique()
    places = [union.get_indexer(each) for each in keys]
    n_samples = np.bincount(np.concatenate(places), np.repeat(np.bincount(kinds), list(map(len, keys)))).astype(int)
    shared, by = n_samples == len(frames), "id" if by_id else "symbol, as not all have ids"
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
    var = _agreed(var, frames, [places[kind] for kind in kinds])
    if how == "outer":  # each sample may name its genes its own way
        var = var.set_axis(distinct(pd.Index(np.concatenate([_symbols(frames[first]) for first in firsts]))[rows]))
        var["n_samples_measured"] = n_samples
    if not shared.all():
        smallest = firsts[int(np.argmin(list(map(len, keys))))]
        fate = (
            "were left out; join='outer' keeps them, as zeros where they were not measured"
            if how == "inner"
            else "count as zeros where they were not measured; see var['n_samples_measured']"
        )
        log.warning(
            f"Genes were matched by {by}. {(~shared).sum():,} of {len(union):,} are not in every sample "
            f"({samples[smallest]} has the fewest, {len(frames[smallest]):,}), and {fate}."
        )
    return var, [places[kind] for kind in kinds]


def _agreed(var: pd.DataFrame, frames: Sequence[pd.DataFrame], places: Sequence[np.ndarray]) -> pd.DataFrame:
    """Only columns that name the genes, or that all samples have and agree on: the rest describe one sample."""

    def agrees(key: str) -> bool:
        joint = var[key].to_numpy(object)
        for frame, place in zip(frames, places, strict=True):
            if key not in frame:
                return False
            if frame is not frames[0] and not pd.Index(frame[key].to_numpy(object)[place >= 0]).equals(
                pd.Index(joint[place[place >= 0]])
            ):
                return False
        return True

    naming = [key for key in var if str(key).lower() in ID_COLUMNS + SYMBOL_COLUMNS and var[key].notna().all()]
    return var[[key for key in var if key in naming or agrees(key)]].copy()
