"""Converts the text columns of a table to numbers, booleans or categories."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..engine.progress import log
from ..errors import InputError
from .dataset import Column

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#VALUE!", "NaN", "nan", "<NA>")
MOST_LABELS = 1000  # a column with more distinct values holds names, which are not checked for slips


def _number_pattern(mark: str) -> str:
    return rf"[-+]?(?:(?:0|[1-9]\d{{0,14}})(?:{mark}\d+)?(?:[eE][-+]?\d+)?|[Ii]nf)"


def _grouped_pattern(mark: str) -> str:
    """Return a pattern for the numbers in which `mark` could be a thousands separator."""
    return rf"[-+]?(?:0|[1-9]\d{{0,2}}(?:{mark}\d{{3}})?)"


def _numbers(texts: pd.Series, where: str, decimal_commas: bool) -> np.ndarray | None:
    """Parse texts as numbers, or return None if any is not one. Codes such as 0012 are not numbers."""
    texts = texts.str.replace(r"(?<=\d)\s(?=\d{3}(?!\d))", "", regex=True).str.replace("−", "-")
    for mark in (r"\.", ","):
        if not texts.str.fullmatch(_number_pattern(mark)).all():
            continue
        marked = texts.str.contains(mark)
        # With decimal commas, 1.251 may be a grouped integer even if the column also holds an ungrouped 2000.
        judged = texts[marked] if decimal_commas and mark != "," else texts
        grouped = marked.any() and judged.str.fullmatch(_grouped_pattern(mark)).all()
        # 1.250 beside 800 suggests thousands: decimals would be written 1.25, or 800.000.
        if grouped and (mark == "," or decimal_commas or (not marked.all() and texts[marked].str.endswith("0").any())):
            raise InputError(
                f"{where} holds {texts[marked].iloc[0]!r}, where the comma or point may stand for thousands or for "
                "decimals. Save it with decimal points and no thousands separators."
            )
        return pd.to_numeric(texts.str.replace(",", ".")).to_numpy()
    return None


def _checked_labels(labels: pd.Categorical, where: str) -> pd.Categorical:
    """Merge labels that are the same text in Unicode, and warn of slips in typing that would split a group."""
    if len(labels.categories) > MOST_LABELS:
        return labels
    composed = labels.categories.map(lambda label: unicodedata.normalize("NFC", label))
    if composed.has_duplicates:  # macOS writes an accent as a character of its own
        labels = pd.Categorical(composed.take(labels.codes, fill_value=np.nan))
    texts = pd.Series(labels.categories, dtype=object)
    folded = texts.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if (repeated := folded.duplicated()).any():
        alike = " and ".join(map(repr, texts[folded == folded[repeated].iloc[0]]))
        log.warning(f"{where} holds {alike}, which count as different labels. If they are one, spell them alike.")
    words = texts[~texts.str.fullmatch(r"[-+]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?")]
    if 0 < len(words) <= len(texts) / 4:
        log.warning(f"{where} holds {words.iloc[0]!r} among numbers, so it is read as labels and not as numbers.")
    return labels


def _typed(labels: pd.Categorical, where: str, decimal_commas: bool) -> Column:
    """Convert one column to booleans, numbers or categories. The texts in `MISSING` become missing values."""
    labels = labels.remove_categories([each for each in MISSING if each in labels.categories])
    texts, complete = pd.Series(labels.categories.astype(object), dtype=object), not (labels.codes < 0).any()
    if len(texts) and complete and texts.str.lower().isin(("true", "false")).all():
        return (texts.str.lower() == "true").to_numpy(bool)[labels.codes]
    if not len(texts):
        return labels
    if (numbers := _numbers(texts, where, decimal_commas)) is None:
        return _checked_labels(labels, where)
    if len(np.unique(numbers)) < len(numbers) and texts.str.fullmatch(r"\d+\.[1-9]\d?").all():
        return labels  # subclusters such as 1.1 and 1.10
    return numbers[labels.codes] if complete else np.append(numbers, np.nan)[labels.codes]


def _shows_decimal(column: pd.Categorical, mark: str) -> bool:
    """Return whether a column holds numbers, one of which proves that `mark` is its decimal mark."""
    texts, mark = pd.Series(column.categories.astype(object), dtype=object), re.escape(mark)
    texts = texts[~texts.isin(MISSING)]
    if not len(texts) or not all(each.str.fullmatch(_number_pattern(mark)).all() for each in (texts[:1], texts)):
        return False
    return not texts[texts.str.contains(mark)].str.fullmatch(_grouped_pattern(mark)).all()


def typed_columns(
    columns: Mapping[str, Column | Sequence[str]], path: Path, delimiter: str, marks: Collection[str] = ()
) -> dict[str, Column]:
    """Convert the text columns of one table.

    They are judged together, since a decimal comma in one column makes 1.251 in another ambiguous. `marks` are the
    decimal marks that the rest of the table is known to use.
    """
    labels = {key: pd.Categorical(column) for key, column in columns.items()}

    def uses(mark: str) -> bool:
        return mark in marks or any(_shows_decimal(column, mark) for column in labels.values())

    commas = uses(",") or (delimiter == ";" and not uses("."))
    return {key: _typed(column, f"Column {key!r} of {path}", commas) for key, column in labels.items()}
