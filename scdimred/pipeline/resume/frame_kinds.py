"""Serialisation of pandas objects for checkpoints, with their exact dtypes."""

from typing import Any

import numpy as np
import pandas as pd

from ...engine.saving.archive import Kind, instance_of

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _series(values: Any, index: pd.Index | None = None, name: Any = None) -> pd.Series:
    return pd.Series(values, index, values.dtype, name, copy=False)  # without the dtype, pandas would guess another


def columns_of(frame: pd.DataFrame) -> list[Any]:
    return [_values(column) for _, column in frame.items()]


def _frame(index: pd.Index, names: pd.Index, columns: list[Any]) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(map(_series, columns))), copy=False) if columns else pd.DataFrame(index=index)
    frame.index, frame.columns = index, names
    return frame


def _text_parts(text: Any) -> tuple[Any, ...]:
    return text.dtype.storage, text.dtype.na_value is pd.NA, text.to_numpy(object, na_value=None)


def _text(storage: str, missing_is_na: bool, values: np.ndarray) -> Any:
    return pd.array(values, pd.StringDtype(storage, pd.NA if missing_is_na else np.nan), copy=False)


def _masked(kind: type) -> Kind:
    return Kind(
        kind.__name__, instance_of(kind), lambda a: (a.to_numpy(a.dtype.numpy_dtype, na_value=0), a.isna()), kind
    )


FRAME_KINDS = (
    Kind("frame", instance_of(pd.DataFrame), lambda frame: (frame.index, frame.columns, columns_of(frame)), _frame),
    Kind("series", instance_of(pd.Series), lambda series: (_values(series), series.index, series.name), _series),
    Kind(
        "range index",
        instance_of(pd.RangeIndex),
        lambda index: (index.start, index.stop, index.step, index.name),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    Kind(
        "multi-index",
        instance_of(pd.MultiIndex),
        lambda index: (list(index.levels), list(map(np.asarray, index.codes)), list(index.names)),
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    Kind(
        "index",
        instance_of(pd.Index),
        lambda index: (_values(index), index.name),
        lambda values, name: pd.Index(values, values.dtype, name=name, copy=False),
    ),
    Kind(
        "categorical",
        instance_of(pd.Categorical),
        lambda column: (column.codes, column.categories, column.ordered),
        lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    ),
    Kind("strings", instance_of(pd.arrays.StringArray, pd.arrays.ArrowStringArray), _text_parts, _text),
    Kind("missing", lambda value: value is pd.NA, lambda _: (), lambda: pd.NA),
    *map(_masked, _MASKED),
)
