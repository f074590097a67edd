"""Reads delimited text as people and spreadsheets save it, and writes CSV that is safe to open in a spreadsheet."""

import bz2
import io
import lzma
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
from isal import igzip, isal_zlib

from ..errors import InputError

DECOMPRESSORS: dict[str, Any] = {".gz": igzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = "\t;,| "
HEAD_LINES = 60
HEAD_CHARACTERS = 2**21
_STARTS_AS_NUMBER = re.compile(r"[-+]?\d[\d.,]*$")
# CosMx numbers the cells of each field of view from 1. Its cell 0 holds the transcripts that lie in no cell.
COSMX_FIELD, COSMX_CELL = "fov", "cell_ID"
FORMULA_STARTS = tuple("=+-@\t\r")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if its suffix says so. Errors while reading become an `InputError`."""
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (OSError, EOFError, isal_zlib.IsalError, lzma.LZMAError) as error:  # type: ignore[misc]
        raise InputError(
            f"{path} cannot be read: {error}. Check the name; if it was cut short, copy it again."
        ) from error


class _TextWithoutNul(io.TextIOWrapper):
    """A text file that refuses NUL characters. pandas would cut a value short at one, and HDF5 cannot store it."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8-sig")
        self._path = path

    def _checked(self, text: str) -> str:
        if (at := text.find("\0")) >= 0:
            before = text[:at].rpartition("\n")[2][-60:]
            raise InputError(f"{self._path} has a NUL character after {before!r}. Remove it, and save as CSV UTF-8.")
        return text

    def read(self, size: int | None = -1, /) -> str:
        return self._checked(super().read(size))

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._checked(super().readline(size))


@contextmanager
def open_text(path: Path, skip_lines: int = 0) -> Iterator[IO[str]]:
    with open_bytes(path) as file, _TextWithoutNul(file, path) as text:
        for _ in range(skip_lines):
            text.readline()
        yield text


def split_line(line: str, delimiter: str) -> list[str]:
    """Split a line into stripped fields. The csv module would need its field limit raised for the whole process."""
    if not (line := line.strip() if delimiter == " " else line.rstrip("\r\n")):
        return []
    if '"' not in line and delimiter != " ":
        return [field.strip() for field in line.split(delimiter)]
    fields = re.findall(rf' *+(?:"([^"]*+(?:""[^"]*+)*+)")?([^{delimiter}]*)[{delimiter}]', line + delimiter)
    return [(quoted.replace('""', '"') + rest).strip() for quoted, rest in fields]


@dataclass(frozen=True)
class TableHead:
    """The delimiter, header and first rows of a table."""

    delimiter: str
    header: list[str]  # padded to the width of the rows, as R omits the first heading
    n_lines: int  # lines up to and including the header
    rows: list[list[str]]  # the first few


def _usual_width(rows: list[list[str]]) -> tuple[float, int]:
    """Return the share of rows that have the most common number of fields, and that number."""
    widths = Counter(len(row) for row in rows if any(row))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    return (widths[width] + min(widths[width - 1], 1)) / max(widths.total(), 1), width


def read_head(path: Path) -> TableHead:
    """Find the delimiter and the header, skipping any title, comments and empty rows."""
    with open_text(path) as file:
        lines = [*islice(file, 8), *file.readlines(HEAD_CHARACTERS)][:HEAD_LINES]
    splits = {each: [split_line(line, each) for line in lines] for each in DELIMITERS if any(each in x for x in lines)}
    widths = {each: _usual_width(rows) for each, rows in splits.items()}
    # Of the delimiters that give a regular table, take the one least likely to occur inside a value.
    delimiter = next((each for each, (share, width) in widths.items() if width > 1 and share > 0.5), None)
    if delimiter is None:
        delimiter = next((each for each, (_, width) in widths.items() if width > 1), ",")
    rows = splits.get(delimiter) or [split_line(line, delimiter) for line in lines]
    width = _usual_width(rows)[1]
    for number, row in enumerate(rows):
        if _is_header(row, rows[number + 1 :], width):
            header = [""] * (width - len(row)) + row
            return TableHead(delimiter, header, number + 1, [each for each in rows[number + 1 :] if any(each)])
    raise InputError(f"{path} holds no table: there is no row of column names in its first {HEAD_LINES} lines.")


