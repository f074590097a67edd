"""A pandas index of cell names that stay on disk.

It stores each cell's row number in the input, and reads a name only when one is asked for. Indices of the same
`sd.read` are aligned by row number, and any others by name, so pandas gives what it would with the names in memory.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partialmethod
from typing import Any, Self
from uuid import uuid4

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.api.indexers import check_array_indexer
from pandas.api.types import is_integer, is_list_like, is_numeric_dtype

from ...engine import budget
from ...engine.threads import spans
from ...errors import InputError
from ...io.dataset import BYTES_A_NAME, names_fit
from ...matrix.matrix import take_rows
from ...matrix.source import runs
from . import hooks

ReadNames = Callable[[int, int], np.ndarray]

_READ_ROWS = 2**20
_PIECE_ROWS = 2**18
# The common dtype of names and numbers: `object`, with metadata by which `CellIndex.astype` recognises it.
_NAMES_AND_NUMBERS = np.dtype(object, metadata={"names and numbers": True})


def _numbered_index_error() -> InputError:
    return InputError(
        "obs is indexed by cell names, and these values are indexed by numbers, so they match no cell. Index them by "
        "adata.obs_names, or assign values.to_numpy() if they are in the order of the cells."
    )


class NamesDtype(ExtensionDtype):
    """The pandas dtype of one input's cell names.

    `read(start, stop)` reads the names of a range of rows. `text` has such a reader for each text column on disk.
    """

    type, name, na_value = str, "string[on disk]", np.nan

    def __init__(self, read: ReadNames, text: dict[str, ReadNames]) -> None:
        self.read, self.text, self.token = read, text, uuid4().hex
        self.inputs: tuple[str, ...] = ()  # the files that the names are read from

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other in (self.name, "string")  # which is how pandas and anndata recognise text
        return isinstance(other, NamesDtype) and other.token == self.token

    def __hash__(self) -> int:
        return hash(self.token)

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def construct_array_type(cls) -> Any:
        return NamesArray

    @property
    def index_class(self) -> Any:
        return CellIndex

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        return _NAMES_AND_NUMBERS if any(map(is_numeric_dtype, dtypes)) else np.dtype(object)


class NamesArray(ExtensionArray):
    """An immutable pandas array of the names at some rows of an input. String operations give ordinary arrays."""

    def __init__(self, dtype: NamesDtype, rows: range | np.ndarray) -> None:
        self._dtype, self.rows = dtype, rows

    @property
    def dtype(self) -> NamesDtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return getattr(self.rows, "nbytes", 0)

    def __len__(self) -> int:
        return len(self.rows)

    def row_numbers(self) -> np.ndarray:
        return np.asarray(take_rows(self.rows, Ellipsis))  # type: ignore[arg-type]

    def column(self, name: str) -> "NamesArray":
        """Return one of the on-disk text columns, for the same cells."""
        return NamesArray(NamesDtype(self.dtype.text[name], {}), self.rows)

    def read(self) -> np.ndarray:
        """Read the names into an object array, without checking the memory budget."""
        wanted, places = np.unique(self.row_numbers(), return_inverse=True)
        pieces = [np.empty(0, object)]
        for start, stop in runs(wanted, lambda row: (row // _READ_ROWS + 1) * _READ_ROWS):
            inside = wanted[np.searchsorted(wanted, start) : np.searchsorted(wanted, stop)]
            pieces.append(np.asarray(self.dtype.read(start, stop))[inside - start].astype(object))
        return np.concatenate(pieces)[places]

    def pieces(self) -> Iterator[np.ndarray]:
        return (self[part].read() for part in spans(len(self), _PIECE_ROWS))

    def by_pieces(self, function: Callable[[pd.Index], np.ndarray]) -> np.ndarray:
        """Apply a vectorised function to the names, one chunk at a time, so that they are never all in memory."""
        pieces = self.pieces() if len(self) else [self.read()]
        return np.concatenate([function(pd.Index(piece, object)) for piece in pieces])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not names_fit(len(self)):
            budget.require(BYTES_A_NAME * len(self), f"Loading the names of {len(self):,} cells")
        return np.asarray(self.read(), dtype)

    def __iter__(self) -> Iterator[str]:
        return (name for piece in self.pieces() for name in piece)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):  # pandas adds an Ellipsis for the second axis of a block
            (key,) = (each for each in key if each is not Ellipsis)
        if is_integer(key):
            return self[[key]].read()[0]
        if key is Ellipsis or isinstance(key, slice):
            return NamesArray(self.dtype, self.rows if key is Ellipsis else take_rows(self.rows, key))
        key = check_array_indexer(self, key)
        if key.dtype == bool:
            return NamesArray(self.dtype, self.rows if key.all() else take_rows(self.rows, key))
        if isinstance(self.rows, np.ndarray):
            return NamesArray(self.dtype, self.rows[key])
        if len(key) and not -len(self) <= key.min() <= key.max() < len(self):
            raise IndexError(f"An index is out of bounds for {len(self)} cells.")
        rows = key.astype("i4" if self.rows.stop < 2**31 else "i8")
        rows[rows < 0] += len(self)
        rows += self.rows.start
        return NamesArray(self.dtype, rows)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InputError("This column holds names that are on disk. Load it with .astype(str) before changing it.")

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None, axis: int = 0) -> Any:
        indices = np.asarray(indices, np.intp)
        if not allow_fill or not (missing := indices < 0).any():
            return self[indices]
        names = np.full(len(indices), np.nan if fill_value is None else fill_value, object)
        names[~missing] = np.asarray(self[indices[~missing]])
        return self._from_sequence(names)

    def copy(self) -> Self:
        return type(self)(self.dtype, self.rows)

    def isna(self) -> np.ndarray:
        return np.zeros(len(self), bool)

    def isin(self, values: Any) -> np.ndarray:
        if getattr(values, "dtype", None) == self.dtype:
            return np.isin(self.row_numbers(), pd.array(values).row_numbers(), kind="table")
        wanted = pd.Index(values, object).unique()
        return self.by_pieces(lambda names: wanted.get_indexer(names) >= 0)

    def _compare(self, compare: Callable[[Any, Any], np.ndarray], other: Any) -> Any:
        if isinstance(other, pd.Series | pd.DataFrame):
            return NotImplemented
        if is_list_like(other):
            return compare(np.asarray(self), np.asarray(other, object))
        return self.by_pieces(lambda names: compare(names, other))

    __eq__, __ne__ = partialmethod(_compare, operator.eq), partialmethod(_compare, operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = partialmethod(_compare, operator.lt), partialmethod(_compare, operator.le)
    __gt__, __ge__ = partialmethod(_compare, operator.gt), partialmethod(_compare, operator.ge)

    def __add__(self, other: Any) -> np.ndarray:
        return np.asarray(self) + np.asarray(other, object)

    def __radd__(self, other: Any) -> np.ndarray:
        return np.asarray(other, object) + np.asarray(self)

    def __getattr__(self, name: str) -> Any:
        """Load the names to serve the methods of pandas' `.str` accessor."""
        if not name.startswith("_str_"):
            raise AttributeError(name)
        return getattr(self._from_sequence(np.asarray(self)), name)

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Any:
        return scalars if isinstance(scalars, cls) else pd.Index(scalars, object).infer_objects().array

    @classmethod
    def _from_factorized(cls, values: np.ndarray, original: Any) -> Any:
        return cls._from_sequence(values)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Any]) -> Any:
        if all(each.dtype == to_concat[0].dtype for each in to_concat):
            return cls(to_concat[0].dtype, np.concatenate([each.row_numbers() for each in to_concat]))
        return cls._from_sequence(np.concatenate([np.asarray(each, object) for each in to_concat]))


