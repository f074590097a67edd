"""Deferred transforms: small immutable records that are applied to each block as it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self
from uuid import uuid4

import numpy as np

from ..engine.jit import kernel
from .block import Block

Index = slice | np.ndarray

TRANSFORMS: dict[str, type["Transform"]] = {}  # every subclass by name; stored results can name only these


class LowRank(NamedTuple):
    """The matrix `cells @ genes.T`, which is added to sparse values without being formed."""

    cells: np.ndarray  # cells × rank
    genes: np.ndarray  # genes × rank


@dataclass(frozen=True, eq=False)
class Transform(ABC):
    """A function of each value, its cell and its gene. It reads no other value, so subsets are taken before it runs.

    A subclass is a frozen dataclass whose fields are arrays, numbers, text or None. They are stored with a result,
    under the name of the class. Its output is what `apply` leaves, plus `gene_offset`, plus `low_rank`.
    """

    # The kind of values it gives: "normalized", "log", "continuous", "scaled", or a new name such as "TF-IDF".
    # Steps that need expression, such as markers, use the values from before the first "scaled" transform.
    yields: ClassVar[str]
    # For a new kind: whether its values are the natural "log" or "log1p" of normalised counts. Markers then
    # use them as they are, and with "log1p" a zero still means undetected. Otherwise they normalise the counts anew.
    logarithm: ClassVar[Literal["log", "log1p"] | None] = None
    per_cell: ClassVar[tuple[str, ...]] = ()  # fields with one row for each cell, which are subset with the cells
    per_gene: ClassVar[tuple[str, ...]] = ()  # the same for genes
    tables: ClassVar[tuple[str, ...]] = ()  # those of them that are 2-D
    dense: ClassVar[bool] = False  # whether `apply` changes zeros, and so needs blocks that store every gene in order
    absorbs_offset: ClassVar[bool] = False  # whether its fields already allow for the `offset` of its input

    token: str = field(default_factory=lambda: uuid4().hex, kw_only=True, repr=False)

    def __init_subclass__(cls) -> None:
        known = TRANSFORMS.get(cls.__name__, cls)
        if known.__module__ != cls.__module__:
            raise TypeError(f"{known.__module__} already has a transform called {cls.__name__}. Choose another name.")
        TRANSFORMS[cls.__name__] = cls

    @abstractmethod
    def apply(self, block: Block, rows: slice) -> None:
        """Overwrite `block.data` in place. `rows` are the block's positions in the `per_cell` fields."""

    def gene_offset(self) -> np.ndarray | None:
        """Return a number for each gene that is added to all its values after `apply`, zeros included."""
        return None

    def low_rank(self) -> LowRank | None:
        """Return a term that is added to all values after `apply`, such as minus each cell's mean."""
        return None

    def slope(self) -> np.ndarray | float | None:
        """Return each gene's factor if `apply` is linear. Earlier offsets then pass through, and blocks stay sparse."""
        return None

    def depth_factors(self) -> np.ndarray | None:
        """Return what each cell is multiplied by, if this scales counts to a common total."""
        return None

    def cell_totals(self) -> np.ndarray | None:
        """Return the cells' total counts when this was fitted, if it keeps them. Genes may since have been dropped."""
        return None

    def log_base(self) -> float | None:
        """Return the base, if this is log(1 + x)."""
        return None

    def scaling(self) -> dict[str, bool | float] | None:
        """Return `zero_center` and `max_value`, if this standardises genes as `pp.scale` does."""
        return None

    @property
    def key(self) -> object:
        """The key of cached statistics. It is equal only for transforms that give the same values."""
        return self.token

    def fits(self, shape: tuple[int, int]) -> bool:
        """Return whether the fields suit a matrix of this shape. Kernels do not check bounds."""
        lengths = dict.fromkeys(self.per_cell, shape[0]) | dict.fromkeys(self.per_gene, shape[1])
        return all(
            np.ndim(getattr(self, name)) == 1 + (name in self.tables) and len(getattr(self, name)) == length
            for name, length in lengths.items()
        )

    def take(self, rows: Index, genes: Index) -> Self:
        changes = {name: getattr(self, name)[rows] for name in self.per_cell}
        if not (isinstance(genes, slice) and genes == slice(None)):  # partitions share these, so they travel once
            changes |= {name: getattr(self, name)[genes] for name in self.per_gene}
        return replace(self, **changes)