def _is_header(row: list[str], below: list[list[str]], width: int) -> bool:
    """Return whether a row is the header, and not an empty row, a comment or a title."""
    filled, most_below = sum(map(bool, row)), max((sum(map(bool, each)) for each in below[:5]), default=0)
    if not filled or len(row) < width - 1 or 2 * filled <= most_below > 2:
        return False
    if len(row) >= width:
        return not (filled == 1 and row[0] and width > 1)
    # A row that is one field short is R's header, unless an empty row or the real header follows it.
    first, second = [*below, [], []][:2]
    numbers = [any(map(_STARTS_AS_NUMBER.match, each[1:])) for each in (first, second)]
    is_title = not first or not first[0] or numbers == [False, True] or (width == 2 and " " in row[0])
    return not is_title and not row[0].startswith(("#", "sep="))


def simplified(name: object) -> str:
    """Return a column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).lower()


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case, spaces and punctuation."""
    by_name = {simplified(column): column for column in reversed(list(columns))}
    return next((by_name[simplified(name)] for name in names if simplified(name) in by_name), None)


def table_chunks(path: Path, n_rows: int = 2**18) -> Iterator[pd.DataFrame]:
    """Yield a table in frames of `n_rows`. Values stay text and are only stripped. Empty rows are left out."""
    head = read_head(path)
    names = [name or ("" if number == 0 else f"column {number + 1}") for number, name in enumerate(head.header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has more than one column named {repeated[0]!r}. Rename one.")
    unused = [
        name
        for number, name in enumerate(names)
        if not head.header[number] and not any(row[number : number + 1] not in ([], [""]) for row in head.rows)
    ]
    with open_text(path, skip_lines=head.n_lines) as file:
        try:
            separator = r"\s+" if head.delimiter == " " else head.delimiter
            options = {"dtype": object, "na_filter": False, "skipinitialspace": True, "chunksize": n_rows}
            for frame in pd.read_csv(file, sep=separator, header=None, names=names, **options):
                if not isinstance(frame.index, pd.RangeIndex):
                    raise pd.errors.ParserError("the first row has more fields than the header")
                frame = frame.drop(columns=unused).apply(lambda column: column.str.strip().str.replace("\xa0", " "))
                yield frame[(frame != "").any(axis=1) & (frame != list(frame.columns)).any(axis=1)]
        except pd.errors.ParserError as error:
            raise InputError(
                f"{path} is not a regular table ({str(error).strip()}, counting from below its header). "
                f"Put quotes round values that hold a {head.delimiter!r}."
            ) from error


def read_table(path: Path) -> pd.DataFrame:
    """Read a whole table as text. `typed_columns` converts the columns that hold numbers."""
    return pd.concat(table_chunks(path), ignore_index=True)


def cosmx_names(cells: Iterable[object], fields: Iterable[object]) -> list[str]:
    """Return CELL_FOV names, as squidpy does, for cells that are numbered within each field of view."""
    return [f"{cell}_{field}" for cell, field in zip(cells, fields, strict=True)]


def as_spreadsheet_text(values: pd.Series | pd.Index) -> pd.Series | pd.Index:
    """Return the values with an apostrophe before any text that a spreadsheet would run as a formula."""
    if values.dtype.kind in "biufcmM" or (
        isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.categories.dtype.kind in "biuf"
    ):
        return values
    texts = pd.Series(values.astype("string").array)
    return texts.mask(texts.str.startswith(FORMULA_STARTS, na=False), "'" + texts)


def write_csv(
    frames: pd.DataFrame | Iterable[pd.DataFrame], path: str | os.PathLike[str] | IO[str], index: bool = True
) -> None:
    """Write a frame, or the chunks of one, to a file or a text stream.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers are left alone.
    """
    if isinstance(path, str | os.PathLike):
        with Path(path).open("w", encoding="utf-8", newline="") as file:
            return write_csv(frames, file, index)
    for number, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
        parts = [frame.index.get_level_values(level) for level in range(frame.index.nlevels * index)]
        parts += [column for _, column in frame.items()]
        names = pd.Index([*(name or "" for name in frame.index.names if index), *map(str, frame.columns)], object)
        safe = pd.DataFrame({at: as_spreadsheet_text(part).array for at, part in enumerate(parts)})
        header = number == 0 and list(as_spreadsheet_text(names))
        safe.to_csv(path, header=header, index=False, lineterminator="\r\n")
    return None
