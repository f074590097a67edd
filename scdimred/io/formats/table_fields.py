"""Classifies the columns of a wide table as expression, row names or annotations."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import InputError, option
from ..column_types import MISSING
from ..delimited import TableHead, simplified
from .headings import COORDINATE, NAMES, NUMBERED, OF_CELLS, TOTALS, coordinates_in, is_annotation
from .orientation import GENE_NAME

MOST_SUSPECTS = 4  # columns at either end that may number or place the rows
COMPARED_COLUMNS = 200

_NUMBER = re.compile(r"[-+−(]?[\d.,'\s]*\d[.,]?(?:e[-+]?\d+)?[-)%]?|[-+]?inf", re.IGNORECASE)  # malformed too


class UnclearColumnsError(InputError):
    """Raised for columns that may not be expression. Its arguments are the message and their names."""

    def __str__(self) -> str:
        return str(self.args[0])


@lru_cache(maxsize=2**16)
def is_text(value: str) -> bool | None:
    """Return whether a value is text rather than a number, or None if it is missing."""
    return None if value in MISSING else not _NUMBER.fullmatch(value)


def holds_text(values: Collection[str]) -> bool:
    kinds = list(map(is_text, values))
    return kinds.count(True) >= max(kinds.count(False), 1)


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a table: whether they are "genes" or "cells", and the annotations the user named."""

    holds: str
    declared: Collection[str]

    def is_annotation(self, heading: str) -> bool:
        if simplified(heading) in TOTALS and heading not in self.declared:
            raise InputError(
                f"The table has a row or column {heading!r}, which looks like a sum of the others. Delete it, or mark "
                f"it as an annotation with {option('annotations', [heading])}."
            )
        return heading in self.declared or is_annotation(heading, self.holds)


@dataclass(frozen=True)
class Fields:
    """The role of each column, by position, as judged from the first rows."""

    numbers: list[int]  # expression
    texts: list[int]  # every other column
    names: int | None  # the one of `texts` that names the rows


def _columns(head: TableHead) -> list[tuple[str, ...]]:
    rows = [row for row in head.rows if len(row) >= len(head.header) and row[1:] != head.header[1 : len(row)]]
    return list(zip(*rows, strict=False))[: len(head.header)] or [()] * len(head.header)


def _as_numbers(columns: Sequence[Sequence[str]]) -> np.ndarray:
    """Parse columns of text into a columns × rows array, with NaN for what is not a number."""
    texts = pd.Series([value.replace(",", ".") for column in columns for value in column], dtype=object)
    return pd.to_numeric(texts, errors="coerce").to_numpy(float).reshape(len(columns), -1)


def _coordinates(headings: list[str], columns: Sequence[Sequence[str]], among: str) -> list[str]:
    """Return the headings of positions. Start and End may be time points, so they count only if they form ranges."""
    words = [heading.lower() for heading in headings]
    if "start" in words and words[(at := words.index("start")) + 1 : at + 2] == ["end"] and len(columns[at]):
        start, end = _as_numbers(columns[at : at + 2])
        if not ((end < start) | (start == 0)).any():
            return [*headings[at : at + 2], *coordinates_in(headings, among)]
    return coordinates_in(headings, among)


def fields_of(path: Path, head: TableHead, axis: Axis) -> Fields:
    """Classify the columns of a table, given what they hold in the main."""
    if not head.rows:
        raise InputError(f"{path} holds no matrix: there are no rows below its header.")
    header, columns = head.header, _columns(head)
    is_text_column = [holds_text(values) for values in columns]
    numeric = [at for at, heading in enumerate(header) if heading and not is_text_column[at]]
    coordinates = _coordinates(header, columns, axis.holds)
    if axis.holds == "genes" and len(coordinates) == len(numeric):  # otherwise no expression would be left
        coordinates = []
    for at, heading in enumerate(header):
        if not heading and not is_text_column[at] and False in map(is_text, columns[at]) and any(header[:at]):
            raise InputError(f"Column {at + 1} of {path} holds numbers but has no name. Name it, or delete it.")
    numbers = [at for at in numeric if header[at] not in coordinates and not axis.is_annotation(header[at])]
    used = [at for at in range(len(header)) if header[at] or any(columns[at])]

    def is_name_column(at: int) -> bool:
        word = simplified(header[at])
        is_sample = axis.holds == "cells" and not is_text_column[at] and OF_CELLS.fullmatch(word)
        return bool(NAMES.fullmatch(word)) and not is_sample and header[at] not in coordinates

    first, corner = used[0], header[used[0]]
    leads = is_text_column[first] or is_name_column(first) or _have_leading_zeros(columns[first])
    if leads and first in numbers:
        numbers.remove(first)
    headings = [header[at] for at in numbers]
    named = first not in numbers and (is_name_column(first) or axis.is_annotation(corner))
    if numbers and not any(map(is_text, headings)) and not named and not _are_serial(headings):
        raise InputError(f"The first row of {path} holds numbers. Add a first row that names the columns.")
    # The column of names must vary from row to row, unlike a diagnosis. Text is preferred to a running number.
    texts = sorted(set(range(len(header))).difference(numbers))
    varied = [at for at in texts if at in used and header[at] not in axis.declared and _are_varied(columns[at])]
    headed = [at for at in varied if is_name_column(at) and is_text_column[at]]
    leading = [first] if leads and first in varied else []
    by_text = (
        not is_text_column[first]
        and simplified(corner) in ("", "index", "unnamed0", "x")
        and _are_serial(columns[first])
    )
    ids = [at for at in varied if is_name_column(at) and NUMBERED.search(simplified(header[at]))]
    return Fields(numbers, texts, next(iter((headed + leading if by_text else leading + headed) + ids), None))


