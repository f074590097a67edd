"""The stored form of normalising, logging and scaling in `uns` and `var`, and what it says about an array."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple, Self

import numpy as np
from anndata import AnnData

from ...matrix.transforms import Index
from ...preprocessing.normalization import Normalizer
from ...preprocessing.scaling import Scaler
from .held import held_in, traces_of
from .matrices import element_of
from .notes import recorded_kinds

UNRECORDED_SCALING = "a scaling that is not on record"


class Normalization(NamedTuple):
    """The entries of `uns["normalize_total"]`."""

    target_sum: float
    excluded: np.ndarray  # the names of the genes left out of the totals
    genes: np.ndarray  # the names of all genes at the time, since some may be dropped later


def store_normalizer(adata: AnnData, normalizer: Normalizer, genes: np.ndarray) -> None:
    excluded = adata.var_names[:0] if normalizer.counted_ is None else adata.var_names[~normalizer.counted_]
    record = Normalization(float(normalizer.target_sum_), excluded.to_numpy(object), genes)
    adata.uns["normalize_total"] = record._asdict()


def stored_normalization(adata: AnnData) -> Normalization | None:
    record = adata.uns.get("normalize_total")
    return Normalization(*map(record.get, Normalization._fields)) if record else None


def store_scaler(adata: AnnData, scaler: Scaler, layer: str | None) -> None:
    adata.var["mean"], adata.var["std"] = scaler.mean_, scaler.std_
    if layer is None:
        adata.uns["scale"] = {"zero_center": scaler.zero_center, "max_value": scaler.limit}


def stored_scaler(adata: AnnData, scaling: Mapping[str, Any] | None, genes: Index = slice(None)) -> Scaler | None:
    """Return the Scaler whose means and deviations are in `var`, given its `zero_center` and `max_value`."""
    if not scaling or not {"mean", "std"} <= set(adata.var):
        return None
    return Scaler.of(adata.var["mean"].to_numpy()[genes], adata.var["std"].to_numpy()[genes], **scaling)


@dataclass(frozen=True)
class Preparation:
    """The steps that some values have had, so that other cells can be prepared in the same way."""

    target_sum: float | None = None
    base: float | None = None
    scaler: Scaler | None = None
    other: str | None = None  # a step that cannot be repeated for other cells

    @classmethod
    def of(cls, adata: AnnData, layer: str | None = None, genes: Index = slice(None)) -> Self:
        """Find that of X or a layer. Records in `uns` may be of an earlier X, so the values must agree with them."""
        element = element_of(adata, layer)
        held, stored = held_in(element), stored_normalization(adata)
        earlier, target = held.before or held, float(stored.target_sum) if stored else None
        if earlier.kind not in ("normalized", "log"):
            target = None
        elif not target or element.matrix.depth_factors is None:
            total = traces_of(element._replace(matrix=element.matrix.unscaled())).total
            if total is not None and not (target and np.isclose(total, target, rtol=1e-3)):
                target = float(f"{total:.5g}") if np.isfinite(total) else None  # another tool normalised them
        scaler, other = stored_scaler(adata, held.scaling, genes), None
        if held.kind == "scaled" and not scaler:
            other = _regression(adata, element.name) or UNRECORDED_SCALING
        elif earlier.is_new_kind:
            other = earlier.kind
        return cls(target, earlier.base if earlier.kind == "log" else None, scaler, other)

    @classmethod
    def from_uns(cls, adata: AnnData, genes: np.ndarray) -> Self:
        """Take the records in `uns` on trust. This is for a PCA of the first release, which stored no Preparation."""
        uns, stored = adata.uns, stored_normalization(adata)
        logged = "log1p" in uns or recorded_kinds(uns).get("X") == "log"
        base = float(uns.get("log1p", {}).get("base") or np.e) if logged else None
        scaler = stored_scaler(adata, uns.get("scale"), genes)
        return cls(stored.target_sum if stored else None, base, scaler, _regression(adata, "X"))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        scaler = Scaler.of(**record["scale"]) if "scale" in record else None
        return cls(record.get("target_sum"), record.get("base"), scaler, record.get("other"))

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"target_sum": self.target_sum, "base": self.base, "other": self.other}
        if scaler := self.scaler:
            record["scale"] = {"zero_center": scaler.zero_center, "max_value": scaler.limit}
            record["scale"] |= {"mean": scaler.mean_, "std": scaler.std_}
        return {key: value for key, value in record.items() if value is not None}

    def __str__(self) -> str:
        """List the steps. Two sets of cells can be pooled exactly when these texts are equal."""
        steps = []
        if self.target_sum:
            steps.append(f"normalize_total(target_sum={self.target_sum:.9g})")
        if self.base:
            steps.append(f"log1p(base={self.base:.6g})")
        if self.other:
            steps.append(self.other)
        if self.scaler:
            used = np.append(np.c_[self.scaler.mean_, self.scaler.std_], self.scaler.limit)
            steps.append(f"scale(means and deviations {sha256(used.tobytes()).hexdigest()[:8]})")
        return ", ".join(steps) or "no transform"


def _regression(adata: AnnData, name: str) -> str | None:
    keys = adata.uns.get("regress_out", {}).get(name)
    return f"regress_out({keys})" if keys else None