class CellIndex(hooks.ExtensionIndex):
    """An Index over a NamesArray. The operations that anndata and our steps use load no names and no hash table."""

    hasnans = False

    def isna(self) -> np.ndarray:
        return self.array.isna()  # pandas would keep a mask for as long as the index lives

    def memory_usage(self, deep: bool = False) -> int:
        return self.array.nbytes  # pandas 2 would build the hash table in order to measure it

    @cached_property
    def is_unique(self) -> bool:
        """Whether no row of the input occurs twice. Two different cells may still have the same name."""
        rows = self.array.rows
        if isinstance(rows, range) or (rows[1:] > rows[:-1]).all():
            return True
        seen = np.zeros(rows.max() + 1, bool)
        seen[rows] = True
        return np.count_nonzero(seen) == len(rows)

    def equals(self, other: Any) -> bool:
        if not isinstance(other, pd.Index) or len(other) != len(self) or is_numeric_dtype(other):
            return False
        if other.dtype != self.dtype:
            parts = spans(len(self), _PIECE_ROWS)
            return all(np.array_equal(self.array[part].read(), other[part].to_numpy(object)) for part in parts)
        ours, theirs = self.array, other.array
        if ours.rows is theirs.rows or (isinstance(ours.rows, range) and isinstance(theirs.rows, range)):
            return ours.rows is theirs.rows or ours.rows == theirs.rows
        return np.array_equal(ours.row_numbers(), theirs.row_numbers())

    def get_indexer(self, target: Any, method: Any = None, limit: Any = None, tolerance: Any = None) -> np.ndarray:
        if method is not None or not self.is_unique:
            return super().get_indexer(target, method, limit, tolerance)
        target = target if isinstance(target, pd.Index) else pd.Index(target)
        if self.empty or target.empty:
            return np.full(len(target), -1, np.intp)
        if is_numeric_dtype(target):
            raise _numbered_index_error()
        return self._find_rows(target.array.row_numbers()) if target.dtype == self.dtype else self._find_names(target)

    def _find_rows(self, wanted: np.ndarray) -> np.ndarray:
        rows = self.array.row_numbers()
        places = np.full(max(rows.max(), wanted.max()) + 1, -1, rows.dtype)
        places[rows] = np.arange(len(rows), dtype=rows.dtype)
        return places[wanted].astype(np.intp)

    def _find_names(self, target: pd.Index) -> np.ndarray:
        codes, wanted = target.astype(object).factorize(use_na_sentinel=False)
        places, done = np.full(len(wanted), -1, np.intp), 0
        for piece in self.array.pieces():
            found = wanted.get_indexer(pd.Index(piece, object))
            here = np.flatnonzero(found >= 0)
            if (repeated := pd.Index(found[here]).duplicated() | (places[found[here]] >= 0)).any():
                name = piece[here[repeated.argmax()]]
                raise InputError(f"Several cells are named {name!r}. Call adata.obs_names_make_unique() first.")
            places[found[here]], done = done + here, done + len(piece)
        return places[codes]

    def join(self, other: Any, *, how: str = "left", return_indexers: bool = False, **options: Any) -> Any:
        """Join as pandas does, but keep this index in a left join, so that the names stay on disk."""
        if how != "left" or any(options.values()) or other.nlevels > 1 or not other.is_unique:
            return super().join(other, how=how, return_indexers=return_indexers, **options)
        return (self, None, other.get_indexer(self)) if return_indexers else self

    def astype(self, dtype: Any, copy: bool = True) -> pd.Index:
        """Cast, but refuse the cast by which pandas aligns names with numbers: that would silently give NaN."""
        if dtype is _NAMES_AND_NUMBERS and not self._is_aligned_with_empty_index():
            raise _numbered_index_error()
        return super().astype(dtype, copy)

    def map(self, mapper: Any, na_action: Any = None) -> pd.Index:
        return self.astype(object).map(mapper, na_action)


hooks.register_names(NamesArray)
