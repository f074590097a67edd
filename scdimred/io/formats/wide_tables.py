"""Streams a table of cells × genes, or of genes × cells, into scratch."""

import re
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from ...errors import InputError, option
from ...matrix.block import ALL_GENES, Block, Buffers, take
from ...matrix.source import Source
from ..delimited import COSMX_CELL, COSMX_FIELD, TableHead, open_text, split_line
from ..storage.spool import Spool, entry_rows
from .parsing import CERTAIN, FIRST, parse_rows
from .table_fields import Axis, Fields, is_text

PIECE_CHARACTERS = 2**23

_PLAIN_NUMBER = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")


def _unquoted(value: bytes) -> str:
    text = value.decode().strip()
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


@dataclass
class WideTable:
    """A reader of a wide table. `read` returns the numbers as a source, and fills in the text and annotations."""

    path: Path
    head: TableHead
    fields: Fields
    rows: Axis
    texts: dict[int, list[str]] = field(default_factory=dict)  # by field, for each row of the matrix
    annotation_rows: dict[str, list[str]] = field(default_factory=dict)
    n_background: int = 0  # CosMx rows of transcripts outside any cell, which are left out
    _n_rows: int = 0
    _first_marked: dict[str, str] = field(default_factory=dict)  # for messages: the first use of each decimal mark
    _certain: set[str] = field(default_factory=set)  # marks that were shown not to separate thousands

    def read(self) -> Source:
        self.texts = {at: [] for at in self.fields.texts}
        spool, buffers = Spool(str(self.path), 1, self.path.stat().st_size / 8, np.float32), Buffers()
        number = self.head.n_lines
        with open_text(self.path, skip_lines=number) as file:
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
        columns = buffers.get("columns", len(text), np.uint32)
        values = buffers.get("values", len(text), np.float32)
        marks = np.array([[-1, 0], [-1, 0]])
        arguments = np.frombuffer(text, np.uint8), ord(self.head.delimiter), places, indptr[1:], spans
        kept = parse_rows(*arguments, columns, values, marks)
        self._note_marks(marks, text, first_line)
        texts = {
            at: [_unquoted(text[start:stop]) for start, stop in spans[:, number].tolist()]
            for number, at in enumerate(fields.texts)
        }
        if fields.names is not None:
            kept &= [not self.rows.is_annotation(name) for name in texts[fields.names]]
        for line in np.flatnonzero(~kept).tolist():
            self._read_irregular_row(lines[line], first_line + line)
        if COSMX_CELL in (by_heading := {self.head.header[at]: at for at in texts}) and COSMX_FIELD in by_heading:
            background = kept & [name == "0" for name in texts[by_heading[COSMX_CELL]]]
            kept, self.n_background = kept & ~background, self.n_background + int(background.sum())
        for at, found in texts.items():
            self.texts[at] += compress(found, kept)
        rows = Block(indptr, columns[: indptr[-1]], values[: indptr[-1]])
        return rows if kept.all() else take(rows, np.flatnonzero(kept), ALL_GENES, buffers)

    def _read_irregular_row(self, text: str, line: int) -> None:
        """Skip an empty row or a comment, keep a row of annotations, and refuse anything else."""
        header, where = self.head.header, f"Line {line} of {self.path}"
        row = split_line(text, self.head.delimiter)
        if not any(row) or (row[0].startswith("#") and not any(row[1:])) or row[1:] == header[1:] or row == header[1:]:
            return
        if len(row) < len(header) and text.count('"') % 2:
            raise InputError(
                f"{where} ({row[0][:40]!r}, …) has an unpaired quote. Remove it, or the line break inside the quotes."
            )
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"{where} has {len(row)} fields ({row[0][:40]!r}, …), and the header has {len(header)}. "
                f"Correct or delete it; a value that holds {self.head.delimiter!r} needs quotes."
            )
        name, values = row[self.fields.names or 0], [row[at] for at in self.fields.numbers]
        kinds = list(map(is_text, values))
        if self.fields.names is not None and (
            self.rows.is_annotation(name) or kinds.count(True) > max(kinds.count(False), 1)
        ):
            self.annotation_rows[name] = values
            return
        at = next((at for at, value in enumerate(values) if not _PLAIN_NUMBER.fullmatch(value)), 0)
        held = repr(values[at][:40]) if values[at] else "no value"
        raise InputError(
            f"{where} (row {name[:40]!r}) has {held} in column {header[self.fields.numbers[at]]!r}, where a plain "
            "number belongs. Correct it; or, if that row or column is not expression, delete it or name it with "
            f"{option('annotations')}."
        )

    def _note_marks(self, marks: np.ndarray, text: bytes, first_line: int) -> None:
        for mark, notes in zip(".,", marks, strict=True):
            if (at := notes[FIRST]) >= 0:
                value = re.split(rb"[^-+\d]", text[at : at + 40].replace(mark.encode(), b"-", 1))[0]
                line = first_line + text.count(b"\n", 0, at)
                self._first_marked.setdefault(mark, f"{text[at : at + len(value)].decode()!r} on line {line}")
            if notes[CERTAIN]:
                self._certain.add(mark)

    @property
    def marks(self) -> set[str]:
        """The decimal marks that the matrix uses."""
        return set(self._first_marked)

    def _check_marks(self) -> None:
        """Refuse a mark that may separate thousands: a comma, or a point in a table with semicolons."""
        doubtful = [
            mark
            for mark in self._first_marked
            if mark not in self._certain and (mark == "," or self.head.delimiter == ";")
        ]
        if doubtful or len(self._first_marked) > 1:
            raise InputError(
                f"{self.path} has {' and '.join(self._first_marked.values())}, where the comma or point may stand for "
                "thousands or for decimals. Save it with decimal points and no thousands separators, as "
                "comma-separated CSV."
            )
