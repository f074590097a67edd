"""The `Dataset` that every reader returns, whatever the format, and helpers for building one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, check_choice, option, suggest

Column: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray  # the values of one column of obs or var

ORIENTATIONS = ("cells_by_genes", "genes_by_cells")
BYTES_A_NAME = 120
NAMES_SHARE = 0.2  # of the budget


class Names(Protocol):
    """A sequence of names that is read by slices. It may be in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def names_fit(n_strings: int) -> bool:
    """Return whether this many names of cells, or other strings, may be loaded within the memory budget."""
    return n_strings <= 100_000 or budget.fits(BYTES_A_NAME * n_strings, NAMES_SHARE)


@dataclass(frozen=True)
class FormatOptions:
    """The arguments of `sd.read` that apply to some formats only."""

    orientation: str | None = None
    annotations: Sequence[str] | None = None
    feature_types: str | Sequence[str] | None = None
    genome: str | None = None

    def __post_init__(self) -> None:
        if self.orientation is not None:
            check_choice("orientation", self.orientation, ORIENTATIONS)

    def refuse_unused(self, used: Collection[str], source: str) -> None:
        """Raise an error for an option that was given but is not among those `used`."""
        if unused := [key for key, value in vars(self).items() if value is not None and key not in used]:
            raise InputError(f"{unused[0]}= has no meaning for {source}. Leave it out.")


@dataclass
class Dataset:
    """The parts of an AnnData. Cell names are in `cells`, not the index of `obs`, as they may be too many to load."""

    name: str  # for messages
    X: Any  # a Matrix or None; from an AnnData in memory, any array. The layers are alike.
    cells: Names
    obs: pd.DataFrame
    var: pd.DataFrame
    layers: dict[str, Any] = field(default_factory=dict)
    raw: "Dataset | None" = None
    aligned: dict[str, dict[str, Any]] = field(default_factory=dict)  # obsm, varm, obsp and varp; large ones are lazy
    uns: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Names] = field(default_factory=dict)  # text columns of obs that stay on disk

    def __post_init__(self) -> None:
        for matrix in (self.X, *self.layers.values()):
            if matrix is not None and matrix.shape != (len(self.cells), len(self.var)):
                raise InputError(
                    f"The matrix of {self.name} has {matrix.shape[0]} cells and {matrix.shape[1]} genes, but there are "
                    f"names for {len(self.cells)} and {len(self.var)}. Check that the parts belong together."
                )

    def matrices(self) -> dict[str | None, Any]:
        """Return X, raw and the layers, keyed by the value of `layer=` that chooses each."""
        found = [(None, self.X), ("raw", self.raw.X if self.raw else None), *self.layers.items()]
        return {layer: matrix for layer, matrix in found if matrix is not None}

    def check_layer(self, layer: str | None) -> None:
        others = [name for name in self.matrices() if name is not None]
        if layer is None and self.X is None:
            remedy = f" Name a layer with {option('layer')}. {suggest('', others)}" if others else ""
            raise InputError(f"{self.name} has no expression matrix: X is absent.{remedy}")
        if layer is not None and layer not in others:
            raise InputError(f"{self.name} has no layer {layer!r}. {suggest(layer, others)}")


def as_text(values: np.ndarray) -> np.ndarray:
    """Convert an array of bytes, strings or numbers to an array of Python strings."""
    items = values.tolist()
    if items and isinstance(items[0], bytes):
        items = list(map(bytes.decode, items))
    elif values.dtype.kind not in "OUT":
        items = list(map(str, items))
    return np.array(items, object)


def frame_of(columns: Mapping[str, Column], length: int) -> pd.DataFrame:
    """Build a data frame with a default index, decoding any columns of bytes."""
    decoded = {
        key: as_text(values) if isinstance(values, np.ndarray) and values.dtype.kind in "SO" else values
        for key, values in columns.items()
    }
    return pd.DataFrame(decoded, index=pd.RangeIndex(length), copy=False)


def add_columns(obs: pd.DataFrame, columns: Mapping[str, Column]) -> pd.DataFrame:
    """Return `obs` with new columns. An existing column of the same name and other values becomes NAME_original."""
    obs = obs.copy(deep=False)
    for key, values in columns.items():
        if key in obs and not pd.Index(obs[key].astype(object)).equals(pd.Index(values).astype(object)):
            kept = f"{key}_original"
            while kept in obs:
                kept += "_"
            obs = obs.rename(columns={key: kept})
            log.info(f"The data's own column {key!r} is now obs[{kept!r}].")
        obs[key] = values
    return obs


@dataclass(frozen=True)
class PackedNames:
    """Names stored as fixed-width bytes, which take a fifth of the memory of Python strings."""

    packed: np.ndarray

    @staticmethod
    def pack(names: Iterable[str]) -> np.ndarray:
        return np.array([name.strip().encode() for name in names], "S")

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return as_text(self.packed[rows])
