"""Kernels that parse numbers from text. The text must end in a newline, since that is what stops every loop."""

import numpy as np

from ...engine.jit import kernel

NEWLINE, RETURN, SPACE, TAB, QUOTE, PLUS, MINUS, POINT, COMMA, ZERO = b'\n\r \t"+-.,0'
ONE = np.uint64(1)  # positions are unsigned, which spares a test for negative indices
_POWERS = 10.0 ** np.arange(309)

# The columns of `marks`: where a decimal mark first occurs, and whether any use of it rules out thousands.
FIRST, CERTAIN = 0, 1


@kernel(inline=True)
def _digit(text: np.ndarray, at: np.uint64) -> np.uint8:
    """Return the value of a digit, or a number above 9 for any other character."""
    return np.uint8(text[at] - ZERO)


@kernel
def _number(text: np.ndarray, at: np.uint64, mark: int) -> tuple[float, np.uint64, np.uint64]:
    """Parse a decimal number. Return its value, its end (`at` if there is none), and its mark's end (or 0)."""
    start, sign, n_digits, mark_at = at, 1.0, 0, np.uint64(0)
    digits, exponent = np.int64(0), np.int64(0)
    if text[at] == MINUS or text[at] == PLUS:
        sign, at = -1.0 if text[at] == MINUS else 1.0, at + ONE
    while True:
        if _digit(text, at) < 10:
            n_digits += 1
            if digits < 10**14:  # 15 digits are exact in a float64, and more than a float32 holds
                digits, exponent = 10 * digits + np.int64(_digit(text, at)), exponent - (mark_at > 0)
            else:
                exponent += mark_at == 0
        elif mark_at == 0 and (text[at] == POINT or text[at] == mark):
            mark_at = at + ONE
        else:
            break
        at += ONE
    if n_digits == 0:
        return 0.0, start, np.uint64(0)
    if text[at] | 32 == 101:  # e or E
        after, power = at + ONE, np.int64(0)
        negative = text[after] == MINUS
        if negative or text[after] == PLUS:
            after += ONE
        while _digit(text, after) < 10:
            power, after = np.minimum(10 * power + np.int64(_digit(text, after)), 999), after + ONE
            at = after
        exponent += -power if negative else power
    scale = _POWERS[min(abs(int(exponent)), 308)]
    return sign * (digits / scale if exponent < 0 else digits * scale), at, mark_at


@kernel(inline=True)
def _integer(text: np.ndarray, at: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Parse up to 15 digits, which cannot overflow. Return the value and the position after it."""
    value, limit = np.uint64(0), at + np.uint64(15)
    while _digit(text, at) < 10 and at < limit:
        value, at = value * np.uint64(10) + np.uint64(_digit(text, at)), at + ONE
    return value, at


@kernel(inline=True)
def _skip_blanks(text: np.ndarray, at: np.uint64) -> np.uint64:
    while text[at] == SPACE or text[at] == TAB or text[at] == RETURN:
        at += ONE
    return at


@kernel
def parse_entries(
    text: np.ndarray, n_rows: int, n_columns: int, rows: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> tuple[np.int64, np.int64]:
    """Parse Matrix Market lines of row, column and value. Return their count, and a bad line's start or −1."""
    at, end, filled = np.uint64(0), np.uint64(len(text)), np.uint64(0)
    while at < end:
        start = at
        row, at = _integer(text, at)
        if at == start:
            at = _skip_blanks(text, at)
            if text[at] == NEWLINE:
                at += ONE
                continue
            row, at = _integer(text, at)
        bad = _digit(text, at) < 10
        column, at = _integer(text, _skip_blanks(text, at))
        first = _skip_blanks(text, at)
        bad |= first == at
        whole, at = _integer(text, first)
        value = np.float64(np.int64(whole))
        if text[at] != NEWLINE:
            value, at, _ = _number(text, first, POINT)
            bad |= at == first
            at = _skip_blanks(text, at)
        if (
            bad
            or at == first
            or text[at] != NEWLINE
            or row - ONE >= np.uint64(n_rows)
            or column - ONE >= np.uint64(n_columns)
        ):
            return np.int64(filled), np.int64(start)
        rows[filled], columns[filled], values[filled] = row - ONE, column - ONE, value
        filled, at = filled + ONE, at + ONE
    return np.int64(filled), np.int64(-1)


@kernel
def _skip_text(text: np.ndarray, at: np.uint64, delimiter: int) -> np.uint64:
    opens, quoted = text[at] == QUOTE, False
    while text[at] != NEWLINE and (quoted or text[at] != delimiter):
        quoted ^= opens and text[at] == QUOTE
        at += ONE
    return at


@kernel
def _padded_number(text: np.ndarray, at: np.uint64, delimiter: int, marks: np.ndarray) -> tuple[float, np.uint64]:
    """Parse a number that may be padded, quoted or have a decimal comma, and note its mark. NaN if there is none."""
    quoted = text[at] == QUOTE
    first = at + np.uint64(quoted)
    while text[first] == SPACE:
        first += ONE
    value, at, mark_at = _number(text, first, COMMA if quoted or delimiter != COMMA else POINT)
    if at == first:
        return np.nan, at
    if mark_at:
        notes = marks[np.int64(text[mark_at - ONE] == COMMA)]
        lead = first + np.uint64(_digit(text, first) > 9)
        notes[FIRST] = first if notes[FIRST] < 0 else notes[FIRST]
        notes[CERTAIN] |= at - mark_at != 3 or text[lead] == ZERO or not 2 <= np.int64(mark_at) - np.int64(lead) <= 4
    while text[at] == SPACE and (quoted or delimiter != SPACE):
        at += ONE
    if quoted:
        return (value, at + ONE) if text[at] == QUOTE else (np.nan, at)
    return value, at


@kernel
def parse_rows(
    text: np.ndarray,
    delimiter: int,
    places: np.ndarray,
    ends: np.ndarray,
    spans: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    marks: np.ndarray,
) -> np.ndarray:
    """Parse the lines of a wide table into a sparse block, and return whether each line was regular.

    Field `i` is column `places[i]` of the matrix or, if that is negative, text column `-1 - places[i]`. The non-zero
    values go to `columns` and `values`, their running count to `ends`, and the bounds of each text to `spans`.
    An irregular line gets no values.
    """
    regular = np.ones(len(ends), np.bool_)
    at, filled, last = np.uint64(0), np.uint64(0), len(places) - 1
    for line in range(len(ends)):
        before, good = filled, True
        for field in range(len(places)):
            while text[at] == SPACE:
                at += ONE
            first, place = at, places[field]
            if place < 0:
                at = _skip_text(text, at, delimiter)
                spans[line, -1 - place, 0], spans[line, -1 - place, 1] = first, at
            else:
                whole, at = _integer(text, at)
                value = np.float64(np.int64(whole))
                if at == first or text[at] != delimiter:
                    value, at = _padded_number(text, first, delimiter, marks)
                if value != value:
                    good = False
                    break
                columns[filled], values[filled] = place, value
                filled += np.uint64(value != 0)
            if field < last:
                if text[at] != delimiter:
                    good = False
                    break
                at += ONE
        while text[at] != NEWLINE:
            good &= text[at] == SPACE or text[at] == delimiter
            at += ONE
        filled = filled if good else before
        regular[line], ends[line], at = good, filled, at + ONE
    return regular