@dataclass(frozen=True, eq=False)
class Normalize(Transform):
    """Multiplies each cell by a factor that was fixed when it was made."""

    yields = "normalized"
    per_cell = ("factors",)

    factors: np.ndarray

    def depth_factors(self) -> np.ndarray:
        return self.factors

    def apply(self, block: Block, rows: slice) -> None:
        _scale_rows(block.indptr, block.data, np.ascontiguousarray(self.factors[rows], block.data.dtype))


@dataclass(frozen=True, eq=False)
class Log1p(Transform):
    """Takes log(1 + x), by default to base e."""

    yields = "log"

    base: float | None = None

    def log_base(self) -> float:
        return float(self.base or np.e)

    @property
    def key(self) -> object:
        return "log1p", self.base

    def apply(self, block: Block, rows: slice) -> None:
        log1p(block.data, block.data)
        if self.base is not None:
            np.divide(block.data, float(np.log(self.base)), out=block.data)


@dataclass(frozen=True, eq=False)
class Expm1(Transform):
    """Undoes a logarithm that was taken elsewhere."""

    yields = "normalized"

    base: float | None = None

    def apply(self, block: Block, rows: slice) -> None:
        if self.base is not None:
            np.multiply(block.data, float(np.log(self.base)), out=block.data)
        np.expm1(block.data, out=block.data)


@dataclass(frozen=True, eq=False)
class Scale(Transform):
    """Gives clip((x − center) / std, low, high). Blocks hold that less `offset`, which is what zeros become."""

    yields = "scaled"
    per_gene = ("center", "std", "offset")
    absorbs_offset = True  # in `center`

    center: np.ndarray
    std: np.ndarray
    offset: np.ndarray
    low: float = -np.inf
    high: float = np.inf

    def gene_offset(self) -> np.ndarray | None:
        return self.offset if self.offset.any() else None

    def slope(self) -> np.ndarray | None:
        return 1 / self.std if (self.low, self.high) == (-np.inf, np.inf) else None

    def scaling(self) -> dict[str, bool | float]:
        return {"zero_center": bool(self.center.any()), "max_value": float(self.high)}

    def apply(self, block: Block, rows: slice) -> None:
        parameters = map(np.ascontiguousarray, (self.center, self.std, self.offset))
        _standardize(block.indices, block.data, *parameters, float(self.low), float(self.high))


@kernel
def _scale_rows(indptr: np.ndarray, data: np.ndarray, factors: np.ndarray) -> None:
    for row in range(len(factors)):
        values, factor = data[indptr[row] : indptr[row + 1]], factors[row]
        for entry in range(len(values)):
            values[entry] *= factor


@kernel
def _standardize(
    indices: np.ndarray,
    data: np.ndarray,
    center: np.ndarray,
    std: np.ndarray,
    offset: np.ndarray,
    low: float,
    high: float,
) -> None:
    for entry in range(len(data)):
        gene = indices[entry]
        data[entry] = min(max((data[entry] - center[gene]) / std[gene], low), high) - offset[gene]


def log1p(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """log(1 + x) of finite values that are not negative."""
    if values.dtype != np.float32:
        return np.log1p(values, out=out)
    _log1p_float32(values, None if out is values else out)
    return out


@kernel
def _log1p_float32(values: np.ndarray, out: np.ndarray | None) -> None:
    """Within 3e-7 of log1p, in a loop that vectorises on any CPU; numpy's does so only with AVX-512."""
    f32, root_half = np.float32, np.int32(0x3F3504F3)
    target = values if out is None else out  # two names for one array would keep the loop from vectorising
    for entry in range(len(values)):
        x = values[entry]
        # 1 + x = 2^k m with m in [√½, √2), and log m = 2 atanh(s) for s = (m − 1) / (m + 1).
        k: Any = np.int32((f32(f32(1) + x).view(np.int32) - root_half) >> 23)
        shrink = np.int32((127 - min(k, 126)) << 23).view(np.float32)
        excess = x * shrink + (shrink - f32(1))  # m − 1, without rounding 1 + x
        s = excess / (excess + f32(2))
        z = s * s
        series = f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9)))
        target[entry] = f32(min(k, 126)) * f32(0.6931471805599453) + (s + s + s * z * series)
