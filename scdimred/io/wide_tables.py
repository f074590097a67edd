"""A table with a row for each cell or gene and a column for each of the other, converted into scratch."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..matrix.block import ALL_GENES, Block, Buffers, take
from ..matrix.source import Source
from .orientation import CELL_HEADING, GENE_HEADING
from .parsing import CERTAIN, FIRST, parse_rows
from .spool import Spool, entry_rows
from .tables import MISSING, Head, open_text, plain, split_line

PIECE_CHARACTERS = 2**23

_NUMBER = re.compile(r"[-+−(]?[\d.,'\s]*\d[.,]?(?:e[-+]?\d+)?[-)%]?|[-+]?inf", re.IGNORECASE)  # or meant as one
_PLAIN_NUMBER = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_NAME_HEADING = re.compile(
    r"(?:gene|feature|probe|cell|sample|patient|spot)?(?:s|ids?|names?|symbols?)?|barcodes?|index|rownames?|unnamed0|x"
)
# Annotations that are numbers: featureCounts' positions, and the summary rows of HTSeq and STAR.
_NUMERIC_ANNOTATION = re.compile(r"(?i:start|end|length|width)|__\w+|N_(?:unmapped|multimapping|noFeature|ambiguous)")
_TOTAL = ("total", "totals", "sum", "grandtotal")


@lru_cache(maxsize=2**16)
def _is_text(value: str) -> bool | None:
    return None if value in MISSING else not _NUMBER.fullmatch(value)


def _is_annotation(heading: str, declared: Collection[str]) -> bool:
    word = plain(heading)
    if word in _TOTAL and heading not in declared:
        raise InputError(f"The table has a row or column {heading!r}. Delete it, or name it in annotations=.")
    known = CELL_HEADING.fullmatch(word) or GENE_HEADING.fullmatch(word) or _NUMERIC_ANNOTATION.fullmatch(heading)
    return heading in declared or bool(known)


@dataclass(frozen=True)
class Fields:
    """What each field of a row is, judged from the first rows."""

    numbers: list[int]
    texts: list[int]  # the others
    names: int | None  # the one of those that names the row


def fields_of(path: Path, head: Head, declared: Collection[str]) -> Fields:
    if not head.rows:
        raise InputError(f"{path} holds no matrix: there are no rows below its header.")
    rows = [row for row in head.rows if len(row) >= len(head.header) and row[1:] != head.header[1 : len(row)]]
    columns = list(zip(*rows, strict=False)) or [()] * len(head.header)
    numbers, texts = list[int](), list[int]()
    for at, (heading, values) in enumerate(zip(head.header, columns, strict=False)):
        kinds = list(map(_is_text, values))
        is_text = kinds.count(True) >= max(kinds.count(False), 1)
        if not heading and at and kinds.count(False) and not is_text and any(head.header[:at]):
            raise InputError(f"Column {at + 1} of {path} holds numbers but has no name. Name it, or delete it.")
        (texts if is_text or not heading or _is_annotation(heading, declared) else numbers).append(at)
    used = [at for at in range(len(head.header)) if head.header[at] or any(columns[at])]
    first = used[0]
    if first in numbers and (_NAME_HEADING.fullmatch(plain(head.header[first])) or _are_serial(columns[first])):
        numbers.remove(first)
        texts = sorted([*texts, first])
    if not numbers:
        raise InputError(
            f"{path} holds no matrix: no column of it holds expression values. A table of labels goes in obs=, and a "
            "sample sheet needs a column named path."
        )
    headings, corner = [head.header[at] for at in numbers], head.header[first]
    named = first in texts and (_NAME_HEADING.fullmatch(plain(corner)) or _is_annotation(corner, declared))
    if not any(map(_is_text, headings)) and not named and not _are_serial(headings):
        raise InputError(f"The first row of {path} holds numbers. Add a first row that names the columns.")
    # Names differ from row to row, and a diagnosis does not. Text is better than a running number.
    varied = [at for at in texts if at in used and head.header[at] not in declared and _are_varied(columns[at])]
    headed = [
        at for at in varied if _NAME_HEADING.fullmatch(plain(head.header[at])) and any(map(_is_text, columns[at]))
    ]
    leading = [first] if first in varied else []
    numbered = leading and not corner and _are_serial(columns[first])
    return Fields(numbers, texts, next(iter(headed + leading if numbered else leading + headed), None))


def _are_varied(values: Collection[str]) -> bool:
    return 2 * len(set(values) - {""}) > len(values)


def _are_serial(values: Collection[str]) -> bool:
    """Running numbers, or codes with leading zeros."""
    if not all(value.isascii() and value.isdigit() for value in values):
        return False
    padded = any(len(value) > 1 and value[0] == "0" for value in values)
    return padded or (len(values) >= 5 and bool((np.diff(np.array(list(values), float)) == 1).all()))


def _unquoted(value: bytes) -> str:
    text = value.decode().strip()
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


@dataclass
class WideTable:
    """Reads the rows as they come; `source` then has them as its rows."""

    path: Path
    head: Head
    fields: Fields
    declared: Collection[str]
    texts: dict[int, list[str]] = field(default_factory=dict)  # by field, for each row of the matrix
    annotation_rows: dict[str, list[str]] = field(default_factory=dict)
    _n_rows: int = 0
    _first_marked: dict[str, str] = field(default_factory=dict)  # words for the first value with each decimal mark
    _certain: set[str] = field(default_factory=set)

    def read(self) -> Source:
        self.texts = {at: [] for at in self.fields.texts}
        spool, buffers = Spool(str(self.path), 1, self.path.stat().st_size / 8, np.float32), Buffers()
        with open_text(self.path) as file:
            for _ in range(number := self.head.n_lines):
                file.readline()
            while lines := file.readlines(PIECE_CHARACTERS):
                block = self._parse(lines, number + 1, buffers)
                spool.add(entry_rows(block, self._n_rows), block.indices, block.data)
                self._n_rows, number = self._n_rows + block.n_rows, number + len(lines)
        self._check_marks()
        return spool.source((self._n_rows, len(self.fields.numbers)))

    def _parse(self, lines: list[str], first_line: int, buffers: Buffers) -> Block:
        text, fields = ("".join(lines).removesuffix("\n") + "\n").encode(), self.fields
        places = np.empty(len(self.head.header), np.int32)
        places[fields.numbers], places[fields.texts] = np.arange(len(fields.numbers)), -1 - np.arange(len(fields.texts))
        indptr, spans = np.zeros(len(lines) + 1, np.int64), np.zeros((len(lines), len(fields.texts), 2), np.int64)
        columns, values = (
            buffers.get(*each) for each in (("columns", len(text), np.uint32), ("values", len(text), np.float32))
        )
        marks = np.array([[-1, 0], [-1, 0]])
        arguments = np.frombuffer(text, np.uint8), ord(self.head.delimiter), places, indptr[1:], spans
        kept = parse_rows(*arguments, columns, values, marks)
        self._note_marks(marks, text, first_line)
        texts = {
            at: [_unquoted(text[start:stop]) for start, stop in spans[:, number].tolist()]
            for number, at in enumerate(fields.texts)
        }
        if fields.names is not None:
            kept &= [not _is_annotation(name, self.declared) for name in texts[fields.names]]
        for line in np.flatnonzero(~kept).tolist():
            self._irregular(split_line(lines[line], self.head.delimiter), first_line + line)
        for at, found in texts.items():
            self.texts[at] += compress(found, kept)
        rows = Block(indptr, columns[: indptr[-1]], values[: indptr[-1]])
        return rows if kept.all() else take(rows, np.flatnonzero(kept), ALL_GENES, buffers)

    def _irregular(self, row: list[str], line: int) -> None:
        """An empty row, a comment, or a row of annotations; anything else is an error."""
        header, where = self.head.header, f"Line {line} of {self.path}"
        if not any(row) or (row[0].startswith("#") and not any(row[1:])) or row[1:] == header[1:] or row == header[1:]:
            return
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"{where} has {len(row)} fields ({row[0][:40]!r}, …), and the header has {len(header)}. "
                f"Correct or delete it; a value that holds {self.head.delimiter!r} needs quotes."
            )
        name, values = row[self.fields.names or 0], [row[at] for at in self.fields.numbers]
        kinds = list(map(_is_text, values))
        if self.fields.names is not None and (
            _is_annotation(name, self.declared) or kinds.count(True) > max(kinds.count(False), 1)
        ):
            self.annotation_rows[name] = values
            return
        at = next((at for at, value in enumerate(values) if not _PLAIN_NUMBER.fullmatch(value)), 0)
        held = repr(values[at][:40]) if values[at] else "no value"
        raise InputError(
            f"{where} (row {name[:40]!r}) has {held} in column {header[self.fields.numbers[at]]!r}, where a "
            "plain number belongs. Correct it; or, if that row or column is not expression, delete it or name it in "
            "annotations=."
        )

    def _note_marks(self, marks: np.ndarray, text: bytes, first_line: int) -> None:
        for mark, notes in zip(".,", marks, strict=True):
            if (at := notes[FIRST]) >= 0:
                value = re.split(rb"[^-+\d]", text[at : at + 40].replace(mark.encode(), b"-", 1))[0]
                line = first_line + text.count(b"\n", 0, at)
                self._first_marked.setdefault(mark, f"{text[at : at + len(value)].decode()!r} on line {line}")
            if notes[CERTAIN]:
                self._certain.add(mark)

    def _check_marks(self) -> None:
        """A point is a decimal point, except among semicolons, where 1.234 may be a thousand and more."""
        doubtful = [
            mark
            for mark in self._first_marked
            if mark not in self._certain and (mark == "," or self.head.delimiter == ";")
        ]
        if doubtful or len(self._first_marked) > 1:
            raise InputError(
                f"{self.path} has {' and '.join(self._first_marked.values())}, where the mark may stand for thousands "
                "or for decimals. Save it with decimal points and no thousands separators, as comma-separated CSV."
            )
