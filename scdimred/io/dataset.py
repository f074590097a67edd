"""What every reader returns, whatever the format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, check_choice, suggest

Column: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray  # the values of one column of obs or var

ORIENTATIONS = ("cells_by_genes", "genes_by_cells")
BYTES_A_NAME = 120
NAMES_SHARE = 0.2  # of the budget


class Names(Protocol):
    """The names of cells, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def names_fit(n_cells: int) -> bool:
    return n_cells <= 100_000 or budget.fits(BYTES_A_NAME * n_cells, NAMES_SHARE)


@dataclass(frozen=True)
class FormatOptions:
    """The arguments of `sd.read` that some formats need. A format that has no use for one refuses it."""

    orientation: str | None = None
    annotations: Sequence[str] | None = None
    feature_types: str | Sequence[str] | None = None
    genome: str | None = None

    def __post_init__(self) -> None:
        if self.orientation is not None:
            check_choice("orientation", self.orientation, ORIENTATIONS)

    def refuse_unused(self, used: Collection[str], source: str) -> None:
        if unused := [key for key, value in vars(self).items() if value is not None and key not in used]:
            raise InputError(f"{unused[0]}= has no meaning for {source}. Leave it out.")


@dataclass
class Dataset:
    """The parts of an AnnData. `obs` has no names of its own: they may be too many to load."""

    name: str  # for messages
    X: Any  # a Matrix, as are the layers, unless it came from an AnnData in memory; or None
    cells: Names
    obs: pd.DataFrame
    var: pd.DataFrame
    layers: dict[str, Any] = field(default_factory=dict)
    raw: "Dataset | None" = None
    aligned: dict[str, dict[str, Any]] = field(default_factory=dict)  # obsm, varm, obsp, varp; a large one is a Matrix
    uns: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Names] = field(default_factory=dict)  # more columns of obs, which are as large as the names

    def __post_init__(self) -> None:
        for matrix in (self.X, *self.layers.values()):
            if matrix is not None and matrix.shape != (len(self.cells), len(self.var)):
                raise InputError(
                    f"The matrix of {self.name} has {matrix.shape[0]} cells and {matrix.shape[1]} genes, but there are "
                    f"names for {len(self.cells)} and {len(self.var)}. Check that the parts belong together."
                )

    def matrices(self) -> dict[str | None, Any]:
        """By the value of `layer=` that chooses each."""
        found = [(None, self.X), ("raw", self.raw.X if self.raw else None), *self.layers.items()]
        return {layer: matrix for layer, matrix in found if matrix is not None}

    def check_layer(self, layer: str | None) -> None:
        others = [name for name in self.matrices() if name is not None]
        if layer is None and self.X is None:
            remedy = f" Choose one with layer=. {suggest('', others)}" if others else ""
            raise InputError(f"{self.name} has no expression matrix: X is absent.{remedy}")
        if layer is not None and layer not in others:
            raise InputError(f"{self.name} has no layer {layer!r}. {suggest(layer, others)}")


def as_text(values: np.ndarray) -> np.ndarray:
    """Strings of any kind, or numbers, as an array of Python strings."""
    items = values.tolist()
    if items and isinstance(items[0], bytes):
        items = list(map(bytes.decode, items))
    elif values.dtype.kind not in "OUT":
        items = list(map(str, items))
    return np.array(items, object)


def frame_of(columns: Mapping[str, Column], length: int) -> pd.DataFrame:
    """Columns without names for the rows. Bytes become text."""
    decoded = {
        key: as_text(values) if isinstance(values, np.ndarray) and values.dtype.kind in "SO" else values
        for key, values in columns.items()
    }
    return pd.DataFrame(decoded, index=pd.RangeIndex(length), copy=False)


def add_columns(obs: pd.DataFrame, columns: Mapping[str, Column]) -> pd.DataFrame:
    """A column whose name is taken is kept as NAME_original, unless it says the same."""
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
    """Names as bytes of one width, a fifth of the size of Python's strings."""

    packed: np.ndarray

    @staticmethod
    def pack(names: Iterable[str]) -> np.ndarray:
        return np.array([name.strip().encode() for name in names], "S")

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return as_text(self.packed[rows])