def _are_varied(values: Collection[str]) -> bool:
    return 2 * len(set(values) - {""}) > len(values)


def _are_whole(values: Collection[str]) -> bool:
    return all(value.isascii() and value.isdigit() for value in values)


def _have_leading_zeros(values: Collection[str]) -> bool:
    """Return whether the values are codes such as 007."""
    return _are_whole(values) and any(len(value) > 1 and value[0] == "0" for value in values)


def _are_serial(values: Collection[str]) -> bool:
    """Return whether the values are running numbers, or codes with leading zeros."""
    running = len(values) >= 5 and _are_whole(values) and (np.diff(np.array(list(values), float)) == 1).all()
    return bool(running) or _have_leading_zeros(values)


def _could_be_index(values: np.ndarray) -> np.ndarray:
    """Return for each column whether it could number the rows, some of which may have been removed."""
    steps, n_rows = np.diff(values), values.shape[1]
    rising = (steps > 0) if n_rows >= 8 else (steps == 1) & (n_rows >= 5)  # a few rows may rise by chance
    return (values % 1 == 0).all(axis=1) & rising.all(axis=1)


def _is_unlike_expression(outer: np.ndarray, inner: np.ndarray, of_cells: bool) -> bool:
    """Return whether the values of an outer column are of another kind than those of the inner ones."""
    if _could_be_index(outer[None])[0] and _could_be_index(inner).mean() <= 0.5:
        return True
    if not of_cells or len(set(outer.tolist())) < len(outer):
        return False
    are_counts = len(inner) > 1 and not ((inner % 1 > 0) | (inner < 0)).any()
    large = np.median(outer) > 20 * max(np.nan_to_num(inner).max(), 1)
    return bool(large or (are_counts and (outer % 1 > 0).mean() > 0.5))


def refuse_coordinate_list(path: Path, head: TableHead, fields: Fields, rows_are_cells: bool) -> None:
    """Refuse a table of positions of cells or transcripts, which would be read as genes or samples."""
    words = [simplified(head.header[at]) for at in fields.numbers]
    if rows_are_cells:
        is_list = words == ["x", "y"]
    else:  # two samples may be named X and Y, but then no gene has several rows
        names = () if fields.names is None else _columns(head)[fields.names]
        of_transcripts = len(set(names)) < len(names) or any(re.search(r"^cell|counts?$", word) for word in words)
        is_list = any(map(COORDINATE.fullmatch, words)) or ({"x", "y"} <= set(words) and of_transcripts)
    if is_list:
        raise InputError(
            f"{path} holds no matrix: it gives the positions of {'cells' if rows_are_cells else 'transcripts'}. Read "
            "the table of counts for each cell. If every column of numbers is expression, use "
            f"{option('annotations', [])}."
        )


def refuse_unclear_columns(path: Path, head: TableHead, fields: Fields, rows_are_cells: bool) -> None:
    """Refuse a column at either end whose values, but not its heading, look like an index or a position."""
    columns = _columns(head)
    if len(columns[0]) < 3:
        return
    for numbers in (fields.numbers, fields.numbers[::-1]):
        values = _as_numbers([columns[at] for at in numbers[:COMPARED_COLUMNS]])
        for count in range(min(MOST_SUSPECTS, len(values) - 1), 0, -1):
            heading = head.header[at := numbers[count - 1]]
            if not GENE_NAME.search(heading) and _is_unlike_expression(
                values[count - 1], values[count:], rows_are_cells
            ):
                suspects = [head.header[each] for each in sorted(numbers[:count])]
                raise UnclearColumnsError(
                    f"Column {heading!r} of {path} ({', '.join(columns[at][:3])}, …) looks like an index or a "
                    f"position. If it is not expression, use {option('annotations', suspects)}, or head it 'id' to "
                    "make it the rows' names. If every column of numbers is expression, use "
                    f"{option('annotations', [])}.",
                    suspects,
                )
